"""osc-placement finds reserver-placement in Keystone's catalogue, and calls it with real tokens."""

import json

import pytest

from tests.openstack.cloud import keystone as real_keystone
from tests.openstack.cloud import placement as real_placement
from tests.openstack.cloud.processes import HttpError, call

LIST = ("resource", "provider", "list", "-f", "json")


@pytest.fixture(scope="module")
def keystone(tmp_path_factory):
    with real_keystone.running(tmp_path_factory.mktemp("keystone")) as server:
        server.add_user("placement", "service")
        server.add_user("alice", "member")
        yield server


@pytest.fixture(scope="module")
def guarded(keystone, tmp_path_factory):
    authtoken = keystone.credentials("placement") | {"www_authenticate_uri": keystone.url}
    settings = {"placement_api": {"auth_strategy": "keystone"}, "keystone_authtoken": authtoken}
    with real_placement.running(tmp_path_factory.mktemp("guarded"), settings) as server:
        keystone.add_endpoint("placement", server.url)
        yield server


def status(server, token):
    try:
        call(server.url, "GET", "/resource_providers", headers=token and {"X-Auth-Token": token})
    except HttpError as error:
        return error.status
    return 200


def test_an_administrator_makes_a_provider_and_lists_it(keystone, guarded):
    def openstack(*words):
        done = keystone.openstack("admin", *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    uuid = openstack("resource", "provider", "create", "node-1", "-f", "json")["uuid"]
    openstack("resource", "provider", "inventory", "set", uuid, "--resource=VCPU=8", "-f", "json")
    assert [(each["name"], each["uuid"]) for each in openstack(*LIST)] == [("node-1", uuid)]
    (candidate,) = openstack("allocation", "candidate", "list", "--resource=VCPU=2", "-f", "json")
    assert (candidate["resource provider"], candidate["allocation"]) == (uuid, "VCPU=2")


def test_a_service_such_as_nova_is_let_in(keystone, guarded):
    assert status(guarded, keystone.token("placement")) == 200


def test_a_user_without_the_role_is_refused(keystone, guarded):
    done = keystone.openstack("alice", *LIST)
    assert done.returncode != 0
    assert "403" in done.stderr
    assert "placement:resource_providers:list" in done.stderr


@pytest.mark.parametrize("token", [None, "admin", "gAAAAAB" + "x" * 176])
def test_a_call_without_a_valid_token_is_refused(guarded, token):
    assert status(guarded, token) == 401


def test_a_revoked_token_is_refused_and_no_token_is_logged(keystone, guarded):
    good, revoked = keystone.token("admin"), keystone.token("admin")
    keystone.call("DELETE", "/auth/tokens", **{"X-Subject-Token": revoked})
    assert (status(guarded, good), status(guarded, revoked)) == (200, 401)
    log = guarded.daemon.log()
    assert [each for each in (good, revoked, real_keystone.PASSWORD) if each in log] == []

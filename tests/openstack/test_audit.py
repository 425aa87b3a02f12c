"""The audit asks a real Nova, which shows that tests.openstack.cloud.nova_api is true to it."""

import configparser
import contextlib
import uuid

import pytest
import sqlalchemy as sa

from reserver.client import Client
from tests.integration.cloud import until
from tests.openstack.cloud import processes, stand_ins
from tests.openstack.cloud.nova import HOSTS, MOVES

LEAKED = "leaked-allocation"
UNCHECKED = {"Nova": "nova-unchecked"}


@pytest.fixture
def audit(nova, placement, monkeypatch):
    """Runs `audit --fix` with some roles, and gives {subject: kind}. Just the leaks must go."""
    relay = stand_ins.Relay(nova.url)

    def identify(request, body):
        """As keystonemiddleware does, but the token is the list of roles."""
        request.headers["X-Roles"] = request.headers["X-Auth-Token"]
        request.headers["X-User-Id"] = request.headers["X-Project-Id"] = "auditor"
        return relay(request, body)

    def run(roles="admin,member,reader"):
        monkeypatch.setenv("OS_NOVA__TOKEN", roles)
        held = placement.consumers()
        with Client.from_config(placement.config) as client:
            findings = client.audit(fix=True).findings
        leaks = {each.subject for each in findings if each.kind == LEAKED}
        assert placement.consumers() == {id: held[id] for id in held.keys() - leaks}
        run.details = {each.subject: each.detail for each in findings}
        return {each.subject: each.kind for each in findings}

    with stand_ins.serving(identify) as url:
        monkeypatch.setenv("OS_NOVA__AUTH_TYPE", "admin_token")
        monkeypatch.setenv("OS_NOVA__ENDPOINT", f"{url}/v2.1")
        yield run


def allocate(placement, consumer, host="host1"):
    """As Nova writes: with no consumer type."""
    body = {
        "allocations": {placement.providers()[host]: {"resources": {"VCPU": 1}}},
        "project_id": "project",
        "user_id": "user",
        "consumer_generation": None,
    }
    headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.36"}
    processes.call(placement.url, "PUT", f"/allocations/{consumer}", body, headers)
    return consumer


def connect(url):
    return sa.create_engine(url, poolclass=sa.NullPool).connect()


@contextlib.contextmanager
def cell_down(nova, name):
    """Nova's reads of that cell's servers fail at once, with no retries to wait for."""
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(nova.folder / "nova.conf")
    with connect(settings["api_database"]["connection"]) as connection:
        query = sa.text("SELECT database_connection FROM cell_mappings WHERE name = :name")
        url = connection.scalar(query, {"name": name})
    with connect(url) as connection:
        connection.exec_driver_sql("RENAME TABLE instances TO away")
        try:
            yield
        finally:
            connection.exec_driver_sql("RENAME TABLE away TO instances")


def test_only_what_nova_confirms_is_gone_is_freed(nova, placement, audit):
    _, hosts = nova.members(3)
    deleted, emptied, kept = hosts
    with nova.disabled(*HOSTS):
        failed = nova.boot()
        assert nova.settled()[failed] == ("ERROR", None)
    assert audit() == {}

    nova.call("DELETE", f"/servers/{deleted}")
    until(lambda: deleted not in placement.consumers() and deleted not in nova.settled(), 240)
    placement.call("DELETE", f"/allocations/{emptied}")
    for consumer in deleted, failed, (archived := str(uuid.uuid4())):
        allocate(placement, consumer)

    assert audit("member,reader") == UNCHECKED
    assert "must name an administrator" in audit.details["Nova"]
    with cell_down(nova, "cell0"):
        assert audit() == UNCHECKED
        assert "cell is down" in audit.details["Nova"]

    left = {emptied: "missing-allocation", failed: "misplaced-allocation"}
    assert audit() == left | {deleted: LEAKED, archived: LEAKED}
    assert "Nova has deleted its server" in audit.details[deleted]
    assert "no such server or migration" in audit.details[archived]
    assert audit() == left
    assert placement.consumers().keys() == {kept, failed}


def test_a_server_that_is_still_a_build_request_keeps_its_claim(nova, placement, audit):
    conductor = nova.daemons["conductor"]
    with contextlib.ExitStack() as stack:

        def freeze(_method, send):
            nova.relay.reset()
            stack.enter_context(conductor.frozen())  # It would make the server's record next.
            return send()

        nova.relay.intercept = freeze
        server = nova.boot()
        until(lambda: server in placement.consumers(), 240, "the claim")
        assert audit() == {}
    assert nova.settled()[server][0] == "ACTIVE"


def test_a_migration_is_kept_until_it_is_over(nova, placement, audit):
    group, hosts = nova.members(1)
    ((server, source),) = hosts.items()
    with nova.disabled(source):
        nova.act(server, *MOVES["resize"])
        nova.finished(server)
    (migration,) = placement.consumers().keys() - {server}
    assert audit() == {}

    unknown = allocate(placement, str(uuid.uuid4()), source)
    assert audit() == {unknown: LEAKED}

    nova.confirm(server)
    allocate(placement, migration, source)
    nova.call("DELETE", f"/os-server-groups/{group}")
    assert audit() == {migration: LEAKED, f"group {group} of Nova": "deleted-group"}
    assert "has the status confirmed" in audit.details[migration]
    assert audit() == {}

"""Nothing is freed when Nova fails, is the wrong one, or is overtaken by a claim."""

import logging
import socket
import threading

import pytest

from reserver.errors import BadInput
from tests.openstack.cloud.nova_api import PASSWORD, TOKEN, reply_with
from tests.placement.inprocess import stamp, uuid_of


@pytest.fixture(autouse=True)
def leak(cloud, nova, caplog):
    """One leak, and one server in cell2. No secret may reach a log."""
    caplog.set_level(logging.DEBUG)
    cloud.claim("gone", "a")
    cloud.claim("vm", "c", stamp("group"))
    nova.server("vm", "c")
    nova.groups.add("group")
    yield
    logged = "".join(each.getMessage() for each in caplog.get_records("call"))
    assert not any(each in logged for each in (PASSWORD, TOKEN, "wrong-horse"))


@pytest.fixture
def unchecked(audit):
    def run():
        assert audit("gone", "vm") == {"Nova": "nova-unchecked"}
        (finding,) = audit.findings
        assert not finding.fixed
        assert not any(each in finding.detail for each in ("horse", TOKEN))
        return finding.detail

    return run


def on_call(nova, path, action):
    """Do this once, before Nova answers for that path."""
    pending = [action]

    def intercept(asked, _):
        if asked.endswith(path) and pending:
            pending.pop()()

    nova.intercept = intercept


@pytest.mark.parametrize(
    "reply",
    [
        reply_with(500, {"computeFault": {"message": TOKEN}}),
        reply_with(429, {}),
        reply_with(404, {"itemNotFound": {"message": "The resource could not be found."}}),
        reply_with(200, {}),
        (404, [], b"<html>Not Found</html>"),
        (200, [("OpenStack-API-Version", "compute 2.59")], b'{"servers": ['),
    ],
    ids=["500", "429", "no-route", "empty", "proxy", "cut"],
)
def test_a_failure_of_any_one_call_frees_nothing(nova, world, audit, unchecked, reply):
    world.admin.audit()
    calls = [each for each in nova.calls if each[0].startswith("/v2.1")]
    assert len(calls) > 12
    for call in calls:
        nova.intercept = lambda *asked, call=call: reply if asked == call else None
        unchecked()
    nova.intercept = lambda *_: None
    assert audit("gone", "vm") == {"gone": "leaked"}


def test_a_404_that_only_looks_like_novas_frees_nothing(nova, unchecked):
    path = f"/v2.1/servers/{uuid_of('gone')}"
    reply = reply_with(404, {"itemNotFound": {"message": f"{path} is not here"}}, version=None)
    nova.intercept = lambda asked, _: reply if asked == path else None
    assert "does not answer as Nova" in unchecked()


def test_a_redirect_is_not_followed(nova, unchecked):
    moved = (302, [("Location", f"{nova.url}/elsewhere")], b"")
    nova.intercept = lambda path, _: moved if path.startswith("/v2.1") else None
    assert "HTTP 302" in unchecked()
    assert "/elsewhere" not in dict(nova.calls)


def test_pages_that_never_end(nova, unchecked):
    nova.intercept = lambda _, query: query.pop("marker", None) and None
    assert "do not advance" in unchecked()


def test_a_cell_that_is_down(nova, unchecked):
    nova.down.add("cell2")
    assert "cell is down" in unchecked()


def test_a_cell_that_goes_down_hides_no_server_that_is_queued_for_deletion(cloud, nova, unchecked):
    nova.server("gone", None, cell="cell0", queued_for_delete=True)
    nova.down.add("cell0")
    assert "cell is down" in unchecked()


def test_a_cell_that_is_down_only_while_migrations_are_paged(cloud, nova, unchecked):
    nova.server("moving", "b", "resized")
    nova.migration("gone", "moving", "a", "finished")
    nova.migration("other", "moving", "a", "running", cell="cell2")
    cloud.claim("moving", "b")
    real = nova._list_migrations

    def flapping(query, minor):
        nova.down = {"cell1"} if minor >= 59 else set()
        try:
            return real(query, minor)
        finally:
            nova.down = set()

    nova._list_migrations = flapping
    assert "left migrations out" in unchecked()


def test_a_reader_of_every_project_is_no_administrator(nova, unchecked):
    nova.is_admin = False
    nova.servers.clear()
    assert "must name an administrator" in unchecked()
    assert not any("hypervisors" in path for path, _ in nova.calls)


@pytest.mark.parametrize("hosts", ["", "xy"])
def test_the_nova_of_another_cloud(nova, unchecked, hosts):
    nova.nodes.clear()
    nova.servers.clear()
    for host in hosts:
        nova.hypervisor(host)
    assert "another cloud or region" in unchecked()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"password": "wrong-horse"}, "Keystone answered HTTP 401"),
        ({"region_name": "two"}, "no endpoint for Nova"),
        ({"endpoint_override": "{url}"}, "HTTP 404"),
        ({"endpoint_override": "{closed}"}, "cannot be reached"),
        (
            {"auth_type": "admin_token", "endpoint": "{url}/v2.1", "token": "wrong-horse"},
            "HTTP 401",
        ),
        ({"auth_type": "admin_token", "endpoint": "{url}/v2.1", "token": "wrong-horse\nx"}, ""),
    ],
)
def test_wrong_settings(nova, configure, unchecked, options, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = {"url": nova.url, "closed": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        configure(**{name: value.format(**urls) for name, value in options.items()})
        assert words in unchecked()


@pytest.mark.parametrize("option", ["timeout", "audit_timeout"])
@pytest.mark.parametrize("path", ["/v3/auth/tokens", uuid_of("gone")])
def test_a_silent_nova_has_a_deadline(nova, configure, unchecked, option, path):
    configure(**{option: 1})
    released = threading.Event()
    on_call(nova, path, released.wait)
    try:
        assert f"[nova] {option}" in unchecked()
    finally:
        released.set()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"auth_type": ""}, "auth_type: is missing"),
        ({"auth_type": "pasword"}, "auth_type: keystoneauth has no 'pasword'"),
        ({"auth_url": ""}, "auth_url"),
        ({"timeout": "soon"}, "timeout"),
        ({"audit_timeout": "0"}, "audit_timeout"),
        ({"valid_interfaces": "private"}, "valid_interfaces"),
        ({"endpoint_override": "http://me:wrong-horse@127.0.0.1/"}, "endpoint_override"),
    ],
)
def test_bad_settings_are_refused_by_name(nova, world, configure, options, words):
    configure(**options)
    with pytest.raises(BadInput, match=rf"\[nova\].*{words}") as error:
        world.admin.audit(fix=True)
    assert "horse" not in str(error.value)
    assert not nova.calls


@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.parametrize("moment", ["asking", "freeing"])
def test_a_consumer_that_is_written_meanwhile_is_kept(cloud, nova, world, audit, anew, moment):
    def claim(*_):
        world.before_write = lambda worker: None
        if anew:  # It gets the same generation again.
            cloud.delete("gone")
        assert cloud.claim("gone", "a").status == 204

    if moment == "asking":
        on_call(nova, uuid_of("gone"), claim)
    else:
        world.before_write = claim
    assert audit("gone") == {}
    assert audit("gone") == {"gone": "leaked"}


def test_a_server_that_is_booted_or_deleted_meanwhile_is_no_finding(cloud, nova, audit):
    def change():
        cloud.delete("gone")
        cloud.claim("new", "b")
        nova.server("new", "b")
        cloud.claim("healed", "a")

    nova.server("healed", "a")
    on_call(nova, uuid_of("healed"), change)
    assert audit() == {}


def test_a_migration_is_kept_if_its_server_loses_its_allocation_meanwhile(cloud, nova, world):
    cloud.hand_over("vm", "move")
    cloud.claim("vm", "b", stamp("group"))
    nova.server("vm", "b")
    nova.migration("move", "vm", "c", "confirmed")
    on_call(nova, uuid_of("move"), lambda: cloud.delete("vm"))
    assert [each.subject for each in world.admin.audit(fix=True).findings] == [uuid_of("gone")]
    assert cloud.usages("c") == {"VCPU": 1}


def test_nothing_is_freed_in_a_ledger_that_lacks_rows(cloud, world):
    with world.sql() as ledger:
        ledger.execute("DELETE FROM providers WHERE name = 'a'")
    found = [(each.kind, each.fixed) for each in world.admin.audit(fix=True).findings]
    assert found == [("provider-drift", False), ("leaked-allocation", False)]

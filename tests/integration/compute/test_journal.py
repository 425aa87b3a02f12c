"""A journal that is lost or corrupt is rebuilt from the hypervisor's guests."""

import contextlib
import sqlite3

import pytest
from msgspec.structs import replace

from reserver.compute.journal import Journal
from reserver.errors import Unavailable
from reserver.model import ids
from reserver.model.messages.orders import Guest
from tests.integration.cloud import hosts, running, until
from tests.unit.compute import rig

PAGE = 4096
ONLY_SIMULATED = pytest.mark.parametrize("hypervisor", ["simulated"], indirect=True)


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def overwrite(path, start):
    sql(path, "PRAGMA application_id = 1")  # any write makes other connections read pages again
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xa5" * (path.stat().st_size - start))


DAMAGE = {
    "header": lambda path: overwrite(path, 0),
    "pages": lambda path: overwrite(path, PAGE),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: PAGE + 100]),
    "value": lambda path: sql(path, "UPDATE hosts SET used = x'7ba5'"),
}


def test_a_lost_journal_is_rebuilt_from_the_guests(m):
    m.execute("a", "running", vcpu=3)
    m.lose_journal()
    (guest,) = m.ledger.registered[-1][0].guests
    assert replace(guest, details=None) == Guest("a", ids.derived("a"), "running")
    assert (m.guests(), m.free()) == ({"a": "running"}, 1)


@pytest.mark.parametrize("damage", ["header", "pages", "cut short"])
def test_a_corrupt_journal_is_set_aside_untouched_and_rebuilt(m, damage, caplog):
    path = m.folder / "journal.sqlite"
    m.execute("a", "running", vcpu=3)
    m.agent.close()
    DAMAGE[damage](path)
    content = path.read_bytes()
    m.open()
    m.agent.register()
    assert (m.guests(), m.free()) == ({"a": "running"}, 1)
    assert (m.folder / "journal.sqlite.corrupt").read_bytes() == content
    assert f"{path} is corrupt" in caplog.text


@pytest.mark.parametrize("damage", ["pages", "value"])
def test_a_journal_that_goes_bad_in_use_is_rebuilt_and_admits_no_old_order(m, damage):
    m.execute("a", "running", vcpu=3)
    m.execute("b", "dropped", 2)
    late = m.order("b", "running", 1)
    DAMAGE[damage](m.folder / "journal.sqlite")
    with pytest.raises(Unavailable, match=r"journal\.sqlite is corrupt"):
        m.agent.report()
    assert m.agent.execute([late])[0].outcome == "stale"
    m.agent.report()
    assert m.agent.execute([late])[0].outcome == "stale"
    assert (m.guests(), m.free()) == ({"a": "running"}, 1)


@ONLY_SIMULATED
def test_every_process_follows_the_one_that_set_the_journal_aside(m, make_machine):
    other = make_machine()
    m.execute("a", "running", vcpu=1)
    DAMAGE["value"](m.folder / "journal.sqlite")
    for each in (other, m):
        with contextlib.suppress(Unavailable):
            each.agent.report()
    m.agent.register()
    assert other.execute("b", "running", vcpu=2, epoch=m.ledger.epochs["h"]) == "done"
    other.agent.close()
    other.open()
    m.reopen()
    assert m.free() == 1


@ONLY_SIMULATED
def test_corrupt_guests_are_not_blamed_on_the_journal(m):
    m.execute("a", "running", vcpu=4)
    m.specs["h"] = rig.host(vcpu=2)  # so that the agent looks for the guest while it journals
    DAMAGE["pages"](m.folder / "guests.sqlite")
    for call in (lambda: m.execute("a", "running", 2, vcpu=4), m.agent.report):
        with pytest.raises(Unavailable, match=r"guests\.sqlite is corrupt"):
            call()
    assert not list(m.folder.glob("*.corrupt"))


def test_a_newer_journal_is_refused_untouched(tmp_path):
    path = tmp_path / "journal.sqlite"
    sql(path, "PRAGMA user_version = 99")
    content = path.read_bytes()
    with pytest.raises(Unavailable, match=r"journal\.sqlite was written by a newer"):
        Journal(tmp_path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("damage", DAMAGE)
def test_embedded_mode_carries_on_after_its_journal_is_corrupted(tmp_path, damage):
    with running(tmp_path, database="sqlite", bus=False) as cloud:
        with contextlib.closing(cloud.client()) as client:
            client.fleet_import({"hosts": hosts("h")})
            client.boot({"resources": {"VCPU": 1}})
        (path,) = cloud.state_path.rglob("journal.sqlite")
        DAMAGE[damage](path)
        client = cloud.client()
        assert client.boot({"resources": {"VCPU": 1}}).state == "committed"
        assert [each["state"] for each in cloud.guests()] == ["running"] * 2
        assert client.audit().findings == ()
        assert path.with_name("journal.sqlite.corrupt").exists()


def test_a_daemon_carries_on_after_its_journal_is_corrupted(tmp_path):
    with running(tmp_path) as cloud:
        _, agent = cloud.ready(cloud.worker(), cloud.compute("agent", hosts("h")))
        client = cloud.client()
        client.boot({"resources": {"VCPU": 1}})
        (path,) = cloud.state_path.rglob("journal.sqlite")
        DAMAGE["value"](path)
        until(lambda: f"kept as {path}.corrupt" in agent.log())
        assert client.boot({"resources": {"VCPU": 1}}).state == "committed"
        assert "Traceback" not in agent.log()
        assert [each["state"] for each in cloud.guests()] == ["running"] * 2
        assert client.audit().findings == ()

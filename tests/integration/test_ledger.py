"""The ledger's guards, on SQLite, PostgreSQL and MariaDB."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace
from sqlalchemy.dialects.mysql import LONGTEXT

from reserver.errors import Unavailable
from reserver.ledger import migrate, schema
from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.model import ids
from reserver.model.specs.host import parse_fleet
from reserver.model.specs.request import parse_request
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import Event, HostRecord, NotificationRecord, ReservationRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.hosts.inventory import add
from tests import services
from tests.integration.cloud import Cloud, hosts, until

ONE = {"resources": {"VCPU": 1}}
SLOTS = ("host:h", ":VCPU")
on_servers = pytest.mark.parametrize("ledger_url", services.SERVERS, indirect=True)


@pytest.fixture
def ledger(ledger_url):
    """It has one host, `h`, with ten slots."""
    with contextlib.closing(Ledger(Database(ledger_url))) as ledger:
        change = WriteSet()
        add(change, parse_fleet({"hosts": hosts("h", vcpus=10)})[0])
        assert ledger.write([change]) == [True]
        yield ledger


def reservation(**fields):
    usual = {"project": "p", "key": None, "kind": "boot", "goal": "committed", "expires_at": None}
    times = {"serial": 1, "created_at": 1, "since": 1, "due_at": 1, "rev": 1}
    request = parse_request(ONE, "request")
    return ReservationRecord(id=ids.new(), request=request, **usual | times | fields)


def taking(slots, **fields):
    return WriteSet(inserts=[reservation(**fields)], deltas={SLOTS: slots})


def stored(ledger, kind=ReservationRecord):
    return ledger.read(lambda r: {each.id: each for page in r.scan(kind) for each in page})


def used(ledger):
    return ledger.read(lambda reader: reader.counters())[SLOTS[0]][SLOTS[1]].used


def types_differ(context, found, declared, found_type, declared_type):
    """MariaDB reports a TEXT of the JSON columns' length as LONGTEXT. None lets Alembic judge."""
    is_long = getattr(declared.type, "length", None) == 2**24 - 1
    return False if is_long and isinstance(found_type, LONGTEXT) else None


def test_the_migration_gives_the_declared_schema(ledger_url):
    with services.engine(ledger_url).connect() as connection:
        options = {"version_table": migrate.VERSION_TABLE, "compare_type": types_differ}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []
        inspector = sa.inspect(connection)
        for name, table in schema.metadata.tables.items():
            key = inspector.get_pk_constraint(name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()
        checks = {each["name"] for each in inspector.get_check_constraints("reservations")}
        assert checks == {"reservations_due"}
    assert migrate.upgrade(ledger_url) == (schema.REVISION, schema.REVISION)


def test_racing_threads_fill_a_counter_exactly(ledger):
    with ThreadPoolExecutor(8) as pool:
        written = list(pool.map(lambda _: ledger.write([taking(1)])[0], range(40)))
    assert sum(written) == used(ledger) == len(stored(ledger)) == 10


@pytest.mark.parametrize("fault", ["ceiling", "rev", "version", "key", "deadline"])
def test_a_failed_guard_writes_nothing_and_spoils_no_other_write_set(ledger, fault):
    old = reservation(key="taken", state="confirmed", expires_at=ledger.now() - 1)
    timely = reservation(state="confirmed", expires_at=ledger.now() + 600_000)
    assert ledger.write([WriteSet(inserts=[old, timely])]) == [True]
    version = stored(ledger, HostRecord)["h"].version
    first, bad, last = taking(1), taking(1), taking(2)
    first.check_version(HostRecord, "h").version = version
    last.updates.append(replace(timely, rev=2, state="committed", due_at=None))
    if fault == "ceiling":
        bad.deltas[SLOTS] = 11
    elif fault == "rev":
        bad.updates.append(replace(old, reason="stale"))
    elif fault == "version":
        bad.check_version(HostRecord, "h").version = version + 1
    elif fault == "key":
        bad.inserts[0].key = "taken"
    else:
        bad.updates.append(replace(old, rev=2, state="committed", due_at=None))
    assert ledger.write([first, bad, last]) == [True, False, True]
    rows = (old, first.inserts[0], last.inserts[0], last.updates[0])
    assert stored(ledger) == {each.id: each for each in rows}
    assert used(ledger) == 3


def test_a_new_reservation_whose_id_or_key_is_taken_is_left_out_without_a_rollback(ledger):
    old, rollbacks = reservation(key="taken", owner="one"), []
    assert ledger.write([WriteSet(inserts=[old])]) == [True]
    sa.event.listen(ledger.database.writer, "rollback", rollbacks.append)
    first, second, free = reservation(key="new"), reservation(key="new"), reservation()
    rows = [replace(old, owner="two", key=None), first, reservation(key="taken"), second, free]
    ledger.notifies = True
    writes = [WriteSet(inserts=[row], state_changes=[StateChange(row, None)]) for row in rows]
    assert ledger.write(writes) == [False, True, False, False, True]
    assert rollbacks == []
    assert stored(ledger) == {each.id: each for each in (old, first, free)}
    notified = [each.payload for each in stored(ledger, NotificationRecord).values()]
    assert {each["reserver_object.data"]["id"] for each in notified} == {first.id, free.id}


def test_a_group_that_overfills_a_counter_is_served_in_order(ledger):
    assert ledger.write([taking(4), taking(4), taking(4), taking(2)]) == [True, True, False, True]
    assert used(ledger) == 10


def test_a_stale_version_does_not_spoil_a_fresh_one_that_follows(ledger):
    version, changes = stored(ledger, HostRecord)["h"].version, [taking(1), taking(2)]
    changes[0].check_version(HostRecord, "h").version = version + 1
    changes[1].check_version(HostRecord, "h").version = version
    assert ledger.write(changes) == [False, True]
    assert used(ledger) == 2


@on_servers
def test_a_deadlock_is_retried(ledger):
    assert ledger.write([WriteSet(ceilings={("s", "a"): 9, ("s", "b"): 9})]) == [True]
    both_hold_one, runs, c = threading.Barrier(2), [], schema.counters.c

    def cross(names):
        def work(connection):
            runs.append(names)
            for name in names:
                connection.execute(
                    schema.counters.update().where(c.scope == "s", c.name == name),
                    {"ceiling": 7},
                )
                if name == names[0] and runs.count(names) == 1:
                    both_hold_one.wait(30)

        ledger.database.write(work)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(cross, ["ab", "ba"]))
    assert len(runs) > 2
    counters = ledger.read(lambda reader: reader.counters(["s"]))["s"]
    assert [each.ceiling for each in counters.values()] == [7, 7]


@on_servers
def test_a_cut_connection_is_made_again(ledger, ledger_url):
    ask, cut = {
        "postgresql": ("SELECT pg_backend_pid()", "SELECT pg_terminate_backend({}, 5000)"),
        "mysql": ("SELECT CONNECTION_ID()", "KILL {}"),
    }[ledger.database.dialect]
    for run in (ledger.database.read, ledger.database.write):
        own = run(lambda connection: connection.exec_driver_sql(ask).scalar())
        with services.engine(ledger_url).connect() as connection:
            connection.exec_driver_sql(cut.format(own))
    assert ledger.write([taking(1)]) == [True]
    assert used(ledger) == 1


def test_keys_that_differ_in_case_accent_or_trailing_space_are_distinct(ledger):
    rows = [reservation(key=key) for key in ("web", "Web", "web ", "wéb", "😀", "😁")]
    assert all(ledger.write([WriteSet(inserts=[each]) for each in rows]))
    for each in rows:
        key = ("p", each.key)
        assert ledger.read(lambda reader, key=key: reader.by_keys([key])) == {key: each.id}


def test_awkward_text_comes_back_unchanged(ledger):
    text = "'\"; -- \\ \\u0000 %s %(x)s :rows ? 😀 \t\r\n\x01\x1b[31m\x7f\u2028"
    row = reservation(key=text, reason=text, history=(Event(1, "pending", text, text),))
    assert ledger.write([WriteSet(inserts=[row])]) == [True]
    row = replace(row, rev=2, last_error=text)
    assert ledger.write([WriteSet(updates=[row])]) == [True]
    assert stored(ledger) == {row.id: row}


def test_a_newer_schema_is_refused_untouched(ledger_url):
    with services.engine(ledger_url).connect() as connection:
        connection.exec_driver_sql(f"UPDATE {migrate.VERSION_TABLE} SET version_num = '9999'")
        with contextlib.closing(Ledger(Database(ledger_url))) as ledger:
            for use in (
                lambda: migrate.upgrade(ledger_url),
                lambda: ledger.write([WriteSet(inserts=[reservation()])]),
                ledger.now,
            ):
                with pytest.raises(Unavailable, match=r"9999.*upgrade Reserver"):
                    use()
        version = connection.exec_driver_sql(f"SELECT * FROM {migrate.VERSION_TABLE}")
        assert version.all() == [("9999",)]
        assert connection.execute(sa.select(schema.reservations)).all() == []


def test_boot_cancel_and_release_through_the_client(ledger_url, tmp_path):
    with contextlib.closing(Cloud(tmp_path, ledger_url, None)) as cloud:
        client = cloud.client()
        client.fleet_import({"hosts": hosts("h", vcpus=2)})
        boot, hold = client.boot(ONE), client.confirm(client.reserve(ONE).id)
        assert sorted(each["state"] for each in cloud.guests()) == ["prepared", "running"]
        assert client.boot(ONE).cause == "no-capacity"
        assert client.cancel(hold.id).cause == "cancelled"
        assert client.instance_release(boot.instances[0].id).state == "released"
        assert cloud.guests() == []
        assert not client.host_show("h").used.get("VCPU")
        assert client.audit().findings == ()


def test_the_archive_leaves_only_what_is_live(ledger_url, tmp_path):
    settings = {"cleanup": {"archive_after": 0.01}}
    with contextlib.closing(Cloud(tmp_path, ledger_url, None, settings)) as cloud:
        client = cloud.client()
        client.fleet_import({"hosts": hosts("h")})
        stays, goes = (
            client.boot(ONE | {"group": {"name": n, "policy": "affinity"}}) for n in "ab"
        )
        client.instance_release(goes.instances[0].id)
        until(lambda: [each.id for each in client.list()] == [stays.id])
        with services.engine(ledger_url).connect() as connection:
            (group,) = connection.execute(sa.select(schema.groups.c.id)).scalars()
            scopes = set(connection.execute(sa.select(schema.counters.c.scope)).scalars())
        assert scopes == {f"group:{group}", "host:h", "project:default"}
        assert client.show(goes.id).state == "committed"
        assert client.audit().findings == ()

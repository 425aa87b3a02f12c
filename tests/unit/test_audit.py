"""Drift that an operator's own SQL could cause, and the archive."""

import pytest

from reserver.errors import NotFound
from reserver.worker import archive
from tests.world import flat, vcpu

DAY = 24 * 3600 * 1000


@pytest.mark.parametrize(
    ("damage", "kinds"),
    [
        ("UPDATE counters SET used = 0 WHERE scope = 'host:a'", {"counter-drift"}),
        ("UPDATE counters SET used = 9 WHERE scope LIKE 'project:%'", {"counter-drift"}),
        ("UPDATE counters SET used = 0 WHERE scope LIKE 'group:%'", {"counter-drift"}),
        ("UPDATE counters SET ceiling = 99 WHERE scope = 'host:a'", {"ceiling-drift"}),
        ("DELETE FROM counters", {"counter-drift", "ceiling-drift"}),
        ("UPDATE instances SET charges = '{}'", {"charge-drift", "counter-drift"}),
    ],
)
def test_drift_is_found_and_mended(make_world, damage, kinds):
    world = make_world(flat(4))
    world.client.boot(vcpu(3, group={"name": "g", "policy": "anti-affinity"}))
    with world.sql() as ledger:
        ledger.execute(damage)
    assert {each.kind for each in world.admin.audit().findings} == kinds
    assert {each.fixed for each in world.admin.audit(fix=True).findings} == {True}
    assert world.settled()
    assert world.client.capacity(vcpu()).count == 1


@pytest.mark.parametrize("table", ["instances", "claims", "hosts"])
def test_a_missing_row_is_found_and_no_guest_is_touched(make_world, table):
    world = make_world(flat(4))
    world.client.boot(vcpu())
    with world.sql() as ledger:
        ledger.execute(f"DELETE FROM {table}")
    assert ("orphan", False) in {(f.kind, f.fixed) for f in world.admin.audit(fix=True).findings}
    assert world.guests("a") == ["running"]


def test_audit_finds_nothing_at_any_step_of_work_in_flight(make_world):
    world = make_world(flat(8, 8))
    seen = []
    world.after_write = lambda *_: seen.append(world.admin.audit().findings)
    world.client.boot(vcpu(count=2, host="a", group={"name": "g", "policy": "affinity"}))
    world.client.evacuate("a")
    assert len(seen) > 12
    assert set(seen) == {()}


def rows(world):
    with world.sql() as ledger:
        tables = ("reservations", "instances", "claims", "archive")
        return [ledger.execute(f"SELECT count(*) FROM {each}").fetchone()[0] for each in tables]


def archive_after(world, days):
    world.ms += days * DAY
    world.run()
    while archive.archive_some(world.ledger, world.timing):
        pass


def test_the_live_tables_follow_the_live_load_and_keys_go_with_their_reservations(make_world):
    world = make_world(flat(8, 8))
    world.client.boot(vcpu(name="stays"))
    gone = world.client.boot(vcpu(key="gone"))
    world.client.instance_move("gone")
    world.client.instance_release("gone")
    world.client.boot(vcpu(99))
    archive_after(world, 6)
    assert rows(world) == [4, 2, 3, 0]

    archive_after(world, 2)
    assert rows(world) == [1, 1, 1, 3]
    assert world.admin.show(gone.id).history == gone.history
    with pytest.raises(NotFound):
        world.admin.show("gone")
    assert world.client.boot(vcpu(key="gone")).id != gone.id
    assert world.settled()


def test_nothing_is_archived_before_its_host_has_heard_of_the_drop(make_world):
    world = make_world(flat(8))
    world.client.boot(vcpu(name="vm"))
    world.power_off("a")
    world.client.host_fence("a")
    world.client.instance_release("vm")
    archive_after(world, 30)
    assert rows(world) == [1, 1, 1, 0]
    world.admin.host_unfence("a")
    world.restart_agent("a")
    world.run(2)
    archive_after(world, 8)
    assert rows(world) == [0, 0, 0, 1]


def test_the_archive_goes_in_bounded_batches(make_world, monkeypatch):
    monkeypatch.setattr(archive, "BATCH", 4)
    world = make_world()
    world.client.boot_many([vcpu()] * 6)
    world.ms += 8 * DAY
    assert archive.archive_some(world.ledger, world.timing)
    assert rows(world) == [2, 0, 0, 4]

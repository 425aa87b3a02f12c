"""Drift that an operator's own SQL could cause."""

import pytest

from tests.world import flat, vcpu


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
    assert "reserver audit --fix" in {each.help for each in world.admin.audit().findings}
    assert {each.fixed for each in world.admin.audit(fix=True).findings} == {True}
    assert world.settled()
    assert world.client.capacity(vcpu()).count == 1


@pytest.mark.parametrize("table", ["instances", "claims", "hosts", "instance_groups"])
def test_a_missing_row_is_found_and_no_guest_is_touched(make_world, table):
    world = make_world(flat(4))
    world.client.boot(vcpu(group={"name": "g", "policy": "affinity"}))
    with world.sql() as ledger:
        ledger.execute(f"DELETE FROM {table}")
    assert ("orphan", False) in {(f.kind, f.fixed) for f in world.admin.audit(fix=True).findings}
    assert world.guests("a") == ["running"]


@pytest.mark.parametrize("table", ["instances", "claims"])
@pytest.mark.parametrize("verb", ["confirm", "commit"])
def test_a_mend_does_not_free_the_room_of_an_orphan(make_world, table, verb):
    world = make_world(flat(4, 4))
    rule = {"name": "g", "policy": "anti-affinity"}
    getattr(world.client, verb)(world.client.reserve(vcpu(3, host="a", group=rule)).id)
    with world.sql() as ledger:
        ledger.execute(f"DELETE FROM {table}")
    world.admin.audit(fix=True)
    assert world.admin.host_show("a").used["VCPU"] == 3
    assert world.client.boot(vcpu(host="a", group=rule)).state == "reverted"


@pytest.mark.parametrize("damage", ["DELETE FROM counters", "UPDATE counters SET ceiling = 0"])
def test_a_host_whose_ceiling_has_drifted_is_passed_over_by_name(make_world, damage):
    world = make_world(flat(8, 4))
    with world.sql() as ledger:
        ledger.execute(f"{damage} WHERE scope = 'host:a'")
    assert world.client.boot(vcpu()).instances[0].host == "b"
    assert "reserver audit --fix" in world.client.boot(vcpu(host="a")).reason
    world.admin.audit(fix=True)
    assert world.client.boot(vcpu(host="a")).state == "committed"


def test_audit_finds_nothing_at_any_step_of_work_in_flight(make_world):
    world = make_world(flat(8, 8))
    seen = []
    world.after_write = lambda *_: seen.append(world.admin.audit().findings)
    world.client.boot(vcpu(count=2, host="a", group={"name": "g", "policy": "affinity"}))
    world.client.evacuate("a")
    assert len(seen) > 12
    assert set(seen) == {()}

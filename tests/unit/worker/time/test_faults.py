"""Bookings, evictions and the queue, while hosts change and writes fail."""

import pytest

from reserver.errors import NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model.storage.records import BookingRecord
from reserver.worker.housekeeping import archive
from tests.unit.worker.time.clock import HOUR, history, states
from tests.world import World, flat, pool, vcpu, vm

HOST = {"name": "a", "inventory": {"VCPU": 2, "DISK_GB": 10}}
SHARING = HOST | {"aggregates": ["shared"]}


def evict_one(world):
    world.client.boot(vm(4, name="old", lifetime=4))
    world.until(lambda: states(world) == {"old": "evicted"})
    world.run(1)


def test_a_kept_disk_is_counted_wherever_its_host_has_its_disks():
    with World([HOST]) as world:
        evict_one(world)
        world.admin.fleet_import({"hosts": [SHARING], "pools": [pool(20)]})
        assert world.admin.host_show("nfs").used == {"DISK_GB": 4}
        world.admin.fleet_import({"hosts": [HOST]})
        assert not world.admin.host_show("nfs").used.get("DISK_GB")
        world.client.instance_start("old")
        assert (states(world), world.used("DISK_GB")["a"]) == ({"old": "running"}, 4)
        world.settled()


def test_an_import_may_not_take_away_the_place_of_a_kept_disk():
    with World([HOST]) as world:
        evict_one(world)
        with pytest.raises(Refused, match=r"'old' .* keeps a disk on 'a'"):
            world.admin.fleet_import({"hosts": flat(2)})


def test_a_slot_follows_its_host_into_a_pool_at_once():
    with World([HOST]) as world:
        world.client.booking_create("class", vm(6), start="+5h", duration=HOUR)
        world.admin.fleet_import({"hosts": [SHARING], "pools": [pool(10)]})
        world.run(3)
        assert world.client.booking_show("class").state == "upcoming"
        assert world.client.boot(vm(6)).state == "reverted"


def test_a_slot_leaves_a_host_that_two_agents_ask_for():
    with World(flat(1, 1)) as world:
        (first,) = world.client.booking_create("class", vcpu(), start="+5h", duration=HOUR).hosts
        conflict = "UPDATE hosts SET conflict_until = ?, rev = rev + 1 WHERE id = ?"
        world.store.sql.execute(conflict, (world.ms + 60_000, first))
        world.run(5)
        assert first not in world.client.booking_show("class").hosts


def test_a_booking_that_is_archived_during_a_call_is_not_found():
    with World(flat(1), archive_after=1) as world:
        world.client.booking_create("class", vcpu(), start="now", duration=1)
        (booking,) = world.ledger.read(Reader.windows, BookingRecord)
        world.run(5)
        archive.archive_some(world.ledger, world.timeouts)
        with pytest.raises(NotFound):
            world.workers[0].operations.bookings.cancel(booking.id, "someone", 0)


def test_the_head_gets_its_earmark_although_the_first_write_of_it_fails():
    with World(flat(2), starve_after=3) as world:
        world.client.boot(vcpu())
        world.client.boot(vcpu(2, name="whole", queue_for=HOUR), wait=False)
        world.run(1)
        worker = world.workers[0]
        worker.before_write = lambda _: setattr(worker, "cut_off", True)
        world.until(lambda: worker.cut_off)
        worker.before_write, worker.cut_off = None, False
        world.run(3)
        assert "earmarked a" in history(world, "whole")


def test_a_host_that_is_renamed_as_its_last_guest_migrates_keeps_its_agent():
    with World(flat(1, 1)) as world:
        world.client.boot(vcpu(name="vm", host="a"))
        world.client.instance_move("vm", live=True, wait=False)
        world.until(lambda: world.guests("b") == ["running"])
        world.admin.host_rename("a", "x")
        world.admin.host_rename("x", "a")
        world.restart_agent("a")
        assert not world.agents["a"].refused
        world.run(60)
        world.settled()


def test_an_evicted_instance_does_not_rejoin_an_affinity_group_that_is_moving():
    group = {"name": "g", "policy": "affinity"}
    with World(flat(2, 2)) as world:
        world.client.boot(vcpu(name="stays", group=group, host="a"))
        world.client.boot(vcpu(name="ends", group=group, lifetime=2))
        world.run(3)
        world.client.evacuate("a", hold=True)
        with pytest.raises(Refused, match="more than one host"):
            world.client.instance_start("ends")


def test_a_move_stays_counted_in_flight_while_its_instance_is_being_evicted():
    with World(flat(1, 1)) as world:
        world.client.boot(vcpu(name="vm", host="a", lifetime=4))
        world.deaf.add("b")
        world.client.instance_move("vm", wait=False)
        world.until(lambda: "being evicted" in history(world, "vm"))
        counted = "SELECT scope FROM counters WHERE scope LIKE 'moves:%' AND used = 1"
        assert sorted(world.store.sql.execute(counted)) == [("moves:a",), ("moves:b",)]


def test_a_free_slot_keeps_its_affinity_group_in_place_unless_the_host_is_evacuated():
    group = {"name": "g", "policy": "affinity"}
    with World(flat(4, 4)) as world:
        world.client.boot(vcpu(name="first", group=group, host="a"))
        world.client.booking_create("class", vcpu(group=group), start="now", duration=HOUR)
        assert world.client.instance_move("first").failed
        assert world.client.evacuate("a").moved
        world.admin.host_enable("a")
        assert "will follow" in world.client.boot({"booking": "class"}).reason
        world.run(61)
        world.client.boot({"booking": "class"})
        assert world.used() == {"a": 0, "b": 2}


def test_a_booking_is_degraded_if_a_foreign_guest_overfills_another_node_of_its_host():
    nodes = [{"name": name, "inventory": {"VCPU": 2}} for name in ("n0", "n1")]
    with World([{"name": "a", "children": nodes}]) as world:
        world.client.boot(vcpu(2))
        world.client.boot(vcpu(2, name="gone"))
        world.hypervisor.add_foreign("a", "foreign", {"VCPU": 1})
        world.run(30)
        (used,) = world.admin.instance_list(project="(foreign)")
        pair = world.admin.instance_list(project="default")
        world.client.instance_release(
            next(i.id for i in pair if i.allocations.keys() != used.allocations.keys())
        )
        world.client.booking_create("class", vcpu(2), start="now", duration=HOUR)
        world.run(61)
        assert world.client.booking_show("class").state == "degraded"


def test_audit_lets_a_booking_use_the_quota_of_an_instance_whose_time_is_up():
    with World(flat(1, 1), workers=0) as world:
        world.add_worker(sweep_every=None)
        world.admin.quota_set("default", {"VCPU": 1})
        world.client.boot(vcpu(lifetime=10, host="a"))
        world.client.booking_create("class", vcpu(host="b"), start="+11s", duration=HOUR)
        world.run(12)
        assert world.client.boot({"booking": "class"}).state == "committed"
        assert "over-ceiling" not in [each.kind for each in world.findings()]

"""Bookings, and the boots into their slots."""

import pytest

from reserver.errors import BadInput, NotFound, Refused
from reserver.model import ids
from reserver.model.specs.request import parse_request
from reserver.model.specs.window import Window
from tests.unit.worker.time.clock import HOUR, at, history, seconds_until, states
from tests.world import World, flat, vcpu, vm


def book(world, name, request, start, hours=1):
    return world.client.booking_create(name, request, start=start, duration=hours * HOUR)


def test_a_booked_host_serves_other_work_until_then():
    with World(flat(4)) as world:
        assert book(world, "class", vcpu(2, count=2), "+2h").state == "upcoming"
        refused = world.client.boot(vcpu())
        assert "booked or earmarked" in refused.reason
        assert world.client.boot(vcpu(lifetime=2 * HOUR)).state == "reverted"
        assert world.client.boot(vcpu(name="short", lifetime=HOUR)).state == "committed"
        assert world.client.boot(vcpu(3, name="spot", preemptible=True)).state == "committed"
        with pytest.raises(Refused, match="booked or earmarked"):
            world.client.instance_extend("short", 3 * HOUR)
        assert "open at" in world.client.boot({"booking": "class"}).reason
        world.skip(2 * HOUR - 65)
        assert states(world)["spot"] == "running"
        world.run(10)
        assert "the booking 'class'" in history(world, "spot")
        assert world.client.boot(vcpu(preemptible=True)).state == "reverted"
        world.run(60)
        assert world.client.boot({"booking": "class", "count": 2}).state == "committed"
        assert not world.findings()


def test_slots_are_taken_one_at_a_time_need_no_quota_and_end_with_the_booking():
    with World(flat(4, 4)) as world:
        world.admin.quota_set("default", {"VCPU": 4})
        booking = book(world, "class", vcpu(2, count=2), "now")
        assert world.client.boot(vcpu()).cause == "quota"
        (first,) = world.client.boot({"booking": "class", "name": "one"}).instances
        assert (first.ends_at, first.booking) == (booking.end, "class")
        assert world.client.boot(vcpu(1, booking="class", name="two")).state == "committed"
        assert "0 of its 2 slots" in world.client.boot({"booking": "class"}).reason
        with pytest.raises(BadInput, match="3 is too much"):
            world.client.boot(vcpu(3, booking="class"))
        world.client.instance_release("two")
        assert world.client.booking_show("class").used == 1
        assert world.client.boot({"booking": "class", "name": "three"}).state == "committed"
        world.skip(HOUR + 1)
        assert states(world) == {"one": "evicted", "three": "evicted"}
        assert world.client.booking_show("class").state == "ended"
        assert world.client.boot(vcpu(4)).state == "committed"
        assert not world.findings()


def test_a_refusal_names_the_first_window_that_fits_and_earliest_takes_it():
    with World(flat(2, 2)) as world:
        world.client.boot(vcpu(2, lifetime=2 * HOUR))
        book(world, "first", vcpu(2), at(world, 2.5 * HOUR))
        last = book(world, "second", vcpu(2), at(world, 4 * HOUR))
        refused = book(world, "both", vcpu(2, count=2), "+1h")
        assert (refused.state, refused.reason.endswith(f"from {last.end}.")) == ("refused", True)
        assert book(world, "both", vcpu(2, count=2), "earliest").start == last.end
        assert "No later window" in book(world, "never", vcpu(3), "earliest").reason


def test_two_bookings_of_a_whole_host_follow_each_other_and_never_share_it():
    whole = {"resources": {"VCPU": 2, "DISK_GB": 10}, "at_end": "release"}
    with World([{"name": "a", "inventory": whole["resources"]}], service_down_time=600) as world:
        first = book(world, "first", whole, "now")
        assert book(world, "second", whole, first.end).state == "upcoming"
        assert world.client.boot({"booking": "first", "name": "one"}).state == "committed"
        world.client.boot({"booking": "second", "name": "two", "queue_for": 2 * HOUR}, wait=False)
        world.run(10)
        assert world.admin.show("two").waiting.expected_at == first.end
        world.skip(HOUR - 100)
        world.deaf.add("a")
        world.mute.add("a")
        world.run(120)
        assert world.guests("a") == ["running"]
        assert not world.admin.show("two").claims
        assert world.admin.booking_show("second").state == "active"
        world.deaf.clear()
        world.mute.clear()
        world.until(lambda: len(world.guests("a")) > 1 or states(world) == {"two": "running"})
        assert world.guests("a") == ["running"]


def test_a_booking_that_keeps_its_disks_holds_them_for_ever():
    with World([{"name": "a", "inventory": {"VCPU": 2, "DISK_GB": 10}}]) as world:
        first = book(world, "first", vm(10), "+1h")
        assert book(world, "second", vm(10), first.end).state == "refused"
        assert world.client.boot(vm(1, lifetime=60)).state == "reverted"
        assert world.client.boot(vm(1, lifetime=60, at_end="release")).state == "committed"


def test_a_booking_whose_host_is_lost_is_placed_again_or_shows_as_degraded():
    with World(flat(2, 2)) as world:
        (host,) = book(world, "job", vcpu(2), "+5h").hosts
        world.power_off(host)
        world.run(70)
        (other,) = world.client.booking_show("job").hosts
        assert other != host
        world.admin.host_fence(other)
        world.run(5)
        degraded = world.client.booking_show("job")
        assert (degraded.state, f"{other} is fenced" in degraded.reason) == ("degraded", True)
        assert [each.kind for each in world.findings()] == ["degraded"]
        world.restart_agent(host)
        world.run(15)
        assert world.client.booking_show("job").state == "upcoming"


def test_a_host_that_is_late_to_free_the_room_loses_the_slot():
    with World(flat(2)) as world:
        world.client.boot(vcpu(2, preemptible=True))
        book(world, "job", vcpu(2), "+10m")
        world.deaf.add("a")
        world.skip(670)
        assert "has not freed the room" in world.client.booking_show("job").reason
        world.add_hosts([{"name": "b", "inventory": {"VCPU": 2}}])
        world.run(15)
        assert world.client.boot({"booking": "job"}).instances[0].host == "b"


def test_an_instance_follows_its_slot_to_another_host():
    with World(flat(2, 2)) as world:
        (host,) = book(world, "job", vcpu(2), "now").hosts
        world.client.boot({"booking": "job", "name": "guest"})
        world.power_off(host)
        world.admin.host_fence(host)
        world.run(5)
        assert not world.client.evacuate(host).failed
        assert world.client.instance_show("guest").host != host
        assert not world.findings()


def test_an_extension_takes_its_instances_along_and_a_cancel_evicts_them():
    with World(flat(2)) as world:
        book(world, "job", vcpu(count=2), "now")
        world.client.boot({"booking": "job", "name": "long"})
        short = world.client.boot({"booking": "job", "name": "short", "lifetime": 1.5 * HOUR})
        book(world, "next", vcpu(), "+3h")
        with pytest.raises(Refused, match="cannot extend the booking 'job'"):
            world.client.booking_extend("job", end="+4h")
        with pytest.raises(BadInput, match="extend the booking first"):
            world.client.instance_extend("long", 2 * HOUR)
        extended = world.client.booking_extend("job", end="+2h")
        assert world.client.instance_show("long").ends_at == extended.end
        own_end = world.client.show(short.id).instances[0].ends_at
        assert seconds_until(world, own_end) == pytest.approx(1.5 * HOUR, abs=1)
        assert world.client.booking_cancel("job").state == "cancelled"
        assert states(world) == {"long": "evicted", "short": "evicted"}
        assert "'job' was cancelled" in history(world, "long")
        assert not world.findings()


def test_an_empty_booking_moves_to_be_extended():
    with World(flat(1, 1)) as world:
        (host,) = book(world, "job", vcpu(), "+1h").hosts
        book(world, "next", vcpu(host=host), "+3h")
        assert world.client.booking_extend("job", end="+5h").hosts != (host,)


def test_an_evicted_instance_keeps_its_slot_and_starts_in_it():
    with World([{"name": "a", "inventory": {"VCPU": 1, "DISK_GB": 10}}]) as world:
        book(world, "job", vm(10), "now")
        world.client.boot({"booking": "job", "name": "guest", "lifetime": 100})
        world.run(101)
        assert world.client.booking_show("job").used == 1
        assert world.client.instance_start("guest").state == "running"
        assert not world.findings()


@pytest.mark.parametrize("policy", ["anti-affinity", "affinity"])
def test_slots_hold_their_places_in_a_group(policy):
    group = {"name": "g", "policy": policy}
    with World(flat(4, 4, 4)) as world:
        booked = book(world, "pair", vcpu(count=2, group=group), "+10m").hosts
        (other,) = world.client.boot(vcpu(group=group)).instances
        assert (len(booked), other.host in booked) == (
            (1, True) if policy == "affinity" else (2, False)
        )
        world.skip(600)
        assert world.client.boot({"booking": "pair", "count": 2}).state == "committed"
        assert not world.findings()


def test_a_booking_follows_a_renamed_host():
    with World(flat(2)) as world:
        book(world, "job", vcpu(2), "+1h")
        world.client.boot(vcpu(lifetime=600))
        world.client.maintenance_create("work", "a", start="+5h", duration=HOUR)
        world.admin.host_rename("a", "z")
        assert world.client.booking_show("job").hosts == ("z",)
        assert world.client.maintenance_list()[0].hosts == ("z",)
        assert not world.findings()


def test_the_ledger_refuses_a_boot_that_was_chosen_before_the_booking():
    with World(flat(2), workers=2) as world:
        first, second = world.workers

        def book_first(_):
            first.before_write, first.paused = None, True
            second.client.booking_create("job", vcpu(2), start="+1h", duration=HOUR)
            first.paused = False

        first.before_write = book_first
        assert first.client.boot(vcpu()).state == "reverted"
        assert world.admin.booking_show("job").state == "upcoming"


def test_a_name_is_free_again_once_its_booking_is_over():
    with World(flat(2)) as world:
        first = book(world, "job", vcpu(), start := at(world, HOUR))
        assert book(world, "job", vcpu(), start) == first
        with pytest.raises(BadInput, match="already has a booking"):
            book(world, "job", vcpu(2), start)
        assert book(world, "job", vcpu(project="other"), start).state == "upcoming"
        world.client.booking_cancel("job")
        assert book(world, "job", vcpu(), "+2h").state == "upcoming"
        with pytest.raises(NotFound):
            world.client.booking_show("nothing")


def test_the_audit_mends_intervals_that_have_gone():
    with World(flat(2)) as world:
        book(world, "job", vcpu(), "+1h")
        world.client.boot(vcpu(lifetime=600))
        world.store.sql.execute("DELETE FROM intervals")
        assert [each.kind for each in world.findings()] == ["interval-drift"] * 2
        assert all(each.fixed for each in world.admin.audit(fix=True).findings)
        assert world.client.boot(vcpu()).state == "committed"
        assert world.client.boot(vcpu()).state == "reverted"


def test_bookings_that_arrive_together_are_judged_as_if_one_came_after_another():
    with World(flat(2)) as world:
        spec, worker, futures = parse_request(vcpu(2)), world.workers[0], []
        for name, hour in (("a", 1), ("b", 2), ("c", 2), ("a", 3), ("d", None)):
            window = Window(
                hour and world.ms + hour * 3600_000, None, 2 * 3600_000 if not hour else 3600_000
            )
            arguments = ids.new(), name, spec, window
            futures.append(worker.begin(lambda ops, a=arguments: ops.new_bookings.create(*a)))
        world.run(1)
        assert isinstance(futures.pop(3).exception(), BadInput)
        a, b, c, d = (each.result() for each in futures)
        assert [each.state for each in (a, b, c)] == ["upcoming", "upcoming", "refused"]
        assert d.starts_at == b.ends_at


def test_the_messages_name_a_quota_and_a_lifetime_that_is_cut_short():
    with World(flat(4)) as world:
        book(world, "job", vcpu(2), "now")
        assert (
            "cuts its lifetime short"
            in world.client.boot({"booking": "job", "lifetime": 2 * HOUR}).warnings[0]
        )
        world.admin.quota_set(limits={"VCPU": 1}, default=True)
        with pytest.raises(Refused, match=r"2 VCPU .* its quota is 1"):
            world.client.booking_extend("job", end="+3h")

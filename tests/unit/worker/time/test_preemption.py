"""Who yields room to whom."""

import pytest

from reserver.client import Client
from reserver.errors import Forbidden
from tests.unit.worker.time.clock import HOUR, history, states
from tests.world import World, flat, pool, vcpu, vm


def spot(amount, name, **fields):
    return vcpu(amount, name=name, preemptible=True, **fields)


def evicted(world):
    return sorted(name for name, state in states(world).items() if state == "evicted")


def test_the_victim_names_the_request_that_took_its_place():
    with World(flat(2)) as world:
        world.client.boot(spot(2, "spot"))
        assert "evicting 1 pre-emptible" in world.client.explain(vcpu(2)).reason
        assert "2 would fit by evicting" in world.client.capacity(vcpu(1)).reason
        urgent = world.client.boot(vcpu(2, name="urgent"))
        assert states(world) == {"spot": "evicted", "urgent": "running"}
        assert f"reservation {urgent.id} took its place" in history(world, "spot")
        assert "instance stop" not in history(world, "spot")
        assert not world.findings()


def test_the_least_important_go_and_of_those_the_fewest():
    with World(flat(4, 4, 4)) as world:
        world.client.boot(spot(4, "important", priority=5, host="a"))
        world.client.boot(spot(1, "small", count=4, host="b"))
        world.client.boot(spot(1, "one", host="c"))
        world.client.boot(spot(3, "three", host="c"))
        world.client.boot(vcpu(3))
        assert evicted(world) == ["three"]


def test_nothing_is_evicted_unless_the_whole_gang_then_fits():
    with World(flat(2, 2)) as world:
        world.client.boot(spot(2, "spot", host="a"))
        world.client.boot(vcpu(1, host="b"))
        assert world.client.boot(vcpu(2, count=2)).state == "reverted"
        assert evicted(world) == []


@pytest.mark.parametrize(("priority", "evicts"), [(-1, False), (0, False), (1, True)])
def test_preemptible_work_evicts_only_lower_priorities(priority, evicts):
    with World(flat(1)) as world:
        world.client.boot(spot(1, "first"))
        second = world.client.boot(spot(1, "second", priority=priority))
        assert (second.state == "committed", bool(evicted(world))) == (evicts, evicts)


def test_the_room_goes_to_the_request_that_evicted():
    with World(flat(3), workers=2) as world:
        world.client.boot(spot(2, "spot"))
        world.deaf.add("a")
        urgent = world.client.boot(vcpu(3, name="urgent"), wait=False)
        world.run(1)
        assert "guests to leave" in world.admin.show(urgent.id).waiting.waits_for
        for request in (vcpu(1), spot(1, "late")):
            assert world.workers[1].client.boot(request).state == "reverted"
        world.workers[0].kill()
        world.deaf.clear()
        world.until(lambda: states(world).get("urgent") == "running")
        assert not world.findings()


def test_a_release_that_is_under_way_spares_the_victim():
    with World(flat(1, 1)) as world:
        world.client.boot(spot(1, "spot", host="a"))
        world.client.boot(vcpu(name="old", host="b"))
        world.deaf.add("b")
        world.client.instance_release("old", wait=False)
        world.client.boot(vcpu(name="new"), wait=False)
        world.run(5)
        world.deaf.clear()
        world.until(lambda: states(world).get("new") == "running")
        assert evicted(world) == []


def test_an_earmark_ends_with_its_reservation():
    with World(flat(2, 2)) as world:
        world.client.boot(spot(1, "spot", host="a"))
        world.deaf.add("a")
        urgent = world.client.boot(vcpu(2, host="a"), wait=False)
        world.run(1)
        assert not world.client.explain(vcpu(1, host="a")).fits
        world.client.cancel(urgent.id)
        assert world.client.explain(vcpu(1, host="a")).fits


def test_a_kept_disk_is_no_reason_to_evict():
    with World([{"name": "a", "inventory": {"VCPU": 2, "DISK_GB": 100}}]) as world:
        world.client.boot(vm(60, name="keeps", preemptible=True))
        assert world.client.boot(vm(60)).state == "reverted"
        world.client.boot(vm(40, name="releases", preemptible=True, at_end="release"))
        assert world.client.boot(vm(40, name="new")).state == "committed"
        assert states(world) == {"keeps": "running", "new": "running"}


def test_a_resize_and_a_restart_evict_too():
    with World(flat(3)) as world:
        world.client.boot(vcpu(1, name="timed", lifetime=100))
        world.run(101)
        world.client.boot(vcpu(1, name="grows"))
        world.client.boot(spot(1, "spot", count=2))
        assert world.client.instance_resize("grows", {"VCPU": 2}).state == "committed"
        assert len(evicted(world)) == 2
        assert world.client.instance_start("timed").state == "running"
        assert evicted(world) == ["spot-1", "spot-2"]


def test_two_queued_requests_that_could_evict_each_other_do_not_loop():
    with World(flat(1, 1), starve_after=30) as world:
        for project in "xy":
            world.client.boot(spot(1, f"{project}-old", project=project))
        for name in ("x", "y", "x2", "y2"):
            request = spot(1, name, project=name[0], priority=1, queue_for=HOUR)
            world.client.boot(request, wait=False)
        world.skip(600)
        stops = [each for each in world.sent if each.state == "stopped"]
        assert (len(stops), len(evicted(world))) == (2, 2)
        assert (states(world)["x"], states(world)["y"]) == ("running", "running")


def test_a_priority_above_zero_needs_its_rule():
    with World(flat(2)) as world:
        member = Client(world.workers[0], {"project_id": "p", "roles": ["member"]})
        with pytest.raises(Forbidden, match="priority"):
            member.boot(vcpu(priority=1))
        with pytest.raises(Forbidden, match="priority"):
            member.boot_many([vcpu(), vcpu(priority=1)])
        assert member.boot(vcpu(priority=-1)).state == "committed"


def test_a_disk_that_is_leaving_a_pool_spares_the_victim():
    hosts = flat(4, 4, aggregates=["shared"])
    with World(hosts) as world:
        world.admin.fleet_import({"hosts": hosts, "pools": [pool(20)]})
        world.client.boot(vm(10, name="spot", host="a", preemptible=True, at_end="release"))
        world.client.boot(vm(10, name="old", host="b"))
        world.deaf.add("b")
        world.client.instance_release("old", wait=False)
        world.client.boot(vm(10, name="new", host="a"), wait=False)
        world.run(2)
        world.deaf.clear()
        world.until(lambda: states(world).get("new") == "running")
        assert states(world)["spot"] == "running"

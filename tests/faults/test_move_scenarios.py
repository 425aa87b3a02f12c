"""Faults that other schedulers' users met with moves and dead hosts, and the right outcomes."""

import pytest

from reserver.errors import Refused
from tests.world import flat, vcpu


def begin_move(world, name, until):
    (id,) = world.client.instance_move(name, wait=False).reservations
    world.until(lambda: world.admin.show(id).state == until)
    return id


def test_an_instance_released_while_its_move_confirms_does_not_come_back(make_world):
    world = make_world(flat(8, 4))
    world.client.boot(vcpu(2, name="vm"))
    id = begin_move(world, "vm", until="confirming")
    world.mute.add("b")
    world.client.instance_release("vm")
    world.run(20)
    assert world.admin.show(id).state == "reverted"
    world.mute.clear()
    world.run(60)
    assert world.admin.instance_show("vm").state == "released"
    assert (world.used(), world.hypervisor.disks()) == ({"a": 0, "b": 0}, set())
    assert world.settled()


def test_a_resize_in_place_holds_the_larger_size_and_not_the_sum(make_world):
    world = make_world(flat(8))
    world.admin.quota_set("default", {"VCPU": 8})
    world.client.boot(vcpu(6, name="vm"))
    for size in (8, 4):
        resized = world.client.instance_resize("vm", {"VCPU": size})
        assert (resized.state, resized.instances[0].allocations) == (
            "committed",
            {"a": {"VCPU": size}},
        )
        assert world.used() == {"a": size}
        assert world.admin.quota_show().used["VCPU"] == size

    before = len(world.admin.list())
    (failed,) = world.client.instance_move("vm", host="a").failed
    assert "is where it runs now" in failed.reason
    assert (world.used(), len(world.admin.list())) == ({"a": 4}, before)
    assert world.settled()


@pytest.mark.parametrize(("verb", "state"), [("prepare", "reverted"), ("start", "committed")])
def test_a_destination_that_fails_after_the_stop_returns_the_instance(make_world, verb, state):
    world = make_world(flat(8, 4))
    disk = world.client.boot(vcpu(2, name="vm")).claims[0].id
    world.hypervisor.broken.add(("b", verb))
    moves = world.client.instance_move("vm")
    assert f"{verb} is broken" in moves.failed[0].reason
    assert (moves.moved, world.admin.list()[-1].state) == ((), state)
    assert "stopped" in [each.state for each in world.sent]
    assert (world.used(), world.hypervisor.disks()) == ({"a": 2, "b": 0}, {disk})
    assert world.admin.instance_show("vm").state == "running"
    assert world.settled()


def test_a_dead_host_is_fenced_evacuated_deleted_and_its_name_reused(make_world):
    world = make_world(flat(8, 4))
    world.client.boot(vcpu(name="vm", host="a", count=2))
    world.power_off("a")
    world.run(70)
    with pytest.raises(Refused, match=r"'vm-\d'.*'vm-\d'"):
        world.admin.host_delete("a")
    refused = world.client.evacuate("a")
    assert ["reserver host fence a" in each.reason for each in refused.failed] == [True, True]

    world.client.host_fence("a")
    assert [each.to for each in world.client.evacuate("a").moved] == ["b", "b"]
    world.admin.host_delete("a")
    assert world.used() == {"b": 2}
    assert world.settled()

    world.hypervisor.wipe("a")
    del world.journals["a"]
    world.add_hosts(flat(4))
    assert world.admin.host_show("a").status == "up"
    assert world.client.boot(vcpu(4)).instances[0].host == "a"
    world.run(30)
    assert world.settled()


def test_a_fenced_host_that_returns_removes_what_was_moved_and_keeps_the_rest(make_world):
    world = make_world(flat(8, 4))
    world.client.boot(vcpu(name="vm", host="a", count=4))
    world.power_off("a")
    world.client.host_fence("a")
    assert len(world.client.instance_move(["vm-1", "vm-2"]).moved) == 2

    world.restart_agent("a")
    assert world.guests("a") == ["stopped", "stopped"]
    world.run(60)
    assert world.guests("a") == ["stopped", "stopped"]

    world.admin.host_unfence("a")
    world.run(15)
    assert [each.host for each in world.admin.instance_list()] == ["b", "b", "a", "a"]
    assert len(world.hypervisor.disks()) == 4
    assert world.settled()

"""A restored ledger and a rebooted host, each with the right outcome."""

import pytest

from tests.world import flat, vcpu


def findings(world):
    return sorted((each.kind, each.subject.split()[0]) for each in world.admin.audit().findings)


def test_a_restored_ledger_touches_no_running_guest_and_audit_lists_each(make_world):
    world = make_world(flat(4))
    world.client.boot(vcpu(name="known"))
    world.client.reserve(vcpu(key="held", ttl=60))
    world.client.reserve(vcpu(key="forgotten", ttl=60))
    backup = world.back_up()
    world.client.commit("held")
    world.client.cancel("forgotten")
    world.client.boot(vcpu(2, name="unknown"))
    world.run(600)

    world.mute.add("a")
    world.restore(backup)
    world.run(100)
    assert [each.state for each in world.admin.list()] == ["committed", "reserved", "reserved"]
    assert len(world.admin.list(stuck=True)) == 3

    world.mute.clear()
    world.run(100)
    assert world.guests("a") == ["running"] * 3
    assert findings(world) == [("disputed", "held"), ("unknown-guest", "a")]
    assert world.admin.show("forgotten").cause == "expired"
    assert "the agent on" in world.client.boot(vcpu()).reason

    assert world.client.retry("held").waiting.help.startswith("reserver commit")
    assert world.client.commit("held").instances[0].state == "running"
    assert world.guests("a") == ["running"] * 3
    assert findings(world) == [("unknown-guest", "a")]


def test_a_restored_ledger_starts_no_second_copy_of_a_guest_that_has_moved(make_world):
    world = make_world(flat(8, 4))
    world.client.boot(vcpu(name="vm"))
    backup = world.back_up()
    world.client.instance_move("vm")
    world.restore(backup)
    world.run(100)
    assert (world.guests("a"), world.guests("b")) == ([], ["running"])
    assert findings(world) == [("disputed", "vm"), ("unknown-guest", "b")]

    world.client.instance_release("vm")
    assert world.used() == {"a": 0, "b": 0}
    assert len(world.hypervisor.disks()) == 1


def test_a_fence_ends_the_doubt_about_a_host_that_never_reports(make_world):
    world = make_world(flat(4))
    world.client.confirm(world.client.reserve(vcpu(key="held", ttl=60)).id)
    world.power_off("a")
    world.restore(world.back_up())
    world.run(100)
    assert findings(world) == [("unreported", "a")]
    world.client.host_fence("a")
    world.run(10)
    assert world.admin.show("held").cause == "expired"
    assert world.settled()


@pytest.mark.parametrize("lose_journal", [False, True])
def test_a_guest_runs_once_though_its_host_reboots_before_and_after_the_commit(
    make_world, lose_journal
):
    world = make_world(flat(4))
    hold = world.client.confirm(world.client.reserve(vcpu()).id)
    world.power_off("a")
    world.restart_agent("a", lose_journal)
    assert world.client.commit(hold.id).instances[0].state == "running"

    world.power_off("a")
    world.restart_agent("a", lose_journal)
    world.run(3)
    assert world.guests("a") == ["running"]
    assert "as after a reboot of its host" in world.admin.show(hold.id).history[-2].detail
    assert world.settled()


def test_a_guest_that_cannot_start_after_a_reboot_keeps_its_room_and_is_tried_again(make_world):
    world = make_world(flat(4))
    world.client.boot(vcpu(name="vm"))
    world.power_off("a")
    world.hypervisor.broken.add(("a", "start"))
    world.restart_agent("a")
    world.run(5)
    assert (world.admin.instance_show("vm").state, world.used()) == ("starting", {"a": 1})
    assert [each.kind for each in world.findings()] == ["guest-differs"]
    assert world.admin.list(stuck=True)[0].waiting.last_error == "a: start is broken"
    world.hypervisor.broken.clear()
    world.run(15)
    assert world.guests("a") == ["running"]
    assert world.settled()

"""After a restore, a host that has not reported may have any guest. Nothing starts that twice."""

import pytest

from reserver.errors import Refused
from tests.faults.test_recovery_scenarios import findings
from tests.faults.test_restore import move_after_a_backup, running, watch
from tests.world import flat, vcpu


def evacuate_to_a_host_whose_agent_then_stops(world):
    world.power_off("a")
    world.client.host_fence("a")
    world.client.evacuate("a")
    world.off.add("b")


def restored_hold_with_b_unreported(make_world):
    world = make_world(flat(4, 4))
    world.client.reserve(vcpu(key="held", host="a", ttl=60))
    world.off.add("b")
    world.restore(world.back_up())
    return world


def test_a_fence_that_is_lifted_again_starts_nothing(make_world):
    world = make_world(flat(8, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    backup = world.back_up()
    evacuate_to_a_host_whose_agent_then_stops(world)
    world.restore(backup)
    world.client.host_fence("a")
    world.restart_agent("a")
    world.client.host_unfence("a")
    world.run(60)
    assert running(world) == ["b"]


def test_a_hold_whose_guest_is_stopped_is_not_committed(make_world):
    world = make_world(flat(8, 4))
    world.client.confirm(world.client.reserve(vcpu(key="held", host="a", ttl=600)).id)
    backup = world.back_up()
    world.client.commit("held")
    evacuate_to_a_host_whose_agent_then_stops(world)
    world.restore(backup)
    world.restart_agent("a")
    world.run(20)
    with pytest.raises(Refused, match=r"since the restore \(b\)"):
        world.client.commit("held")
    assert world.client.cancel("held").cause == "cancelled"
    assert (running(world), len(world.hypervisor.disks())) == (["b"], 1)


@pytest.mark.parametrize("confirmed", [False, True])
def test_a_hold_is_not_committed_before_its_own_host_reports(make_world, confirmed):
    world = make_world(flat(8, 4))
    world.client.reserve(vcpu(key="held", host="a", ttl=600))
    if confirmed:
        world.client.confirm("held")
    backup = world.back_up()
    world.client.instance_move(world.client.commit("held").instances[0].id)
    world.off.add("b")
    world.restore(backup)
    with pytest.raises(Refused, match="since the restore"):
        world.client.commit("held")
    world.run(20)
    assert running(world) == ["b"]


@pytest.mark.parametrize("held", [False, True])
def test_a_move_does_not_go_on_when_its_source_is_fenced(make_world, held):
    world = make_world(flat(8, 6, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    world.hypervisor.broken.add(("b", "prepare"))
    backups = []
    world.workers[0].after_write = lambda _: backups.append(world.back_up())
    (move,) = world.client.evacuate("a", hold=True, ttl=600).reservations
    backups[:] = [world.back_up()]
    world.client.commit(move)
    world.hypervisor.broken.clear()
    world.power_off("a")
    world.off.add("c")
    world.restore(backups[0 if held else 1])
    world.run(20)
    world.client.host_fence("a")
    if held:
        world.client.commit(move, wait=False)
    world.run(60)
    assert running(world) == ["c"]


@pytest.mark.parametrize("silent_from", ["the restore", "its report"])
def test_a_move_that_has_ended_is_committed_without_a_word_from_its_source(make_world, silent_from):
    world = make_world(flat(4, 4))
    move, backup = move_after_a_backup(world, ttl=600)
    world.restore(backup)
    if silent_from == "its report":
        world.run(20)
    world.off.add("a")
    world.run(20)
    seen = watch(world)
    world.client.commit(move, wait=False)
    world.run(200)
    assert (seen, world.admin.show(move).state) == ([["b"]], "committed")
    world.restart_agent("a")
    world.run(20)
    assert world.settled()


def test_a_hold_with_no_guest_goes_on_once_every_host_has_reported(make_world):
    world = restored_hold_with_b_unreported(make_world)
    world.run(100)
    assert world.admin.show("held").waiting.waits_for.startswith("every host to report")
    world.client.host_fence("b")
    world.run(20)
    assert world.admin.show("held").cause == "expired"


@pytest.mark.parametrize("committed", [False, True])
def test_a_host_that_dies_after_its_report_is_to_be_fenced_again(make_world, committed):
    world = make_world(flat(4, 4))
    world.client.reserve(vcpu(key="held", host="a", ttl=60))
    backup = world.back_up()
    if committed:
        world.client.commit("held")
    world.off.add("b")
    world.restore(backup)
    world.run(20)
    world.power_off("a")
    world.client.host_fence("a")
    world.client.host_fence("b")
    world.run(100)
    assert "fence it again" in world.admin.show("held").waiting.next
    assert findings(world) == [("unreported", "held")]
    world.client.host_fence("a")
    world.run(20)
    assert world.admin.show("held").cause == "expired"


def test_audit_names_a_host_that_falls_silent_while_a_hold_waits(make_world):
    world = restored_hold_with_b_unreported(make_world)
    world.run(20)
    assert findings(world) == [("unreported", "b")]
    world.off.add("a")
    world.client.host_fence("b")
    assert "waits for a to report" in world.findings()[0].detail


def test_an_unreported_host_is_deleted_only_once_it_is_fenced(make_world):
    world = make_world(flat(4, 4))
    world.off.add("b")
    world.restore(world.back_up())
    assert "since the restore" in world.admin.host_show("b").reason
    with pytest.raises(Refused, match="fence it"):
        world.client.host_delete("b")
    world.client.host_fence("b")
    world.client.host_delete("b")
    world.run(20)
    assert world.settled()


def test_the_first_of_two_dead_hosts_is_fenced_again(make_world):
    world = make_world(flat(4, 4, 4))
    for host in "ab":
        world.client.boot(vcpu(name=f"on-{host}", host=host))
        world.power_off(host)
    world.restore(world.back_up())
    world.run(20)
    world.client.host_fence("a")
    world.client.host_fence("b")
    assert world.client.evacuate("b").failed == ()
    assert findings(world) == [("unreported", "on-a")]
    assert "fence it again" in world.client.evacuate("a").failed[0].reason
    assert "fence it again" in world.admin.show("on-a").waiting.next
    world.client.host_fence("a")
    assert world.client.evacuate("a").failed == ()
    assert running(world) == ["c", "c"]


def test_a_host_that_agreed_and_then_died_is_not_evacuated(make_world):
    world = make_world(flat(4, 4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    world.off.add("b")
    world.restore(world.back_up())
    world.run(20)
    world.power_off("a")
    world.client.host_fence("a")
    assert "since the restore (b)" in world.client.evacuate("a").failed[0].reason


@pytest.mark.parametrize("stored", ["pending", "reserved"])
def test_a_restart_in_the_backup_does_not_start_a_second_guest(make_world, stored):
    world = make_world(flat(8, 4))
    world.client.boot(vcpu(name="vm", host="a", lifetime=600))
    world.skip(700)
    id, backups = world.admin.instance_show("vm").id, []

    def back_up(changes):
        records = (each for change in changes for each in (*change.inserts, *change.updates))
        if not backups and any(
            getattr(each, "goal", None) and each.state == stored for each in records
        ):
            backups.append(world.back_up())

    world.workers[0].after_write = back_up
    world.client.instance_start(id)
    evacuate_to_a_host_whose_agent_then_stops(world)
    world.restore(backups[0])
    world.hypervisor.wipe("a")
    world.restart_agent("a")
    world.run(60)
    assert world.guests("a") == []
    world.restart_agent("b")
    world.run(60)
    assert (world.guests("a"), world.guests("b")) == ([], ["running"])
    for each in world.admin.list(unsettled=True):
        assert each.waiting.help == f"reserver cancel {each.id}"
        world.client.cancel(each.id, wait=False)
    world.run(10)
    world.client.instance_adopt(world.hypervisor.guests("b")[0].claim)
    world.run(60)
    assert (world.admin.instance_show("vm").host, running(world)) == ("b", ["b"])

"""What happened between a backup and its restore harms no guest, and has a way out."""

import pytest

from reserver.errors import Refused
from tests.faults.test_recovery_scenarios import findings
from tests.world import flat, vcpu


def running(world):
    return sorted(host for host, _, _, state, *_ in world.hypervisor.rows() if state == "running")


def watch(world):
    """A list that gains the hosts with a running guest, each time that they change."""
    seen = [running(world)]

    def look(*_):
        if running(world) != seen[-1]:
            seen.append(running(world))

    world.after_write = world.hypervisor.before_acting = look
    return seen


def move_after_a_backup(world, ttl):
    """A move from a, and a backup that has it only held."""
    world.client.boot(vcpu(name="vm", host="a"))
    (move,) = world.client.evacuate("a", hold=True, ttl=ttl).reservations
    backup = world.back_up()
    world.client.commit(move)
    return move, backup


@pytest.fixture(params=["at once", "after the reports"])
def evacuated(make_world, request):
    """Since the backup, a died and its guest went to b. The operator has fenced a again."""
    world = make_world(flat(8, 4, 2))
    world.client.boot(vcpu(name="vm", host="a"))
    backup = world.back_up()
    world.power_off("a")
    world.client.host_fence("a")
    world.client.evacuate("a")
    world.restore(backup)
    if request.param == "after the reports":
        world.run(20)
    world.client.host_fence("a")
    world.run(20)
    assert running(world) == ["b"]
    return world


def test_releasing_an_instance_keeps_the_disk_of_its_unknown_copy(evacuated):
    evacuated.client.instance_release("vm")
    evacuated.restart_agent("a")
    evacuated.run(100)
    assert (running(evacuated), len(evacuated.hypervisor.disks())) == (["b"], 1)
    assert findings(evacuated) == [("unknown-guest", "b")]


def test_nothing_starts_an_instance_that_has_an_unknown_copy(evacuated):
    assert "restored" in evacuated.client.evacuate("a").failed[0].reason
    evacuated.restart_agent("a")
    evacuated.client.host_unfence("a")
    assert "b has a running copy" in evacuated.client.retry("vm").waiting.last_error
    evacuated.run(100)
    assert running(evacuated) == ["b"]
    assert findings(evacuated) == [("disputed", "vm"), ("unknown-guest", "b")]


@pytest.mark.parametrize("end", ["removed", "fenced"])
def test_an_instance_can_be_moved_once_its_unknown_copy_is_gone(evacuated, end):
    if end == "removed":
        evacuated.hypervisor.wipe("b")
    else:
        evacuated.power_off("b")
        evacuated.client.host_fence("b")
    evacuated.run(20)
    evacuated.client.host_fence("a")
    assert evacuated.client.evacuate("a").failed == ()
    assert len(running(evacuated)) == 1


def test_a_hold_that_was_committed_on_another_host_is_not_committed_again(make_world):
    world = make_world(flat(8, 4), books=flat(1))
    world.client.reserve(vcpu(2, key="held", ttl=60))
    backup = world.back_up()
    world.client.commit("held")
    world.restore(backup)
    world.run(20)
    with pytest.raises(Refused, match="b has a running copy"):
        world.client.commit("held")
    assert world.client.cancel("held").state == "reverted"
    assert (running(world), len(world.hypervisor.disks())) == (["b"], 1)


def test_a_fence_in_the_backup_must_be_given_again(make_world):
    world = make_world(flat(4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    world.power_off("a")
    world.client.host_fence("a")
    assert world.restore(world.back_up()).fenced == ("a",)
    world.run(100)
    assert len(world.client.evacuate("a").failed) == 1
    world.client.host_fence("a")
    assert world.client.evacuate("a").failed == ()
    assert world.settled()


def test_a_fence_that_was_lifted_since_the_backup_starts_no_second_copy(make_world):
    world = make_world(flat(4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    world.power_off("a")
    world.client.host_fence("a")
    backup = world.back_up()
    world.client.host_unfence("a")
    world.restart_agent("a")
    world.run(20)
    world.restore(backup)
    world.run(20)
    assert world.client.retry("vm").waiting.help == "reserver host unfence a"
    assert (len(world.client.evacuate("a").failed), running(world)) == (1, ["a"])
    world.client.host_unfence("a")
    world.run(20)
    assert world.settled()


def test_a_dead_host_holds_up_nothing_that_had_left_it(make_world):
    world = make_world(flat(4, 4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    world.power_off("a")
    world.client.host_fence("a")
    world.client.evacuate("a")
    world.restore(world.back_up())
    world.run(20)
    assert world.client.instance_move("vm").failed == ()
    assert findings(world) == [("unreported", "a")]
    world.client.host_fence("a")
    assert world.settled()


@pytest.mark.parametrize(("verb", "homes"), [("commit", [["b"]]), ("cancel", [["b"], [], ["a"]])])
def test_a_move_that_ended_since_the_backup_never_runs_two_copies(make_world, verb, homes):
    world = make_world(flat(4, 4))
    move, backup = move_after_a_backup(world, ttl=60)
    world.run(600)
    world.restore(backup)
    seen = watch(world)
    world.run(20)
    for each in (move, "vm"):
        assert world.client.retry(each).waiting.help == f"reserver commit {move}"
    world.run(100)
    getattr(world.client, verb)(move)
    world.run(20)
    assert seen == homes
    assert world.settled()


def test_a_restored_hold_is_counted_until_its_host_drops_the_guest(make_world):
    world = make_world(flat(4))
    world.client.reserve(vcpu(4, key="held", ttl=60))
    backup = world.back_up()
    world.client.confirm("held")
    world.restore(backup)
    world.run(30)
    world.deaf.add("a")
    world.mute.add("a")
    world.run(100)
    assert (world.guests("a"), world.used()) == (["prepared"], {"a": 4})
    world.deaf.clear()
    world.mute.clear()
    world.run(60)
    assert world.settled()


def test_a_report_that_an_older_order_may_still_follow_ends_no_doubt(make_world):
    world = make_world(flat(4))
    world.client.confirm(world.client.reserve(vcpu(key="held", ttl=60)).id)
    backup = world.back_up()
    world.deaf.add("a")
    world.client.commit("held", wait=False)
    world.run(0.1)
    world.restore(backup)
    report = world.upstream.report

    def start_meanwhile(agent, reports):
        world.upstream.report = report
        replies = report(agent, reports)
        world.deliver(world.mail[0])
        return replies

    world.upstream.report = start_meanwhile
    world.agents["a"].report()
    world.deaf.clear()
    world.run(100)
    assert (running(world), findings(world)) == (["a"], [("disputed", "held")])


def test_a_move_in_doubt_does_not_hold_up_the_queue(make_world):
    world = make_world(flat(4, 4, 1))
    world.client.boot(vcpu(name="vm", host="a"))
    world.client.boot(vcpu(4, name="big", host="b"))
    backups = []
    world.workers[0].after_write = lambda _: backups.append(world.back_up())
    world.client.instance_move("vm")
    world.restore(backups[0])
    world.run(30)
    world.client.boot(vcpu(4, key="queued", queue_for=600), wait=False)
    world.client.instance_release("big")
    world.run(10)
    assert world.admin.show("queued").state == "committed"


@pytest.mark.parametrize("state", ["confirming", "confirmed", "committed"])
def test_a_move_that_was_undone_since_the_backup_leaves_the_guest_where_it_runs(make_world, state):
    world = make_world(flat(4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    world.hypervisor.broken.add(("b", "start"))
    backups = {}

    def back_up(_):
        backups.setdefault(world.admin.list()[-1].state, world.back_up())

    (move,) = world.client.evacuate("a", hold=True).reservations
    world.workers[0].after_write = back_up
    world.client.confirm(move)
    world.client.commit(move)
    world.hypervisor.broken.clear()
    world.restore(backups[state])
    seen = watch(world)
    world.run(20)
    getattr(world.client, world.admin.show(move).waiting.help.split()[1])(move)
    world.run(20)
    assert (seen, world.guests("b")) == ([["a"]], [])
    assert world.settled()


def test_an_instance_that_was_released_since_the_backup_is_to_be_released_again(make_world):
    world = make_world(flat(4))
    id = world.client.boot(vcpu()).instances[0].id
    backup = world.back_up()
    world.client.instance_release(id)
    world.restore(backup)
    world.run(20)
    assert world.admin.show(id).waiting.help == f"reserver instance release {id}"
    world.client.instance_release(id)
    assert world.settled()


def test_an_unknown_guest_that_is_removed_by_hand_gives_its_room_back(make_world):
    world = make_world(flat(4))
    backup = world.back_up()
    world.client.boot(vcpu(4))
    world.restore(backup)
    world.run(20)
    assert findings(world) == [("unknown-guest", "a")]
    world.hypervisor.wipe("a")
    world.run(20)
    assert world.client.boot(vcpu(4)).state == "committed"
    assert world.settled()


@pytest.mark.parametrize("source", ["up", "dead"])
def test_no_guest_is_started_again_while_a_host_that_may_have_it_is_unheard(make_world, source):
    world = make_world(flat(8, 4, 2))
    world.client.boot(vcpu(name="vm", host="a"))
    backup = world.back_up()
    world.client.instance_move("vm")
    world.off.add("b")  # its agent is down, and its guest runs on
    if source == "dead":
        world.power_off("a")
    world.restore(backup)
    world.run(100)
    assert ("unreported", "b") in findings(world)
    if source == "dead":
        world.client.host_fence("a")
        reason = world.client.evacuate("a").failed[0].reason
        assert "every other host has reported or been fenced" in reason
    else:
        with pytest.raises(Refused, match=r"since the restore \(b\)"):
            world.client.retry("vm")
    world.run(20)
    assert running(world) == ["b"]


@pytest.mark.parametrize("verb", ["commit", "cancel"])
def test_a_source_that_was_fenced_and_is_back_waits_for_the_destination(make_world, verb):
    world = make_world(flat(4, 4))
    move, backup = move_after_a_backup(world, ttl=600)
    world.power_off("a")
    world.restore(backup)
    world.client.host_fence("a")
    world.restart_agent("a")
    world.client.host_unfence("a")
    world.run(20)
    seen = watch(world)
    world.deaf.add("b")
    getattr(world.client, verb)(move, wait=False)
    world.run(25)
    world.deaf.clear()
    world.run(60)
    assert ["a", "b"] not in seen
    assert world.settled()


def test_a_caller_does_not_wait_for_what_only_an_operator_can_settle(make_world):
    world = make_world(flat(4, 4))
    move, backup = move_after_a_backup(world, ttl=60)
    world.mute |= {"a", "b"}
    world.restore(backup)
    world.client.commit(move, wait=False)
    world.mute.clear()
    world.run(20)
    reply = world.workers[0].call({}, "wait", {"id": move})
    assert (reply["done"], reply["waiting"]["stuck"]) == (True, True)


@pytest.mark.parametrize("change", ["move", "resize"])
def test_an_instance_boots_again_from_the_disk_of_its_removed_copy(make_world, change):
    world = make_world(flat(4, 4))
    id = world.client.boot(vcpu(3, host="a")).instances[0].id
    backup = world.back_up()
    if change == "move":
        world.client.instance_move(id)
    else:
        world.client.instance_resize(id, {"VCPU": 4})
    world.restore(backup)
    world.run(20)
    world.hypervisor.wipe(*running(world))
    world.run(30)
    assert world.admin.show(id).waiting.help.startswith("reserver retry")
    assert world.client.retry(id).instances[0].state == "running"
    assert world.settled()


def test_an_instance_whose_old_room_is_taken_waits_and_can_be_moved(make_world):
    world = make_world(flat(4, 4))
    id = world.client.boot(vcpu(3, host="a")).instances[0].id
    backup = world.back_up()
    world.client.instance_move(id)
    world.client.boot(vcpu(3, host="a"))
    world.restore(backup)
    world.run(20)
    world.hypervisor.wipe("b")
    world.run(30)
    assert "the agent on" in world.client.retry(id).waiting.last_error
    world.run(60)
    assert world.client.instance_move(id).failed == ()
    assert (running(world), findings(world)) == (["a", "b"], [("unknown-guest", "a")])


@pytest.mark.parametrize("state", ["reserved", "confirmed", "committed"])
def test_a_boot_whose_old_room_is_taken_never_starts_on_a_blank_disk(make_world, state):
    world = make_world(flat(6, 4))
    backups = {}

    def back_up(_):
        backups.setdefault(world.admin.list()[0].state, world.back_up())

    world.workers[0].after_write = back_up
    world.client.confirm(world.client.reserve(vcpu(4, key="boot", ttl=600)).id)
    id = world.client.commit("boot").instances[0].id
    (disk,) = world.hypervisor.disks()
    world.client.instance_move(id)
    world.client.boot(vcpu(4, host="a"))
    world.restore(backups[state])
    world.run(20)
    world.hypervisor.wipe("b")
    world.run(30)
    getattr(world.client, world.admin.show("boot").waiting.help.split()[1])("boot")
    world.run(20)
    if state == "reserved":
        assert "new disk" in world.admin.show("boot").reason
        assert (world.guests("b"), disk in world.hypervisor.disks()) == ([], True)
    else:
        assert world.client.instance_move(id).failed == ()
        assert [(g.state, g.disk) for g in world.hypervisor.guests("b")] == [("running", disk)]


def test_an_instance_that_has_a_stopped_copy_is_not_taken_for_released(make_world):
    world = make_world(flat(4, 4))
    id = world.client.boot(vcpu(host="a")).instances[0].id
    backup = world.back_up()
    world.client.instance_move(id)
    world.power_off("b")
    world.restore(backup)
    world.run(30)
    assert "retry" in world.admin.show(id).waiting.next
    world.restart_agent("b")
    world.run(30)
    assert world.admin.show(id).waiting.help.startswith("reserver retry")


@pytest.mark.parametrize("since", ["its host died", "it moved"])
def test_a_hold_that_was_committed_boots_again_from_its_own_disk(make_world, since):
    world = make_world(flat(4, 4))
    world.client.confirm(world.client.reserve(vcpu(key="held", host="a", ttl=600)).id)
    backup = world.back_up()
    id, disks = world.client.commit("held").instances[0].id, set(world.hypervisor.disks())
    if since == "it moved":
        world.client.instance_move(id)
        world.restore(backup)
        world.run(30)
        world.hypervisor.wipe("b")
        world.run(600)  # past its deadline
    else:
        world.power_off("a")
        world.restore(backup)
        world.run(20)
        world.client.host_fence("a")
        world.restart_agent("a")
        world.client.host_unfence("a")
        world.run(30)
    assert world.admin.show("held").waiting.help.startswith("reserver commit")
    world.client.commit("held")
    assert (running(world), world.hypervisor.disks()) == (["a"], disks)


def test_the_advice_to_cancel_a_gang_says_what_becomes_of_the_rest(make_world):
    world = make_world(flat(4, 4, 4))
    world.client.confirm(world.client.reserve(vcpu(3, key="held", count=2, ttl=600)).id)
    backup = world.back_up()
    world.client.instance_move(world.client.commit("held").instances[0].id)
    world.restore(backup)
    world.run(30)
    assert "removes the guests of the gang's other members" in world.admin.show("held").waiting.next
    with pytest.raises(Refused, match="removes the guests of the gang's other members"):
        world.client.commit("held")
    world.client.cancel("held")
    assert (running(world), len(world.hypervisor.disks())) == (["c"], 2)


def test_a_gang_that_runs_is_not_given_up_for_a_member_whose_host_died(make_world):
    world = make_world(flat(4, 4, 4))
    world.client.reserve(vcpu(3, key="held", count=2, ttl=600))
    backup = world.back_up()
    world.client.commit("held")
    world.power_off("a")
    world.restore(backup)
    world.run(20)
    world.client.host_fence("a")
    assert world.client.commit("held").state == "committed"
    assert running(world) == ["b", "c"]


def test_a_guest_that_was_moved_and_started_since_the_backup_runs_on(make_world):
    world = make_world(flat(4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    world.client.instance_stop("vm")
    (move,) = world.client.evacuate("a", hold=True).reservations
    backup = world.back_up()
    world.client.commit(move)
    world.client.instance_start("vm")
    world.restore(backup)
    world.run(20)
    world.client.commit(move)
    world.run(20)
    assert (world.guests("b"), world.admin.instance_show("vm").state) == (["running"], "running")

"""Stopping, starting and rebooting, and what is done to a guest behind Reserver's back."""

import pytest

from reserver.client import Client
from reserver.errors import BadInput, NotFound, Refused
from tests.world import flat, vcpu


@pytest.fixture
def world(make_world):
    world = make_world(flat(4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    return world


def on_host(world, state, cause=None, host="a"):
    (guest,) = world.hypervisor.guests(host)
    world.hypervisor.set_state(host, guest.claim, state, cause)
    world.agents[host].watch()


def shown(world):
    instance = world.admin.instance_show("vm")
    return instance.state, instance.reason


def history(world):
    return [each.detail for each in world.admin.show("vm").history]


def starts(world):
    """A list that gets each order with which a guest is booted or resumed from now on."""
    found = []
    world.hypervisor.watchers.append(lambda verb, order: verb == "start" and found.append(order))
    return found


def test_a_stopped_guest_keeps_its_room_through_a_reboot_of_its_host(world):
    stopped = world.client.instance_stop("vm")
    assert (stopped.state, stopped.addresses, stopped.waiting) == ("stopped", (), None)
    world.power_off("a")
    world.restart_agent("a", lose_journal=True)
    world.run(30)
    assert (world.guests("a"), world.used()["a"]) == (["stopped"], 1)
    assert [each.name for each in world.admin.instance_list(state="stopped")] == ["vm"]
    started = world.client.instance_start("vm")
    assert (started.state, started.reason, len(started.addresses)) == ("running", None, 1)
    assert world.settled()


def test_an_order_outlives_its_worker_and_a_silent_host(world):
    world.deaf.add("a")
    assert (
        world.client.instance_stop("vm", wait=False).waiting.waits_for == "host a to stop the guest"
    )
    world.workers[0].kill()
    world.mail.clear()
    world.add_worker()
    world.run(40)
    assert world.admin.instance_show("vm").waiting.stuck
    world.deaf.clear()
    world.run(40)
    assert (world.guests("a"), shown(world)[0]) == (["stopped"], "stopped")


def test_a_reboot_happens_once_though_its_call_and_its_order_are_repeated(world):
    booted = starts(world)
    for _ in range(2):
        world.workers[0].call({}, "instance_reboot", {"id": "vm", "token": "same"})
    world.agents["a"].execute(booted[:1])
    assert (len(booted), world.guests("a")) == (1, ["running"])


@pytest.mark.parametrize(
    ("state", "cause", "expected"),
    [
        ("stopped", "shutdown", ("stopped", "its guest shut itself down")),
        ("stopped", "destroyed", ("stopped", "its guest was powered off on its host")),
        ("prepared", "paused", ("paused", "its guest was paused on its host")),
        (
            "prepared",
            "io-error",
            ("paused", "its guest is paused by an I/O error, such as a full disk"),
        ),
    ],
)
def test_what_was_done_on_purpose_is_recorded_and_left_alone(world, state, cause, expected):
    first_start = world.sent[-1]
    on_host(world, state, cause)
    world.hypervisor.restart_daemon("a")
    world.agents["a"].execute([first_start])
    world.restart_agent("a")
    world.run(30)
    assert (shown(world), history(world)[-1], world.guests("a")) == (expected, expected[1], [state])
    on_host(world, "running")
    world.run(3)
    assert (shown(world), history(world)[-1]) == (
        ("running", None),
        "its guest was started or resumed on its host",
    )
    assert world.settled()


def test_crashes_are_mended_after_pauses_that_double_and_are_forgotten_in_an_hour(world):
    pauses = []
    for rest in [0] * 8 + [3600]:
        world.run(rest)
        on_host(world, "stopped", "crashed")
        crashed_at = world.ms
        world.until(lambda: world.guests("a") == ["running"])
        pauses.append((world.ms - crashed_at) // 10_000 * 10)
        world.run(2)
    assert pauses == [0, 10, 20, 40, 80, 160, 300, 300, 0]


def test_a_start_does_not_wait_for_the_pause(world):
    for _ in range(2):
        on_host(world, "stopped", "crashed")
        world.run(3)
    assert shown(world) == ("starting", "its guest crashed, and is started again after 10 seconds")
    assert world.client.instance_start("vm").state == "running"


@pytest.mark.parametrize("live", [False, True])
def test_a_stopped_guest_stays_stopped_through_a_move_and_a_resize(world, live):
    world.client.instance_stop("vm")
    booted = starts(world)
    assert world.client.instance_move("vm", live=live).failed == ()
    assert world.client.instance_resize("vm", {"VCPU": 2}).state == "committed"
    assert (booted, world.guests("b"), shown(world)[0]) == ([], ["stopped"], "stopped")
    assert world.settled()


def test_a_move_learns_of_a_power_off_or_a_pause_that_has_not_been_reported(world):
    world.hypervisor.set_state("a", world.sent[-1].claim, "prepared", "paused")
    assert "was paused on its host" in world.client.instance_move("vm").failed[0].reason
    assert (world.guests("a"), shown(world)[0]) == (["prepared"], "paused")
    world.client.instance_start("vm")
    world.hypervisor.set_state("a", world.sent[-1].claim, "stopped", "shutdown")
    assert world.client.instance_move("vm").failed == ()
    assert (world.guests("b"), shown(world)[0]) == (["stopped"], "stopped")


def test_a_list_is_switched_whole_or_not_at_all(world):
    world.client.reserve(vcpu(name="held"))
    with pytest.raises(Refused, match="cannot stop instance 'held': it is only held"):
        world.client.instance_stop(["vm", "held"])
    world.run(3)
    assert world.guests("a") == ["running"]


def test_a_guest_on_a_fenced_host_can_be_kept_from_starting_elsewhere(world):
    world.power_off("a")
    world.client.host_fence("a")
    with pytest.raises(Refused, match="host a is fenced"):
        world.client.instance_start("vm")
    assert world.client.instance_stop("vm").waiting.stuck
    assert world.client.evacuate("a").failed == ()
    assert (world.guests("b"), shown(world)[0]) == (["stopped"], "stopped")


def test_a_restored_ledger_agrees_with_a_guest_that_was_stopped_since(world):
    backup = world.back_up()
    world.client.instance_stop("vm")
    world.restore(backup)
    world.run(30)
    assert (world.guests("a"), shown(world)[0]) == (["stopped"], "stopped")
    assert world.settled()


def test_a_member_switches_and_reads_only_the_guests_of_its_own_project(world):
    own, other = (Client(world.workers[0], {"project_id": each}) for each in ("default", "other"))
    id = own.instance_stop("vm").id
    assert own.instance_log(id).instance == id
    for method in (other.instance_start, other.instance_log):
        with pytest.raises(NotFound):
            method(id)
    with pytest.raises(BadInput, match="state: 'off' is none of"):
        own.instance_list(state="off")


def test_a_refused_reboot_does_not_fail_a_guest_whose_first_start_was_not_yet_answered(make_world):
    world = make_world(flat(4))
    held = world.client.confirm(world.client.reserve(vcpu(name="vm")).id)
    world.mute.add("a")
    world.client.commit(held.id, wait=False)
    world.until(lambda: world.guests("a") == ["running"])
    world.hypervisor.broken.add(("a", "stop"))
    world.client.instance_reboot("vm", wait=False)
    world.mute.clear()
    world.run(10)
    world.hypervisor.broken.clear()
    world.run(60)
    assert (shown(world)[0], world.guests("a")) == ("running", ["running"])


def test_a_guest_that_a_failed_move_stopped_is_started_even_if_its_agent_forgot_why(world):
    world.hypervisor.broken |= {("a", "start"), ("b", "start")}
    world.client.instance_move("vm", wait=False)
    world.run(5)
    world.hypervisor.broken.clear()
    on_host(world, "stopped", "shutdown")
    world.restart_agent("a", lose_journal=True)
    world.run(60)
    assert (shown(world)[0], world.guests("a")) == ("running", ["running"])

"""Each way of being stuck is brought about, found in the runbook, and resolved as it says."""

import re

import pytest

from tests.integration.docs import manual
from tests.world import flat, vcpu

PAGE = manual.PAGES["runbook"].read_text()
ENTRIES = re.findall(r"^``(.+)``\n    :Cause:", PAGE, re.MULTILINE)
NORMAL_ENTRIES = re.findall(r"^``(.+)``\n    \w", PAGE, re.MULTILINE)


def pattern(entry):
    return re.sub("HOST|WORKER", r"\\S+", re.escape(entry))


def dead_worker(world):
    world.workers[0].die_after("confirming")
    world.at_once([vcpu()])
    yield
    world.add_worker()


def no_cleanup(world):
    world.client.reserve(vcpu(ttl=5))
    world.workers[0].kill()
    yield
    world.add_worker()


def silent_before_preparing(world):
    world.power_off("a")
    hold = world.client.boot(vcpu(host="a"), wait=False)
    yield
    world.client.cancel(hold.id)
    world.restart_agent("a")


def silent_before_starting(world):
    hold = world.client.confirm(world.client.reserve(vcpu(host="a")).id)
    world.power_off("a")
    world.client.commit(hold.id, wait=False)
    yield
    world.client.host_fence("a")
    assert world.client.evacuate("a").moved


def silent_before_dropping(world):
    world.client.boot(vcpu(key="web", host="a"))
    world.power_off("a")
    world.client.instance_release("web")
    yield
    world.client.host_fence("a")


def back_from_a_fence(world):
    for _ in silent_before_dropping(world):
        pass
    world.hypervisor.broken.add(("a", "drop"))
    world.client.host_unfence("a")
    world.restart_agent("a")
    yield
    world.hypervisor.broken.clear()
    world.client.retry("web")


def lost_guest(world):
    world.client.boot(vcpu(key="web", host="a"))
    world.power_off("a")
    world.deaf.add("a")
    world.restart_agent("a")
    yield
    world.deaf.clear()
    world.client.retry("web")


def cannot_restart(world):
    world.client.boot(vcpu(key="web", host="a"))
    world.power_off("a")
    world.hypervisor.broken.add(("a", "start"))
    world.restart_agent("a")
    yield
    world.hypervisor.broken.clear()
    world.client.retry("web")


def unanswered_reboot(world):
    world.client.boot(vcpu(key="web", host="a"))
    world.off.add("a")
    world.client.instance_reboot("web", wait=False)
    yield
    world.restart_agent("a")
    world.client.retry("web")


def silent_in_a_live_move(world):
    world.client.boot(vcpu(key="web", host="a"))
    world.hypervisor.before_acting = lambda order: (
        order.state == "migrated" and world.power_off("b")
    )
    world.hypervisor.broken.add(("a", "migrate"))
    world.client.instance_move("web", live=True, wait=False)
    yield
    world.client.host_fence("b")


def silent_source(world):
    world.client.boot(vcpu(key="web", host="a"))
    world.power_off("a")
    world.client.instance_move("web", wait=False)
    yield
    world.client.host_fence("a")


def silent_destination(world):
    world.client.boot(vcpu(key="web", host="a"))
    world.hypervisor.before_acting = lambda order: order.state == "stopped" and world.off.add("b")
    world.client.instance_move("web", wait=False)
    world.run(90)
    yield
    world.client.host_fence("b")
    world.until(lambda: world.guests("a") == ["running"])


def unreported(world):
    world.client.boot(vcpu(host="a"))
    world.off.add("a")
    world.restore(world.back_up())
    yield
    world.restart_agent("a")


def another_unreported(world):
    world.client.reserve(vcpu(host="a", ttl=5))
    world.off.add("b")
    world.restore(world.back_up())
    yield
    world.restart_agent("b")


def disputed(world):
    hold, backup = world.client.confirm(world.client.reserve(vcpu()).id), world.back_up()
    world.client.commit(hold.id)
    world.restore(backup)
    yield
    world.client.commit(hold.id)


# In the runbook's order. Each is stuck at its `yield`.
TROUBLES = [
    dead_worker,
    no_cleanup,
    silent_before_preparing,
    silent_before_starting,
    silent_before_dropping,
    back_from_a_fence,
    lost_guest,
    cannot_restart,
    unanswered_reboot,
    silent_source,
    silent_destination,
    silent_in_a_live_move,
    unreported,
    another_unreported,
    disputed,
]


@pytest.mark.parametrize(("trouble", "entry"), [*zip(TROUBLES, ENTRIES, strict=True)])
def test_the_entry_is_true(make_world, trouble, entry):
    world = make_world(flat(4, 4))
    for _ in trouble(world):
        world.run(40)
        (stuck,) = world.admin.list(stuck=True)
        assert re.search(pattern(entry), stuck.waiting.waits_for)
    world.run(60)
    assert world.settled()


def a_hold(world):
    world.client.reserve(vcpu())


def queued(world):
    world.client.boot(vcpu(5, queue_for=100), wait=False)


def evicting(world):
    world.client.boot(vcpu(4, host="a", preemptible=True))
    world.deaf.add("a")
    world.client.boot(vcpu(4, host="a"), wait=False)


def between_steps(world):
    world.workers[0].die_after("reserved")
    world.at_once([vcpu()], "reserved")


def checking_a_destination(world):
    world.client.boot(vcpu(key="web", host="a"))
    world.deaf.update("bc")
    world.client.instance_move("web", wait=False)


def behind_another_move(world):
    world.client.boot(vcpu(key="db", host="a"))
    checking_a_destination(world)
    world.client.instance_move("db", wait=False)


def between_destinations(world):
    def refuse_and_fall_silent(order):
        if order.state == "stopped":
            world.hypervisor.broken.update({("b", "prepare"), ("c", "prepare")})
        elif order.state == "prepared":
            world.deaf.add(order.host)

    world.client.boot(vcpu(key="web", host="a"))
    world.hypervisor.before_acting = refuse_and_fall_silent
    world.client.instance_move("web", wait=False)


# In the runbook's order.
NORMAL_WAITS = [
    a_hold,
    queued,
    evicting,
    between_steps,
    behind_another_move,
    checking_a_destination,
    between_destinations,
]


@pytest.mark.parametrize(("wait", "entry"), [*zip(NORMAL_WAITS, NORMAL_ENTRIES, strict=True)])
def test_a_normal_wait_is_described_and_is_not_stuck(make_world, wait, entry):
    world = make_world(flat(4, 4, 4), per_host=1)
    wait(world)
    world.run(1)
    assert re.fullmatch(pattern(entry), world.admin.list()[-1].waiting.waits_for)
    assert not world.admin.list(stuck=True)

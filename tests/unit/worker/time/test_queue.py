"""The order of the queue, and the earmark of its head."""

import pytest

from reserver.errors import Refused
from tests.unit.worker.time.clock import HOUR, history, seconds_until, states
from tests.world import World, flat, vcpu


def enqueue(world, amount, name, **fields):
    world.client.boot(vcpu(amount, name=name, queue_for=24 * HOUR, **fields), wait=False)
    world.run()


def test_the_queue_goes_by_priority_and_then_by_age():
    with World(flat(1)) as world:
        world.client.boot(vcpu(name="now"))
        for name, priority in (("old", 0), ("low", -1), ("new", 0), ("high", 3)):
            enqueue(world, 1, name, priority=priority)
        order = ["high", "old", "new", "low"]
        assert [world.admin.show(each).waiting.position for each in order] == [1, 2, 3, 4]
        for before, name in zip(["now", *order], order, strict=False):
            world.client.instance_release(before)
            world.until(lambda name=name: states(world) == {name: "running"})


@pytest.mark.parametrize(("starve_after", "starts"), [(100, True), (0, False)])
def test_a_whole_host_request_is_not_overtaken_for_ever(starve_after, starts):
    with World(flat(4), starve_after=starve_after) as world:
        running = [world.client.boot(vcpu()).instances[0].id for _ in range(4)]
        enqueue(world, 4, "whole")
        for _ in range(8):  # Every minute one small guest ends, and another comes.
            world.run(60)
            world.client.instance_release(running[:1])
            running = running[1:] + [each.id for each in world.client.boot(vcpu()).instances]
        assert (states(world).get("whole") == "running") == starts


def test_the_head_starts_when_it_was_expected_and_only_shorter_work_fills_the_gap():
    with World(flat(4), starve_after=100) as world:
        world.client.boot(vcpu(2, lifetime=2 * HOUR))
        enqueue(world, 4, "whole")
        world.run(5)
        expected = world.admin.show("whole").waiting.expected_at
        assert seconds_until(world, expected) == pytest.approx(2 * HOUR - 5, abs=1)
        world.run(100)
        assert "earmarked a" in history(world, "whole")
        assert world.client.boot(vcpu(lifetime=2 * HOUR)).state == "reverted"
        assert world.client.boot(vcpu(name="short", lifetime=HOUR)).state == "committed"
        assert world.client.boot(vcpu(name="spot", preemptible=True)).state == "committed"
        with pytest.raises(Refused, match="booked or earmarked"):
            world.client.instance_extend("short", 3 * HOUR)
        late = world.client.booking_create("late", vcpu(), start="+9h", duration=HOUR)
        assert late.state == "refused"
        world.skip(seconds_until(world, expected) - 70)
        assert "whole" not in states(world)
        world.until(lambda: states(world).get("whole") == "running")
        assert seconds_until(world, expected) > -5
        assert not world.findings()


def test_a_request_that_would_never_fit_is_not_the_head():
    with World(flat(2), starve_after=10) as world:
        world.client.boot(vcpu())
        enqueue(world, 3, "huge")
        world.run(20)
        assert world.client.explain(vcpu()).fits
        enqueue(world, 2, "whole")
        world.run(20)
        assert not world.client.explain(vcpu()).fits
        assert world.admin.show("whole").waiting.expected_at is None


def test_only_the_head_has_an_earmark():
    with World(flat(2, 2), starve_after=10) as world:
        world.client.boot(vcpu(count=2))
        enqueue(world, 2, "first", host="a")
        enqueue(world, 2, "second", host="b")
        world.run(20)
        assert [world.client.explain(vcpu(host=each)).fits for each in "ab"] == [False, True]
        enqueue(world, 2, "urgent", host="b", priority=1)
        world.run(20)
        assert [world.client.explain(vcpu(host=each)).fits for each in "ab"] == [True, False]


def test_the_head_earmarks_quota_too():
    with World(flat(8, 8), starve_after=10) as world:
        world.admin.quota_set("default", {"VCPU": 2})
        world.client.boot(vcpu(name="old"))
        enqueue(world, 2, "whole")
        world.run(20)
        assert world.client.boot(vcpu()).cause == "quota"
        world.client.instance_release("old")
        world.until(lambda: states(world) == {"whole": "running"})


def test_a_maintenance_window_that_is_far_off_does_not_put_off_the_expected_start():
    with World(flat(1)) as world:
        world.client.maintenance_create("work", "a", start="+5h", duration=24 * HOUR)
        (running,) = world.client.boot(vcpu(lifetime=HOUR)).instances
        enqueue(world, 1, "next")
        world.run(2)
        assert world.admin.show("next").waiting.expected_at == running.ends_at

"""Live moves, with the migration's job under the test's control."""

import pytest

from tests.world import flat, vcpu


@pytest.fixture
def world(make_world):
    world = make_world(flat(4, 4), live_timeout=100)
    world.client.boot(vcpu(name="vm", host="a"))
    world.verbs = []
    world.hypervisor.watchers.append(lambda verb, order: world.verbs.append(verb))
    return world


def begin(world):
    """The move's id and its job, which is copying."""
    world.hypervisor.slow = True
    (id,) = world.client.instance_move("vm", live=True, wait=False).reservations
    world.until(lambda: world.hypervisor.jobs)
    world.run(1)
    return id, *world.hypervisor.jobs.values()


def runs_on(world):
    world.run(20)
    assert world.settled()
    (instance,) = world.admin.instance_list()
    assert (instance.state, sum(world.used().values())) == ("running", 1)
    return instance.host


def test_an_evacuation_moves_a_running_guest_without_stopping_it(world):
    moves = world.client.evacuate("a", live=True)
    steps = [(each.op, each.host) for each in moves.jobs[0]]
    assert steps[-3:] == [("commit", "b"), ("migrate", "a"), ("drop", "a")]
    assert (runs_on(world), {"start", "stop"} & {*world.verbs}) == ("b", set())


def test_both_hosts_hold_room_and_the_progress_shows_until_the_deadline(world):
    id, _ = begin(world)
    world.run(90)
    waiting = world.admin.show(id).waiting
    assert waiting.waits_for.endswith("destination: 50% of its memory was copied")
    assert (waiting.stuck, world.used()) == (False, {"a": 1, "b": 1})
    assert runs_on(world) == "a"
    (claim,) = world.admin.show(id).claims
    assert "live_timeout passed while 50%" in claim.error
    assert (claim.turned_back, "stop" in world.verbs) == (True, False)


def test_a_refusal_is_the_reason_under_failed(world):
    world.hypervisor.broken.add(("a", "migrate"))
    (failed,) = world.client.instance_move("vm", live=True).failed
    assert failed.reason == "b did not get the guest: a: migrate is broken"
    assert runs_on(world) == "a"


@pytest.mark.parametrize(("how", "host"), [("failed", "a"), ("before", "a"), ("after", "b")])
def test_after_a_broken_job_the_hosts_say_where_the_guest_is(world, how, host):
    world.hypervisor.end_job(begin(world)[1], how)
    assert (runs_on(world), "stop" in world.verbs) == (host, False)


def test_a_delayed_order_to_migrate_is_not_obeyed_once_the_source_has_been_asked(world):
    id, job = begin(world)
    world.client.cancel(id, wait=False)
    world.until(lambda: world.sent[-1].host == "b" and world.sent[-1].state == "located")
    assert world.agents["a"].execute([job.order])[0].reason == "the agent has seen a newer order"
    assert runs_on(world) == "a"


def test_nothing_is_started_while_the_destination_is_silent_and_old_memory_never_is(world):
    id, job = begin(world)
    world.hypervisor.end_job(job, "after")
    world.power_off("b")
    world.run(200)
    assert (world.guests("a"), world.admin.show(id).waiting.help) == (
        ["prepared"],
        "reserver host fence b",
    )
    world.client.host_fence("b")
    world.run(5)
    assert [each for each in world.verbs if each in ("start", "stop")] == ["stop", "start"]
    world.restart_agent("b")
    world.client.host_unfence("b")
    assert runs_on(world) == "a"


def test_a_fenced_source_leaves_the_guest_to_a_destination_that_has_it(world):
    world.hypervisor.end_job(begin(world)[1])
    world.power_off("a")
    world.client.host_fence("a")
    world.run(5)
    assert (world.admin.instance_show("vm").host, world.used()) == ("b", {"a": 0, "b": 1})
    assert "start" not in world.verbs


def test_a_guest_that_is_released_as_it_arrives_is_removed_from_both_hosts(world):
    _, job = begin(world)
    world.deaf.add("a")
    world.client.instance_release("vm", wait=False)
    world.run(20)
    assert world.used() == {"a": 1, "b": 1}
    world.hypervisor.end_job(job)
    world.deaf.clear()
    world.run(40)
    assert (world.hypervisor.rows(), world.used()) == ([], {"a": 0, "b": 0})


def test_a_guest_that_is_started_under_a_held_live_evacuation_is_not_stopped(world):
    world.client.instance_stop("vm")
    (id,) = world.client.evacuate("a", live=True, hold=True).reservations
    world.client.instance_start("vm")
    world.verbs.clear()
    assert "was started after the move was planned" in world.client.commit(id).reason
    assert (runs_on(world), "stop" in world.verbs) == ("a", False)


@pytest.mark.parametrize(("host", "how", "end"), [("a", "moved", "b"), ("b", "failed", "a")])
def test_an_agent_that_comes_back_to_no_guest_at_all_keeps_its_host(world, host, how, end):
    _, job = begin(world)
    world.off.add(host)
    world.hypervisor.end_job(job, how)
    world.hypervisor.slow = False
    world.run(5)
    world.restart_agent(host)
    assert (runs_on(world), world.findings()) == (end, ())

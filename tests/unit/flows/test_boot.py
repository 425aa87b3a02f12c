"""The boot flow's outcomes, on taskflow's own storage and on the small one that replaces it."""

import pytest

from flows import engine
from reserver.errors import BadInput, NotFound, Refused, Unavailable
from tests.world import flat, vcpu


@pytest.fixture(autouse=True, params=[engine.Engines, engine.StockEngines])
def storage(request, monkeypatch):
    monkeypatch.setattr("reserver.worker.execution.runner.Engines", request.param)


def states(reservation):
    return list(dict.fromkeys(each.state for each in reservation.history))


def test_a_boot_passes_every_state_and_runs_its_guest(make_world):
    world = make_world(flat(4))
    booted = world.client.boot(vcpu(3, name="web"))
    assert states(booted) == ["pending", "reserved", "confirming", "confirmed", "committed"]
    (instance,) = booted.instances
    assert (instance.name, instance.state, instance.host) == ("web", "running", "a")
    assert instance.allocations == {"a": {"VCPU": 3}}
    assert booted.expires_at is None
    assert world.settled()


def test_a_boot_makes_three_writes(make_world):
    world, stored = make_world(flat(4)), []
    world.workers[0].after_write = lambda _: stored.extend(
        (each.state, each.claims[0].state) for each in world.admin.list()
    )
    world.client.boot(vcpu())
    assert stored == [
        ("confirming", "offered"),
        ("committed", "starting"),
        ("committed", "running"),
    ]


def test_a_caller_that_does_not_wait_is_answered_only_once_its_request_is_stored(make_world):
    world = make_world(flat(4))
    world.client.explain(vcpu())
    world.workers[0].before_write = lambda _: setattr(world.workers[0], "cut_off", True)
    with pytest.raises(Unavailable, match="cut"):
        world.client.boot(vcpu(), wait=False)
    assert world.admin.list() == []
    world.workers[0].before_write, world.workers[0].cut_off = None, False
    id = world.client.boot(vcpu(4), wait=False).id
    assert world.admin.show(id).state == "confirming"


def test_a_first_write_that_loses_a_race_leaves_no_room_counted_for_it(make_world):
    world = make_world(flat(1))
    world.workers[0].lose_next_race()
    booted = world.client.boot(vcpu())
    assert states(booted) == ["pending", "reserved", "confirming", "confirmed", "committed"]
    assert len(booted.claims) == 1


def test_a_hold_parks_at_each_goal_with_no_owner(make_world):
    world = make_world(flat(4))
    hold = world.client.reserve(vcpu())
    assert (hold.state, hold.waiting.owner, hold.waiting.stuck) == ("reserved", None, False)
    assert (world.used(), world.guests("a")) == ({"a": 1}, [])
    assert world.client.confirm(hold.id).state == "confirmed"
    assert world.guests("a") == ["prepared"]
    assert world.workers[0].runner.jobs == {}
    assert world.client.commit(hold.id).state == "committed"
    assert world.settled()


def test_a_goal_raised_while_the_flow_is_about_to_park_is_not_missed(make_world):
    world = make_world(flat(4), workers=2)
    owner, other = world.workers
    hold = owner.client.reserve(vcpu(), wait=False)
    world.until(lambda: world.admin.show(hold.id).state == "reserved")
    owner.paused = True
    assert other.client.commit(hold.id, wait=False).waiting.owner == owner.name
    owner.paused = False
    world.run()
    assert world.admin.show(hold.id).state == "committed"


@pytest.mark.parametrize("goal", ["reserve", "confirm"])
@pytest.mark.parametrize("cause", ["expired", "cancelled"])
def test_a_hold_that_is_not_committed_leaves_nothing(make_world, goal, cause):
    world = make_world(flat(4))
    hold = world.client.reserve(vcpu(ttl=10))
    if goal == "confirm":
        world.client.confirm(hold.id)
    world.client.cancel(hold.id) if cause == "cancelled" else world.run(12)
    ended = world.client.commit(hold.id)
    assert (ended.state, ended.cause, ended.instances) == ("reverted", cause, ())
    assert (world.used(), world.hypervisor.disks()) == ({"a": 0}, set())
    assert world.settled()


def test_extend_counts_from_now_and_revives_nothing(make_world):
    world = make_world(flat(4))
    hold = world.client.reserve(vcpu(ttl=10))
    world.run(8)
    world.client.extend(hold.id, 20)
    world.run(19)
    assert world.admin.show(hold.id).state == "reserved"
    world.ms += 2000
    assert world.client.extend(hold.id, 20).cause == "expired"


def test_the_commit_checks_the_deadline_itself(make_world):
    world = make_world(flat(4))

    def stall(changes):
        if any(getattr(r, "state", "") == "committed" for c in changes for r in c.updates):
            world.ms += 11_000

    world.workers[0].before_write = stall
    assert world.client.boot(vcpu(ttl=10)).cause == "expired"
    assert "running" not in [each.state for each in world.sent]


def test_cancel_after_the_commit_changes_nothing(make_world):
    world = make_world(flat(4))
    booted = world.client.boot(vcpu())
    assert world.client.cancel(booted.id) == booted


def test_a_refusal_tries_each_other_host_once(make_world):
    world = make_world(flat(4, 4, 4))
    world.hypervisor.broken |= {(host, "prepare") for host in "abc"}
    refused = world.client.boot(vcpu())
    assert (refused.cause, sorted(c.host for c in refused.claims)) == ("refused", list("abc"))
    assert "prepare is broken" in refused.reason
    assert sum("prepare is broken" in each.detail for each in refused.history) >= 3
    assert world.settled()


def test_a_silent_host_is_passed_over_and_shown_as_stuck(make_world):
    world = make_world(flat(8, 4))
    world.deaf.add("a")
    id = world.client.boot(vcpu(), wait=False).id
    world.run(20)
    (stuck,) = world.admin.list(stuck=True)
    assert stuck.waiting.waits_for == "host a to prepare the guest"
    assert "another host is tried" in stuck.waiting.next

    world.run(60)
    (stuck,) = world.admin.list(stuck=True)
    assert (stuck.id, stuck.state, stuck.instances[0].host) == (id, "committed", "b")
    assert "host a to delete the guest" in stuck.waiting.waits_for
    assert world.used() == {"a": 1, "b": 1}

    world.deaf.clear()
    assert world.client.retry(id).waiting is None
    assert world.used() == {"a": 0, "b": 1}
    assert world.settled()


def test_a_host_that_stops_reporting_is_not_chosen(make_world):
    world = make_world(flat(8, 4))
    world.power_off("a")
    world.run(70)
    assert world.admin.host_show("a").status == "silent"
    assert [claim.host for claim in world.client.boot(vcpu()).claims] == ["b"]


def test_a_guest_that_cannot_start_fails_and_frees_its_share(make_world):
    world = make_world(flat(4))
    world.hypervisor.broken.add(("a", "start"))
    booted = world.client.boot(vcpu())
    assert (booted.state, booted.instances[0].state) == ("committed", "failed")
    assert "start is broken" in booted.instances[0].reason
    assert world.used() == {"a": 0}
    assert world.settled()


@pytest.mark.parametrize("state", ["pending", "reserved", "confirming", "confirmed", "committed"])
def test_another_worker_finishes_the_boot_of_one_that_died(make_world, state):
    world = make_world(flat(4), workers=2)
    doomed, heir = world.workers
    doomed.die_after(state)
    if state == "pending":  # which is stored only if the first try fails
        doomed.lose_next_race()
    # A flow stores `reserved` or `confirmed` only where that is its goal.
    world.at_once([vcpu(key="k")], state if state in ("reserved", "confirmed") else "committed")
    left = heir.client.commit("k", wait=False)
    assert (left.state, world.workers) == (state, [heir])
    world.run(17)
    assert [claim.state for claim in world.admin.show("k").claims] == ["running"]
    assert world.settled()


def test_a_worker_that_lost_its_lease_stops_without_writing(make_world):
    world = make_world(flat(4), workers=2)
    sleeper, heir = world.workers
    world.mute.add("a")
    id = sleeper.client.boot(vcpu(), wait=False).id
    world.run()
    sleeper.paused = True
    world.run(17)
    heir.paused = True
    before = world.admin.show(id).history
    sleeper.paused = False
    world.mute.clear()
    world.run(2)
    assert world.admin.show(id).history == before
    heir.paused = False
    world.run(2)
    assert {each.by for each in world.admin.show(id).history[len(before) :]} == {heir.name}
    assert world.settled()


def test_a_fault_in_a_step_reverts_that_reservation_alone(make_world, monkeypatch):
    world = make_world(flat(4))
    scheduler = world.workers[0].runner.selector._scheduler
    place = scheduler.place
    monkeypatch.setattr(scheduler, "place", lambda q: 1 / 0 if q.request.key else place(q))
    bad, good = world.client.boot_many([vcpu(key="bad"), vcpu()])
    assert (bad.state, good.state) == ("reverted", "committed")
    assert "division by zero" in bad.reason


def test_two_workers_racing_for_the_last_slots_fill_them_exactly(make_world):
    world = make_world(flat(3, 2), workers=2)
    world.at_once([vcpu()] * 12)
    assert sorted(r.state for r in world.admin.list()) == ["committed"] * 5 + ["reverted"] * 7
    assert len([claim for r in world.admin.list() for claim in r.claims]) == 5
    assert world.settled()


def test_room_freed_through_another_worker_is_seen_before_a_refusal(make_world):
    world = make_world(flat(1), workers=2)
    one, other = (each.client for each in world.workers)
    one.boot(vcpu(name="first"))
    # A transaction that was stamped long before it committed.
    world.ms -= 5000
    other.instance_release("first")
    world.ms += 5000
    assert one.boot(vcpu()).state == "committed"


def test_release_removes_the_guest_and_its_disk(make_world):
    world = make_world(flat(4))
    world.client.boot(vcpu(name="web"))
    assert world.client.instance_release("web").state == "released"
    assert (world.used(), world.hypervisor.disks()) == ({"a": 0}, set())
    assert world.client.instance_release("web").state == "released"
    assert world.settled()


def test_releasing_a_held_instance_cancels_its_hold_unless_it_is_one_of_many(make_world):
    world = make_world(flat(4))
    world.client.reserve(vcpu(name="one"))
    world.client.reserve(vcpu(name="many", count=2))
    world.client.instance_release("one")
    assert world.admin.show("one").cause == "cancelled"
    with pytest.raises(Refused, match="reserver cancel"):
        world.client.instance_release("many-1")
    assert world.used() == {"a": 2}


def test_ids_may_be_prefixes_keys_or_names(make_world):
    world = make_world(flat(8))
    booted = world.client.boot(vcpu(key="k", name="web"))
    other = world.client.boot(vcpu(key="k", name="db", project="p"))
    for text in (booted.id, booted.id[:10], "k", "web", booted.instances[0].id):
        assert world.admin.show(text).id == booted.id
        assert world.admin.instance_show(text).name == "web"
    assert world.admin.show("k", project="p").id == other.id
    with pytest.raises(NotFound):
        world.admin.show("nothing")
    world.client.boot(vcpu(name="web"))
    with pytest.raises(BadInput, match="could mean"):
        world.admin.show("web")


def test_a_bad_request_in_a_replay_stops_it_before_the_first_boot(make_world):
    world = make_world(flat(8))
    world.client.boot(vcpu(key="old"))
    with pytest.raises(BadInput, match=r"request 301\.key"):
        world.client.replay([vcpu()] * 300 + [vcpu(2, key="old")])
    assert len(world.admin.list()) == 1


def test_replay_places_in_order_and_repeats_nothing(make_world):
    world = make_world(flat(10))
    requests = [vcpu(size, key=f"k{i}") for i, size in enumerate([4, 7, 5, 2, 1])]
    for _ in range(2):
        done = world.client.replay([*requests, requests[0]])
        assert (done.requests, done.committed, done.reverted) == (6, 4, 2)
    assert {r.key for r in world.admin.list(state="committed")} == {"k0", "k2", "k4"}
    assert [r.key for r in world.admin.list()] == ["k0", "k1", "k2", "k3", "k4"]


def test_a_late_answer_to_an_older_order_frees_nothing(make_world):
    world = make_world(flat(4))
    world.client.boot(vcpu(), wait=False)
    world.until(lambda: world.guests("a") == ["running"])
    world.mute.add("a")
    world.deaf.add("a")
    (id,) = [each.id for each in world.admin.instance_list()]
    world.client.instance_release(id, wait=False)
    world.mute.clear()  # the answer to the start arrives; the drop has not
    world.run(1)
    assert (world.used(), world.guests("a")) == ({"a": 1}, ["running"])


def test_daemons_that_find_a_large_backlog_at_once_take_different_parts_of_it(make_world):
    world = make_world(flat(300))
    world.at_once([vcpu(ttl=5)] * 300, goal="reserved")
    world.workers[0].kill()
    world.ms += 6000
    daemons = [world.add_worker(sweep_every=None) for _ in range(2)]
    for each in daemons:
        each.runner.sweep()
    one, other = (set(each.runner._sweeping) for each in daemons)
    assert len(one & other) < len(one) * 0.6
    world.until(daemons[0].begin(lambda _: daemons[0].runner.settle()).done)
    world.run()
    assert world.used() == {"a": 0}

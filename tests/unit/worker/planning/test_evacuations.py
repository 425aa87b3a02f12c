"""Evacuations and moves for which the first host that fits is not the right one."""

import pytest

from reserver.client import Client
from reserver.errors import Forbidden
from tests.unit.worker.planning.brute_force import Case
from tests.world import flat, vcpu


def where(world):
    return {each.name: each.host for each in world.admin.instance_list()}


@pytest.fixture
def crowded(make_world):
    """A guest of 6 is on a, and three other hosts have 2 free each."""
    world = make_world(flat(8, 8, 8, 8))
    world.client.boot(vcpu(6, name="large", host="a"))
    for host in "bcd":
        world.client.boot(vcpu(2, name=f"on-{host}", host=host, count=3))
    return world


@pytest.mark.parametrize("strategy", ["spread", "pack"])
def test_guests_of_4_3_and_3_all_go_to_hosts_of_6_and_4(make_world, strategy):
    world = make_world(flat(16, 6, 4), strategy=strategy)
    world.client.boot(vcpu(4, name="large", host="a"))
    world.client.boot(vcpu(3, name="medium", host="a", count=2))
    moves = world.client.evacuate("a")
    assert (moves.failed, moves.shuffled) == ((), ())
    assert where(world) == {"large": "c", "medium-1": "b", "medium-2": "b"}
    assert world.settled()


def test_a_refusal_says_that_a_shuffle_would_do_and_it_does_in_three_moves(crowded):
    (refusal,) = crowded.client.evacuate("a").failed
    assert "No plan moves more instances. With --shuffle" in refusal.reason
    assert crowded.used() == {"a": 6, "b": 6, "c": 6, "d": 6}
    moves = crowded.client.evacuate("a", shuffle=True)
    assert (len(moves.moved), len(moves.shuffled), len(moves.jobs), moves.failed) == (1, 2, 3, ())
    assert moves.moved[0].instance == refusal.instance
    assert crowded.used() == {"a": 0, "b": 8, "c": 8, "d": 8}
    assert crowded.settled()


def test_a_refusal_promises_no_shuffle_where_none_would_do(crowded):
    crowded.client.boot(vcpu(1, host="b"))
    (refusal,) = crowded.client.evacuate("a").failed
    assert refusal.reason.endswith("No plan moves more instances.")
    assert crowded.client.evacuate("a", shuffle=True).shuffled == ()


def test_a_search_that_reaches_its_limit_says_so(crowded, monkeypatch):
    monkeypatch.setattr("reserver.scheduler.planning.subproblem.MOST_OPTIONS", 0)
    monkeypatch.setattr("reserver.worker.planning.shuffle._HOSTS_READ", 0)
    (refusal,) = crowded.client.evacuate("a", shuffle=True).failed
    assert refusal.reason.endswith("the search found none within its limits.")


def test_a_shuffle_in_a_large_fleet_takes_the_host_that_needs_the_fewest_moves(make_world):
    hosts = [{"name": f"h{number:02}", "inventory": {"VCPU": 8}} for number in range(60)]
    world = make_world(hosts)
    world.client.boot(vcpu(7, name="large", host="h00"))
    world.client.boot_many([vcpu(1, count=4, host=each["name"]) for each in hosts[1:-1]])
    world.client.boot_many([vcpu(4, name="single", host="h59"), vcpu(1, host="h59")])
    moves = world.client.evacuate("h00", shuffle=True)
    assert [each.instance for each in moves.shuffled] == [world.admin.instance_show("single").id]
    assert where(world)["large"] == "h59"
    assert world.settled()


def test_running_is_chosen_over_apart_only_if_the_operator_says_so(make_world):
    world = make_world(flat(8, 8))
    world.client.boot(vcpu(count=2, name="dns", group={"name": "dns", "policy": "anti-affinity"}))
    world.power_off("a")
    world.admin.host_fence("a")
    (refusal,) = world.client.evacuate("a").failed
    assert "With --ignore-group it would move" in refusal.reason
    assert not world.client.evacuate("a", ignore_group=True).failed
    assert world.guests("b") == ["running", "running"]
    assert [each.kind for each in world.findings()] == ["group-policy"]


def test_a_group_is_not_ignored_where_it_can_be_kept(make_world):
    world = make_world(flat(8, 64, 1))
    group = {"name": "dns", "policy": "anti-affinity"}
    world.client.boot_many([vcpu(name=host, host=host, group=group) for host in "ab"])
    assert [each.to for each in world.client.evacuate("a", ignore_group=True).moved] == ["c"]


def test_a_move_waits_until_the_host_has_freed_its_room(crowded):
    crowded.mute.update("bcd")
    moves = crowded.client.evacuate("a", shuffle=True, wait=False)
    crowded.run(3)
    waiting = crowded.client.show(moves.reservations[-1])
    assert (waiting.state, waiting.claims) == ("pending", ())
    assert moves.reservations[0] in waiting.waiting.waits_for
    crowded.mute.clear()
    crowded.run(10)
    assert crowded.used()["a"] == 0
    assert crowded.settled()


def test_another_worker_keeps_to_the_plan_of_one_that_died(crowded):
    crowded.client.evacuate("a", shuffle=True, wait=False)
    crowded.workers[0].kill()
    crowded.add_worker()
    crowded.run(60)
    assert crowded.used() == {"a": 0, "b": 8, "c": 8, "d": 8}
    assert crowded.settled()


def test_one_pass_of_cleanup_ends_although_it_takes_up_a_waiting_move_first(crowded):
    moves = crowded.client.evacuate("a", shuffle=True, wait=False)
    crowded.workers[0].kill()
    crowded.run(20)
    once = crowded.add_worker(sweep_every=None)
    resumed = once.begin(lambda _: once.runner._resume(moves.reservations[-1]))
    crowded.until(resumed.done, seconds=5)
    for _ in range(2):
        once.operations.settle()
        crowded.run(20)
    assert crowded.used()["a"] == 0


def test_committing_a_held_move_commits_those_that_make_room_for_it(crowded):
    before, moves = where(crowded), crowded.client.evacuate("a", shuffle=True, hold=True)
    crowded.run(10)
    assert (where(crowded), len(moves.moved), len(moves.shuffled)) == (before, 1, 2)
    assert crowded.client.commit(moves.reservations[-1]).state == "committed"
    assert where(crowded)["large"] == moves.moved[0].to
    assert crowded.settled()


def test_a_held_plan_expires_whole(crowded):
    before, moves = where(crowded), crowded.client.evacuate("a", shuffle=True, hold=True, ttl=5)
    crowded.run(10)
    assert [crowded.client.show(each).cause for each in moves.reservations] == ["expired"] * 3
    assert where(crowded) == before
    assert crowded.settled()


def test_a_guest_whose_room_is_not_freed_is_never_stopped(crowded):
    moves = crowded.client.evacuate("a", shuffle=True, hold=True)
    crowded.client.cancel(moves.reservations[0])
    sent = len(crowded.sent)
    assert moves.reservations[0] in crowded.client.commit(moves.reservations[-1]).reason
    assert crowded.sent[sent:] == []
    crowded.client.cancel(moves.reservations[1])
    assert crowded.settled()


def test_a_repeated_call_gives_the_same_moves(crowded):
    arguments = {"hosts": ["a"], "shuffle": True, "hold": True, "token": "t"}
    first = crowded.workers[0].call({}, "evacuate", arguments)
    assert crowded.add_worker().call({}, "evacuate", arguments) == first
    assert len(first["shuffled"]) == 2


def test_a_live_shuffle_stops_no_guest(crowded):
    moves = crowded.client.evacuate("a", shuffle=True, live=True)
    assert {step.op for job in moves.jobs for step in job} >= {"migrate"}
    assert {crowded.client.show(each).kind for each in moves.reservations} == {"live-move"}
    assert crowded.used() == {"a": 0, "b": 8, "c": 8, "d": 8}


def test_one_instance_takes_the_room_that_another_leaves(make_world):
    world = make_world(flat(4, 4, 2))
    world.client.boot_many([vcpu(4, name="large", host="a"), vcpu(2, name="small", host="b")])
    assert not world.client.instance_move(["large", "small"]).failed
    assert where(world) == {"large": "b", "small": "c"}


def test_a_move_to_its_own_host_says_so(crowded):
    assert (
        crowded.client.instance_move("large", host="a").failed[0].reason == "a is where it runs now"
    )


def test_a_member_may_not_shuffle_although_it_may_move(make_world, tmp_path):
    (tmp_path / "policy.yaml").write_text('"reserver:instance_move": "@"')
    (tmp_path / "conf").write_text(f"[oslo_policy]\npolicy_file = {tmp_path}/policy.yaml")
    world = make_world(flat(4, 4), files=(str(tmp_path / "conf"),))
    member = Client(world.workers[0], {"project_id": "web", "roles": ["member"]})
    member.boot(vcpu(name="vm"))
    with pytest.raises(Forbidden, match="shuffle: only an operator"):
        member.instance_move("vm", shuffle=True)
    assert member.instance_move("vm").moved


@pytest.mark.parametrize("seed", range(60))
def test_the_flows_carry_out_whatever_is_planned(make_world, seed):
    case = Case(seed)
    world = make_world(case.raw_hosts)
    booted = world.client.boot_many([each.raw | {"host": each.host} for each in case.guests])
    ids = [i.id for n in case.asked for i in booted[n].instances if i.state == "running"]
    call, what = world.client.evacuate, case.leaving
    if not case.leaving:
        call, what = world.client.instance_move, ids
    plan, done = (call(what, plan=plan, shuffle=True) for plan in (True, False))
    assert (done.moved, done.shuffled, done.jobs) == (plan.moved, plan.shuffled, plan.jobs)
    world.run(5)
    assert world.settled()

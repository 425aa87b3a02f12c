"""Moves, resizes, evacuations and fences."""

import pytest
from msgspec.structs import replace

from flows import engine
from reserver.errors import BadInput, Refused
from reserver.model.messages.orders import Report
from reserver.model.specs.request import Request
from reserver.worker.operations.planned_moves import Call
from reserver.worker.planning.plans import Ask
from tests.world import flat, vcpu

TOGETHER = {"name": "g", "policy": "affinity"}


def where(world):
    return {each.name: each.host for each in world.admin.instance_list()}


@pytest.mark.parametrize("engines", [engine.Engines, engine.StockEngines])
def test_a_move_checks_before_it_stops_and_drops_the_source_last(make_world, monkeypatch, engines):
    monkeypatch.setattr("reserver.worker.execution.runner.Engines", engines)
    world = make_world(flat(9, 8, 4))
    world.client.boot(vcpu(name="vm"))
    world.hypervisor.broken.add(("b", "prepare"))
    world.sent.clear()
    (moved,) = world.client.instance_move("vm").moved
    assert (moved.from_, moved.to) == ("a", "c")
    orders = [(each.host, each.state) for each in world.sent]
    assert orders[:3] == [("b", "checked"), ("a", "stopped"), ("b", "prepared")]
    assert orders[-3:] == [("c", "prepared"), ("c", "running"), ("a", "dropped")]
    assert not any(each.erase for each in world.sent)
    assert world.settled()


def test_a_destination_that_refuses_or_is_deaf_stops_nothing(make_world):
    world = make_world(flat(9, 8, 4), books=flat(9, 0))
    world.client.boot(vcpu(name="vm"))
    world.deaf.add("c")
    (failed,) = world.client.instance_move("vm").failed
    assert "c did not answer" in failed.reason
    assert "stopped" not in [each.state for each in world.sent]
    assert world.used() == {"a": 1, "b": 0, "c": 0}


def test_the_instance_stays_down_until_a_silent_destination_is_fenced(make_world):
    world = make_world(flat(9, 8))
    world.client.boot(vcpu(name="vm"))
    (id,) = world.client.instance_move("vm", wait=False).reservations
    world.until(lambda: world.guests("b") == ["prepared"])
    world.mute.add("b")
    world.run(400)
    (stuck,) = world.admin.list(stuck=True)
    assert (stuck.id, stuck.waiting.help) == (id, "reserver host fence b")
    assert world.guests("a") == ["stopped"]

    world.power_off("b")
    world.client.host_fence("b")
    world.run(1)
    assert (world.guests("a"), world.used()) == (["running"], {"a": 1, "b": 0})
    assert world.settled()


def test_a_source_that_cannot_start_again_is_tried_until_it_does(make_world):
    world = make_world(flat(9, 8))
    world.client.boot(vcpu(name="vm"))
    world.hypervisor.broken |= {("b", "prepare"), ("a", "start")}
    world.client.instance_move("vm")
    assert "start is broken" in world.admin.list(stuck=True)[0].waiting.last_error
    world.hypervisor.broken.clear()
    world.run(40)
    assert world.admin.instance_show("vm").state == "running"
    assert world.settled()


@pytest.mark.parametrize("state", ["pending", "reserved", "confirming", "confirmed", "committed"])
def test_another_worker_finishes_the_move_of_one_that_died(make_world, state):
    world = make_world(flat(9, 8), workers=2)
    world.client.boot(vcpu(name="vm"))
    world.workers[0].die_after(state)
    id, goal = world.admin.instance_show("vm").id, state if state == "confirmed" else "committed"
    world.workers[0].begin(
        lambda ops: ops.moves.begin([id], Ask(Request(), []), Call("move", goal, "token"))
    )
    world.until(lambda: len(world.workers) == 1)
    assert world.client.commit(world.admin.list()[-1].id, wait=False).state == state
    world.run(20)
    assert where(world) == {"vm": "b"}
    assert world.settled()


def test_a_plan_changes_nothing_and_a_hold_keeps_it_true(make_world):
    world = make_world(flat(9, 2))
    world.client.boot(vcpu(2, name="vm"))
    plan = world.client.evacuate("a", plan=True)
    assert (len(plan.moved), plan.reservations) == (1, ())
    assert (world.used(), world.admin.host_show("a").status) == ({"a": 2, "b": 0}, "up")

    held = world.client.evacuate("a", hold=True, ttl=1000)
    assert (held.moved, held.jobs) == (plan.moved, plan.jobs)
    world.run(900)
    assert world.client.boot(vcpu()).cause == "no-capacity"
    assert "one move at a time" in world.client.instance_move("vm").failed[0].reason
    assert world.guests("a") == ["running"]
    world.client.commit(held.reservations[0])
    assert world.used() == {"a": 0, "b": 2}


def test_the_hardest_instances_are_placed_first(make_world):
    hosts = flat(20, 6, 3)
    hosts[0]["traits"] = hosts[1]["traits"] = ["CUSTOM_RARE"]
    world = make_world(hosts)
    world.client.boot(vcpu(3, name="easy", host="a"))
    world.client.boot(vcpu(3, name="rare", host="a", traits=["CUSTOM_RARE"], count=2))
    assert world.client.evacuate("a").failed == ()
    assert where(world) == {"easy": "c", "rare-1": "b", "rare-2": "b"}


def test_a_move_keeps_the_original_zone_unless_it_names_another(make_world):
    hosts = [host | {"zone": zone} for host, zone in zip(flat(9, 8, 4), "xyx", strict=True)]
    world = make_world(hosts)
    world.client.boot(vcpu(name="vm", zone="x"))
    assert "outside zone" in world.client.instance_move("vm", host="b").failed[0].reason
    assert world.client.instance_move("vm").moved[0].to == "c"
    assert world.client.instance_move("vm", zone="y").moved[0].to == "b"


@pytest.mark.parametrize("strategy", ["spread", "pack"])
def test_an_affinity_group_moves_as_one_and_holds_two_pins_meanwhile(make_world, strategy):
    world = make_world(flat(9, 4, 3, 5), strategy=strategy)
    for name, size in [("big", 3), ("small", 2)]:
        world.client.boot(vcpu(size, name=name, host="a", group=TOGETHER))
    assert "move all 2 members" in world.client.instance_move("big").failed[0].reason

    (id,) = world.client.evacuate("a", hold=True).reservations
    assert "is being moved" in world.client.boot(vcpu(group=TOGETHER)).reason
    assert world.admin.audit().findings == ()
    world.client.commit(id)
    assert where(world) == {"big": "d", "small": "d"}
    assert world.settled()


def test_a_move_within_its_domain_needs_no_second_slot(make_world):
    world = make_world(flat(9, 8, rack="r1"))
    apart = {"name": "g", "policy": "anti-affinity", "domain": "rack"}
    world.client.boot(vcpu(name="vm", group=apart))
    assert world.client.instance_move("vm").moved[0].to == "b"
    assert world.settled()


def test_moves_in_flight_are_limited_on_each_host_across_workers(make_world):
    world = make_world(flat(20, 19, 19, 19), workers=2, per_host=2, ttl=20)
    world.client.boot(vcpu(name="vm", host="a", count=12))
    world.deaf.update("bcd")
    for worker, numbers in zip(world.workers, (range(1, 7), range(7, 13)), strict=True):
        worker.client.instance_move([f"vm-{n}" for n in numbers], wait=False)
    world.run(10)
    assert len({each.claim for each in world.sent if each.state == "checked"}) == 2
    world.deaf.clear()
    most_down = 0
    while world.used()["a"]:
        world.step(world.ms + 1000)
        most_down = max(most_down, sum(i.state == "moving" for i in world.admin.instance_list()))
    assert most_down == 2
    assert world.settled()


def test_a_resize_that_does_not_fit_in_place_moves_and_one_past_the_quota_is_refused(make_world):
    world = make_world(flat(4, 8))
    world.admin.quota_set("default", {"VCPU": 6})
    world.client.boot(vcpu(2, name="vm", host="a"))
    assert world.client.instance_resize("vm", {"VCPU": 7}).cause == "quota"
    assert world.client.instance_resize("vm", {"VCPU": 6}).instances[0].host == "b"
    assert world.used() == {"a": 0, "b": 6}
    with pytest.raises(BadInput, match="resources"):
        world.client.instance_resize("vm", {})
    assert world.settled()


def test_a_failed_resize_gives_back_its_growth(make_world):
    world = make_world(flat(8))
    world.client.boot(vcpu(2, name="vm"))
    world.hypervisor.broken.add(("a", "prepare"))
    assert world.client.instance_resize("vm", {"VCPU": 6}).state == "reverted"
    assert (world.used(), world.admin.quota_show().used["VCPU"]) == ({"a": 2}, 2)
    assert world.settled()


def test_an_evacuation_sent_twice_moves_nothing_twice(make_world):
    world = make_world(flat(9, 8, 8))
    world.client.boot(vcpu(host="a", count=3))
    arguments = {"hosts": ["a"], "token": "once"}
    first = world.workers[0].call({}, "evacuate", arguments)
    world.run(5)
    assert world.workers[0].call({}, "evacuate", arguments) == first
    assert len(world.admin.list()) == 4


def test_a_fence_frees_a_silent_hosts_share_and_the_host_hears_of_it_later(make_world):
    world = make_world(flat(4))
    world.client.boot(vcpu(name="vm"))
    world.power_off("a")
    world.client.instance_release("vm")
    with pytest.raises(Refused, match="fence it first"):
        world.admin.host_delete("a")
    assert world.client.host_fence("a").used == {"VCPU": 0}
    assert world.admin.list(stuck=True) == []
    world.admin.host_unfence("a")
    world.restart_agent("a")
    world.run(2)
    assert (world.guests("a"), world.hypervisor.disks()) == ([], set())
    assert world.ledger.read(lambda reader: reader.live_claims(["a"])) == []


def test_a_resumed_move_does_not_wait_behind_one_that_waits_for_its_lane(make_world):
    world = make_world(flat(9, 8), workers=2, per_host=1)
    world.client.boot(vcpu(name="vm", host="a", count=2))
    world.deaf.add("b")
    for worker, name in zip(world.workers, ["vm-1", "vm-2"], strict=True):
        worker.client.instance_move(name, wait=False)
        world.run(1)
    world.workers[0].kill()
    world.deaf.clear()
    world.run(30)
    assert where(world) == {"vm-1": "b", "vm-2": "b"}


def test_a_member_that_cannot_start_goes_back_alone_and_its_group_can_be_joined_again(make_world):
    world = make_world(flat(4, 4))
    together = {"name": "g", "policy": "affinity"}
    ids = [each.id for each in world.client.boot(vcpu(count=2, group=together, host="a")).instances]

    def break_one(order):
        world.hypervisor.broken = {("b", "start")} if order.instance == ids[0] else set()

    world.hypervisor.before_acting = break_one
    assert [each.instance for each in world.client.instance_move(ids).failed] == ids[:1]
    assert (world.guests("a"), world.guests("b")) == (["running"], ["running"])
    assert [each.kind for each in world.admin.audit().findings] == ["group-policy"]

    world.hypervisor.before_acting, world.hypervisor.broken = None, set()
    assert [each.to for each in world.client.instance_move(ids[0]).moved] == ["b"]
    assert world.settled()


def test_an_instance_that_changes_while_its_move_is_planned_is_planned_again(make_world):
    world = make_world(flat(4, 4))
    ids = [world.client.boot(vcpu(host="a")).instances[0].id for _ in range(2)]
    worker = world.workers[0]

    def once(_):
        worker.before_write = None
        world.store.sql.execute("UPDATE instances SET rev = rev + 1 WHERE id = ?", ids[:1])

    worker.before_write = once
    moves = world.client.instance_move(ids)
    assert (sorted(each.instance for each in moves.moved), moves.failed) == (sorted(ids), ())
    assert world.settled()


def test_a_report_that_a_boot_has_overtaken_does_not_have_its_order_repeated(make_world):
    world = make_world(flat(4))
    early = Report("a", world.journals["a"].host_state("a").epoch)
    early = replace(early, identity=world.journals["a"].identity("a"), location="a")
    world.client.boot(vcpu())
    sent = len(world.sent)
    world.upstream.report("a", [early])
    world.run(5)
    assert len(world.sent) == sent

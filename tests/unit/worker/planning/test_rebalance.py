"""Emptying hosts, evening their loads, making room, and asking which losses can be survived."""

import random

import pytest

from reserver.client import Client
from reserver.errors import BadInput, Forbidden
from reserver.model.specs.host import SHARES
from tests.unit.flows import test_move_properties as random_fleets
from tests.world import flat, pool, vcpu, vm

APART = {"name": "g", "policy": "anti-affinity"}


def fill(world, **sizes):
    booted = [vcpu(size, host=host) for host, each in sizes.items() for size in each]
    return [each.instances[0].id for each in world.client.boot_many(booted)]


def test_consolidation_empties_all_but_the_hosts_that_are_needed(make_world):
    world = make_world(flat(8, 8, 8, 8, 8))
    fill(world, a=[1, 2], b=[3], c=[2, 2], d=[5])
    assert len(world.client.rebalance(consolidate=True, plan=True).moved) == 3
    assert world.used() == {"a": 3, "b": 3, "c": 4, "d": 5, "e": 0}
    world.client.rebalance(consolidate=True)
    assert sorted(world.used().values()) == [0, 0, 0, 7, 8]
    assert world.client.rebalance(consolidate=True).moved == ()
    assert world.settled()


def test_consolidation_uses_one_large_empty_host_to_empty_several_small_ones(make_world):
    world = make_world(flat(2, 2, 2, 8))
    fill(world, a=[2], b=[2], c=[2])
    world.client.rebalance(consolidate=True)
    assert world.used() == {"a": 0, "b": 0, "c": 0, "d": 6}


def test_with_few_moves_the_hosts_with_few_instances_are_emptied(make_world):
    world = make_world(flat(16, 16, 16, 16))
    fill(world, a=[1, 1, 1], b=[4], c=[4], d=[1, 1, 1, 1])
    moves = world.client.rebalance(consolidate=True, max_moves=2)
    assert sorted(each.from_ for each in moves.moved) == ["b", "c"]
    assert list(world.used().values()).count(0) == 2


def test_a_host_that_cannot_be_emptied_loses_nothing(make_world):
    world = make_world(flat(8, 8, 8))
    fill(world, a=[1], b=[1], c=[1])
    world.client.reserve(vcpu(host="a"))
    world.client.boot_many([vcpu(host=host, group=APART) for host in "abc"])
    assert world.client.rebalance(consolidate=True).moved == ()


@pytest.mark.parametrize(("aim", "left"), [("consolidate", [0, 0, 7]), ("spread", [1, 3, 3])])
def test_nothing_is_moved_to_a_host_that_has_maintenance_ahead(make_world, aim, left):
    world = make_world(flat(8, 8, 16))
    fill(world, a=[1] * 5, b=[1], c=[1])
    world.client.maintenance_create("fans", "c", start="+3h", duration=3600)
    assert "c" not in {each.to for each in world.client.rebalance(**{aim: True}).moved}
    assert sorted(world.used().values()) == left


@pytest.mark.parametrize("domain", ["host", "zone"])
@pytest.mark.parametrize(
    ("aim", "policy"), [("consolidate", "soft-anti-affinity"), ("spread", "soft-affinity")]
)
def test_a_soft_policy_is_left_no_worse_off(make_world, aim, policy, domain):
    world = make_world([host | {"zone": z} for host, z in zip(flat(8, 8, 8), "xyz", strict=True)])
    world.client.boot(vcpu(count=3, group={"name": "g", "policy": policy, "domain": domain}))
    assert world.client.rebalance(**{aim: True}).moved == ()


def test_a_consolidation_can_be_held_and_then_committed_live(make_world):
    world = make_world(flat(8, 8))
    fill(world, a=[1], b=[2])
    (id,) = world.client.rebalance(consolidate=True, hold=True, live=True).reservations
    assert (world.guests("a"), world.used()) == (["running"], {"a": 1, "b": 3})
    assert world.client.commit(id).kind == "live-move"
    assert world.used() == {"a": 0, "b": 3}


def test_a_tidying_move_goes_to_no_other_host_than_was_planned(make_world):
    world = make_world(flat(8, 8, 8))
    fill(world, a=[1], b=[2])
    world.deaf.add("b")
    (failed,) = world.client.rebalance(consolidate=True).failed
    assert "b did not answer" in failed.reason
    assert (world.guests("a"), world.guests("c")) == (["running"], [])


def test_a_repeated_call_moves_nothing_more(make_world):
    world = make_world(flat(8, 8, 8, 8))
    fill(world, a=[1] * 8)
    arguments = {"spread": True, "max_moves": 2, "token": "t"}
    first = world.workers[0].call({}, "rebalance", arguments)
    world.run(5)
    assert world.workers[0].call({}, "rebalance", arguments) == first
    assert world.used()["a"] == 6


def test_spreading_evens_the_shares_in_use_and_then_rests(make_world):
    world = make_world(flat(16, 8, 8))
    fill(world, a=[1] * 4, b=[1] * 8)
    assert len(world.client.rebalance(spread=True).moved) == 5
    assert world.used() == {"a": 6, "b": 3, "c": 3}
    assert world.client.rebalance(spread=True).moved == ()


def test_spreading_evens_work_with_devices_too(make_world):
    world = make_world([{"name": name, "inventory": {"PGPU": 4}} for name in "ab"])
    world.client.boot({"resources": {"PGPU": 1}, "count": 4})
    world.client.rebalance(spread=True)
    assert world.used("PGPU") == {"a": 2, "b": 2}


def test_room_is_made_with_the_fewest_moves(make_world):
    world = make_world(flat(8, 8, 8))
    ids = fill(world, a=[1, 1, 1], b=[4], c=[2, 2])
    assert world.client.rebalance(make_room=vcpu(5)).jobs == ()
    assert [each.instance for each in world.client.rebalance(make_room=vcpu(8)).moved] == [ids[3]]
    assert world.client.boot(vcpu(8)).state == "committed"


def test_room_is_made_for_a_whole_gang_or_not_at_all(make_world):
    world = make_world(flat(4, 4, 4))
    fill(world, a=[1], b=[1], c=[1])
    refused = world.client.rebalance(make_room=vcpu(4, count=3, name="train"))
    assert (refused.moved, refused.failed[0].instance) == ((), "train")
    assert refused.failed[0].reason.endswith("No moves would make room for it.")
    refused = world.client.rebalance(make_room=vcpu(4, count=2), max_moves=1)
    assert (refused.moved, "takes 2 moves" in refused.failed[0].reason) == ((), True)
    world.client.rebalance(make_room=vcpu(4, count=2))
    assert sorted(world.used().values()) == [0, 0, 3]


def test_room_is_made_on_the_host_that_the_request_names_and_in_its_group(make_world):
    world = make_world(flat(4, 4))
    world.client.boot(vcpu(host="a", group=APART))
    world.client.rebalance(make_room=vcpu(host="a", group=APART))
    assert world.client.boot(vcpu(host="a", group=APART)).state == "committed"


def test_no_room_is_made_for_a_request_beyond_its_quota(make_world):
    world = make_world(flat(4, 4))
    fill(world, a=[1], b=[1])
    world.admin.quota_set("default", {"VCPU": 4})
    refused = world.client.rebalance(make_room=vcpu(4))
    assert (refused.moved, "quota" in refused.failed[0].reason) == ((), True)


@pytest.mark.parametrize("aim", ["consolidate", "spread"])
@pytest.mark.parametrize("seed", range(12))
def test_a_rebalance_breaks_no_rule_and_moves_nothing_twice(make_world, aim, seed):
    rng = random.Random(seed)
    hosts = [random_fleets.random_host(rng, f"h{number}") for number in range(10)]
    world, groups = make_world(hosts), random_fleets.random_groups(rng)
    asked = [random_fleets.random_request(rng, hosts, groups) for _ in range(14)]
    if aim == "spread":
        asked = [each | {"host": f"h{rng.randrange(4)}"} for each in asked]
    booted = zip(asked, world.client.boot_many(asked), strict=True)
    requests = {each.id: request for request, result in booted for each in result.instances}
    before = {each.host for each in world.client.instance_list()}
    moves = world.client.rebalance(**{aim: True})
    after = world.client.instance_list()
    random_fleets.check_rules(after, requests, hosts)
    assert (len({each.instance for each in moves.moved}), moves.failed) == (len(moves.moved), ())
    if aim == "consolidate":
        assert {each.from_ for each in moves.moved}.isdisjoint(each.host for each in after)
        assert len({each.host for each in after}) < len(before)
    assert world.settled()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of"),
        ({"spread": True, "consolidate": True}, "exactly one of"),
        ({"spread": True, "max_moves": -1}, "max_moves: expected a whole number"),
        ({"spread": True, "plan": True, "hold": True}, "cannot go with hold"),
        ({"make_room": {"resources": {"VCUP": 1}}}, "VCUP"),
    ],
)
def test_bad_arguments_are_refused_by_name(make_world, arguments, message):
    with pytest.raises(BadInput, match=message):
        make_world(flat(1)).client.rebalance(**arguments)


def test_members_may_neither_rebalance_nor_ask_about_losses(make_world):
    member = Client(make_world(flat(1)).workers[0], {"project_id": "web", "roles": ["member"]})
    for call in (member.resilience, lambda: member.rebalance(spread=True)):
        with pytest.raises(Forbidden):
            call()


def test_each_loss_is_judged_alone_and_by_the_best_plan(make_world):
    racks = zip(flat(16, 6, 4), "xyy", strict=True)
    world = make_world([host | {"rack": rack} for host, rack in racks])
    fill(world, a=[4, 3, 3])
    assert [each.survivable for each in world.client.resilience()] == [True] * 3
    fill(world, a=[5], b=[1])
    losses = world.client.resilience(by="rack")
    assert [(e.name, len(e.stranded), e.exact) for e in losses] == [("x", 2, True), ("y", 0, True)]
    assert world.used() == {"a": 15, "b": 1, "c": 0}


def test_a_loss_strands_what_its_group_or_its_pool_keeps_from_the_other_hosts(make_world):
    sharing, own = flat(8, 8, 8)[:2], {"name": "c", "inventory": {"VCPU": 8, "DISK_GB": 99}}
    world = make_world(
        [*(h | {"aggregates": ["shared"]} for h in sharing), own, pool(10, traits=[SHARES])]
    )
    booted = world.client.boot_many([vm(5, host=host, group=APART) for host in "ab"])
    stranded = {each.name: each.stranded for each in world.client.resilience()}
    assert stranded == {
        "a": (booted[0].instances[0].id,),
        "b": (booted[1].instances[0].id,),
        "c": (),
    }

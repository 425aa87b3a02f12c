"""Quotas, groups, gangs, the queue, flavors and the optimistic driver, through whole boots."""

import pytest

from reserver.errors import BadInput, Refused
from tests.world import flat, vcpu


def racks(*names, size=4):
    return [
        host | {"rack": rack} for host, rack in zip(flat(*[size] * len(names)), names, strict=True)
    ]


def group(policy, **fields):
    return {"name": "g", "policy": policy, **fields}


def hosts(reservation):
    return sorted(each.host for each in reservation.instances)


def states(world):
    return [each.state for each in world.admin.list()]


def test_quota_counts_holds_and_comes_back_at_once(make_world):
    world = make_world(flat(8, 8))
    world.admin.quota_set("p", {"VCPU": 4})
    hold = world.client.reserve(vcpu(3, project="p"))
    refused = world.client.boot(vcpu(2, project="p"))
    assert refused.cause == "quota"
    assert "3 of its quota of 4 VCPU" in refused.reason
    assert world.client.boot(vcpu(2)).state == "committed"

    world.client.confirm(hold.id)
    world.deaf.update("ab")
    world.client.cancel(hold.id)
    assert sum(world.used().values()) == 5
    assert world.admin.quota_show("p").used == {"VCPU": 0}


def test_quota_set_late_knows_what_is_already_in_use(make_world):
    world = make_world(flat(8))
    world.client.boot(vcpu(count=2))
    assert world.admin.quota_set("default", {"INSTANCES": 2}).used == {"INSTANCES": 2, "VCPU": 2}
    assert world.client.boot(vcpu()).cause == "quota"
    assert world.admin.quota_set("default", {"INSTANCES": None}).limits == {}
    assert world.client.boot(vcpu()).state == "committed"


def test_workers_racing_for_a_quota_fill_it_exactly(make_world):
    world = make_world(flat(20, 20), workers=3)
    world.admin.quota_set("default", {"INSTANCES": 5})
    world.at_once([vcpu()] * 12)
    assert sorted(r.cause or "" for r in world.admin.list()) == [""] * 5 + ["quota"] * 7


def test_a_gang_shrinks_to_its_quota_but_not_below_its_minimum(make_world):
    world = make_world(flat(20))
    world.admin.quota_set("default", {"VCPU": 7})
    assert world.client.boot(vcpu(2, count=5, min_count=4)).cause == "quota"
    assert len(world.client.boot(vcpu(2, count=5, min_count=2)).instances) == 3


@pytest.mark.parametrize("limits", [{"VCPUS": 1}, {"VCPU": -2}, {"VCPU": "1"}, {"VCPU": 2**63}, []])
def test_a_bad_quota_is_refused(make_world, limits):
    with pytest.raises(BadInput, match="limits"):
        make_world().admin.quota_set("p", limits)


def test_anti_affinity_by_rack_with_a_most_for_each(make_world):
    world = make_world(racks("r1", "r1", "r2"), workers=2)
    world.at_once([vcpu(group=group("anti-affinity", domain="rack", max_per_domain=2))] * 6)
    used = world.used()
    assert (used["a"] + used["b"], used["c"]) == (2, 2)
    assert world.settled()


def test_an_affinity_group_made_through_two_workers_at_once_has_one_domain(make_world):
    world = make_world(flat(8, 8), workers=2)
    # Each worker would choose another host, if it were alone.
    world.workers[0].client.boot(vcpu(4, host="a", name="filler"))
    request = vcpu(group=group("affinity"))
    world.at_once([request | {"host": "a"}, request | {"host": "b"}, request, request])
    members = [each.host for each in world.admin.instance_list() if each.name != "filler"]
    assert (len(members), len(set(members))) == (3, 1)
    assert world.settled()


def test_an_empty_group_forgets_its_pin_and_its_policy(make_world):
    world = make_world(flat(8, 8))
    world.client.boot(vcpu(name="one", host="a", group=group("affinity")))
    assert "'g'" in world.client.boot(vcpu(host="b", group=group("affinity"))).reason
    with pytest.raises(BadInput, match="already has the policy affinity"):
        world.client.boot(vcpu(group=group("anti-affinity")))
    world.client.instance_release("one")
    assert hosts(world.client.boot(vcpu(count=2, group=group("anti-affinity")))) == ["a", "b"]


def test_groups_are_named_within_a_project(make_world):
    world = make_world(flat(8))
    for project in "pq":
        assert world.client.boot(vcpu(project=project, group=group("anti-affinity"))).instances


def test_soft_policies_prefer_and_never_refuse(make_world):
    world = make_world(flat(2, 2))
    together = [hosts(world.client.boot(vcpu(group=group("soft-affinity"))))[0] for _ in range(3)]
    assert together[0] == together[1] != together[2]
    world = make_world(flat(100, 2))
    apart = [hosts(world.client.boot(vcpu(group=group("soft-anti-affinity"))))[0] for _ in range(3)]
    assert sorted(apart[:2]) == ["a", "b"]


def test_a_host_that_changes_rack_takes_its_group_counts_along(make_world):
    world = make_world(racks("r1", "r2"))
    request = vcpu(group=group("anti-affinity", domain="rack"))
    world.client.boot(request | {"host": "a"})
    world.admin.fleet_import({"hosts": racks("r2")})
    assert world.client.boot(request).cause == "no-capacity"
    world.admin.fleet_import({"hosts": racks("r2", "r1")})
    assert hosts(world.client.boot(request)) == ["b"]
    world.admin.fleet_import({"hosts": racks("r1", "r1")})
    assert [each.kind for each in world.admin.audit().findings] == ["group-policy"]


@pytest.mark.parametrize(
    ("fleet", "least", "placed"), [((2, 2, 2), 4, 4), ((2, 2), 2, 2), ((2, 2), 3, 0)]
)
def test_a_gang_with_a_refused_member_moves_it_shrinks_or_reverts(make_world, fleet, least, placed):
    world = make_world(flat(*fleet))
    world.hypervisor.broken.add(("a", "prepare"))
    gang = world.client.boot(vcpu(count=4, min_count=least))
    assert "a" in {claim.host for claim in gang.claims}
    assert (gang.state, len(gang.instances)) == ("committed" if placed else "reverted", placed)
    world.run(1)
    assert world.admin.quota_show().used.get("INSTANCES", 0) == placed
    assert world.settled()


def test_the_queue_starts_the_oldest_that_fits_when_room_appears(make_world):
    world = make_world(flat(4), workers=2)
    world.client.boot(vcpu(2, name="one"))
    world.client.boot(vcpu(2, name="two"))
    for key, size in [("big", 4), ("old", 2), ("new", 2)]:
        world.client.boot(vcpu(size, key=key, queue_for=1000, ttl=5), wait=False)
    world.run(100)
    waiting = world.admin.show("old").waiting
    assert (waiting.waits_for, waiting.owner, waiting.stuck) == (
        "room or quota to become free (it is queued)",
        None,
        False,
    )

    world.workers[1].client.instance_release("one")
    world.run(2)
    assert states(world)[2:] == ["pending", "committed", "pending"]
    world.add_hosts([{"name": "b", "inventory": {"VCPU": 4}}])
    world.run(2)
    assert states(world)[2:] == ["committed", "committed", "pending"]
    world.run(1000)
    assert world.admin.show("new").cause == "no-capacity"
    assert world.settled()


def test_a_newcomer_to_the_queue_does_not_pass_those_in_it(make_world):
    world = make_world(flat(1))
    hold = world.client.reserve(vcpu())
    world.client.boot(vcpu(key="old", queue_for=60), wait=False)
    world.run()
    world.client.cancel(hold.id)
    world.client.boot(vcpu(key="new", queue_for=60), wait=False)
    world.run()
    assert states(world) == ["reverted", "committed", "pending"]
    assert world.client.cancel("new").cause == "cancelled"


def test_a_request_may_queue_for_quota(make_world):
    world = make_world(flat(4))
    world.admin.quota_set("default", {"VCPU": 0})
    assert world.client.boot(vcpu(queue_for=5)).cause == "quota"
    world.client.boot(vcpu(queue_for=60), wait=False)
    world.run(5)
    world.admin.quota_set("default", {"VCPU": 1})
    world.run(2)
    assert states(world) == ["reverted", "committed"]


def test_a_flavor_sizes_the_request_and_a_key_outlives_its_change(make_world):
    world = make_world(flat(8))
    with pytest.raises(BadInput, match="no flavor is named 'small'"):
        world.client.boot({"flavor": "small"})
    world.admin.flavor_import({"flavors": [{"name": "small", **vcpu(2)}]})
    booted = world.client.boot({"flavor": "small", "key": "k"})
    assert booted.instances[0].allocations == {"a": {"VCPU": 2}}
    assert world.admin.flavor_import({"flavors": [{"name": "small", **vcpu(3)}]}).changed
    assert world.client.boot({"flavor": "small", "key": "k"}).id == booted.id
    assert world.client.capacity({"flavor": "small"}).count == 2


def test_the_optimistic_driver_leaves_overbooking_to_the_hosts(make_world):
    world = make_world(flat(1, 1), workers=2, scheduler_driver="optimistic")
    for worker in world.workers:
        worker.client.explain(vcpu())  # both now see both hosts empty
    world.at_once([vcpu(), vcpu()])
    assert states(world) == ["committed"] * 2
    assert sum(len(each.claims) for each in world.admin.list()) == 3
    assert not any(each.reason for each in world.admin.host_list())
    assert world.settled()


def test_capacity_and_explain_count_the_quota(make_world):
    world = make_world(flat(8, 8))
    world.admin.quota_set("default", {"VCPU": 5})
    assert world.client.capacity(vcpu(2)).count == 2
    assert world.client.capacity(vcpu(2, project="other")).count == 8
    assert world.client.explain(vcpu(6)).cause == "quota"
    assert world.client.explain(vcpu(2, count=3)).would_fit == vcpu(2, count=2)
    assert world.client.explain(vcpu(5)).fits
    assert world.admin.list() == []


def numa(*sizes):
    nodes = [{"name": f"numa{i}", "inventory": {"VCPU": size}} for i, size in enumerate(sizes)]
    return {"name": "a", "children": nodes}


def test_a_reshape_moves_live_claims_into_the_new_tree(make_world):
    world = make_world(flat(8))
    world.client.boot(vcpu(3, count=2))
    world.add_hosts([numa(4, 4)])
    world.run(2)
    moved = sorted(path for each in world.admin.instance_list() for path in each.allocations)
    assert moved == ["a/numa0", "a/numa1"]
    assert sorted(path for each in world.journals["a"].counted("a") for path in each.share) == moved
    assert world.client.boot({"parts": {"cpu": vcpu(2)}}).cause == "no-capacity"
    assert world.settled()


def test_a_reshape_that_would_not_fit_names_the_instance_and_changes_nothing(make_world):
    world = make_world(flat(8))
    world.client.boot({"name": "wide", "parts": {"cpu": vcpu(6)}})
    with pytest.raises(Refused, match="'wide'"):
        world.admin.fleet_import({"hosts": [numa(4, 4)]})
    assert world.admin.fleet_export() == {"hosts": flat(8)}


def test_a_reshape_lets_a_wide_guest_span_the_new_nodes(make_world):
    world = make_world(flat(8))
    world.client.boot(vcpu(6))
    world.add_hosts([numa(4, 4)])
    world.run(2)
    (instance,) = world.admin.instance_list()
    assert instance.allocations == {"a/numa0": {"VCPU": 4}, "a/numa1": {"VCPU": 2}}
    assert world.settled()


def test_a_host_with_nodes_serves_a_ledger_that_holds_it_as_flat(make_world):
    world = make_world(flat(10), books=[numa(4, 4)])
    assert world.client.boot(vcpu(6)).state == "committed"
    assert "2 of 8 VCPU free" in world.client.boot(vcpu(3)).reason


@pytest.mark.parametrize(("sizes", "homes"), [((16, 8), {"b"}), ((16, 2), set())])
def test_an_affinity_gang_that_a_host_takes_only_part_of_tries_another(make_world, sizes, homes):
    world = make_world(flat(*sizes), books=flat(2))
    world.client.boot(vcpu(count=3, group={"name": "g", "policy": "affinity"}))
    world.run(2)
    assert {each.host for each in world.admin.instance_list()} == homes
    assert world.settled()

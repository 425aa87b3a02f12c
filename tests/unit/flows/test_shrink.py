"""A resize needs room and quota only for what it adds."""

import pytest

from reserver.model.specs.host import parse_host
from tests.world import vcpu


def host(ratio, numa=False):
    inventory = {"VCPU": {"total": 4, "allocation_ratio": ratio}, "MEMORY_MB": 64}
    below = {"children": [{"name": "numa0", "inventory": inventory}]}
    return {"name": "a", **(below if numa else {"inventory": inventory})}


def overfull(make_world, ratio, numa=False, agent_has_numa=None):
    """Three guests of 4 VCPU, on a host whose ratio is then lowered in the ledger and the agent."""
    own = numa if agent_has_numa is None else agent_has_numa
    world = make_world([host(4, numa)], [host(4, own)])
    booted = world.client.boot({"resources": {"VCPU": 4, "MEMORY_MB": 8}, "count": 3})
    world.admin.fleet_import({"hosts": [host(ratio, numa)]})
    world.books["a"] = parse_host(host(ratio, own), "host")
    world.restart_agent("a")
    return world, booted.instances[0].id


@pytest.mark.parametrize(("numa", "agent_has_numa"), [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize("ratio", [2, 0.25, 0.1])
def test_a_guest_shrinks_in_place_on_an_overfull_host(make_world, ratio, numa, agent_has_numa):
    world, id = overfull(make_world, ratio, numa, agent_has_numa)
    resized = world.client.instance_resize(id, {"VCPU": 2})
    assert (resized.state, resized.reason) == ("committed", None)
    world.run(5)
    assert (world.used(), world.guests("a")) == ({"a": 10}, ["running"] * 3)
    assert world.client.boot(vcpu(1)).cause == "no-capacity"


def test_another_class_may_grow_but_the_overfull_one_may_not(make_world):
    world, id = overfull(make_world, 2)
    assert world.client.instance_resize(id, {"MEMORY_MB": 48}).state == "committed"
    world.run(5)
    assert world.client.instance_resize(id, {"VCPU": 5}).cause == "no-capacity"
    assert world.client.instance_resize(id, {"VCPU": 1, "MEMORY_MB": 49}).cause == "no-capacity"
    assert (world.used(), world.used("MEMORY_MB")) == ({"a": 12}, {"a": 64})


def test_a_guest_shrinks_under_a_lowered_quota(make_world):
    world = make_world([host(4)])
    id = world.client.boot(vcpu(4, count=3)).instances[0].id
    world.admin.quota_set("default", {"VCPU": 2, "INSTANCES": 1})
    assert world.client.instance_resize(id, {"VCPU": 3}).state == "committed"
    world.run(5)
    assert world.admin.quota_show().used["VCPU"] == 11
    assert world.client.instance_resize(id, {"VCPU": 4}).cause == "quota"
    assert {each.kind for each in world.findings()} == {"over-ceiling"}


def test_a_smaller_disk_is_refused_without_trying_a_host_and_the_history_has_the_rest(make_world):
    world = make_world([{"name": n, "inventory": {"VCPU": 4, "DISK_GB": 50}} for n in "ab"])
    booted = world.client.boot({"resources": {"VCPU": 2, "DISK_GB": 20}, "host": "a"})
    id = booted.instances[0].id
    refused = world.client.instance_resize(id, {"DISK_GB": 19})
    assert (refused.cause, refused.claims) == ("refused", ())
    assert refused.reason == "A disk cannot shrink: DISK_GB must be at least 20."

    resized = world.client.instance_resize(id, {"VCPU": 1})
    world.run(5)
    (moved,) = world.client.instance_move(id, live=True).reservations
    assert [each.detail for each in world.client.show(booted.id).history[-2:]] == [
        f"resized by reservation {resized.id}",
        f"moved from a to b by reservation {moved}",
    ]

"""Faults that other schedulers' users met with policies and gangs, each with the right outcome."""

import pytest

from tests.world import flat, vcpu


def test_refusals_by_policy_or_quota_mark_no_host(make_world):
    world = make_world(flat(100, 4))
    apart = vcpu(group={"name": "g", "policy": "anti-affinity"})
    world.client.boot(apart | {"count": 2})
    world.admin.quota_set("poor", {"VCPU": 0})
    first = world.client.explain(vcpu()).hosts
    causes = [world.client.boot(r).cause for r in [apart, vcpu(project="poor")] * 10]
    assert causes == ["no-capacity", "quota"] * 10
    assert [(each.avoided, each.reason) for each in world.admin.host_list()] == [(False, None)] * 2
    assert world.client.explain(vcpu()).hosts == first == ("a",)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("queue_for", "loser"), [(None, "reverted"), (60, "pending")])
def test_of_two_gangs_for_too_few_slots_one_gets_all(make_world, workers, queue_for, loser):
    world = make_world(flat(2, 2, 2, 2), workers=workers)
    world.at_once([vcpu(count=6, queue_for=queue_for)] * 2)
    outcomes = sorted((each.state, len(each.instances)) for each in world.admin.list())
    assert outcomes == [("committed", 6), (loser, 0)]

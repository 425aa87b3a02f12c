from collections import Counter

import pytest
from msgspec.structs import replace

from reserver.model.specs.host import Host
from reserver.scheduler import capacity as module
from reserver.scheduler.capacity import capacity
from reserver.scheduler.scheduler import Scheduler
from tests.unit.scheduler.fleets import fleet, free, gpus, host, node, part, query_for
from tests.unit.scheduler.random_cases import case, with_filter


def boots(scheduler, query):
    """How many single boots succeed, one after another."""
    members, group, count = Counter(query.members), query.request.group, 0
    while placed := scheduler.fit(replace(query, count=1, least=1, members=members)):
        count += 1
        if group:
            members[scheduler.snapshot.host(placed[0].host).domain(group.domain)] += 1
    return count


@pytest.mark.parametrize("simulated", [0, 3, module.SIMULATED_BOOTS])
def test_capacity_is_what_then_boots_or_an_admitted_lower_bound(simulated, monkeypatch):
    monkeypatch.setattr(module, "SIMULATED_BOOTS", simulated)
    seen = Counter()
    for seed in range(450):
        snapshot, scheduler, query = case(seed)
        before = free(snapshot)
        answer = capacity(scheduler, query, None)
        assert free(snapshot) == before, seed
        booted = boots(scheduler, query)
        assert answer.count == booted if answer.exact else answer.count <= booted, seed
        seen[answer.exact, answer.count > 0] += 1
    assert seen[True, True] > 60
    assert bool(seen[False, True]) == (simulated < 100)


def test_each_zone_counts_what_boots_if_all_go_there():
    total = 0
    for seed in range(150):
        _, scheduler, query = case(seed)
        for zone, count in capacity(scheduler, query, "zone").domains.items():
            there = replace(query, request=replace(query.request, zone=zone))
            assert count == boots(case(seed)[1], there), seed
            total += count
    assert total > 100


def test_common_trees_need_no_simulation(monkeypatch):
    monkeypatch.setattr(module, "SIMULATED_BOOTS", 0)
    nodes = [node(f"n{n}", *gpus(10, 10, 10), VCPU=8 + 20 * n) for n in range(2)]
    _, scheduler = fleet(host("a", *nodes, MEMORY_MB=100))
    near = {"same_subtree": [["cpu", "gpu"]]}
    for query, count in [
        (query_for(resources={"VCPU": 1, "MEMORY_MB": 1}, parts={"gpu": part(VGPU=3)}), 18),
        (query_for(resources={"VCPU": 1}, parts={"gpu": part(2, VGPU=10)}), 3),
        (query_for(parts={"cpu": part(VCPU=4), "gpu": part(VGPU=10)}, **near), 5),
    ]:
        answer = capacity(scheduler, query, None)
        assert (answer.count, answer.exact) == (count, True)


def test_equivalent_hosts_are_simulated_once(monkeypatch):
    monkeypatch.setattr(module, "SIMULATED_BOOTS", 10)
    tree = host("x", *gpus(5, 5)).tree
    _, scheduler = fleet(*(Host(f"h{n}", tree) for n in range(500)))
    answer = capacity(scheduler, query_for(parts={"a": part(VGPU=2), "b": part(VGPU=3)}), None)
    assert (answer.count, answer.exact) == (1000, True)


def test_a_new_affinity_group_is_counted_where_its_first_boot_would_go():
    _, scheduler = fleet(host("big", VCPU=9), host("small", VCPU=2), strategy="pack")
    answer = capacity(scheduler, query_for(group={"name": "g", "policy": "affinity"}), None)
    assert answer.count == 2
    assert "'g' would stay in the host of its first boot, 'small'" in answer.reason


def test_a_filter_that_rejects_a_filling_host_is_honoured(monkeypatch):
    with_filter(monkeypatch, lambda hosts: (hosts.free("VCPU") > 3) & (hosts.name != "c"))
    total = 0
    for seed in range(150):
        snapshot, _, query = case(seed)
        scheduler = Scheduler(snapshot, filters=["headroom"])
        answer = capacity(scheduler, query, None)
        assert (answer.count, answer.exact) == (boots(scheduler, query), True), seed
        total += answer.count
    assert total > 100

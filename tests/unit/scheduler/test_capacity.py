from collections import Counter

import pytest
from msgspec.structs import replace

from reserver.model.specs.host import Host
from reserver.scheduler import capacity as module
from reserver.scheduler.capacity import capacity
from reserver.scheduler.scheduler import Scheduler
from tests.unit.scheduler.fleets import ask, fleet, free, gpus, host, node, part
from tests.unit.scheduler.random_cases import case, with_filter


def boots(scheduler, asked):
    """How many single boots succeed, one after another."""
    members, group, count = Counter(asked.members), asked.request.group, 0
    while placed := scheduler.fit(replace(asked, count=1, least=1, members=members)):
        count += 1
        if group:
            members[scheduler.snapshot.host(placed[0].host).domain(group.domain)] += 1
    return count


@pytest.mark.parametrize("rehearsals", [0, 3, module.REHEARSALS])
def test_capacity_is_what_then_boots_or_an_admitted_lower_bound(rehearsals, monkeypatch):
    monkeypatch.setattr(module, "REHEARSALS", rehearsals)
    seen = Counter()
    for seed in range(450):
        snapshot, scheduler, asked = case(seed)
        before = free(snapshot)
        answer = capacity(scheduler, asked, None)
        assert free(snapshot) == before, seed
        booted = boots(scheduler, asked)
        assert answer.count == booted if answer.exact else answer.count <= booted, seed
        seen[answer.exact, answer.count > 0] += 1
    assert seen[True, True] > 60
    assert bool(seen[False, True]) == (rehearsals < 100)


def test_each_zone_counts_what_boots_if_all_go_there():
    total = 0
    for seed in range(150):
        _, scheduler, asked = case(seed)
        for zone, count in capacity(scheduler, asked, "zone").domains.items():
            there = replace(asked, request=replace(asked.request, zone=zone))
            assert count == boots(case(seed)[1], there), seed
            total += count
    assert total > 100


def test_common_trees_need_no_rehearsal(monkeypatch):
    monkeypatch.setattr(module, "REHEARSALS", 0)
    nodes = [node(f"n{n}", *gpus(10, 10, 10), VCPU=8 + 20 * n) for n in range(2)]
    _, scheduler = fleet(host("a", *nodes, MEMORY_MB=100))
    near = {"same_subtree": [["cpu", "gpu"]]}
    for asked, count in [
        (ask(resources={"VCPU": 1, "MEMORY_MB": 1}, parts={"gpu": part(VGPU=3)}), 18),
        (ask(resources={"VCPU": 1}, parts={"gpu": part(2, VGPU=10)}), 3),
        (ask(parts={"cpu": part(VCPU=4), "gpu": part(VGPU=10)}, **near), 5),
    ]:
        answer = capacity(scheduler, asked, None)
        assert (answer.count, answer.exact) == (count, True)


def test_like_hosts_are_rehearsed_once(monkeypatch):
    monkeypatch.setattr(module, "REHEARSALS", 10)
    tree = host("x", *gpus(5, 5)).tree
    _, scheduler = fleet(*(Host(f"h{n}", tree) for n in range(500)))
    answer = capacity(scheduler, ask(parts={"a": part(VGPU=2), "b": part(VGPU=3)}), None)
    assert (answer.count, answer.exact) == (1000, True)


def test_a_new_affinity_group_is_counted_where_its_first_boot_would_go():
    _, scheduler = fleet(host("big", VCPU=9), host("small", VCPU=2), strategy="pack")
    answer = capacity(scheduler, ask(group={"name": "g", "policy": "affinity"}), None)
    assert answer.count == 2
    assert "'g' would keep to the host of its first boot, 'small'" in answer.reason


def test_a_filter_that_turns_against_a_filling_host_is_honoured(monkeypatch):
    with_filter(monkeypatch, lambda hosts: (hosts.free("VCPU") > 3) & (hosts.name != "c"))
    total = 0
    for seed in range(150):
        snapshot, _, asked = case(seed)
        scheduler = Scheduler(snapshot, filters=["headroom"])
        answer = capacity(scheduler, asked, None)
        assert (answer.count, answer.exact) == (boots(scheduler, asked), True), seed
        total += answer.count
    assert total > 100

"""Requests with `allow_flat`, on hosts whose NUMA nodes are known and on those that are flat."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from reserver.scheduler.capacity import capacity
from reserver.scheduler.explain import explain
from tests.unit.scheduler import brute_force
from tests.unit.scheduler.fleets import fleet, host, node, part, query_for
from tests.unit.scheduler.test_properties import random_host, random_shape, random_use

PAGES = {"numa": part(2, VCPU=2, CUSTOM_HUGEPAGES_2M=512)}


def without_numa_parts(request):
    resources, parts = Counter(request.resources), {}
    for name, each in request.parts.items():
        if each.traits or "VGPU" in each.resources:
            parts[name] = each
        else:
            resources.update({c: n * each.count for c, n in each.resources.items()})
    subtrees = tuple(each for each in request.same_subtree if set(each) <= set(parts))
    return replace(request, resources=dict(resources), parts=parts, same_subtree=subtrees)


def test_a_flat_host_gives_the_totals_and_any_other_gives_the_parts():
    gained = 0
    for seed in range(300):
        rng = random.Random(seed)
        shape = random_shape(rng)
        if len(shape["parts"]) < 2:
            shape["parts"]["numa"] = part(2, VCPU=1, MEMORY_MB=rng.randint(1, 2))
        query = query_for(4, 1, allow_flat=True, **shape)
        snapshot, scheduler = fleet()
        most, requests = 0, {}
        for each in (random_host(rng, name) for name in "abc"):
            snapshot.put(each, use := random_use(rng, each))
            request = query.request if each.tree.children else without_numa_parts(query.request)
            requests[each.name] = request
            most += (fit := brute_force.most_on_host(each, brute_force.flat(use), request, 4))
            gained += fit > brute_force.most_on_host(each, brute_force.flat(use), query.request, 4)
        assert explain(scheduler, query).fits == bool(most), seed
        assert bool(capacity(scheduler, query).count) == bool(most), seed
        placed = scheduler.fit(query) or []
        assert len(placed) == min(most, 4), seed
        for each in placed:
            ways = brute_force.ways(snapshot.host(each.host), requests[each.host])
            assert (brute_force.flat(each.allocations), each.mappings) in ways, seed
    assert gained > 15


@pytest.mark.parametrize(
    ("pages", "taken", "count"),
    [
        ({}, {"MEMORY_MB": 2048}, 3),
        ({"CUSTOM_HUGEPAGES_2M": 2048}, {"CUSTOM_HUGEPAGES_2M": 1024}, 2),
        ({"CUSTOM_HUGEPAGES_1G": 64}, None, 0),
    ],
)
def test_huge_pages_count_as_memory_on_a_flat_host_that_lists_none(pages, taken, count):
    _, scheduler = fleet(host("a", VCPU=64, MEMORY_MB=8191, **pages))
    query = query_for(9, 1, parts=PAGES, allow_flat=True)
    assert scheduler.fit(query_for(parts=PAGES)) is None
    assert capacity(scheduler, query).count == count
    allocations = [each.allocations["a"] for each in scheduler.fit(query) or ()]
    assert allocations == [{"VCPU": 4} | (taken or {})] * count


def test_a_host_that_is_known_to_have_one_node_is_ruled_out():
    _, scheduler = fleet(host("a", node("numa0", VCPU=64, CUSTOM_HUGEPAGES_2M=4096)))
    assert "only 1 NUMA node has" in scheduler.place(query_for(parts=PAGES, allow_flat=True)).reason


def test_a_rejection_says_what_the_flat_host_lacks():
    _, scheduler = fleet(host("a", VCPU=64, MEMORY_MB=2000))
    answer = explain(scheduler, query_for(parts=PAGES, allow_flat=True))
    assert "it has 2000 MEMORY_MB free, not 2048; 2000 MEMORY_MB would fit on a." in answer.reason
    assert answer.would_fit["resources"] == {"VCPU": 4, "MEMORY_MB": 2000}

"""Each weigher makes its choice, and with a multiplier of 0 the other choice is made."""

import pytest

from reserver.model.query import Rejection
from tests.unit.scheduler.fleets import fleet, free, gpus, host, names, node, part, query_for

both = pytest.mark.parametrize("strategy", ["spread", "pack"])
CPU_AND_GPU = {"cpu": part(VCPU=2), "gpu": part(VGPU=1)}


def on_and_off(weigher, strategy, hosts, query, used=None, load=None):
    """The providers taken with the weigher as it comes, and with it off."""
    taken = []
    for weighers in ({}, {weigher: 0}):
        snapshot, scheduler = fleet(*hosts, strategy=strategy, weighers=weighers)
        for path, amounts in (used or {}).items():
            snapshot.charge(path.partition("/")[0], {path: amounts})
        for name, value in (load or {}).items():
            snapshot.set_condition(name, "up", load=value)
        (placement,) = scheduler.place(query)
        taken.append(sorted(placement.allocations))
    return taken


@both
@pytest.mark.parametrize("subtree", [[], [["cpu", "gpu"]]])
def test_a_gpu_is_taken_beside_more_spare_memory(strategy, subtree):
    nodes = [node(name, *gpus(1), VCPU=8, MEMORY_MB=1000) for name in ("n0", "n1")]
    query = query_for(parts=CPU_AND_GPU, same_subtree=subtree)
    used = {"a/n0": {"MEMORY_MB": 100}}
    assert on_and_off("numa_memory", strategy, [host("a", *nodes)], query, used) == [
        ["a/n1", "a/n1/gpu0"],
        ["a/n0", "a/n0/gpu0"],
    ]


def test_spare_memory_beside_a_gpu_outranks_spare_cpus():
    nodes = [
        node("n0", *gpus(1), VCPU=64, MEMORY_MB=800),
        node("n1", *gpus(1), VCPU=2, MEMORY_MB=900),
    ]
    parts = {"cpu": part(VCPU=2, MEMORY_MB=100), "gpu": part(VGPU=1)}
    query = query_for(parts=parts, same_subtree=[["cpu", "gpu"]])
    assert fleet(host("a", *nodes))[1].place(query)[0].mappings["gpu"] == ("a/n1/gpu0",)


@pytest.mark.parametrize(
    ("weighers", "left"), [({"even_devices": 1}, [2, 2, 2, 2]), ({"even_devices": 0}, [0, 0, 4, 4])]
)
def test_work_is_spread_evenly_over_the_gpus_of_all_nodes(weighers, left):
    nodes = [node(name, *gpus(4, 4), VCPU=64) for name in ("n0", "n1")]
    snapshot, scheduler = fleet(host("a", *nodes), weighers=weighers | {"spare": 0})
    scheduler.place(query_for(8, parts=CPU_AND_GPU))
    slots = free(snapshot)["a"]
    assert slots[1:3] + slots[4:6] == left


def test_unlike_gpus_are_filled_to_the_same_share():
    snapshot, scheduler = fleet(host("a", *gpus(12, 4)), weighers={"even_devices": 1})
    scheduler.place(query_for(8, resources={"VGPU": 1}))
    assert free(snapshot) == {"a": [6, 2]}


@both
@pytest.mark.parametrize(
    "request_", [{"parts": CPU_AND_GPU}, {"resources": {"VCPU": 2, "VGPU": 1}}]
)
def test_cpus_go_to_the_node_whose_gpu_is_free(strategy, request_):
    hosts = [host("a", *(node(name, *gpus(1), VCPU=8) for name in ("n0", "n1")))]
    used = {"a/n0/gpu0": {"VGPU": 1}}
    assert on_and_off("near_device", strategy, hosts, query_for(**request_), used) == [
        ["a/n1", "a/n1/gpu0"],
        ["a/n0", "a/n1/gpu0"],
    ]


@both
def test_a_host_where_gpus_can_be_near_is_preferred_and_a_far_one_still_serves(strategy):
    far = host("far", node("n0", *gpus(1), VCPU=2), node("n1", *gpus(1), VCPU=0))
    near = host("near", node("n0", VCPU=0), node("n1", *gpus(1, 1), VCPU=2))
    query = query_for(parts={"cpu": part(VCPU=2), "gpu": part(2, VGPU=1)})
    assert on_and_off("near_device", strategy, [far, near], query) == [
        ["near/n1", "near/n1/gpu0", "near/n1/gpu1"],
        ["far/n0", "far/n0/gpu0", "far/n1/gpu0"],
    ]
    _, scheduler = fleet(far, near, strategy=strategy)
    assert names(scheduler.place(query) + scheduler.place(query)) == ["near", "far"]


@both
@pytest.mark.parametrize("memory", ["MEMORY_MB", "CUSTOM_HUGEPAGES_2M"])
def test_cpus_and_memory_share_a_node_where_they_can(strategy, memory):
    split = host("a", node("n0", VCPU=4, **{memory: 1}), node("n1", VCPU=1, **{memory: 4}))
    whole = host("b", node("n0", VCPU=3, **{memory: 1}), node("n1", VCPU=2, **{memory: 4}))
    query = query_for(resources={"VCPU": 2, memory: 2})
    assert on_and_off("one_node", strategy, [split, whole], query) == [["b/n1"], ["a/n0", "a/n1"]]
    assert on_and_off("one_node", strategy, [split], query) == [["a/n0", "a/n1"]] * 2


@pytest.mark.parametrize(("strategy", "other"), [("spread", "gpu"), ("pack", "small_gpu")])
@pytest.mark.parametrize("device", ["VGPU", "CUSTOM_GPU_MILLI"])
@pytest.mark.parametrize("everywhere", [{}, {"CUSTOM_CPU_MILLI": 9, "CUSTOM_LICENCE": 9}])
def test_plain_work_takes_a_gpu_host_last(strategy, other, device, everywhere):
    hosts = [
        host("gpu", node("gpu0", **{device: 1}), VCPU=64, **everywhere),
        host("small_gpu", node("gpu0", **{device: 1}), VCPU=1, **everywhere),
        host("plain", VCPU=2, DISK_GB=9, CUSTOM_HUGEPAGES_1G=9, PCPU=9, **everywhere),
    ]
    assert on_and_off("save_devices", strategy, hosts, query_for()) == [["plain"], [other]]
    assert names(fleet(*hosts, strategy=strategy)[1].place(query_for(3))) == [
        "plain",
        "plain",
        other,
    ]


@both
def test_load_weighs_under_each_strategy(strategy):
    hosts = [host("a", VCPU=4), host("b", VCPU=4)]
    assert on_and_off("idle", strategy, hosts, query_for(), load={"a": 0.9, "b": 0.2}) == [
        ["b"],
        ["a"],
    ]
    assert (
        on_and_off("idle", strategy, hosts[:1], query_for(), load={"a": float("inf")})
        == [["a"]] * 2
    )


@pytest.mark.parametrize(("multiplier", "chosen"), [(1e308, "b"), (-1e308, "a")])
def test_no_multiplier_lifts_an_avoided_host(multiplier, chosen):
    hosts = [host("x", VCPU=99), host("y", VCPU=1), host("a", VCPU=2), host("b", VCPU=3)]
    snapshot, scheduler = fleet(*hosts, weighers={"spare": multiplier, "idle": 1e308})
    for name in "xy":
        snapshot.set_condition(name, "up", avoided=True)
    assert names(scheduler.place(query_for())) == [chosen]


def test_huge_pages_are_a_class_for_each_size_with_its_own_units():
    small = {"total": 4096, "min_unit": 512, "max_unit": 2048, "step_size": 256}
    nodes = [
        node("n0", VCPU=8, CUSTOM_HUGEPAGES_2M=small),
        node("n1", VCPU=8, CUSTOM_HUGEPAGES_1G=2),
    ]
    _, scheduler = fleet(host("a", *nodes))

    def place(**pages):
        return scheduler.place(query_for(resources={"VCPU": 1, **pages}))

    for pages in (256, 600, 2304):
        assert isinstance(place(CUSTOM_HUGEPAGES_2M=pages), Rejection)
    assert place(CUSTOM_HUGEPAGES_2M=768)[0].allocations == {
        "a/n0": {"VCPU": 1, "CUSTOM_HUGEPAGES_2M": 768}
    }
    assert place(CUSTOM_HUGEPAGES_1G=2)[0].allocations == {
        "a/n1": {"VCPU": 1, "CUSTOM_HUGEPAGES_1G": 2}
    }
    assert isinstance(place(CUSTOM_HUGEPAGES_1G=1), Rejection)


def test_fit_charges_only_a_whole_gang_and_attempt_whatever_fits():
    snapshot, scheduler = fleet(host("a", VCPU=3))
    assert scheduler.fit(query_for(4)) is None
    assert names(scheduler.fit(query_for())) == ["a"]
    assert names(scheduler.attempt(query_for(4)).placed) == ["a", "a"]
    assert free(snapshot) == {"a": [0]}
    assert fleet()[1].fit(query_for()) is None
    assert fleet()[1].attempt(query_for()).placed == []


def test_a_flat_host_counts_as_one_node_when_trees_join_the_fleet():
    snapshot, scheduler = fleet(host("flat", *gpus(2), VCPU=4, MEMORY_MB=2))
    query = query_for(resources={"VCPU": 2, "MEMORY_MB": 1, "VGPU": 1})
    assert names(scheduler.place(query)) == ["flat"]
    snapshot.put(host("far", node("n0", VCPU=99), node("n1", *gpus(99), MEMORY_MB=99)), {})
    snapshot.put(host("near", node("n0", *gpus(1), VCPU=9, MEMORY_MB=9), node("n1", VCPU=1)), {})
    assert [scheduler.place(query)[0].host for _ in range(3)] == ["flat", "near", "far"]

"""The default strategy fills hosts and devices that are in use, and spreads other work."""

import pytest

from tests.unit.scheduler.fleets import fleet, free, gpus, host, names, node, part, query_for

KINDS = {
    "flat": (lambda name: host(name, VCPU=64, PGPU=8), {"PGPU": 1}),
    "other class": (lambda name: host(name, VCPU=64, CUSTOM_FPGA=8), {"CUSTOM_FPGA": 1}),
    "tree": (lambda name: host(name, *gpus(*[1] * 8), VCPU=64), {"VGPU": 1}),
    "fractions": (
        lambda name: host(name, *(node(n, *gpus(1000), VCPU=32) for n in ("n0", "n1"))),
        {"VGPU": 250},
    ),
}
ONE = {"VCPU": 4, "VGPU": 1}


def with_use(hosts, used, **settings):
    snapshot, scheduler = fleet(*hosts, **settings)
    for path, amounts in used.items():
        snapshot.charge(path.partition("/")[0], {path: amounts})
    return scheduler


def eights(*called):
    return [host(name, VCPU=64, VGPU=8) for name in called]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("counts", [[20], [1] * 20])
def test_hosts_are_filled_one_after_another(kind, counts):
    make, device = KINDS[kind]
    _, scheduler = fleet(*(make(f"h{number}") for number in range(16)))
    placed = [
        p for n in counts for p in scheduler.place(query_for(n, resources={"VCPU": 4} | device))
    ]
    assert names(placed) == ["h0"] * 8 + ["h1"] * 8 + ["h2"] * 4


def test_a_large_busy_host_in_use_comes_before_a_small_idle_one():
    hosts = [host("small", VCPU=4, VGPU=1), host("large", *gpus(*[1] * 32), VCPU=999)]
    scheduler = with_use(hosts, {"large/gpu0": {"VGPU": 1}})
    scheduler.snapshot.set_condition("large", "up", load=50)
    assert names(scheduler.place(query_for(resources=ONE))) == ["large"]


def test_the_fullest_host_in_use_and_the_smallest_idle_one_come_first():
    hosts = [*eights("idle", "low", "high"), host("small", VCPU=16, VGPU=2)]
    scheduler = with_use(hosts, {"low": {"VGPU": 6}, "high": {"VGPU": 7}})
    assert names(scheduler.place(query_for(4, resources=ONE))) == ["high", "low", "low", "small"]


def test_a_fraction_joins_a_device_in_use_although_another_host_is_fuller():
    hosts = [host(name, *gpus(4, 4)) for name in "ab"]
    scheduler = with_use(hosts, {"a/gpu0": {"VGPU": 4}, "b/gpu1": {"VGPU": 1}})
    assert [*scheduler.place(query_for(resources={"VGPU": 1}))[0].allocations] == ["b/gpu1"]


@pytest.mark.parametrize("request_", [{"resources": ONE}, {"parts": {"gpu": part(VGPU=1)}}])
def test_a_fraction_joins_a_device_in_use_although_another_node_has_more_memory(request_):
    nodes = [node(name, *gpus(100), VCPU=8, MEMORY_MB=100) for name in ("n0", "n1")]
    used = {"a/n1": {"MEMORY_MB": 90}, "a/n1/gpu0": {"VGPU": 1}}
    (placed,) = with_use([host("a", *nodes)], used).place(query_for(**request_))
    assert "a/n1/gpu0" in placed.allocations


@pytest.mark.parametrize("domain", ["host", "zone"])
def test_soft_anti_affinity_outranks_filling(domain):
    group = {"name": "g", "policy": "soft-anti-affinity", "domain": domain}
    placed = fleet(*eights(*"abc"))[1].place(query_for(3, resources=ONE, group=group))
    assert names(placed) == ["a", "b", "c"]


def test_plain_work_is_spread_even_if_a_few_devices_are_in_use():
    hosts = [host(name, VCPU=16, SRIOV_NET_VF=64) for name in "abc"]
    scheduler = with_use(hosts, {"b": {"SRIOV_NET_VF": 1}})
    assert sorted(names(scheduler.place(query_for(6)))) == [*"aabbcc"]


@pytest.mark.parametrize(
    ("weighers", "chosen"),
    [({}, "bcbc"), ({"busy_devices": 0}, "aaaa"), ({"save_devices": 0}, "aaaa")],
)
def test_plain_work_is_spread_over_the_hosts_whose_devices_are_taken(weighers, chosen):
    used = {name: {"VCPU": 32, "VGPU": 8} for name in "bc"}
    scheduler = with_use(eights(*"abc"), used, weighers=weighers)
    assert names(scheduler.place(query_for(4))) == [*chosen]


def test_devices_can_still_be_spread():
    hosts = [host(name, *gpus(4, 4)) for name in "ab"]
    snapshot, scheduler = fleet(*hosts, weighers={"fill_devices": 0, "even_devices": 1})
    scheduler.place(query_for(4, resources={"VGPU": 1}))
    assert free(snapshot) == {"a": [3, 3], "b": [3, 3]}


def test_even_devices_alone_spreads_within_the_host_that_is_being_filled():
    snapshot, scheduler = fleet(*(host(n, *gpus(4, 4)) for n in "ab"), weighers={"even_devices": 1})
    scheduler.place(query_for(4, resources={"VGPU": 1}))
    assert free(snapshot) == {"a": [2, 2], "b": [4, 4]}

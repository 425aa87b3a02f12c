import pytest

from reserver.model.query import Placement, Rejection
from reserver.scheduler.search import attempt
from tests.unit.scheduler.fleets import fleet, free, gpus, host, names, node, part, query_for


def test_a_placement_names_each_provider_and_part():
    numa0 = node("numa0", node("gpu0", VGPU=1), VCPU=64)
    numa1 = node("numa1", *gpus(1, 1), VCPU=8)
    _, scheduler = fleet(host("a", numa0, numa1, DISK_GB=10))
    parts = {"cpu": part(VCPU=2), "gpu": part(2, VGPU=1)}
    query = query_for(resources={"DISK_GB": 5}, parts=parts, same_subtree=[["cpu", "gpu"]])
    devices = ("a/numa1/gpu0", "a/numa1/gpu1")
    allocations = {"a": {"DISK_GB": 5}, "a/numa1": {"VCPU": 2}}
    allocations |= {path: {"VGPU": 1} for path in devices}
    assert scheduler.place(query) == [
        Placement("a", allocations, {"cpu": ("a/numa1",), "gpu": devices})
    ]


@pytest.mark.parametrize("strategy", ["pack", "spread"])
@pytest.mark.parametrize(("weighers", "device"), [({}, "a/gpu1"), ({"even_devices": 1}, "a/gpu2")])
def test_the_tightest_device_is_taken_unless_they_are_to_be_even(strategy, weighers, device):
    hosts = [host("a", *gpus(10, 10, 10, 10))]
    snapshot, scheduler = fleet(*hosts, strategy=strategy, weighers=weighers)
    snapshot.set_used("a", {f"a/gpu{n}": {"VGPU": used} for n, used in enumerate((4, 6, 1, 8))})
    assert scheduler.place(query_for(parts={"gpu": part(VGPU=3)}))[0].mappings == {"gpu": (device,)}


def test_a_part_comes_whole_from_one_provider():
    _, scheduler = fleet(
        host("a", node("numa0", VCPU=4), node("numa1", VCPU=4)), host("b", node("numa0", VCPU=6))
    )
    assert names(scheduler.place(query_for(2, 1, parts={"cpu": part(VCPU=6)}))) == ["b"]


def test_top_level_traits_see_only_the_root_and_the_providers_that_serve():
    marked = ["CUSTOM_X"]
    _, scheduler = fleet(
        host("a", node("n0", VCPU=9), node("n1", VCPU=2, traits=marked)),
        host("b", node("gpu", VGPU=1, traits=marked), VCPU=9),
    )
    assert scheduler.place(query_for(traits=marked))[0].allocations == {"a/n1": {"VCPU": 1}}
    assert len(scheduler.place(query_for(99, 1, traits=["!CUSTOM_X"]))) == 18
    assert names(scheduler.place(query_for(9, 1, traits=["in:CUSTOM_X,CUSTOM_Y"]))) == ["a"]


def test_units_bind_each_amount_and_max_unit_also_their_sum():
    _, scheduler = fleet(host("a", VCPU={"total": 64, "min_unit": 2, "max_unit": 6}))

    def two(first, second):
        return scheduler.place(query_for(resources={"VCPU": first}, parts={"p": part(VCPU=second)}))

    assert two(2, 4)[0].allocations == {"a": {"VCPU": 6}}
    assert isinstance(two(1, 3), Rejection)
    assert isinstance(two(4, 4), Rejection)


@pytest.mark.parametrize("isolate", [False, True])
def test_many_equivalent_devices_are_not_permuted(isolate, monkeypatch):
    monkeypatch.setattr(attempt, "WORK_PER_SEARCH", 500)
    _, scheduler = fleet(host("a", *gpus(*range(100, 116))))

    def parts(count):
        return query_for(parts={f"p{n}": part(VGPU=80 + n) for n in range(count)}, isolate=isolate)

    assert scheduler.place(parts(17)).cause == "no-capacity"
    assert len(scheduler.place(parts(8))[0].allocations) == 8


def test_equivalent_subtrees_are_not_permuted():
    nodes = [node(f"numa{n}", *gpus(1, 1, 1), VCPU=64) for n in range(8)]
    _, scheduler = fleet(host("a", *nodes))
    parts = {"cpu": part(VCPU=1), "gpu": part(2, VGPU=1)}
    rejection = scheduler.place(query_for(9, parts=parts, same_subtree=[["cpu", "gpu"]]))
    assert rejection.cause == "no-capacity"
    assert "only 8 of the 9" in rejection.reason


def test_a_gang_is_rearranged_where_one_by_one_falls_short():
    # Best fit would use up the two small devices first, and leave the large one with no partner.
    snapshot, scheduler = fleet(host("a", *gpus(1, 1, 2)), strategy="pack")
    assert len(scheduler.place(query_for(2, parts={"gpu": part(2, VGPU=1)}))) == 2
    assert free(snapshot) == {"a": [0, 0, 0]}


def test_the_work_limit_is_reported_only_if_no_other_host_fits(monkeypatch):
    # The emptiest device for the largest part leaves no room for the others.
    hosts = [host("hard", *gpus(6, 4)), host("easy", *gpus(10))]
    snapshot, scheduler = fleet(*hosts, weighers={"even_devices": 1})
    snapshot.set_condition("easy", "up", avoided=True)
    query = query_for(parts={"a": part(VGPU=4), "b": part(VGPU=3), "c": part(VGPU=3)})
    with monkeypatch.context() as patch:
        patch.setattr(attempt, "WORK_PER_SEARCH", 1)
        patch.setattr(attempt, "WORK_WHEN_SPENT", 1)
        assert names(scheduler.place(query)) == ["easy"]
        assert scheduler.place(query).cause == "search-limit"
    assert names(scheduler.place(query)) == ["hard"]


def test_equivalent_devices_under_different_parents_are_each_tried():
    nodes = [node("n0", *gpus(1), VCPU=1), node("n1", *gpus(1), VCPU=2)]
    # With these, devices are scarcer than nodes and as near the root, so they are chosen first.
    others = [node("n2", VCPU=1), node("n3", VCPU=1), node("broken", VGPU=0)]
    _, scheduler = fleet(host("a", *nodes, *others))
    query = query_for(
        parts={"cpu": part(VCPU=2), "gpu": part(VGPU=1)}, same_subtree=[["cpu", "gpu"]]
    )
    assert scheduler.place(query)[0].mappings == {"cpu": ("a/n1",), "gpu": ("a/n1/gpu0",)}

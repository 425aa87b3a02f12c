"""Top-level CPUs and memory that fit no one NUMA node."""

import itertools
import random

import pytest

from reserver.model.query import Rejection
from reserver.scheduler import capacity as capacity_module
from reserver.scheduler.capacity import capacity
from tests.unit.scheduler.fleets import fleet, gpus, host, names, node, part, query_for
from tests.world import vcpu


def nodes(*sizes):
    """Each size is a node's CPUs and memory."""
    return [node(f"n{i}", VCPU=cpus, MEMORY_MB=mb) for i, (cpus, mb) in enumerate(sizes)]


FOUR = nodes(*[(5, 65536)] * 4)
WIDE = {"VCPU": 8, "MEMORY_MB": 4096}


def test_a_wide_guest_spans_the_fewest_nodes_and_a_part_does_not():
    _, scheduler = fleet(host("a", *FOUR))
    assert isinstance(scheduler.place(query_for(parts={"p": part(**WIDE)})), Rejection)
    (placed,) = scheduler.place(query_for(resources=WIDE))
    assert placed.allocations == {"a/n0": {"VCPU": 5, "MEMORY_MB": 4096}, "a/n1": {"VCPU": 3}}


def test_no_fewer_nodes_could_hold_both_the_cpus_and_the_memory():
    for seed in range(300):
        rng = random.Random(seed)
        sizes = [(rng.randint(1, 8), rng.randint(1, 9000)) for _ in range(rng.randint(2, 6))]
        cpus = rng.randint(max(each for each, _ in sizes) + 1, sum(each for each, _ in sizes))
        mb = rng.randint(1, sum(each for _, each in sizes))
        fewest = min(
            count
            for count in range(1, len(sizes) + 1)
            for some in itertools.combinations(sizes, count)
            if sum(c for c, _ in some) >= cpus and sum(m for _, m in some) >= mb
        )
        _, scheduler = fleet(host("a", *nodes(*sizes)), strategy=rng.choice(["spread", "pack"]))
        (placed,) = scheduler.place(query_for(resources={"VCPU": cpus, "MEMORY_MB": mb}))
        assert len(placed.allocations) == fewest, seed


def test_any_host_with_room_on_one_node_comes_first():
    snapshot, scheduler = fleet(host("roomy", *FOUR), host("tight", *nodes((8, 4096))))
    snapshot.set_condition("tight", "up", avoided=True)
    assert names(scheduler.place(query_for(4, 1, resources=WIDE))) == ["tight", "roomy", "roomy"]


def test_it_spans_the_nodes_of_its_devices():
    with_gpu = node("n4", *gpus(1), VCPU=4, MEMORY_MB=4096)
    _, scheduler = fleet(host("a", *FOUR, with_gpu))
    (placed,) = scheduler.place(query_for(resources=WIDE | {"VGPU": 1}))
    assert sorted(placed.allocations) == ["a/n0", "a/n4", "a/n4/gpu0"]


def test_devices_and_disks_do_not_span():
    pools = [node(f"p{n}", DISK_GB=5, VGPU=1) for n in range(2)]
    _, scheduler = fleet(host("a", *FOUR, *pools))
    for more in {"DISK_GB": 6}, {"VGPU": 2}:
        assert scheduler.place(query_for(resources=WIDE | more)).cause == "no-capacity"


def test_a_gang_that_cannot_fit_is_rejected_without_trying_each_division_of_memory():
    _, scheduler = fleet(host("a", *FOUR, *gpus(9, 7)))
    parts = {"a": part(VGPU=5), "b": part(VGPU=3)}
    query = query_for(2, resources={"MEMORY_MB": 100_000}, parts=parts)
    assert scheduler.place(query).cause == "no-capacity"


def test_a_gang_whose_parts_leave_too_little_to_span_is_rejected_at_once():
    _, scheduler = fleet(host("a", *FOUR))
    query = query_for(2, resources={"MEMORY_MB": 100_000}, parts={"p": part(MEMORY_MB=40_000)})
    assert scheduler.place(query).cause == "no-capacity"


def test_a_guest_may_span_the_most_providers_that_a_host_can_have():
    _, scheduler = fleet(host("a", *nodes(*[(1, 1)] * 1023)))
    assert len(scheduler.place(query_for(resources={"VCPU": 1020}))[0].allocations) == 1020


@pytest.mark.parametrize(("cpus", "count"), [(8, 2), (4, 5), (20, 1), (21, 0)])
def test_capacity_counts_them_without_simulation(cpus, count, monkeypatch):
    monkeypatch.setattr(capacity_module, "SIMULATED_BOOTS", 0)
    answer = capacity(fleet(host("a", *FOUR))[1], query_for(resources=WIDE | {"VCPU": cpus}))
    assert (answer.count, answer.exact) == (count, True)


def test_a_wide_guest_is_explained_booted_moved_and_resized(make_world):
    world = make_world([node(name, *FOUR) for name in "ab"])

    def shares():
        world.run(5)
        (instance,) = world.admin.instance_list()
        return {path: each["VCPU"] for path, each in instance.allocations.items()}

    assert world.client.explain(vcpu(8)).hosts == ("a",)
    id = world.client.boot(vcpu(8)).instances[0].id
    assert shares() == {"a/n0": 5, "a/n1": 3}
    assert world.client.instance_move(id).failed == ()
    assert shares() == {"b/n0": 5, "b/n1": 3}
    assert world.client.instance_resize(id, {"VCPU": 18}).state == "committed"
    assert shares() == {"b/n0": 5, "b/n1": 5, "b/n2": 5, "b/n3": 3}
    assert world.client.instance_resize(id, {"VCPU": 4}).state == "committed"
    assert shares() == {"b/n0": 4}
    assert world.settled()

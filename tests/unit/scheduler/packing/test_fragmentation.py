"""The weigher that learns which shapes come, and keeps devices usable for them."""

import random

import pytest
from msgspec.structs import replace

from reserver.model.query import Rejection
from reserver.scheduler.explain import explain
from reserver.scheduler.packing import fragmentation, request_mix
from tests.bench import packing
from tests.unit.scheduler import random_cases, test_properties
from tests.unit.scheduler.fleets import fleet, free, gpus, host, names, node, part, query_for


def gpu(amount, vcpu=1, count=1, traits=(), **request):
    parts = {"gpu": part(count, traits, VGPU=amount)}
    return query_for(resources={"VCPU": vcpu}, parts=parts, **request)


def teach(scheduler, query, times=16):
    """Ask so many times, and leave the fleet as it was."""
    for _ in range(times):
        placed = scheduler.place(replace(query, request=replace(query.request)))
        for each in [] if isinstance(placed, Rejection) else placed:
            scheduler.snapshot.charge(each.host, each.allocations, -1)


def provider_for(scheduler, query):
    (placement,) = scheduler.attempt(query).take_back()
    return max(placement.allocations)


def before_and_after(hosts, common, query, **settings):
    _, scheduler = fleet(*hosts, strategy="pack", **settings)
    before = provider_for(scheduler, query)
    teach(scheduler, common)
    return before, provider_for(scheduler, query)


def two_gpus():
    """Best fit puts 3 on the first, and leaves a rest there that is too small for a 7."""
    return fleet(host("a", *gpus(8, 10), VCPU=99), strategy="pack")[1]


def keeps_room_for_sevens(scheduler):
    return provider_for(scheduler, gpu(3)) == "a/gpu1"


@pytest.mark.parametrize(("weighers", "after"), [({}, "a/gpu1"), ({"fragments": 0}, "a/gpu0")])
def test_the_device_is_chosen_whose_remainder_stays_usable(weighers, after):
    hosts = [host("a", *gpus(8, 10), VCPU=99)]
    assert before_and_after(hosts, gpu(7), gpu(3), weighers=weighers) == ("a/gpu0", after)


def test_the_last_cpus_beside_a_free_gpu_are_kept_for_it():
    hosts = [host("a", *gpus(1), VCPU=4), host("b", *gpus(1), VCPU=16)]
    assert before_and_after(hosts, gpu(1, vcpu=4), query_for(resources={"VCPU": 2})) == ("a", "b")


def test_a_shortage_of_cpus_is_seen_before_it_strikes():
    hosts = [host("a", *gpus(1, 1, 1), VCPU=12), host("b", *gpus(1, 1, 1), VCPU=20)]
    assert before_and_after(hosts, gpu(1, vcpu=4), query_for(resources={"VCPU": 4})) == ("a", "b")


def test_a_set_of_gpus_is_kept_whole():
    hosts = [host("a", *gpus(1, 1), VCPU=8), host("b", *gpus(1, 1, 1), VCPU=8)]
    assert before_and_after(hosts, gpu(1, count=2), gpu(1)) == ("a/gpu0", "b/gpu0")


def test_a_device_whose_trait_is_in_demand_is_kept():
    hosts = [host("a", node("g0", VGPU=1, traits=["CUSTOM_FAST"]), node("g1", VGPU=1), VCPU=8)]
    assert before_and_after(hosts, gpu(1, traits=["CUSTOM_FAST"]), gpu(1)) == ("a/g0", "a/g1")


def test_a_host_of_a_new_topology_is_weighed_too():
    scheduler = two_gpus()
    teach(scheduler, gpu(7))
    assert keeps_room_for_sevens(scheduler)
    scheduler.snapshot.remove("a")
    nodes = node("n0", *gpus(8, 9, 10), VCPU=50), node("n1", VCPU=1)
    scheduler.snapshot.put(host("b", *nodes), {})
    assert provider_for(scheduler, gpu(3)) == "b/n0/gpu2"


def test_hosts_with_no_devices_are_packed_as_before():
    chosen = []
    for lessons in (0, 64):
        rng = random.Random(0)
        hosts = [host(f"h{n}", VCPU=rng.randint(8, 64)) for n in range(20)]
        snapshot, scheduler = fleet(*hosts, strategy="pack")
        for each in hosts:
            snapshot.set_condition(each.name, "up", load=rng.random())
        teach(scheduler, gpu(1), lessons)
        queries = [query_for(resources={"VCPU": rng.randint(1, 8)}) for _ in range(60)]
        chosen.append([names(scheduler.place(each)) for each in queries])
    assert chosen[0] == chosen[1]


def test_only_new_requests_teach():
    scheduler = two_gpus()
    for _ in range(20):
        scheduler.attempt(gpu(7)).take_back()
        explain(scheduler, gpu(7))
        (placement,) = scheduler.fit(gpu(7))
        scheduler.snapshot.charge("a", placement.allocations, -1)
    teach(scheduler, gpu(7, exclude={"b": "was already tried"}))
    assert not keeps_room_for_sevens(scheduler)
    teach(scheduler, gpu(7))
    assert keeps_room_for_sevens(scheduler)


@pytest.mark.parametrize("named", [{}, {"key": "k"}, {"queue_for": 60}])
def test_a_rejected_request_counts_once_however_often_it_is_tried(named):
    scheduler, first = two_gpus(), gpu(7, zone="nowhere", **named)
    teach(scheduler, gpu(7), 14)
    for _ in range(5):
        again = gpu(7, zone="nowhere", **named) if named else first
        assert isinstance(scheduler.place(again), Rejection)
    assert not keeps_room_for_sevens(scheduler)
    teach(scheduler, gpu(7), 1)
    assert keeps_room_for_sevens(scheduler)


def test_old_requests_fade_from_the_mix(monkeypatch):
    monkeypatch.setattr(request_mix, "_HALF_LIFE", 8)
    monkeypatch.setattr(request_mix, "_REVIEW_EVERY", 16)
    scheduler = two_gpus()
    teach(scheduler, gpu(7), 256)
    assert keeps_room_for_sevens(scheduler)
    teach(scheduler, gpu(5), 48)
    assert not keeps_room_for_sevens(scheduler)


def test_a_common_shape_outlasts_a_flood_of_rare_ones(monkeypatch):
    monkeypatch.setattr(request_mix, "_SHAPES_COUNTED", 4)
    monkeypatch.setattr(fragmentation, "_CELLS_REMEMBERED", 10)
    scheduler = two_gpus()
    for vcpu in range(2, 34):
        teach(scheduler, gpu(7), 1)
        teach(scheduler, gpu(11, vcpu), 1)
    assert keeps_room_for_sevens(scheduler)
    assert len(scheduler._mix.shapes) <= 4


def test_what_was_learned_never_changes_what_fits(monkeypatch):
    monkeypatch.setattr(request_mix, "_FIRST_REVIEW", 1)
    placed = 0
    for seed in range(150):
        rng = random.Random(seed)
        makers = [random_cases.gpu_shape, test_properties.random_shape]
        snapshot, scheduler = fleet(strategy="pack")
        plain = type(scheduler)(snapshot, "pack", weighers={"fragments": 0})
        for name in "abcde":
            each = rng.choice([random_cases.gpu_host, test_properties.random_host])(rng, name)
            snapshot.put(each, test_properties.random_use(rng, each))
            query = query_for(**rng.choice(makers)(rng))
            before, fits = free(snapshot), bool(plain.attempt(query).take_back())
            assert isinstance(scheduler.place(query), list) == fits, seed
            assert (free(snapshot) != before) == fits, seed
            placed += fits
    assert placed > 150


@pytest.mark.skipif(not packing.DATA.is_dir(), reason="needs ../shared/data")
def test_a_production_stream_fills_the_gpus():
    share = packing.allocated_share(packing.published_requests(), packing.alibaba_fleet(), "pack")
    assert share > 0.945

import pytest

from reserver.errors import BadInput
from reserver.model.query import Rejection
from reserver.model.specs.host import Host
from tests.unit.scheduler.fleets import fleet, free, gpus, host, names, part, query_for


def group(policy, **more):
    return {"name": "ring", "policy": policy, **more}


def test_spread_takes_turns_and_pack_fills_one_host():
    hosts = [host("a", VCPU=2), host("b", VCPU=2)]
    assert names(fleet(*hosts)[1].place(query_for(4))) == ["a", "b", "a", "b"]
    assert names(fleet(*hosts, strategy="pack")[1].place(query_for(4))) == ["a", "a", "b", "b"]


def test_an_unknown_strategy_is_bad_input():
    with pytest.raises(BadInput, match=r"strategy.*'tight'"):
        fleet(strategy="tight")


def test_an_empty_fleet_says_what_to_run():
    snapshot, scheduler = fleet(host("a", VCPU=1))
    snapshot.remove("a")
    assert "reserver fleet import" in scheduler.place(query_for()).reason


def test_a_rejection_counts_each_host_once_under_what_removed_it():
    avx = {"zone": "z", "traits": ["CUSTOM_AVX"]}
    snapshot, scheduler = fleet(
        host("away", VCPU=1),
        host("off", VCPU=1, **avx),
        host("plain", VCPU=1, zone="z"),
        host("small", VCPU=1, **avx),
        *(host(name, VCPU=4, **avx) for name in ("tried", "taken", "gone")),
    )
    snapshot.set_condition("off", "disabled")
    snapshot.remove("gone")
    query = query_for(
        resources={"VCPU": 2},
        group=group("anti-affinity"),
        members={"taken": 1, "small": 1},
        exclude={"tried": "was already tried"},
        **avx,
    )
    rejection = scheduler.place(query)
    assert rejection.cause == "no-capacity"
    assert rejection.reason.startswith(
        "No host fits: 1 host outside zone 'z', 1 host disabled, 1 host not matching the traits "
        "CUSTOM_AVX, 1 host with no room for VCPU=2, 1 host excluded (tried was already tried), "
        "1 host ruled out by the anti-affinity group 'ring' (at most 1 to a host)."
    )


@pytest.mark.parametrize("field", ["host", "cell", "zone", "aggregate"])
def test_a_request_stays_where_it_says(field):
    _, scheduler = fleet(
        host("a", VCPU=9), host("x", VCPU=1, cell="x", zone="x", aggregates=["w", "x"])
    )
    assert "'y'" in scheduler.place(query_for(**{field: "y"})).reason
    assert names(scheduler.place(query_for(2, 1, **{field: "x"}))) == ["x"]


def test_an_avoided_host_is_the_last_resort_even_for_a_soft_group():
    snapshot, scheduler = fleet(host("a", VCPU=9), host("b", VCPU=2))
    snapshot.set_condition("a", "up", avoided=True)
    assert names(scheduler.place(query_for())) == ["b"]
    query = query_for(2, group=group("soft-affinity"), members={"a": 500})
    assert names(scheduler.place(query)) == ["b", "a"]


def test_load_weighs_and_never_filters():
    snapshot, scheduler = fleet(host("a", VCPU=1), host("b", VCPU=1))
    snapshot.set_condition("a", "up", load=1e9)
    assert names(scheduler.place(query_for(2))) == ["b", "a"]


def test_a_replaced_host_keeps_its_condition_and_a_new_one_is_up():
    snapshot, scheduler = fleet(host("a", VCPU=1))
    snapshot.set_condition("a", "fenced")
    snapshot.put(host("a", VCPU=2), {})
    assert scheduler.place(query_for()).reason.startswith("No host fits: 1 host fenced.")
    snapshot.remove("a")
    snapshot.put(host("a", VCPU=2), {"a": {"VCPU": 1}})
    assert names(scheduler.place(query_for(2, 1))) == ["a"]


def test_use_may_pass_capacity_and_name_what_the_host_lacks():
    snapshot, scheduler = fleet(host("a", VCPU=2))
    snapshot.set_used("a", {"a": {"VCPU": 3, "DISK_GB": 1}, "a/gone": {"VCPU": 1}})
    snapshot.charge("a", {"a": {"VCPU": 1}}, -1)
    assert isinstance(scheduler.place(query_for()), Rejection)
    snapshot.charge("a", {"a": {"VCPU": 1}}, -1)
    assert names(scheduler.place(query_for(2, 1))) == ["a"]


def test_a_gang_that_falls_short_charges_nothing():
    snapshot, scheduler = fleet(host("a", VCPU=4), host("b", VCPU=4))
    assert len(scheduler.place(query_for(6))) == 6
    before = free(snapshot)
    assert "only 2 of the 6" in scheduler.place(query_for(6)).reason
    assert free(snapshot) == before
    assert len(scheduler.place(query_for(6, 2))) == 2


def test_anti_affinity_counts_the_members_placed_in_the_same_query():
    _, scheduler = fleet(*(host(name, VCPU=9, rack=name[0]) for name in ("a1", "a2", "b1")))
    members = {"a": 1}
    policy = group("anti-affinity", domain="rack", max_per_domain=2)
    assert "'ring'" in scheduler.place(query_for(4, group=policy, members=members)).reason
    assert sorted(names(scheduler.place(query_for(3, group=policy, members=members)))) == [
        "a1",
        "b1",
        "b1",
    ]
    assert members == {"a": 1}


def test_affinity_looks_past_the_best_host_for_a_domain_that_holds_the_gang():
    _, scheduler = fleet(
        host("big", VCPU=3, rack="r1"), host("b", VCPU=2, rack="r2"), host("c", VCPU=2, rack="r2")
    )
    policy = group("affinity", domain="rack")
    assert "'ring'" in scheduler.place(query_for(5, group=policy)).reason
    assert sorted(names(scheduler.place(query_for(4, 2, group=policy)))) == ["b", "b", "c", "c"]
    assert "'ring'" in scheduler.place(query_for(group=policy, members={"r2": 4})).reason


@pytest.mark.parametrize(
    ("policy", "strategy", "expected"),
    [("soft-affinity", "spread", "bbaa"), ("soft-anti-affinity", "pack", "aaba")],
)
def test_a_soft_policy_outranks_the_strategy_and_never_rejects(policy, strategy, expected):
    _, scheduler = fleet(host("a", VCPU=3), host("b", VCPU=2), strategy=strategy)
    assert names(scheduler.place(query_for(4, group=group(policy), members={"b": 1}))) == list(
        expected
    )


def test_the_one_host_that_fits_is_found_behind_many_that_only_seem_to():
    seeming = host("x", *gpus(3, 1)).tree
    hosts = [Host(f"h{number}", seeming) for number in range(700)]
    snapshot, scheduler = fleet(*hosts, host("last", *gpus(2, 2)))
    snapshot.set_condition("last", "up", avoided=True)
    query = query_for(parts={"one": part(VGPU=2), "two": part(VGPU=2)})
    assert names(scheduler.place(query)) == ["last"]
    assert "700 hosts with no way to arrange" in scheduler.place(query).reason
    snapshot.put(host("h300", *gpus(4)), {})
    assert names(scheduler.place(query)) == ["h300"]


def test_a_shape_unused_for_long_sees_every_change():
    snapshot, scheduler = fleet(host("a", VCPU=1), host("b", VCPU=1))
    assert len(scheduler.place(query_for(2))) == 2
    assert isinstance(scheduler.place(query_for()), Rejection)
    snapshot.set_used("b", {})
    for _ in range(3000):
        snapshot.set_used("a", {"a": {"VCPU": 1}})
    assert names(scheduler.place(query_for())) == ["b"]


def test_shapes_beyond_the_cache_are_placed_all_the_same(monkeypatch):
    monkeypatch.setattr("reserver.scheduler.scheduler._MOST_RANKINGS", 2)
    snapshot, scheduler = fleet(host("a", VCPU=12))
    for amount in (1, 2, 3, 1, 2, 3):
        assert names(scheduler.place(query_for(resources={"VCPU": amount}))) == ["a"]
    assert free(snapshot) == {"a": [0]}

from collections import Counter

import pytest
from msgspec.structs import replace

from reserver.model.query import Rejection
from reserver.model.specs.request import parse_request
from reserver.scheduler.diagnosis import nearest_host
from reserver.scheduler.explain import explain
from reserver.scheduler.scheduler import Scheduler
from tests.unit.scheduler.fleets import fleet, free, gpus, host, names, node, part, query_for
from tests.unit.scheduler.random_cases import case, with_filter

A100 = ["CUSTOM_A100"]


def test_explain_agrees_with_place_and_what_would_fit_does():
    seen = Counter()
    for seed in range(600):
        snapshot, scheduler, query = case(seed)
        before = free(snapshot)
        answer = explain(scheduler, query)
        assert free(snapshot) == before, seed
        placed = scheduler.place(query)
        assert answer.fits != isinstance(placed, Rejection), seed
        if answer.fits:
            assert list(answer.hosts) == names(placed), seed
            continue
        assert sum(each.hosts for each in answer.removed) == len(snapshot), seed
        assert "\n" not in placed.reason
        seen[answer.would_fit is not None] += 1
        assert ("would fit" in answer.reason) == (answer.would_fit is not None), seed
        if answer.would_fit:
            less = parse_request(answer.would_fit)
            assert less.count <= query.count, seed
            assert Counter(less.size()) <= Counter(query.request.size()), seed
            kept = {"resources": less.resources, "parts": less.parts, "count": less.count}
            assert less == replace(query.request, same_subtree=less.same_subtree, **kept), seed
            again = replace(query, request=less, count=less.count, least=less.count)
            assert case(seed)[1].fit(again), seed
    assert min(seen[True], seen[False]) > 60


@pytest.mark.parametrize(
    ("tree", "query", "words"),
    [
        (
            host("a", node("n0", VCPU=12), node("n1", VCPU=9)),
            query_for(parts={"cpu": part(VCPU=16)}),
            "no NUMA node has 16 VCPU free; 12 would fit on a.",
        ),
        (
            host("a", node("n0", VCPU=12), node("n1", VCPU=9)),
            query_for(resources={"VCPU": 24}),
            "its NUMA nodes have 21 VCPU free in all, not 24; 21 VCPU would fit on a.",
        ),
        (
            host("a", *(node(f"n{n}", VCPU={"total": 8, "max_unit": 4}) for n in range(2))),
            query_for(resources={"VCPU": 9}),
            "keep to their min_unit, max_unit and step_size; 8 VCPU would fit on a.",
        ),
        (
            host("a", VCPU=3),
            query_for(resources={"VCPU": 4}),
            "it has 3 VCPU free, not 4; 3 VCPU would",
        ),
        (
            host("a", *gpus(1, 1, 0)),
            query_for(parts={"gpu": part(4, VGPU=1)}),
            "; a count of 2 for part 'gpu' would fit on a.",
        ),
        (
            host("a", VCPU={"total": 64, "max_unit": 8}),
            query_for(resources={"VCPU": 16}),
            "at most 8 VCPU (max_unit); 8 VCPU would fit",
        ),
        (
            host("a", VCPU={"total": 64, "step_size": 4}),
            query_for(resources={"VCPU": 7}),
            "only in steps of 4 (step_size); 4 VCPU would fit",
        ),
        (
            host("a", VCPU={"total": 64, "min_unit": 2}),
            query_for(),
            "no less than 2 VCPU (min_unit).",
        ),
        (
            host("a", node("n0", *gpus(1), VCPU=5), node("n1", *gpus(0), VCPU=16)),
            query_for(
                parts={"cpu": part(VCPU=8), "gpu": part(VGPU=1)}, same_subtree=[["cpu", "gpu"]]
            ),
            "no NUMA node has room for 'cpu' and 'gpu' together (same_subtree); "
            "5 VCPU in part 'cpu' would fit",
        ),
        (
            host("a", *gpus(9, 1)),
            query_for(parts={"p": part(VGPU=4), "q": part(VGPU=3)}, isolate=True),
            "its own (isolate); 1 VGPU in part 'q' would fit",
        ),
        (host("a", VCPU=1), query_for(traits=A100), "No host has the trait CUSTOM_A100."),
        (host("a", VCPU=1), query_for(resources={"VGPU": 1}), "No host has any VGPU."),
        (
            host("a", *gpus(1), traits=A100),
            query_for(parts={"gpu": part(1, A100, VGPU=1)}),
            "no GPU has the trait CUSTOM_A100.",
        ),
        (host("a", VCPU=1), query_for(zone="z"), "No host is in the zone 'z'."),
        (
            host("a", VCPU=1),
            query_for(aggregate="g"),
            "Host a has room, but is outside aggregate 'g'.",
        ),
        (host("a", VCPU=3), query_for(5), "A count of 3 would fit."),
    ],
)
def test_the_real_reason_is_named(tree, query, words):
    _, scheduler = fleet(tree)
    answer = explain(scheduler, query)
    assert words in answer.reason
    assert (answer.would_fit is not None) == ("would" in words)
    assert scheduler.place(query).reason == answer.reason


def test_rejections_reuse_their_diagnosis_and_still_follow_the_fleet(monkeypatch):
    searches, search = [], nearest_host.Search
    monkeypatch.setattr(nearest_host, "Search", lambda *given: searches.append(1) or search(*given))
    snapshot, scheduler = fleet(host("a", VCPU=6), host("b", VCPU=9))
    snapshot.set_used("b", {"b": {"VCPU": 8}})
    query = query_for(resources={"VCPU": 10})
    for used in (7, 6, 5):
        assert "6 VCPU would fit on a." in scheduler.place(query).reason
        snapshot.set_used("b", {"b": {"VCPU": used}})
    assert len(searches) == 1
    snapshot.set_used("b", {})
    assert "9 VCPU would fit on b." in scheduler.place(query).reason


def test_what_would_fit_passes_the_plug_in_filters(monkeypatch):
    with_filter(monkeypatch, lambda hosts: hosts.free("VCPU") - hosts.asked["VCPU"] >= 3)
    scheduler = Scheduler(fleet(host("a", VCPU=8))[0], filters=["headroom"])
    answer = explain(scheduler, query_for(resources={"VCPU": 7}))
    assert "the filter 'headroom' rules it out; 5 VCPU would fit on a." in answer.reason
    assert answer.would_fit == {"resources": {"VCPU": 5}}

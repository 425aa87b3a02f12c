"""The checker must be able to fail: on wrong answers, and on an allocator that lacks a rule."""

import re

import pytest

from reserver.ganeti import capacity, cluster, groups, tags
from reserver.scheduler.planning import planner
from tests.ganeti import checker, clusters, programs
from tests.ganeti.clusters import Cluster


def _check(message, result):
    checker.check(message, {"success": True, "info": "", "result": result})


@pytest.mark.parametrize(
    ("node", "rule"),
    [
        ({"memory": 1024}, "free memory"),
        ({"disk": 1024}, "free disk"),
        ({"exclusive": True, "spindles": 0}, "spindles"),
        ({"drained": True}, "a closed node"),
        ({"reserved_cpus": 32}, "vcpu-ratio"),
        ({"spindles": 0}, "spindle-ratio"),
    ],
)
def test_a_node_without_room_is_noticed(node, rule):
    with pytest.raises(checker.Broken, match=rule):
        _check(Cluster("a", "b").node("bad", **node).allocate("plain"), ["bad"])


def test_rows_must_cover_the_request_and_agree_with_the_jobs():
    message = Cluster("a", "b", "c").instance("x", "a").evacuate("all", "x")
    rows, _, jobs = programs.ours(message)["result"]
    for result, rule in [
        ([[], [], []], "cover the request"),
        ([[], [["x", ""]], []], "has a reason"),
        ([[], [["x", "why"]], jobs], "only the moved"),
        ([[["x", "default", ["c"]]], [], jobs], "tells the end"),
        ([rows, [], []], "tells the end"),
    ]:
        with pytest.raises(checker.Broken, match=rule):
            _check(message, result)


def test_a_move_that_the_master_refuses_is_not_counted_for_hail():
    message = Cluster("a").node("b", drained=True).instance("x", "a", "b")
    message = message.evacuate("primary-only", "x")
    answer = programs.hail(message)
    assert (len(answer["result"][0]), checker.accepted(message, answer)) == (1, 0)


FAULTS = {
    "DRBD N+1": (cluster.Cluster, "must_keep_n_plus_1", lambda *_: False),
    "migration tags": (tags.Tags, "may_migrate", lambda *_: True),
    "exclusion tags": (tags.Tags, "exclusion", lambda *_: set()),
    "shared-storage N+1": (capacity.Capacity, "failing_node", lambda *_: None),
    "the policy": (groups, "policy_violation", lambda *_: None),
    "an unallocable group": (groups, "_objection", lambda *_: None),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_the_random_clusters_expose_an_allocator_that_lacks_a_rule(monkeypatch, rule):
    monkeypatch.setattr(*FAULTS[rule])

    def check_all():
        for message, options in map(clusters.random_case, range(200)):
            checker.check(message, programs.ours(message, *options), options)

    with pytest.raises(checker.Broken, match=re.escape(rule)):
        check_all()


def test_jobs_that_should_wait_and_do_not_are_noticed(monkeypatch):
    monkeypatch.setattr(planner.Planner, "dependencies", lambda self: [[] for _ in self.steps])
    crowded = Cluster("a", "b", "c", memory=6000)
    crowded.instance("x", "a", "b", memory=4000).instance("y", "b", "c", memory=3000)
    message = crowded.evacuate("primary-only", "x", "y")
    with pytest.raises(checker.Broken, match="free memory"):
        checker.check(message, programs.ours(message))

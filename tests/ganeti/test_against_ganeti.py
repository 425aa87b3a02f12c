"""Debian's hail and the master's validators, on seeded random clusters."""

import copy

import pytest

from tests.ganeti import clusters, compare, programs

CLUSTERS = 30  # for each kind of request; `make compare-ganeti` runs more


@pytest.mark.parametrize("kind", clusters.KINDS)
def test_no_rule_is_broken_and_hail_never_does_more(kind):
    count = len(clusters.KINDS)
    seeds = range(clusters.KINDS.index(kind), CLUSTERS * count, count)
    outcomes = {seed: compare.compare(seed) for seed in seeds}
    assert not [seed for seed, each in outcomes.items() if each.ours < each.hails]
    assert sum(each.hails > 0 for each in outcomes.values()) >= CLUSTERS // 4
    assert not any(programs.complaints([each[:2] for each in outcomes.values()]))


def test_the_validators_accept_dependencies_and_refuse_wrong_shapes():
    cluster = clusters.Cluster("a", "b", "c", memory=6000)
    cluster.instance("x", "a", "b", memory=4000).instance("y", "b", "c", memory=3000)
    message = cluster.evacuate("primary-only", "x", "y")
    answer = programs.ours(message)
    assert "depends" in answer["result"][2][1][0]
    unknown_key, bad_wait = copy.deepcopy(answer), copy.deepcopy(answer)
    unknown_key["result"][2][0][0]["colour"] = "red"
    bad_wait["result"][2][1][0]["depends"] = [[-1, ["done"]]]
    answers = [answer, unknown_key, bad_wait, answer | {"result": answer["result"][:2]}]
    found = programs.complaints([(message, each) for each in answers])
    assert list(map(bool, found)) == [False, True, True, True]

"""The benchmark fails if reserver-placement misses one of its targets."""

import pytest

from tests.bench import tables

GOOD = {"label": "hosts", "rate": 60, "sent": 900, "refused_though_fitting": 0, "peak_mb": 499}


def missed(**fleets):
    figures = {"placement": {"large": {"rate": 2}}, "api": {"large": GOOD, "trees": GOOD} | fleets}
    return [each.measure for each in tables.targets(figures) if not each.holds]


def test_figures_at_the_limits_pass():
    assert missed() == []


@pytest.mark.parametrize(
    ("fleet", "change", "words"),
    [
        ("large", {"rate": 59.9}, "claims a second"),
        ("trees", {"refused_though_fitting": 1}, "got a 409"),
        ("trees", {"peak_mb": 500}, "peak memory"),
    ],
)
def test_a_figure_beyond_its_limit_is_a_miss(fleet, change, words):
    (measure,) = missed(**{fleet: GOOD | change})
    assert words in measure

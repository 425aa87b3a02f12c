"""Tests that run a whole Nova in one process: its own functional tests, and ours of the filter."""

import json
from collections import Counter

import pytest

from tests.openstack.cloud import placement as real_placement
from tests.openstack.cloud import processes
from tests.placement import server as stock

FILTER = "tests.openstack.in_nova.group_filter"
REGRESSIONS = {
    "groups": "1719730 1735407 1780373 1781710 1830747 1890244 1894966",
    "resize": "1669054 1741125 1790204 1825020 1825537 1843090 1845291 1848343 1879878 1938326 "
    "2007968",
    "evacuation": "1702454 1713783 1764883 1794996 1815153 1823370 1896463 1922053 1978983",
}
# Below nova.tests.functional.
SUITES = {
    "groups": ["test_server_group"],
    "resize": [
        "test_cold_migrate",
        "test_cross_cell_migrate",
        "test_servers.PollUnconfirmedResizesTest",
    ],
    "evacuation": ["compute.test_init_host", "libvirt.test_evacuate"],
    "moves": [
        "test_servers.ServerMovingTests",
        "test_servers.ServerMovingTestsWithNestedResourceRequests",
        "test_servers.ServerMovingTestsFromFlatToNested",
        "test_servers.ServerRescheduleTests",
        "test_servers.ConsumerGenerationConflictTest",
    ],
}
# Each test that must fail, with words from its failure. The manual lists them too.
DIFFERENCES = {
    # These switch Nova's group filter off, and expect the late check to stop the server. The ledger
    # refuses its claim before that.
    "groups": {
        f"test_server_group.ServerGroupTest{version}.test_failed_count_with_{policy}_violation": (
            "actual    = 'No valid host was found."
        )
        for version in ("V21", "V215", "V264", "V295")
        for policy in ("affinity", "anti_affinity")
    }
}


def run(url, folder, names):
    """The result of each test, by its name."""
    python, results = processes.programs("nova") / "python", folder / "results.jsonl"
    command = [python, "-m", "tests.openstack.in_nova.functional", url, results, *names]
    env = processes.environment(PYTHONPATH=str(processes.ROOT))
    processes.Daemon("tests", command, folder, env).run()
    found = [json.loads(line) for line in results.read_text().splitlines()]
    print(dict(Counter(each["outcome"] for each in found)), "in", results)
    assert found
    return {each["name"]: each for each in found}


def failures(results):
    return {name: each["detail"] for name, each in results.items() if each["outcome"] == "failed"}


@pytest.fixture
def server(tmp_path):
    with real_placement.running(tmp_path) as placement:
        yield placement
        assert placement.reserver("audit") == {"findings": []}


def test_the_filter_on_the_ledger(server, tmp_path):
    assert failures(run(server.url, tmp_path, [FILTER])) == {}


def test_the_filter_is_harmless_on_openstacks_own_placement(tmp_path):
    with stock.placement() as placement:
        assert failures(run(placement.url, tmp_path, [f"{FILTER}.OnAnyPlacement"])) == {}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "suite",
    # The moves take as long as the other suites together, and run beside them.
    [pytest.param(s, marks=pytest.mark.xdist_group(s if s == "moves" else "rest")) for s in SUITES],
)
def test_novas_functional_tests(server, tmp_path, suite):
    names = SUITES[suite] + [
        f"regressions.test_bug_{n}" for n in REGRESSIONS.get(suite, "").split()
    ]
    failed = failures(
        run(server.url, tmp_path, [f"nova.tests.functional.{each}" for each in names])
    )
    expected = DIFFERENCES.get(suite, {})
    assert sorted(failed) == sorted(expected)
    for name, words in expected.items():
        assert words in failed[name].rpartition("Traceback")[2], name

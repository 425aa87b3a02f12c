"""Host maintenance on a production GPU cluster's hosts and tasks. `pytest -s` shows the figures."""

import json
import random
import time
from pathlib import Path

import pytest

from reserver.client import Client

DATA = Path(__file__).parents[3] / "shared" / "data"
GPU = "CUSTOM_GPU_MILLI"


def first_requests(gpu_milli):
    """As many as ask for this much in all."""
    for line in (DATA / "alibaba-requests.jsonl").read_text().splitlines():
        if gpu_milli <= 0:
            return
        request = json.loads(line)
        for part in request.get("parts", {}).values():
            gpu_milli -= part["resources"].get(GPU, 0) * part.get("count", 1)
        yield request


@pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")
def test_fifty_hosts_are_evacuated_from_a_fleet_that_is_70_percent_full(monkeypatch):
    monkeypatch.setenv("OS_SCHEDULER__STRATEGY", "pack")
    with Client.from_config() as client:
        client.fleet_import(json.loads((DATA / "alibaba-fleet.json").read_text()))
        capacity = sum(host.capacity[GPU] for host in client.host_list())
        client.replay(first_requests(0.7 * capacity))
        used = sum(host.used[GPU] for host in client.host_list())
        assert 0.67 < used / capacity < 0.71
        before = {each.id: each.host for each in client.instance_list()}
        emptied = random.Random(0).sample(sorted(set(before.values())), 50)

        started = time.perf_counter()
        result = client.evacuate(emptied)
        print(
            f"{used / capacity:.1%} of GPUs, {len(before)} instances: {len(result.moved)} moved "
            f"and {len(result.failed)} not in {time.perf_counter() - started:.1f} s"
        )

        assert result.failed == ()
        moved = {each.instance: each.to for each in result.moved}
        assert moved.keys() == {id for id, host in before.items() if host in emptied}
        after = client.instance_list()
        assert {each.id: each.host for each in after} == before | moved
        assert {each.state for each in after} == {"running"}
        hosts = client.host_list()
        assert sum(host.used[GPU] for host in hosts) == used
        left = {(host.status, sum(host.used.values())) for host in hosts if host.name in emptied}
        assert left == {("disabled", 0)}
        assert client.audit().findings == ()

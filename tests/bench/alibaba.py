"""The share of a production cluster's GPUs that `strategy = pack` allocates, by a real replay."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tests.bench import meters, packing
from tests.bench.boots.rig import running
from tests.bench.packing import DATA, GPU

FIRST_SEED = 1001  # `pack` was not developed on these


def measure(scale):
    if not DATA.is_dir():
        print("skipped: the Alibaba stream needs ../shared/data")
        return None
    hosts = json.loads((DATA / "alibaba-fleet.json").read_text())["hosts"]
    lines = (DATA / "alibaba-requests.jsonl").read_text().splitlines()[: scale.stream]
    with running(hosts, {"scheduler": {"strategy": "pack"}}) as rig:
        seconds, result = meters.timed(rig.client.replay, [json.loads(each) for each in lines])
        rig.booted.append(result.committed)
        rig.verify()
        fleet = rig.client.host_list()
    used = sum(host.used.get(GPU, 0) for host in fleet)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        seeds = range(FIRST_SEED, FIRST_SEED + scale.shuffles)
        shuffled = list(pool.map(_shuffled, seeds, [scale.stream] * scale.shuffles))
    return {
        "shuffled": shuffled,
        "percent": 100 * used / sum(host.capacity.get(GPU, 0) for host in fleet),
        "requests": result.requests,
        "committed": result.committed,
        "seconds": seconds,
    }


def _shuffled(seed, length):
    """By the scheduler alone, on a new stream that is drawn as the published one was."""
    fleet = packing.alibaba_fleet()
    requests = packing.drawn_requests(fleet, "shuffled", seed)[:length]
    return 100 * packing.allocated_share(requests, fleet, "pack")

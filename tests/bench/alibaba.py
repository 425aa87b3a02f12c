"""The share of a production cluster's GPUs that `strategy = pack` allocates, by a real replay."""

import json
from pathlib import Path

from tests.bench import meters
from tests.bench.rig import running

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
GPU = "CUSTOM_GPU_MILLI"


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
    return {
        "percent": 100 * used / sum(host.capacity.get(GPU, 0) for host in fleet),
        "requests": result.requests,
        "committed": result.committed,
        "seconds": seconds,
    }

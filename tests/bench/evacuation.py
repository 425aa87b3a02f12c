"""Time the plan for 1,000 moves among 5,000 hosts: python -m tests.bench evacuation

It runs embedded, on a throwaway SQLite ledger. Only the hosts to be emptied, and as many others,
have instances: 10 each, of 12 sizes, some with GPUs and some in anti-affinity groups.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

from reserver.client import Client

PER_HOST = 10


def host(number):
    gpus = [{"name": f"gpu{n}", "inventory": {"VGPU": 4}} for n in range(2)]
    node = {"inventory": {"VCPU": 64, "MEMORY_MB": 262144}, "children": gpus}
    return {
        "name": f"host-{number:05}",
        "rack": f"rack-{number // 20}",
        "inventory": {"DISK_GB": 4000},
        "children": [{"name": f"numa{n}", **node} for n in range(2)],
    }


def requests(names):
    rng = random.Random(0)
    for name in names:
        for slot in range(PER_HOST):
            vcpu = rng.choice((1, 2, 4, 8))
            cpu = {"VCPU": vcpu, "MEMORY_MB": vcpu * rng.choice((2048, 4096))}
            request = {"host": name, "resources": {"DISK_GB": 50} | cpu}
            if slot < 2:
                cpu["MEMORY_MB"] = vcpu * 4096
                request["resources"] = {"DISK_GB": 50}
                request["parts"] = {"cpu": {"resources": cpu}, "gpu": {"resources": {"VGPU": 1}}}
                request["same_subtree"] = [["cpu", "gpu"]]
            elif slot < 4:
                request["group"] = {"name": f"group-{slot}", "policy": "anti-affinity"}
            yield request


def timed_plan(client, hosts):
    started = time.perf_counter()
    plan = client.evacuate(hosts, plan=True)
    seconds = time.perf_counter() - started
    if len(plan.moved) != len(hosts) * PER_HOST:
        raise RuntimeError(f"only {len(plan.moved)} moves were planned: {plan.failed[:1]}")
    return seconds


def measure(hosts, moves):
    fleet = [host(number) for number in range(hosts)]
    names = [each["name"] for each in fleet[: 2 * (moves // PER_HOST)]]
    emptied = names[: len(names) // 2]
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "reserver.conf")
        settings.write_text(f"[DEFAULT]\nstate_path = {folder}\n")
        with Client.from_config(settings) as client:
            client.fleet_import({"hosts": fleet})
            client.replay(requests(names))
        with Client.from_config(settings) as client:
            cold, *warm = (timed_plan(client, emptied) for _ in range(6))
    return {
        "hosts": hosts,
        "moves": len(emptied) * PER_HOST,
        "cold_seconds": cold,
        "warm_seconds": statistics.median(warm),
    }

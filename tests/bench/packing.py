"""How much of a production fleet's GPUs a stream of requests gets: python -m tests.bench.packing

The fleet and the tasks are Alibaba's cluster-trace-gpu-v2023, read from ../shared/data. Besides
the published stream it draws others from the same tasks, in their own mix and in skewed ones.
"""

import argparse
import csv
import json
import random
import sys
import time
from pathlib import Path

from reserver.model.query import PlacementQuery
from reserver.model.specs.host import parse_host
from reserver.model.specs.request import parse_request
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.state.snapshot import Snapshot

DATA = Path(__file__).parents[3] / "shared" / "data"
GPU = "CUSTOM_GPU_MILLI"
DEMAND = 1.3  # of the fleet's GPUs, as in the paper

# How many times a task counts, given its number of GPUs and its thousandths of each.
MIXES = {
    "shuffled": lambda gpus, milli: 1,
    "shared": lambda gpus, milli: 6 if 0 < milli < 1000 else 1,
    "multi-gpu": lambda gpus, milli: 40 if gpus > 1 else 1,
    "cpu-only": lambda gpus, milli: 1 if gpus else 3,
    "gpu-models": lambda gpus, milli: 1,
}


def alibaba_fleet():
    hosts = json.loads((DATA / "alibaba-fleet.json").read_text())["hosts"]
    return [parse_host(each, "host") for each in hosts]


def published_requests():
    lines = (DATA / "alibaba-requests.jsonl").read_text().splitlines()
    return [parse_request(json.loads(line)) for line in lines]


def drawn_requests(fleet, mix, seed):
    """The tasks, with more drawn or some left out to meet the demand, and shuffled."""
    rng = random.Random(seed)
    with open(DATA / "alibaba-tasks.csv", newline="") as file:
        tasks = list(csv.DictReader(file))
    tasks = [t for t in tasks for _ in range(MIXES[mix](int(t["num_gpu"]), int(t["gpu_milli"])))]
    rng.shuffle(tasks)
    models = [trait for each in _gpus(fleet) for trait in each.traits]
    requests, wanted = [], DEMAND * _capacity(fleet)
    while wanted > 0:
        task = tasks[len(requests)] if len(requests) < len(tasks) else rng.choice(tasks)
        # The published tasks name no GPU model, so here a third are given one at random.
        traits = [rng.choice(models)] if mix == "gpu-models" and rng.random() < 1 / 3 else []
        requests.append(request_of(task, traits))
        wanted -= requests[-1].size().get(GPU, 0)
    rng.shuffle(requests)
    return requests


def allocated_share(requests, fleet, strategy):
    """The share of the hosts' GPU capacity that is allocated once every request was tried."""
    snapshot = Snapshot()
    for host in fleet:
        snapshot.put(host, {})
    scheduler, allocated = Scheduler(snapshot, strategy), 0
    for request in requests:
        placed = scheduler.place(PlacementQuery(request, request.count, request.least))
        if isinstance(placed, list):
            allocated += sum(at.get(GPU, 0) for each in placed for at in each.allocations.values())
    return allocated / _capacity(fleet)


def _gpus(fleet):
    return [each for host in fleet for _, each in host.tree.walk("") if GPU in each.inventory]


def _capacity(fleet):
    return sum(each.inventory[GPU].capacity for each in _gpus(fleet))


def request_of(task, traits=()):
    amounts = {"CUSTOM_CPU_MILLI": int(task["cpu_milli"]), "MEMORY_MB": int(task["memory_mib"])}
    request = {"resources": {name: amount for name, amount in amounts.items() if amount}}
    if count := int(task["num_gpu"]):
        gpu = {"resources": {GPU: int(task["gpu_milli"])}, "count": count, "traits": traits}
        request["parts"] = {"gpu": gpu}
    return parse_request(request)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", choices=["pack", "spread"], default="pack")
    parser.add_argument("--seeds", type=int, default=3, help="streams drawn for each mix")
    options = parser.parse_args()
    if not DATA.is_dir():
        sys.exit(f"{DATA} is absent")
    fleet = alibaba_fleet()

    def report(name, requests):
        started = time.process_time()
        share = allocated_share(requests, fleet, options.strategy)
        cost_ms = 1000 * (time.process_time() - started) / len(requests)
        print(f"{name:14} {share:7.2%} allocated, {cost_ms:.2f} ms of CPU a request", flush=True)

    report("published", published_requests())
    for seed in range(1, options.seeds + 1):
        for mix in MIXES:
            report(f"{mix} {seed}", drawn_requests(fleet, mix, seed))


if __name__ == "__main__":
    main()

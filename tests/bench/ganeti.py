"""reserver-iallocator against hail, from start to exit, moving the DRBD secondaries off a node."""

import json
import os
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from tests.bench import meters
from tests.bench.tables import TIMES, Target, table, target_table
from tests.ganeti import checker, clusters, programs

PRIMARIES = 10  # on each node
HAIL_RUNS = 3


def cluster_of(size):
    rng, names = random.Random(0), [f"node{n}.example.org" for n in range(size)]
    cluster = clusters.Cluster(*names, hypervisor="kvm", memory=256 * 1024, disk=4 * 2**20, cpus=32)
    for at, primary in enumerate(names):
        for number in range(PRIMARIES):
            cluster.instance(
                f"vm{at}-{number}.example.org",
                primary,
                names[(at + 1 + number) % size],
                memory=rng.choice([2, 4, 8, 16, 32]) * 1024,
                disk=rng.choice([20, 50, 100, 200]) * 1024,
                vcpus=rng.choice([1, 2, 4, 8]),
            )
    return cluster


def measure(scale):
    cluster = cluster_of(scale.small // 2)
    leaving = next(iter(cluster.nodes))
    names = [name for name, each in cluster.instances.items() if each["nodes"][1] == leaving]
    message = cluster.evacuate("secondary-only", *names)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "request.json")
        path.write_text(json.dumps(message))
        env = os.environ | {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)

        def seconds(program, env):
            took, done = meters.timed(
                lambda: subprocess.run([program, path], env=env, check=True, capture_output=True)
            )
            moved = checker.check(message, json.loads(done.stdout), orders=0)
            assert moved == len(names), f"{program} moved {moved} of {len(names)}"
            return took

        # The first run byte-compiles what it imports, as an installation would have.
        _, *ours = (seconds(programs.OURS, env) for _ in range(1 + scale.command_runs))
        runs = range(min(HAIL_RUNS, scale.command_runs))
        hails = [seconds(programs.HAIL, programs.environment()) for _ in runs]
    return {
        "nodes": len(cluster.nodes),
        "instances": len(cluster.instances),
        "moves": len(names),
        "seconds": {"reserver-iallocator": ours, "hail": hails},
    }


def targets(figures):
    if found := figures.get("ganeti"):
        ours, hails = map(statistics.median, found["seconds"].values())
        what = (
            f"speed against hail's, moving the DRBD secondaries off one of {found['nodes']} nodes"
        )
        yield Target(what, hails / ours, TIMES, "at least", 3, 10)


def render(figures):
    found = figures["ganeti"]
    title = (
        f"Seconds from start to exit, for {found['moves']} secondaries among "
        f"{found['nodes']} nodes and {found['instances']:,} instances"
    )
    rows = [
        (name, len(runs), *(f"{pick(runs):.2f}" for pick in (statistics.median, min, max)))
        for name, runs in found["seconds"].items()
    ]
    times = table(title, ("program", "runs", "median", "fastest", "slowest"), rows)
    return "\n".join([figures["machine"] + "\n", target_table(list(targets(figures))), times])

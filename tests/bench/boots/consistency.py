"""What consistency costs: both drivers, with workers that race for the same hosts.

Each race has an aggregate of its own in one fleet, so that the daemons can be kept.
"""

import itertools
import queue

from tests.bench import meters, workloads
from tests.bench.boots.rig import Wrong, running

DRIVERS, WORKERS, FLEETS = ("consistent", "optimistic"), (1, 2, 4), ("empty", "nearly full")
CLIENTS, BATCH = 16, 10
SLOTS = 3  # left on each host of a nearly full fleet, out of 64


def measure(scale):
    races = list(itertools.product(DRIVERS, WORKERS, FLEETS))
    pools = ["warm-up", *(f"race-{number}" for number in range(len(races)))]
    hosts = [
        workloads.flat_host(number) | {"aggregates": [pools[number // scale.pool]]}
        for number in range(scale.pool * len(pools))
    ]
    found = []
    with running(hosts) as rig:
        for pool, (driver, workers, fleet) in zip(pools[1:], races, strict=True):
            if fleet == FLEETS[0]:
                if found and found[-1]["driver"] != driver:
                    rig.set_workers(0)
                rig.set_workers(workers, {"scheduler": {"driver": driver}})
            else:
                _fill(rig, pool, scale.pool)
            # Every worker reads the fleet, and catches up with it, before the clock starts.
            meters.together(rig.boot, [_request("warm-up")] * 4 * workers)
            race = _race(rig, _request(pool), SLOTS * scale.pool)
            found.append({"driver": driver, "workers": workers, "fleet": fleet, **race})
        rig.verify()
    return found


def _request(pool):
    return workloads.FLAT_REQUEST | {"aggregate": pool}


def _fill(rig, pool, hosts):
    """One large instance on each host, which leaves room for exactly the boots of the race."""
    size = {name: n * (64 - SLOTS) for name, n in workloads.FLAT_REQUEST["resources"].items()}
    rig.boot({"resources": size, "aggregate": pool, "count": hosts})
    if (room := rig.client.capacity(_request(pool)).count) != SLOTS * hosts:
        raise Wrong(f"there is room for {room} boots, not {SLOTS * hosts}")


def _race(rig, request, boots):
    batches = queue.SimpleQueue()
    for size in [*(min(BATCH, boots - at) for at in range(0, boots, BATCH)), *[0] * CLIENTS]:
        batches.put(size)

    def client(_):
        return [meters.timed(rig.client.boot_many, [request] * n) for n in iter(batches.get, 0)]

    seconds, by_client = meters.timed(meters.together, client, range(CLIENTS))
    calls = [call for each in by_client for call in each]
    reservations = [each for _, batch in calls for each in batch]
    committed = sum(each.state == "committed" for each in reservations)
    rig.booted.append(committed)
    errors = [claim.error or "" for each in reservations for claim in each.claims]
    return {
        "requests": boots,
        "rate": committed / seconds,
        "latency": meters.latency([took for took, _ in calls]),
        "refusals": sum(each.startswith("refused") for each in errors),
        # The requests are alike and there is room for all of them, so none needed to fail.
        "failed": boots - committed,
    }

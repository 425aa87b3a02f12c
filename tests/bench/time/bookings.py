"""The cost of a boot on a fleet with a booking on every host, and the search for a free window."""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor

from tests.bench import meters, workloads
from tests.bench.boots.rig import Wrong, running

DAY, ROUNDS = 86400, 3


def measure(workload, scale):
    hosts, count = workload.hosts(), 3 * scale.warm_up
    with running(hosts) as rig:
        before = _cost(rig, workload.request, count)
        seconds, _ = meters.timed(_book_each_host, rig.client, hosts)
        after = _cost(rig, workload.request, count)
        with_lifetime = _cost(rig, workload.request | {"lifetime": DAY}, count)
        searches = {n: _earliest(rig.client, n) for n in (1, len(hosts) // 100)}
        rig.verify()
    return {
        "hosts": len(hosts),
        "cost_ms": {"before": before, "after": after, "with_lifetime": with_lifetime},
        "booking_seconds": seconds / len(hosts),
        "earliest_seconds": list(searches.items()),
    }


def _cost(rig, request, count):
    """The CPU time of all parts, as the median of a few replays that follow a warm-up."""
    costs = []
    for _ in range(1 + ROUNDS):
        before = meters.cpu_seconds(rig.daemons)
        rig.replay(request, count)
        after = meters.cpu_seconds(rig.daemons)
        costs.append(sum(after[part] - before[part] for part in after if part != "other"))
    return 1000 * statistics.median(costs[1:]) / count


def _book_each_host(client, hosts):
    """Each has half of its host from some time in the next two days, for 3 to 30 days."""
    rng, half = (
        random.Random(1),
        {r: 32 * n for r, n in workloads.FLAT_REQUEST["resources"].items()},
    )
    plans = [(each["name"], rng.uniform(0.1, 2) * DAY, rng.uniform(3, 30) * DAY) for each in hosts]

    def book(plan):
        host, start, length = plan
        request = {"resources": half, "host": host, "at_end": "release"}
        found = client.booking_create(host, request, start=f"+{start:.0f}", duration=length)
        if found.state != "upcoming":
            raise Wrong(f"a booking was {found.state}: {found.reason}")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(book, plans))


def _earliest(client, slots):
    """A slot is too large to share a host with a booking, and too long to precede it."""
    request, times = {"resources": {"VCPU": 80}, "count": slots, "at_end": "release"}, []
    for _ in range(ROUNDS):
        seconds, found = meters.timed(
            lambda: client.booking_create("first", request, start="earliest", duration=7 * DAY)
        )
        if found.state != "upcoming":
            raise Wrong(f"the earliest booking was {found.state}: {found.reason}")
        client.booking_cancel("first")
        times.append(seconds)
    return statistics.median(times)

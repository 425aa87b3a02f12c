"""One boot in each call, as an API service sends them, against a bare echo on the same bus."""

import collections

from tests.bench import meters
from tests.bench.boots import echo
from tests.bench.boots.rig import running

THREADS, ROUNDS = 64, 3


def measure(workload, scale):
    """The two take turns, so that a change in the machine's speed affects both."""
    seconds = scale.load_seconds / 2
    with running(workload.hosts()) as rig, echo.serving(rig.cloud) as call:
        rig.replay(workload.request, scale.warm_up)
        kinds = {"echo": lambda: call(workload.request), "boot": lambda: rig.boot(workload.request)}
        alone, loaded = collections.defaultdict(list), collections.defaultdict(list)
        took = collections.Counter()
        for work in kinds.values():
            _from_threads(work, seconds / 2)  # opens the connections
        for _ in range(ROUNDS):
            for kind, work in kinds.items():
                alone[kind] += meters.repeated(work, seconds / 3)
                run, samples = meters.timed(_from_threads, work, seconds)
                took[kind] += run
                loaded[kind] += samples
        rig.verify()
    return {"label": workload.label, "threads": THREADS} | {
        kind: {
            "rate": len(loaded[kind]) / took[kind],
            "alone": meters.latency(alone[kind]),
            "loaded": meters.latency(loaded[kind]),
        }
        for kind in kinds
    }


def _from_threads(work, seconds):
    by_thread = meters.together(lambda _: meters.repeated(work, seconds), range(THREADS))
    return [each for samples in by_thread for each in samples]

"""One worker's rate of single boots, as its callers grow to far more than it can serve."""

import threading
import time

from tests.bench import meters, workloads
from tests.bench.rig import running


def measure(scale):
    with running([workloads.flat_host(number) for number in range(scale.small)]) as rig:
        rig.replay(workloads.FLAT_REQUEST, scale.warm_up)
        runs = [_run(rig, threads, seconds) for threads, seconds in scale.callers]
        rig.verify()
    return runs


def _run(rig, threads, seconds):
    """A boot that fails, even by timing out, fails the section."""
    together = threading.Barrier(threads)

    def caller(_):
        together.wait()
        samples, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            samples.append(meters.timed(rig.boot, workloads.FLAT_REQUEST)[0])
        return samples

    took, by_caller = meters.timed(meters.together, caller, range(threads))
    samples = [each for some in by_caller for each in some]
    return {"threads": threads, "rate": len(samples) / took, "latency": meters.latency(samples)}

"""One worker's rate of single boots, as its callers grow to far more than it can serve."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests import services
from tests.bench import meters, workloads
from tests.bench.boots.rig import running


def measure(scale):
    with running([workloads.flat_host(number) for number in range(scale.small)]) as rig:
        rig.replay(workloads.FLAT_REQUEST, scale.warm_up)
        runs = [_run(rig, *each) for each in scale.callers]
        rig.verify()
    return runs


def _run(rig, threads, seconds, stall):
    """A boot that fails, even by timing out, fails the section."""
    together = threading.Barrier(threads + 1)

    def stall_ledger():
        with services.engine(rig.cloud.ledger_url).connect() as db:
            together.wait()
            if stall:
                time.sleep(stall / 9)  # so that it finds boots at every step
                lock = "LOCK TABLE reservations"
                db.exec_driver_sql(f"BEGIN; {lock}; SELECT pg_sleep({stall}); COMMIT")

    def caller(_):
        together.wait()
        return meters.repeated(lambda: rig.boot(workloads.FLAT_REQUEST), seconds)

    with ThreadPoolExecutor(1) as pool:
        stalling = pool.submit(stall_ledger)
        took, by_caller = meters.timed(meters.together, caller, range(threads))
        stalling.result()
    samples = [each for some in by_caller for each in some]
    rate = len(samples) / (took - stall)
    return {"threads": threads, "stall": stall, "rate": rate, "latency": meters.latency(samples)}

"""Whole boots over RabbitMQ: their rate, latency and cost, and a worker's memory."""

from concurrent.futures import ThreadPoolExecutor

from tests import services
from tests.bench import meters, workloads
from tests.bench.boots.rig import running

PROBES = 4  # clients that time single boots while the load runs
BOOTS_PER_HOST = 15  # at most, in one timed replay, so that all of them together fit


def measure(workload, scale, crowd=False):
    """`crowd` goes on to fill the same cloud with live instances, and times it again."""
    with running(workload.hosts()) as rig:
        runs = []
        for workers in (1, 2):
            rig.set_workers(workers)
            runs.append(_saturate(rig, workload, scale))
        best = max(runs, key=lambda run: run["rate"])
        rig.set_workers(best["workers"])
        found = {"label": workload.label, "runs": runs, "best": best}
        alone = meters.repeated(lambda: rig.boot(workload.request), scale.load_seconds / 4)
        found["alone"] = meters.latency(alone)
        count = _count(best["rate"] * scale.load_seconds / 2, workload)
        found["loaded"] = meters.latency(_under_load(rig, workload.request, count))
        if crowd:
            rig.set_workers(1)
            found["fill_seconds"], _ = meters.timed(_fill, rig, workload.request, scale)
            found["crowded"] = _saturate(rig, workload, scale)
        rig.verify()
    return found


def memory(scale):
    with running([workloads.flat_host(number) for number in range(scale.huge)]) as rig:
        first, _ = meters.timed(rig.boot, workloads.FLAT_REQUEST)
        count = 3 * scale.warm_up
        seconds, _ = meters.timed(rig.replay, workloads.FLAT_REQUEST, count)
        peak = meters.peak_memory_mb(rig.workers[0].pid)
        rig.verify()
    return {
        "hosts": scale.huge,
        "peak_mb": peak,
        "first_boot_seconds": first,
        "rate": count / seconds,
    }


def _count(wanted, workload):
    return max(1, min(round(wanted), BOOTS_PER_HOST * workload.size))


def _saturate(rig, workload, scale):
    request = workload.request
    # Calls go to the workers in turn, and each reads the fleet at its first.
    meters.together(rig.boot, [request] * 8)
    seconds, _ = meters.timed(rig.replay, request, scale.warm_up)
    count = _count(scale.warm_up / seconds * scale.load_seconds, workload)
    live, before = rig.live, meters.cpu_seconds(rig.daemons)
    seconds, _ = meters.timed(rig.replay, request, count)
    after = meters.cpu_seconds(rig.daemons)
    cpu_ms = {part: 1000 * (after[part] - before[part]) / count for part in after}
    other_ms = cpu_ms.pop("other")
    return {
        "workers": len(rig.workers),
        "live_before": live,
        "boots": count,
        "seconds": seconds,
        "rate": count / seconds,
        "cpu_ms": cpu_ms,
        "cost_ms": sum(cpu_ms.values()),
        "other_cores": other_ms * count / 1000 / seconds,
    }


def _under_load(rig, request, count):
    def probe(_):
        samples = []
        while not samples or not load.done():
            samples.append(meters.timed(rig.boot, request)[0])
        return samples

    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(rig.replay, request, count)
        samples = meters.together(probe, range(PROBES))
        load.result()
    return [each for some in samples for each in some]


def _fill(rig, request, scale):
    gangs = -(-(scale.live - rig.live) // scale.gang)
    # Two at a time, so that the worker is busy while the simulator is.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rig.boot, [request | {"count": scale.gang}] * gangs))
    # A real ledger grows slowly enough for autovacuum to keep up.
    with services.engine(rig.cloud.ledger_url).connect() as db:
        db.exec_driver_sql("VACUUM ANALYZE")

"""Clocks: latency, and the CPU time of everything that takes part."""

import collections
import contextlib
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

SERVERS = {"postgres": "PostgreSQL", "beam.smp": "RabbitMQ"}


def timed(work, *arguments):
    """The seconds that it took, and its result."""
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def latency(seconds):
    """The 99th percentile is by nearest rank: of fewer than 100 samples, it is the slowest."""
    ordered = sorted(seconds)
    return {
        "samples": len(ordered),
        "median_ms": 1000 * statistics.median(ordered),
        "p99_ms": 1000 * ordered[math.ceil(0.99 * len(ordered)) - 1],
    }


def together(work, items):
    """`work` on each item, each on a thread of its own."""
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def cpu_seconds(daemons=()):
    """So far, by part. "other" is the rest of the machine, and should be idle."""
    parts = collections.Counter(client=time.process_time())
    for daemon in daemons:
        with contextlib.suppress(psutil.NoSuchProcess):
            parts[daemon.name.partition("-")[0]] += sum(psutil.Process(daemon.pid).cpu_times()[:2])
    for process in psutil.process_iter(["name"]):
        if part := SERVERS.get(process.info["name"]):
            with contextlib.suppress(psutil.Error):
                # With its dead children, so that a backend which ends is still counted.
                parts[part] += sum(process.cpu_times()[:4])
    parts["other"] = busy_seconds() - sum(parts.values())
    return parts


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def peak_memory_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM:")) / 1024

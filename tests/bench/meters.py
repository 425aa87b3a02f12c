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


def repeated(work, seconds):
    """The time of each call, of as many as begin within these seconds."""
    samples, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        samples.append(timed(work)[0])
    return samples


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
    for name, part in SERVERS.items():
        parts[part] = _server_seconds(name)
    parts["other"] = busy_seconds() - sum(parts.values())
    return parts


def _server_seconds(name):
    """Of the oldest process of that name and its children, the dead ones included."""
    named = [p for p in psutil.process_iter(["name", "create_time"]) if p.info["name"] == name]
    if not named:
        raise RuntimeError(f"no {name} runs on this machine, so its CPU time cannot be counted")
    server = min(named, key=lambda process: (process.info["create_time"], process.pid))
    while True:
        # A child that ends meanwhile would be counted twice or not at all.
        with contextlib.suppress(psutil.NoSuchProcess):
            children = server.children()
            seconds = sum(sum(each.cpu_times()[:4]) for each in [server, *children])
            if set(children) == set(server.children()):
                return seconds
        if not server.is_running():
            raise RuntimeError(f"{name} has stopped")


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def peak_memory_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM:")) / 1024

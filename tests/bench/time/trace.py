"""Alibaba's tasks at their own arrival and deletion times, on a few hosts and a simulated clock.

The real worker, ledger and agents run as in the tests. A task waits in the queue until it starts
or is deleted, and one that is evicted joins the queue again.
"""

import csv
import heapq
import itertools
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import msgspec

from reserver.model import limits
from reserver.model.specs.host import parse_host, totals
from reserver.model.storage.records import InstanceRecord
from reserver.model.text import timestamp
from tests.bench import packing
from tests.bench.boots.rig import Wrong
from tests.bench.packing import DATA, GPU
from tests.world import World

SHARE_OF_PEAK = 2 / 3  # of the GPUs that the tasks ask for at once
NEVER = 10**9  # seconds
STARVE_AFTER = 600


def measure(scale):
    if not DATA.is_dir():
        print("skipped: the Alibaba trace needs ../shared/data")
        return None
    with open(DATA / "alibaba-tasks.csv", newline="") as file:
        tasks = [t for t in csv.DictReader(file) if _times(t)[0] < _times(t)[1]][: scale.stream]
    hosts = _hosts(SHARE_OF_PEAK * _peak(tasks))
    cases = list(itertools.product((False, True), repeat=2))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(replay, tasks, hosts, *each) for each in cases]
        return {"tasks": len(tasks), "hosts": len(hosts), "runs": [r.result() for r in runs]}


def replay(tasks, hosts, earmarks, preemption):
    settings = {"report_interval": NEVER, "service_down_time": NEVER, "strategy": "pack"}
    with World(hosts, workers=0, starve_after=STARVE_AFTER * earmarks, **settings) as world:
        run = _Replay(world, tasks, preemption)
        run.play()
        if findings := world.findings():
            raise Wrong(f"audit has {len(findings)} findings, such as {findings[0]}")
        # Most of the tasks come in the last part of the trace, so that part is measured.
        arrivals = sorted(_times(each)[0] for each in tasks)
        first, last = arrivals[len(tasks) // 100], arrivals[-1]
        used = world.admin.usage(start=run.timestamp(first), end=run.timestamp(last))
    gpu_hours = sum(map(_gpus, hosts)) * (last - first) / 3600
    return {
        "earmarks": earmarks,
        "preemption": preemption,
        "gpu_percent": 100 * sum(each.hours.get(GPU, 0) for each in used) / gpu_hours,
        "evictions": run.evictions,
        "large": run.waits(lambda task: int(task["num_gpu"]) > 1),
        "small": run.waits(lambda task: int(task["num_gpu"]) <= 1 and task["qos"] != "BE"),
        "best_effort": run.waits(lambda task: int(task["num_gpu"]) <= 1 and task["qos"] == "BE"),
    }


class _Replay:
    def __init__(self, world, tasks, preemption):
        self.world, self.tasks, self.preemption = world, {t["name"]: t for t in tasks}, preemption
        self.worker, self.origin = world.add_worker(sweep_every=None), world.ms
        self.worker.ledger.watchers.append(self._watch)
        self.events = sorted(
            (at, step, task["name"])
            for task in tasks
            for at, step in zip(_times(task), ("send", "delete"), strict=True)
        )
        self.reservations, self.queued, self.started, self.evictions = {}, set(), {}, 0

    @property
    def now(self):
        return (self.world.ms - self.origin) / 1000

    def timestamp(self, seconds):
        return timestamp(self.origin + seconds * 1000)

    def play(self):
        while self.events:
            at, step, name = heapq.heappop(self.events)
            self.world.ms = max(self.world.ms, self.origin + round(at * 1000))
            if step == "send":
                self._send(name)
            elif step == "delete":
                self._delete(name)
            if self.queued and step != "send":
                self.worker.begin(lambda _: self.worker.runner.queue.wake(now=True))
            self._let_flows_end()

    def waits(self, is_chosen):
        """A task that is deleted before it starts has waited for all of its life."""
        chosen = [each for each in self.tasks.values() if is_chosen(each)]
        waits = [self.started.get(t["name"], _times(t)[1]) - _times(t)[0] for t in chosen]
        never = sum(each["name"] not in self.started for each in chosen)
        mean = statistics.mean(waits) if waits else 0
        return {"tasks": len(chosen), "mean_seconds": mean, "never_started": never}

    def _send(self, name):
        task = self.tasks[name]
        if (left := _times(task)[1] - self.now) <= 0:
            return
        request = msgspec.json.decode(msgspec.json.encode(packing.request_of(task)))
        request |= {"name": name, "queue_for": min(left + 60, limits.SECONDS), "at_end": "release"}
        request["preemptible"] = self.preemption and task["qos"] == "BE"
        self.queued.add(name)
        self.reservations[name] = self.worker.client.boot(request, wait=False).id
        self._let_flows_end()
        if name in self.queued:  # A worker would look at the queue every second.
            heapq.heappush(self.events, (self.now + STARVE_AFTER, "look", name))

    def _delete(self, name):
        if id := self.reservations.pop(name, None):
            if name in self.queued:
                self.queued.remove(name)
                self.worker.client.cancel(id)
            elif running := [each.id for each in self.worker.client.show(id).instances]:
                self.worker.client.instance_release(running)

    def _let_flows_end(self):
        self.world.run()
        self.world.until(lambda: not self.worker.runner.jobs)

    def _watch(self, change):
        if not isinstance(record := change.record, InstanceRecord):
            return
        if change.event == "evicting":
            self.evictions += 1
            heapq.heappush(self.events, (self.now, "send", record.name))
        elif record.state == "starting":
            self.queued.discard(record.name)
            self.started.setdefault(record.name, self.now)


def _times(task):
    return int(task["creation_time"]), int(task["deletion_time"])


def _peak(tasks):
    sizes = ((_times(t), int(t["num_gpu"]) * int(t["gpu_milli"])) for t in tasks)
    changes = sorted(each for (start, end), n in sizes for each in ((start, n), (end, -n)))
    return max(itertools.accumulate(change for _, change in changes))


def _gpus(host):
    return totals(parse_host(host, "host").capacity()).get(GPU, 0)


def _hosts(gpus):
    """The fleet's first hosts of its largest size, so that every task could fit."""
    fleet = json.loads((DATA / "alibaba-fleet.json").read_text())["hosts"]
    sizes = {each["name"]: totals(parse_host(each, "host").capacity()) for each in fleet}
    fleet.sort(
        key=lambda h: [-sizes[h["name"]].get(r, 0) for r in (GPU, "CUSTOM_CPU_MILLI", "MEMORY_MB")]
    )
    return fleet[: max(1, round(gpus / _gpus(fleet[0])))]

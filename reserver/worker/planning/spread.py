"""Evens the hosts' loads. A host's load is the share in use of its fullest class."""

import collections
import heapq
from collections.abc import Mapping

from reserver.model.specs.host import own_and_pooled, totals
from reserver.model.specs.request import Resources
from reserver.scheduler.planning.problem import Job, Step
from reserver.worker.planning.fleet import BatchFleet, kind_of
from reserver.worker.planning.movable import Movable

# The default strategy fills the hosts whose devices are in use, which is the opposite.
WEIGHERS = {"fill_devices": 0.0, "busy_devices": 0.0, "idle": 0.0, "save_devices": 0.0}


def steps(fleet: BatchFleet, movable: Movable, most_moves: int) -> list[Step]:
    """Relieve the most loaded host, for as long as its move leaves a less loaded one behind."""
    snapshot = fleet.batch.snapshot
    hosts = [each for each in sorted(snapshot.rows) if snapshot.status_of(each) == "up"]
    fleet.keeps_soft_policies = True
    loads, jobs_on = _Loads(fleet, hosts), collections.defaultdict(list)
    for whole in fleet.add_unasked(movable.on(hosts)):
        sources = {fleet.instance(move).host for move in whole}
        for each in [whole] if len(sources) == 1 else zip(whole):
            jobs_on[fleet.instance(each[0]).host].append(each)
    queue, found = [(-loads.of(host), host) for host in jobs_on], list[Step]()
    heapq.heapify(queue)
    while queue and most_moves:
        _, host = heapq.heappop(queue)
        jobs = [job for job in jobs_on[host] if len(job) <= most_moves]
        if (job := _best(fleet, loads, host, jobs)) and (options := fleet.place(job)):
            found.append(step := Step(job, tuple(options)))
            loads.apply(step)
            jobs_on[host].remove(job)
            most_moves -= len(job)
            heapq.heappush(queue, (-loads.of(host), host))
    # Only now, so that no move has to wait for the room of another.
    for step in found:
        fleet.finish(step)
    return found


def _best(fleet: BatchFleet, loads: "_Loads", host: str, jobs: list[Job]) -> Job | None:
    """The job after which the highest load among its hosts is lowest, if that is a gain."""
    best, lowest = None, (loads.of(host), 0.0)
    kinds = {(kind_of(i := fleet.instance(j[0])), i.spec.project, i.spec.group): j for j in jobs}
    for job in kinds.values():
        mark = fleet.mark()
        if options := fleet.place(job):
            changes = loads.changes(Step(job, tuple(options)))
            after = {name: loads.of(name, change) for name, change in changes.items()}
            # Of two that are as good, the smaller leaves its destination room for other hosts.
            if (rank := (max(after.values()), after[options[0].host])) < lowest:
                best, lowest = job, rank
        fleet.undo(mark)
    return best


class _Loads:
    def __init__(self, fleet: BatchFleet, hosts: list[str]) -> None:
        self._fleet, snapshot = fleet, fleet.batch.snapshot
        self._capacity: dict[str, Resources] = {}
        self._used: dict[str, collections.Counter[str]] = {}
        for host in hosts:
            capacity, used = collections.Counter[str](), collections.Counter[str]()
            row = snapshot.rows[host]
            sizes, free = snapshot.capacities(row), snapshot.free(row)
            for (path, resource), slot in snapshot.topology_of(row).slots.items():
                if path[:1] in ("", "/"):  # No move changes the use of a pool.
                    capacity[resource] += sizes[slot]
                    used[resource] += sizes[slot] - free[slot]
            self._capacity[host], self._used[host] = +capacity, used

    def of(self, host: str, change: Mapping[str, int] = {}) -> float:
        used, capacity = self._used[host], self._capacity[host]
        return max(((used[r] + change.get(r, 0)) / n for r, n in capacity.items()), default=0)

    def changes(self, step: Step) -> Mapping[str, Mapping[str, int]]:
        found = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        for move, option in zip(*step, strict=True):
            old = self._fleet.instance(move)
            found[old.host].subtract(totals(own_and_pooled(old.host, old.allocations)[0]))
            found[option.host].update(
                totals(own_and_pooled(option.host, option.value.allocations)[0])
            )
        return found

    def apply(self, step: Step) -> None:
        for host, change in self.changes(step).items():
            self._used[host].update(change)

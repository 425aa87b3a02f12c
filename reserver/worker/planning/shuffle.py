"""Makes room for the moves that a plan has left out, by moving as few other instances as it can."""

import collections
import math
from collections.abc import Collection, Mapping, Sequence

from reserver.model.specs.host import own_and_pooled, totals
from reserver.model.specs.request import Request
from reserver.scheduler.planning.planner import Planner
from reserver.scheduler.planning.problem import Job
from reserver.scheduler.planning.program import Work
from reserver.worker.planning.fleet import BatchFleet, kind_of
from reserver.worker.planning.movable import Movable

# A fleet with no more than this is searched as a whole. In a larger one, each move is given the
# hosts that are nearest to having room for it, a few at a time.
_FEW_HOSTS, _FEW_INSTANCES = 50, 100
_HOSTS_READ, _HOSTS_AT_ONCE = 48, 6


class Shuffle:
    def __init__(
        self, fleet: BatchFleet, movable: Movable, exclude: Mapping[str, str], work: Work
    ) -> None:
        self._fleet, self._movable, self._exclude, self._work = fleet, movable, exclude, work
        self._jobs_on: dict[str, list[Job]] = {}

    def improve(self, planner: Planner) -> None:
        snapshot, is_best = self._fleet.batch.snapshot, False
        if planner.left and len(snapshot) <= _FEW_HOSTS:
            others = self._jobs(list(snapshot.rows))
            if sum(map(len, others)) <= _FEW_INSTANCES:
                planner.search(others)
                is_best = planner.is_best and not self._has_bound_others(planner.left, others)
        hopeless, is_covered = set(), True
        for job in () if is_best else planner.left_jobs:
            instance = self._fleet.instance(job[0])
            if (kind := (kind_of(instance), instance.spec.group)) not in hopeless:
                hosts = self._fleet.nearest_to_fitting(job[0])
                is_covered &= not hosts
                if not self._make_room(planner, job, hosts[:_HOSTS_READ]):
                    hopeless.add(kind)
        planner.is_best = is_best or is_covered or not planner.left

    def _make_room(self, planner: Planner, job: Job, hosts: Sequence[str]) -> bool:
        part = Planner(self._fleet, [job], self._work)
        part.place([job])
        if part.left and self._work.is_left:
            self._jobs(hosts)
            moved = {move for step in planner.steps for move in step.moves}
            staying = {h: [j for j in self._jobs_on[h] if moved.isdisjoint(j)] for h in hosts}
            hosts = sorted(hosts, key=lambda host: self._moves_needed(job, host, staying[host]))
            for first in range(0, len(hosts), _HOSTS_AT_ONCE):
                others = (j for h in hosts[first : first + _HOSTS_AT_ONCE] for j in staying[h])
                if part.left and self._work.is_left:
                    part.search(list(dict.fromkeys(others)))
        planner.steps += part.steps
        return not part.left

    def _jobs(self, hosts: Collection[str]) -> list[Job]:
        status_of = self._fleet.batch.snapshot.status_of
        new = [each for each in hosts if each not in self._jobs_on]
        self._jobs_on |= {each: [] for each in new}
        open_hosts = [each for each in new if status_of(each) == "up" and each not in self._exclude]
        for job in self._fleet.add(self._movable.on(open_hosts), Request(), self._exclude):
            for host in {self._fleet.instance(move).host for move in job}:
                self._jobs_on[host].append(job)
        return list({job: None for host in hosts for job in self._jobs_on[host]})

    def _has_bound_others(self, left: Sequence[str], others: Sequence[Job]) -> bool:
        """An affinity group whose members are not all asked for is kept in its domain."""
        rules = {self._fleet.instance(move).spec.group for move in left}
        also = (self._fleet.instance(job[0]).spec.group for job in others)
        return any(each and each.policy == "affinity" and each in rules for each in also)

    def _moves_needed(self, job: Job, host: str, others: Sequence[Job]) -> float:
        """An estimate, by each class alone, from the instances that have somewhere to go."""
        fleet, snapshot = self._fleet, self._fleet.batch.snapshot
        lacking = collections.Counter(fleet.instance(job[0]).spec.size())
        lacking.subtract(snapshot.free_by_class(snapshot.rows[host]))
        able = (fleet.instance(move) for each in others for move in each if fleet.hosts(move))
        sizes = [totals(own_and_pooled(each.host, each.allocations)[0]) for each in able]
        needed = 0.0
        for resource in (+lacking).keys() - fleet.instance(job[0]).pools.keys():
            amounts, count = sorted(each.get(resource, 0) for each in sizes), 0
            while lacking[resource] > 0 and amounts:
                lacking[resource], count = lacking[resource] - amounts.pop(), count + 1
            needed = max(needed, count if lacking[resource] <= 0 else math.inf)
        return needed

"""Makes room for the moves that a plan has left out, by moving as few other instances as it can."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from reserver.scheduler.planning.planner import Planner
from reserver.scheduler.planning.problem import Job
from reserver.scheduler.planning.program import Work
from reserver.worker.planning.fleet import BatchFleet, kind_of
from reserver.worker.planning.movable import Movable

# A fleet with no more than this is searched as a whole. In a larger one, each move is given the
# hosts that are nearest to having room for it, a few at a time.
_FEW_HOSTS, _FEW_INSTANCES = 50, 100
_HOSTS_READ, _HOSTS_AT_ONCE = 96, 6
_OPTIONS_FOR_A_TRY = 250  # which take about as long to list as one greedy try does


class Shuffle:
    def __init__(
        self, fleet: BatchFleet, movable: Movable, exclude: Mapping[str, str], work: Work
    ) -> None:
        self._fleet, self._movable, self._exclude, self.work = fleet, movable, exclude, work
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
            if not self.work.is_left:
                is_covered = False
            elif (kind := (kind_of(instance), instance.spec.group)) not in hopeless:
                self.work.options -= _OPTIONS_FOR_A_TRY
                hosts = self._fleet.nearest_to_fitting(job[0])
                is_covered &= not hosts
                if not self._make_room(planner, job, hosts[:_HOSTS_READ]):
                    hopeless.add(kind)
        planner.is_best = is_best or is_covered or not planner.left

    def _make_room(self, planner: Planner, job: Job, hosts: Sequence[str]) -> bool:
        """Add to the plan, and change nothing that is in it."""
        part = Planner(self._fleet, [job], self.work)
        part.place([job])
        if part.left:
            self._jobs(hosts)
            moved = {move for step in planner.steps for move in step.moves}
            staying = {h: [j for j in self._jobs_on[h] if moved.isdisjoint(j)] for h in hosts}
            able = self._with_somewhere_to_go([j for each in staying.values() for j in each])
            in_the_way = {
                host: self._in_the_way(job, host, [j for j in staying[host] if j in able])
                for host in hosts
            }
            hosts = sorted(hosts, key=lambda host: _count(in_the_way[host]))
            for first in range(0, len(hosts), _HOSTS_AT_ONCE):
                near = hosts[first : first + _HOSTS_AT_ONCE]
                # Greedy first, but only with as few moves as the best of these hosts would take.
                for others in (in_the_way[host] for host in near):
                    if others and part.left and _count(others) == _count(in_the_way[near[0]]):
                        _move_aside(part, others, job)
                if part.left and self.work.is_left:
                    part.search(list({j: None for host in near for j in staying[host]}))
        planner.steps += part.steps
        return not part.left

    def _jobs(self, hosts: Collection[str]) -> list[Job]:
        status_of = self._fleet.batch.snapshot.status_of
        new = [each for each in hosts if each not in self._jobs_on]
        self._jobs_on |= {each: [] for each in new}
        open_hosts = [each for each in new if status_of(each) == "up" and each not in self._exclude]
        for job in self._fleet.add_unasked(self._movable.on(open_hosts), self._exclude):
            for host in {self._fleet.instance(move).host for move in job}:
                self._jobs_on[host].append(job)
        return list({job: None for host in hosts for job in self._jobs_on[host]})

    def _has_bound_others(self, left: Sequence[str], others: Sequence[Job]) -> bool:
        """An affinity group whose members are not all asked for is kept in its domain."""
        rules = {self._fleet.instance(move).spec.group for move in left}
        also = (self._fleet.instance(job[0]).spec.group for job in others)
        return any(each and each.policy == "affinity" and each in rules for each in also)

    def _with_somewhere_to_go(self, jobs: Sequence[Job]) -> set[Job]:
        kinds = {job: kind_of(self._fleet.instance(job[0])) for job in jobs}
        samples = {kind: job[0] for job, kind in kinds.items()}
        has_host = {kind: bool(self._fleet.hosts(move)) for kind, move in samples.items()}
        return {job for job, kind in kinds.items() if has_host[kind]}

    def _in_the_way(self, job: Job, host: str, others: Sequence[Job]) -> list[Job] | None:
        """A guess at who must leave, from the host's totals. None if even all are too few."""
        snapshot = self._fleet.batch.snapshot
        lacking = self._size(job) - Counter(snapshot.free_by_class(snapshot.rows[host]))
        sizes = {each: self._size(each) for each in others}
        found = []
        while lacking and sizes:
            gains = {
                each: sum(min(size[name] / n, 1) for name, n in lacking.items()) / len(each)
                for each, size in sizes.items()
            }
            found.append(best := max(gains, key=gains.__getitem__))
            lacking -= sizes.pop(best)
        return None if lacking else found

    def _size(self, job: Job) -> Counter[str]:
        """Without what is in pools, which a move does not change."""
        total = Counter[str]()
        for each in map(self._fleet.instance, job):
            total.update({k: n for k, n in each.spec.size().items() if k not in each.pools})
        return total


def _move_aside(part: Planner, others: Sequence[Job], job: Job) -> None:
    part.place(others)
    part.place([job])
    if part.left:
        part.undo()


def _count(jobs: Sequence[Job] | None) -> float:
    return math.inf if jobs is None else sum(map(len, jobs))

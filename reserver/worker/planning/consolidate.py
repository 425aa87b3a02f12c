"""Empties as many hosts as it can, each wholly or not at all.

While it decides, it may pass an instance on from one host to the next. Only the instance's last
host is in the plan, so no instance moves twice.
"""

import collections
from collections.abc import Sequence

from msgspec.structs import replace

from reserver.model.query import MovingInstance
from reserver.model.specs.host import totals
from reserver.scheduler.planning.planner import Planner, plan
from reserver.scheduler.planning.problem import Option, Step
from reserver.scheduler.planning.program import Work
from reserver.worker.planning.fleet import BatchFleet
from reserver.worker.planning.movable import Movable

_MOST_FAILURES = 8  # among the hosts that might be emptied onto one that was empty


def steps(fleet: BatchFleet, movable: Movable, most_moves: int) -> list[Step]:
    snapshot, start = fleet.batch.snapshot, fleet.mark()
    hosts = [each for each in sorted(snapshot.rows) if snapshot.status_of(each) == "up"]
    instances = movable.on(hosts)
    search = _Consolidation(fleet, hosts, instances, movable.held_back, most_moves)
    fleet.keeps_soft_policies = True
    search.empty_hosts()
    search.fill_large_hosts()
    fleet.undo(start)
    chosen, fleet.keeps_soft_policies = search.chosen, False  # The order is now another.
    while True:
        jobs = fleet.add_unasked([each for each in instances if each.id in chosen])
        planner = Planner(fleet, jobs, Work())
        planner.place(jobs, chosen)
        # A group's members may need each other's places, if each goes straight to its last host.
        if not (stuck := {fleet.instance(each).host for each in planner.left}):
            return planner.steps
        chosen = {id: to for id, to in chosen.items() if fleet.instance(id).host not in stuck}
        planner.undo()


class _Consolidation:
    def __init__(
        self,
        fleet: BatchFleet,
        hosts: Sequence[str],
        instances: Sequence[MovingInstance],
        held_back: set[str],
        most_moves: int,
    ) -> None:
        self.chosen: dict[str, Option] = {}
        self._fleet, self._snapshot, self._work = fleet, fleet.batch.snapshot, Work()
        self._held_back, self._most_moves = held_back, most_moves
        self._is_short_of_moves = most_moves < len(instances)
        self._on: dict[str, tuple[MovingInstance, ...]] = dict.fromkeys(hosts, ())
        for instance in instances:
            self._on[instance.host] += (instance,)
        self._capacity = {each: totals(self._snapshot.host(each).capacity()) for each in hosts}
        supply, demand = collections.Counter[str](), collections.Counter[str]()
        for each in hosts:
            supply.update(self._capacity[each])
            demand.update(self._use(each))
        # What one unit of each class is worth: more, the more of the class is in use.
        self._worth = {name: demand[name] / total**2 for name, total in supply.items() if total}
        self._idle = [each for each in hosts if not self._on[each] and each not in held_back]
        for each in self._idle:
            self._close(each)

    def empty_hosts(self) -> None:
        for host in self._candidates():
            self._empty(host)

    def fill_large_hosts(self) -> None:
        """An empty host is worth using if two or more others are emptied onto it."""
        useless = []
        for host in sorted(self._idle, key=lambda each: -self._value(self._capacity[each])):
            kind = self._snapshot.topology.item(self._snapshot.rows[host]), self._capacity[host]
            if kind not in useless and not self._empty_onto(host):
                useless.append(kind)

    def _empty_onto(self, large: str) -> bool:
        mark, before = self._fleet.mark(), (dict(self._on), dict(self.chosen))
        emptied, failures, row = list[str](), 0, self._snapshot.rows[large]
        self._open(large)
        room = collections.Counter(self._snapshot.free_by_class(row))
        for host in self._candidates():
            if failures < _MOST_FAILURES and host != large and self._use(host) <= room:
                if self._empty(host):
                    emptied.append(host)
                    room = collections.Counter(self._snapshot.free_by_class(row))
                else:
                    failures += 1
        if len(emptied) > 1:
            return True
        self._fleet.undo(mark)
        self._on, self.chosen = before
        self._close(large)
        for host in emptied:
            self._open(host)
        return False

    def _candidates(self) -> list[str]:
        """Small hosts go first, so that the large ones are kept. With few moves, cheap ones do."""

        def rank(host: str) -> tuple[float, ...]:
            moves = len(self._on[host]) if self._is_short_of_moves else 0
            return moves, self._value(self._capacity[host]), self._value(self._use(host))

        return sorted(
            (h for h, own in self._on.items() if own and h not in self._held_back), key=rank
        )

    def _empty(self, host: str) -> bool:
        fleet, residents = self._fleet, self._on[host]
        if len(self.chosen) + sum(e.id not in self.chosen for e in residents) > self._most_moves:
            return False
        self._close(host)
        planner = plan(fleet, fleet.add_unasked(residents), self._work)
        if planner.left:
            planner.undo()
            self._open(host)
            return False
        self._on[host] = ()
        for id, option in (each for step in planner.steps for each in zip(*step, strict=True)):
            instance, to = fleet.instance(id), self._snapshot.host(option.host)
            domain = to.domain(rule.domain) if (rule := instance.spec.group) else None
            there = replace(
                instance, host=to.name, allocations=option.value.allocations, domain=domain
            )
            self._on[to.name] += (there,)
            self.chosen[id] = option
        return True

    def _use(self, host: str) -> collections.Counter[str]:
        use = collections.Counter[str]()
        for each in self._on[host]:
            use.update(each.spec.size())
        return use

    def _value(self, amounts: dict[str, int]) -> float:
        return sum(amount * self._worth.get(name, 0) for name, amount in amounts.items())

    def _close(self, host: str) -> None:
        self._set_status(host, "disabled")

    def _open(self, host: str) -> None:
        self._set_status(host, "up")

    def _set_status(self, host: str, status: str) -> None:
        snapshot = self._snapshot
        snapshot.set_condition(host, status, snapshot.avoided.item(snapshot.rows[host]))

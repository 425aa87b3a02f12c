"""Shared-storage N+1: whether each node's instances could restart elsewhere in its group.

As in hail, a drained node counts as a place to restart. A restart is no migration, so the
migration tags do not bind it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from reserver.ganeti.cluster import Amounts, Cluster, Limit, Nodes
from reserver.ganeti.message import LOCAL, Instance
from reserver.scheduler.planning import planner, problem
from reserver.scheduler.planning.problem import Job, Option, Step
from reserver.scheduler.planning.program import Work


class _Proof(NamedTuple):
    """One way to restart a node's instances. It holds for as long as its room is free."""

    primaries: dict[str, tuple[Instance, Nodes]]
    takes: Amounts


class Capacity:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._work = Work()
        self._proofs: dict[str, _Proof] = {}
        self._last_failing: str | None = None

    def failing_node(self, groups: Iterable[str]) -> str | None:
        """A node of these groups whose loss would leave an instance with nowhere to restart."""
        cluster = self._cluster
        for uuid in groups:
            members = cluster.members[uuid]
            emptiest = sorted(members, key=lambda name: -cluster.free("memory", name))
            for name in sorted(members, key=lambda name: name != self._last_failing):
                if not (self._is_proved(name) or self._prove(name, emptiest)):
                    self._last_failing = name
                    return name
        return None

    def _is_proved(self, name: str) -> bool:
        proof = self._proofs.get(name)
        if proof is None or proof.primaries != self._cluster.primaries[name]:
            return False
        return self._fits(proof.takes)

    def _fits(self, takes: Amounts) -> bool:
        return all(amount <= self._cluster.room(limit) for limit, amount in takes.items())

    def _prove(self, lost: str, emptiest: list[str]) -> bool:
        cluster, primaries = self._cluster, self._cluster.primaries[lost]
        taken, others = Counter[Limit](), {}
        for name, (instance, nodes) in primaries.items():
            if len(nodes) > 1:
                taken["memory", nodes[1], ""] += instance.running_memory
            elif instance.disk_template != "drbd":  # whose secondary is yet to be chosen
                others[name] = instance
        if not self._fits(taken):
            return False
        if others:
            restart = _Restart(cluster, lost, others, emptiest, taken)
            jobs = [(name,) for name in sorted(others, key=lambda name: -others[name].memory)]
            if restart.is_hopeless() or planner.plan(restart, jobs, self._work).left:
                return False
            taken = restart.taken
        self._proofs[lost] = _Proof(dict(primaries), taken)
        return True


class _Restart:
    """The rest of a lost node's group, as the planner's `Fleet`. Only the hard rules apply."""

    is_exact = True

    def __init__(
        self,
        cluster: Cluster,
        lost: str,
        instances: dict[str, Instance],
        emptiest: list[str],
        taken: Counter[Limit],
    ) -> None:
        self.taken = taken
        self._cluster, self._lost, self._instances = cluster, lost, instances
        self._nodes, self._placed = emptiest, 0

    def is_hopeless(self) -> bool:
        """Whether even the sum of the free memory is too little, which spares a search."""
        needed = sum(each.running_memory for each in self._instances.values())
        for node in self._nodes:
            if node != self._lost:
                needed -= max(0, self.room(("memory", node, "")))
            if needed <= 0:
                return False
        return True

    def place(self, moves: Job, planned: Sequence[Option] = ()) -> Sequence[Option] | None:
        # Each begins at the next node, so that the proof leaves slack and stays true for long.
        count = len(self._nodes)
        hosts = (self._nodes[(self._placed + each) % count] for each in range(count))
        for option in planned or (o for host in hosts for o in self.options(moves[0], host, {})):
            if self._has_room(option.takes):
                self.taken.update(cast(Amounts, option.takes))
                self._placed += 1
                return [option]
        return None

    def finish(self, step: Step) -> None:
        """What the lost node frees is of no use."""

    def mark(self) -> Counter[Limit]:
        return self.taken.copy()

    def undo(self, mark: Counter[Limit]) -> None:
        self.taken = mark.copy()

    def room(self, limit: Hashable) -> int:
        return self._cluster.room(own := cast(Limit, limit)) - self.taken[own]

    def source(self, move: str) -> None:
        return None

    def frees(self, move: str) -> problem.Amounts:
        return {}

    def hosts(self, move: str) -> list[str]:
        return [option.host for host in self._nodes for option in self.options(move, host, {})]

    def options(self, move: str, host: str, freed: problem.Amounts) -> Iterator[Option]:
        if host == self._lost:
            return
        node, instance = self._cluster.nodes[host], self._instances[move]
        takes: dict[Hashable, int] = {("memory", host, ""): instance.running_memory}
        if instance.disk_template in LOCAL:
            takes["disk", host, ""] = instance.disk_space_total
            if node.ndparams.exclusive_storage:
                if instance.spindles is None:
                    return
                takes["spindles", host, ""] = instance.spindles
        if self._has_room(takes):
            yield Option(host, takes)

    def _has_room(self, takes: problem.Amounts) -> bool:
        return all(amount <= self.room(limit) for limit, amount in takes.items())

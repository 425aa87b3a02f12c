"""The nodes as the hosts of a snapshot, which the scheduler fits and ranks."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from reserver.ganeti.cluster import Amounts, Cluster
from reserver.ganeti.message import LOCAL, Instance, Spec
from reserver.ganeti.moves import Move
from reserver.model.query import PlacementQuery
from reserver.model.specs.host import Host, Inventory, Provider
from reserver.model.specs.request import Request, Resources
from reserver.scheduler.ranking.scores import OUT
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.state.snapshot import Snapshot

# Every amount of disk is in MiB, as Ganeti's are, although the class is named for gigabytes.
_MEMORY, _DISK, _VCPUS = "MEMORY_MB", "DISK_GB", "VCPU"
# A node's load is the memory that it keeps for DRBD N+1, against what it has free.
_WEIGHERS = {"idle": 0.5, "fragments": 0.0}


class Ranking:
    def __init__(self, cluster: Cluster, names: Iterable[str]) -> None:
        self._cluster, self._snapshot = cluster, Snapshot()
        self._spread = Scheduler(self._snapshot, "spread", weighers=_WEIGHERS)
        # Dedicated nodes are filled one by one, so that large instances still find room.
        self._pack = Scheduler(self._snapshot, "pack", weighers=_WEIGHERS)
        self._sizes: dict[str, tuple[int, int, int]] = {}
        for name in names:
            node = cluster.nodes[name]
            memory = max(int(node.total_memory or 0), cluster.free("memory", name))
            disk = max(int(node.total_disk or 0), cluster.free("disk", name))
            self._sizes[name] = sizes = memory, disk, max(0, cluster.vcpu_limit(name))
            self._snapshot.put(Host(name, _tree(*sizes)), self._used(name))
            self._set_condition(name)

    def primaries(self, move: Move, among: Collection[str], strict: bool) -> list[str]:
        """The nodes that have room, the best first. Only with `strict` must the vCPUs fit."""
        instance = move.instance
        resources = {_MEMORY: instance.running_memory + 1} | _disk(instance)
        if strict and instance.vcpus and instance.admin_state != "offline":
            resources[_VCPUS] = instance.vcpus
        ranked = self._ranked(move, resources, among)
        if self._cluster.tags.has_locations:
            ranked.sort(key=self._misplacement(instance))
        return ranked

    def secondaries(
        self, move: Move, primary: str, among: Collection[str], strict: bool
    ) -> list[str]:
        instance = move.instance
        resources = _disk(instance)
        if strict and instance.admin_state != "offline":
            resources[_MEMORY] = instance.memory + 1
        ranked = [name for name in self._ranked(move, resources, among) if name != primary]
        tags, nodes = self._cluster.tags, self._cluster.nodes
        if shared := tags.locations(nodes[primary]):
            ranked.sort(key=lambda name: len(shared & tags.locations(nodes[name])))
        return ranked

    def _ranked(self, move: Move, resources: Resources, among: Collection[str]) -> list[str]:
        """Memory and disk are asked for with the one unit more that must stay free."""
        snapshot, changed = self._snapshot, self._cluster.changed
        if not (snapshot and among):
            return []
        for name in changed.intersection(snapshot.rows):
            snapshot.set_used(name, self._used(name))
            self._set_condition(name)
        changed.clear()
        query = PlacementQuery(Request(resources=resources), among=among)
        scores = (self._pack if move.dedicated else self._spread).begin(query).scores().values
        rows = (-scores).argsort(kind="stable")[: (scores > OUT).sum()]
        ranked = [snapshot.hosts[row].name for row in rows.tolist()]
        if move.dedicated:
            ranked.sort(key=lambda name: self._lost_allocations(move.instance, name))
        return ranked

    def _used(self, name: str) -> dict[str, Resources]:
        cluster, (memory, disk, vcpus) = self._cluster, self._sizes[name]
        used = {
            _MEMORY: memory - cluster.free("memory", name),
            _DISK: disk - cluster.free("disk", name),
            _VCPUS: vcpus - cluster.room(("vcpus", name, "")),
        }
        return {name: used}

    def _set_condition(self, name: str) -> None:
        cluster = self._cluster
        load = cluster.failover_memory(name) / max(1, cluster.free("memory", name))
        self._snapshot.set_condition(name, "up", cluster.fails_n_plus_1(name), load)

    def _misplacement(self, instance: Instance) -> Callable[[str], int]:
        """Count the desired locations that a node lacks, and like instances in those it has."""
        cluster, tags = self._cluster, self._cluster.tags
        desired, exclusion = tags.desired_locations(instance), tags.exclusion(instance)
        alike: Counter[str] = Counter()
        for name, primaries in cluster.primaries.items() if exclusion else ():
            count = sum(not exclusion.isdisjoint(other.tags) for other, _ in primaries.values())
            alike.update(dict.fromkeys(tags.locations(cluster.nodes[name]), count))

        def count_for(name: str) -> int:
            locations = tags.locations(cluster.nodes[name])
            return len(desired - locations) + sum(alike[each] for each in locations)

        return count_for

    def _lost_allocations(self, instance: Instance, name: str) -> list[int]:
        """For each size that the policy allows, largest first, how many fewer the node holds."""
        cluster = self._cluster
        taken = cluster.share(instance, (name,))

        def lost(spec: Spec) -> int:
            sizes: Amounts = {
                ("memory", name, ""): spec.memory_size,
                ("disk", name, ""): spec.disk_size,
                ("vcpus", name, ""): spec.cpu_count,
            }
            each = [(cluster.room(k), taken.get(k, 0), n) for k, n in sizes.items() if n > 0]
            before = min((room // size for room, _, size in each), default=0)
            return before - min(((room - more) // size for room, more, size in each), default=0)

        specs = [each.min for each in cluster.groups[cluster.nodes[name].group].ipolicy.minmax]
        return [lost(spec) for spec in sorted(specs, key=lambda spec: -spec.disk_size)]


def _disk(instance: Instance) -> Resources:
    return {_DISK: instance.disk_space_total + 1} if instance.disk_template in LOCAL else {}


@functools.cache
def _tree(memory: int, disk: int, vcpus: int) -> Provider:
    totals = {_MEMORY: memory, _DISK: disk, _VCPUS: vcpus}
    return Provider(inventory={name: Inventory(total) for name, total in totals.items()})

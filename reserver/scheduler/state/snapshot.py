"""The fleet as NumPy columns, with a log of the hosts that changed."""

import contextlib
import operator
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reserver.model.specs.host import Allocations, Host, Provider, root_of
from reserver.model.specs.request import Domain
from reserver.scheduler.state.pool_room import PoolRoom
from reserver.scheduler.state.pools import Shared, pool_by_class
from reserver.scheduler.state.topology import Node, Topology, split

Column = NDArray[Any]

# A vacant row is one whose host was removed. The next new host takes it.
STATUSES = ("up", "silent", "disabled", "fenced", "vacant")

_SHARED_DOMAINS: tuple[Domain, ...] = ("rack", "zone", "cell")
_TREES_REMEMBERED = 1024
_SHORTEST_LOG = 1024


class Snapshot:
    """Each host has a row in the host columns, and a run of slots in `capacity` and `used`.

    Only the methods write to the columns. Not for use by several threads.
    """

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.external: set[str] = set()  # the hosts that are left out, because they are Nova's
        self.hosts: list[Host] = []  # by row, vacant ones included
        self.topologies: list[Topology] = []
        self.spannable: set[str] = set()  # the classes that some topology has on several nodes
        self.pools = PoolRoom()  # They have no rows. Add them before their hosts.

        self.topology: Column = np.zeros(0, np.intp)  # a position in `topologies`
        self.start: Column = np.zeros(0, np.intp)  # the host's first slot
        self.status: Column = np.zeros(0, np.int8)
        self.avoided: Column = np.zeros(0, np.bool_)
        self.load: Column = np.zeros(0, np.float64)
        # The `version` at which each row last gained room, other than by a charge taken back.
        self.gained_at: Column = np.zeros(0, np.int64)
        self._domains: dict[Domain, Column] = {k: np.zeros(0, np.intp) for k in _SHARED_DOMAINS}
        self._domain_numbers: dict[Domain, dict[str, int]] = {k: {} for k in _SHARED_DOMAINS}
        self._aggregates: defaultdict[str, set[int]] = defaultdict(set)
        self._aggregate_rows: dict[str, Column] = {}

        # Slot 0 belongs to no host and stays empty, so that tables of slots can be padded with it.
        self.capacity: Column = np.zeros(1, np.int64)
        self.used: Column = np.zeros(1, np.int64)
        self._slot_count = 1

        self._vacant_rows: list[int] = []
        self._vacant_runs: defaultdict[int, list[int]] = defaultdict(list)  # by length
        self._by_nodes: dict[tuple[Node, ...], Topology] = {}
        self._trees: dict[tuple[int, int], tuple[Provider, Shared, Topology, list[int]]] = {}
        self._log = array("q")
        self.version = 0  # how many changes there have been

    def __contains__(self, name: object) -> bool:
        return name in self.rows

    def __len__(self) -> int:
        return len(self.rows)

    def host(self, name: str) -> Host:
        return self.hosts[self.rows[name]]

    def put(self, host: Host, used: Allocations) -> None:
        """Add a host, which starts as up, or replace one, which keeps its condition."""
        shared = self.pools.shared_with(host)
        topology, capacity = self._intern(host.tree, shared)
        row = self.rows.get(host.name)
        if row is None:
            row = self.rows[host.name] = self._new_row(host)
        else:
            self._release(row)
        self.hosts[row] = host
        self.topology[row] = topology.number
        self.start[row] = start = self._new_run(len(capacity))
        self.capacity[start : start + len(capacity)] = capacity
        for slot, pool, resource in topology.pool_slots:
            self.capacity[start + slot] = self.pools.size(pool, resource)
        self.pools.attach(row, pool_by_class(shared))
        for kind, numbers in self._domain_numbers.items():
            self._domains[kind][row] = numbers.setdefault(host.domain(kind), len(numbers))
        for aggregate in host.aggregates:
            self._aggregates[aggregate].add(row)
            self._aggregate_rows.pop(aggregate, None)
        self.set_used(host.name, used)
        self.gained_at[row] = self.version

    def remove(self, name: str) -> None:
        """Forget a host. It is safe to do so twice."""
        row = self.rows.pop(name, None)
        if row is not None:
            self._release(row)
            self._vacant_rows.append(row)
            self.status[row] = STATUSES.index("vacant")
            self._touch(row)

    def set_used(self, name: str, used: Allocations) -> None:
        """Replace the host's whole use, which may exceed its capacity."""
        run = self._run(row := self.rows[name])
        before, self.used[run] = self.used[run].tolist(), 0
        self.charge(name, used)
        if any(map(operator.gt, before, self.used[run].tolist())):
            self.gained_at[row] = self.version

    def charge(self, name: str, allocations: Allocations, sign: int = 1) -> None:
        """Add to or take from the use of a host and its pools. Unknown slots are ignored."""
        row = self.rows[name]
        slots, start, used = self.topology_of(row).slots, self.start.item(row), self.used
        for path, resources in allocations.items():
            root, slash, below = path.partition("/")
            if root != name:
                self.pools.charge(path, resources, sign)
                continue
            for resource, amount in resources.items():
                if (slot := slots.get((slash + below, resource))) is not None:
                    used[start + slot] = max(0, used.item(start + slot) + sign * amount)
        self._touch(row)

    @contextlib.contextmanager
    def capacity_raised_to_use(self, name: str) -> Iterator[None]:
        """Count an overfull host as just full, so that what is taken off it is free again."""
        row = self.rows[name]
        run, capacity = self._run(row), self.capacities(row)
        self.capacity[run] = np.maximum(capacity, self.used[run])
        self._touch(row)
        try:
            yield
        finally:
            self.capacity[run] = capacity
            self._touch(row)

    @contextlib.contextmanager
    def emptied(self) -> Iterator[None]:
        """Count nothing as in use. Whatever is charged meanwhile is forgotten."""
        used, self.used = self.used, np.zeros_like(self.used)
        self.version += len(self.hosts) + 1  # past the log, so that every host counts as changed
        try:
            with self.pools.emptied():
                yield
        finally:
            self.used = used
            self.version += len(self.hosts) + 1

    @contextlib.contextmanager
    def disabled(self, names: Iterable[str]) -> Iterator[None]:
        rows = [self.rows[each] for each in names]
        before, self.status[rows] = self.status[rows], STATUSES.index("disabled")
        try:
            self._touch_all(rows)
            yield
        finally:
            self.status[rows] = before
            self._touch_all(rows)

    def note_gain(self, name: str) -> None:
        """The host or pool may have more room for some request, although no use has fallen."""
        if (row := self.rows.get(name)) is None:
            self.pools.gains += 1
        else:
            self._touch(row)
            self.gained_at[row] = self.version

    def set_condition(
        self, name: str, status: str, avoided: bool = False, load: float | None = None
    ) -> None:
        """Only a host that is up is chosen, and an avoided one only if no other fits."""
        row = self.rows[name]
        condition = (STATUSES.index(status), avoided, load if load and load > 0 else 0.0)
        if condition != (self.status.item(row), self.avoided.item(row), self.load.item(row)):
            self._touch(row)
            if condition[0] != self.status.item(row):
                self.gained_at[row] = self.version
            self.status[row], self.avoided[row], self.load[row] = condition

    def status_of(self, name: str) -> str:
        return STATUSES[self.status.item(self.rows[name])] if name in self.rows else "vacant"

    def free_by_class(self, row: int) -> dict[str, int]:
        free, total = self.free(row), dict[str, int]()
        for (_, resource), slot in self.topology_of(row).slots.items():
            total[resource] = total.get(resource, 0) + max(0, free[slot])
        return total

    def is_overbooked(self, name: str, allocations: Allocations) -> bool:
        """Whether the host or its pools have less than nothing left of anything that these take."""
        row = self.rows[name]
        free, slots = self.free(row), self.topology_of(row).slots
        below = {p: p[len(name) :] if root_of(p) == name else p for p in allocations}
        taken = (slots.get((below[p], r)) for p, each in allocations.items() for r in each)
        return any(slot is None or free[slot] < 0 for slot in taken)

    def topology_of(self, row: int) -> Topology:
        return self.topologies[self.topology.item(row)]

    def free(self, row: int) -> list[int]:
        """What is left in each of the host's slots; negative where it is overbooked."""
        run = self._run(row)
        free = (self.capacity[run] - self.used[run]).tolist()
        for slot, pool, resource in self.topology_of(row).pool_slots:
            free[slot] = self.pools.free(pool, resource)
        return free

    def free_in(self, rows: Column, slots: Column) -> Column:
        """By slot and host, what is left in the same slots of many hosts. None may be a pool's."""
        at = slots[:, None] + self.start[rows]
        return self.capacity[at] - self.used[at]

    def capacities(self, row: int) -> list[int]:
        return self.capacity[self._run(row)].tolist()

    def changed_since(self, version: int) -> Column:
        """Return at least the rows that changed since the version. A row may appear twice."""
        behind = self.version - version
        if behind > min(len(self._log), len(self.hosts)):
            return np.arange(len(self.hosts))
        return np.frombuffer(self._log[len(self._log) - behind :], np.int64)

    def domains(self, kind: Domain) -> Column:
        """For each row, a number that the hosts of one domain share."""
        size = len(self.hosts)
        return np.arange(size) if kind == "host" else self._domains[kind][:size]

    def in_domain(self, kind: Domain, name: str) -> Column:
        if kind == "host":
            return self.by_domain(kind, {name: 1}) > 0
        return self.domains(kind) == self._domain_numbers[kind].get(name, -1)

    def by_domain(self, kind: Domain, counts: Mapping[str, int]) -> Column:
        """For each row, the count given for its domain, or 0."""
        numbers = self.rows if kind == "host" else self._domain_numbers[kind]
        table = np.zeros(len(self.hosts if kind == "host" else numbers), np.int32)
        known = [name for name in counts if name in numbers]
        table[[numbers[name] for name in known]] = [counts[name] for name in known]
        return table if kind == "host" else table.take(self.domains(kind))

    def in_aggregate(self, name: str) -> Column:
        inside = np.zeros(len(self.hosts), np.bool_)
        if name in self._aggregates:
            if name not in self._aggregate_rows:
                self._aggregate_rows[name] = np.fromiter(self._aggregates[name], np.intp)
            inside[self._aggregate_rows[name]] = True
        return inside

    def pool_slots(self, resource: str) -> Column:
        """For each row, the slot in `pools` from which its host takes the class, or 0."""
        return self.pools.slot_by_row(resource, len(self.hosts))

    def names_in(self, aggregates: Iterable[str]) -> set[str]:
        return {self.hosts[r].name for each in aggregates for r in self._aggregates.get(each, ())}

    def _touch(self, row: int) -> None:
        self.version += 1
        self._log.append(row)
        # Beyond one entry per host, it is cheaper to read every host than to read the log.
        if len(self._log) > 2 * len(self.hosts) + _SHORTEST_LOG:
            del self._log[: -len(self.hosts)]

    def _touch_all(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._touch(row)

    def _run(self, row: int) -> slice:
        start = self.start.item(row)
        return slice(start, start + len(self.topology_of(row).units))

    def _intern(self, tree: Provider, shared: Shared) -> tuple[Topology, list[int]]:
        if (key := (id(tree), id(shared))) not in self._trees:
            if len(self._trees) >= _TREES_REMEMBERED:
                self._trees.clear()
            nodes, capacity = split(tree, shared)
            if nodes not in self._by_nodes:
                self._by_nodes[nodes] = Topology(len(self.topologies), nodes)
                self.topologies.append(self._by_nodes[nodes])
                self.spannable |= self._by_nodes[nodes].spannable
            # The entry holds both, so that no other objects can take their ids.
            self._trees[key] = (tree, shared, self._by_nodes[nodes], capacity)
        return self._trees[key][2:]

    def _new_row(self, host: Host) -> int:
        if self._vacant_rows:
            row = self._vacant_rows.pop()
            self.status[row], self.avoided[row], self.load[row] = 0, False, 0
            return row
        self.hosts.append(host)
        size = len(self.hosts)
        if size > len(self.start):
            columns = (self.topology, self.start, self.status, self.avoided, self.load)
            self.topology, self.start, self.status, self.avoided, self.load = (
                _grown(column, size) for column in columns
            )
            self.gained_at = _grown(self.gained_at, size)
            self._domains = {kind: _grown(each, size) for kind, each in self._domains.items()}
        return size - 1

    def _new_run(self, length: int) -> int:
        if self._vacant_runs[length]:
            return self._vacant_runs[length].pop()
        self._slot_count += length
        if self._slot_count > len(self.used):
            self.capacity = _grown(self.capacity, self._slot_count)
            self.used = _grown(self.used, self._slot_count)
        return self._slot_count - length

    def _release(self, row: int) -> None:
        run = self._run(row)
        self._vacant_runs[run.stop - run.start].append(run.start)
        for aggregate in self.hosts[row].aggregates:
            self._aggregates[aggregate].discard(row)
            self._aggregate_rows.pop(aggregate, None)


def _grown(column: Column, least: int) -> Column:
    grown = np.zeros(least + least // 4 + 64, column.dtype)
    grown[: len(column)] = column
    return grown

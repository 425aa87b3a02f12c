"""What is free in each pool. It is kept apart from the hosts' columns and from their log.

To the rankings a pool is always empty, so a claim on it changes no other host's score. The hosts
of a pool that is short are ruled out for each query instead, as those of another zone are.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reserver.model.specs.host import Host
from reserver.model.specs.request import Resources
from reserver.scheduler.state.pools import Pools, shared_classes

Column = NDArray[Any]

UNLIMITED = 2**62


class PoolRoom(Pools):
    """Each class of each pool has a slot. Slot 0 stands for no pool, and never fills."""

    def __init__(self) -> None:
        self.closed: set[str] = set()  # those that give nothing more
        self.gains = 0  # how often some pool has gained room
        self.slots: defaultdict[str, dict[str, int]] = defaultdict(dict)  # by class and pool
        self.names = [""]  # each slot's pool
        self._capacity: Column = np.full(1, UNLIMITED, np.int64)
        self._used: Column = np.zeros(1, np.int64)
        # What the rankings take to be free: no less than one instance could hold there.
        self._sizes = [0]
        self._slot_by_row: dict[str, Column] = {}  # by class
        super().__init__()

    def update(self, pool: Host, used: Resources, closed: bool) -> set[str]:
        """Add or replace a pool. Return the aggregates whose hosts must be put again."""
        old = self.by_name.get(pool.name)
        changed = old is None or (old.tree, old.aggregates) != (pool.tree, pool.aggregates)
        if changed:
            self.forget(pool.name)
            self.put(pool)
        (self.closed.add if closed else self.closed.discard)(pool.name)
        outgrown = False
        for resource in shared_classes(pool):
            slot, capacity = self._slot(pool.name, resource), pool.tree.inventory[resource].capacity
            before = self.free(pool.name, resource)
            self._capacity[slot], self._used[slot] = capacity * (not closed), used.get(resource, 0)
            self.gains += self.free(pool.name, resource) > before
            if changed or used.get(resource, 0) > self._sizes[slot]:
                self._sizes[slot], outgrown = max(capacity, used.get(resource, 0)), True
        return {*pool.aggregates, *(old or pool).aggregates} if changed or outgrown else set()

    def forget(self, name: str) -> set[str]:
        """Remove a pool, if there is one of that name. The result is as that of `update`."""
        if (pool := self.by_name.get(name)) is None:
            return set()
        self.remove(name)
        self.closed.discard(name)
        for slots in self.slots.values():
            if name in slots:
                self._capacity[slots[name]] = UNLIMITED
        return set(pool.aggregates)

    def attach(self, row: int, pool_by_class: Mapping[str, str]) -> None:
        """Note the pools of the host in this row."""
        for resource in self.slots:
            pool = pool_by_class.get(resource)
            self.slot_by_row(resource, row + 1)[row] = self.slots[resource][pool] if pool else 0

    def slot_by_row(self, resource: str, rows: int) -> Column:
        column = self._slot_by_row.get(resource, np.zeros(0, np.intp))
        if len(column) < rows:
            column = self._slot_by_row[resource] = np.pad(column, (0, rows + 64))
        return column[:rows]

    def charge(self, pool: str, resources: Resources, sign: int) -> None:
        for resource, amount in resources.items():
            if slot := self.slots.get(resource, {}).get(pool):
                self._used[slot] = max(0, self._used.item(slot) + sign * amount)

    def size(self, pool: str, resource: str) -> int:
        return self._sizes[self.slots[resource][pool]]

    def free(self, pool: str, resource: str) -> int:
        slot = self.slots[resource][pool]
        return self._capacity.item(slot) - self._used.item(slot)

    def times(self, amount: int) -> Column:
        """For each slot, how many times it could still give this amount."""
        return np.maximum(self._capacity - self._used, 0) // amount

    @contextlib.contextmanager
    def capacity_raised_to_use(self) -> Iterator[None]:
        """Count overfull pools as just full, so that what is taken off them is free again."""
        capacity, self._capacity = self._capacity, np.maximum(self._capacity, self._used)
        try:
            yield
        finally:
            self._capacity = capacity

    @contextlib.contextmanager
    def emptied(self) -> Iterator[None]:
        used, self._used = self._used, np.zeros_like(self._used)
        try:
            yield
        finally:
            self._used = used

    def _slot(self, pool: str, resource: str) -> int:
        if pool not in self.slots[resource]:
            self.slots[resource][pool] = len(self.names)
            self.names.append(pool)
            self._sizes.append(0)
            self._capacity, self._used = np.append(self._capacity, 0), np.append(self._used, 0)
        return self.slots[resource][pool]

"""The public argument of filter and weigher plug-ins, as the manual describes it."""

from collections.abc import Callable, Mapping

import numpy as np

from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column, Snapshot


class Candidates:
    """Some hosts that may fit a request. Each array is a copy, with one entry for each host."""

    def __init__(self, snapshot: Snapshot, shape: RequestShape, rows: Column) -> None:
        self._snapshot = snapshot
        self._shape = shape
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def asked(self) -> Mapping[str, int]:
        """How much of each class one instance takes, parts included."""
        return dict(self._shape.size)

    @property
    def name(self) -> Column:
        return self._text("name")

    @property
    def cell(self) -> Column:
        return self._text("cell")

    @property
    def zone(self) -> Column:
        return self._text("zone")

    @property
    def rack(self) -> Column:
        return self._text("rack")

    @property
    def load(self) -> Column:
        return self._snapshot.load[self._rows]

    def in_aggregate(self, name: str) -> Column:
        return self._snapshot.in_aggregate(name)[self._rows]

    def has_trait(self, trait: str) -> Column:
        """Whether any provider of the host has it."""
        numbers, which = np.unique(self._snapshot.topology[self._rows], return_inverse=True)
        topologies = [self._snapshot.topologies[number] for number in numbers]
        found = [any(trait in node.traits for node in each.nodes) for each in topologies]
        return np.array(found, np.bool_)[which]

    def capacity(self, resource: str) -> Column:
        """The sum over the host's providers."""
        return self._sum(resource, lambda slots: self._snapshot.capacity[slots])

    def free(self, resource: str) -> Column:
        """The sum over the host's providers, before this request. Never negative."""
        capacity, used = self._snapshot.capacity, self._snapshot.used
        return self._sum(resource, lambda slots: np.maximum(capacity[slots] - used[slots], 0))

    def _text(self, field: str) -> Column:
        hosts = self._snapshot.hosts
        return np.array([getattr(hosts[row], field) or "" for row in self._rows.tolist()], np.str_)

    def _sum(self, resource: str, read: Callable[[Column], Column]) -> Column:
        snapshot = self._snapshot
        numbers, starts = snapshot.topology[self._rows], snapshot.start[self._rows]
        sums = np.zeros(len(self), np.int64)
        for number in np.unique(numbers):
            units = snapshot.topologies[number].units
            if slots := [slot for slot, each in enumerate(units) if each.resource == resource]:
                alike = numbers == number
                sums[alike] = read(starts[alike, None] + slots).sum(axis=1)
        return sums

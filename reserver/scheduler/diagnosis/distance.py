"""How near each host comes to holding one shape, kept current as a ranking is."""

import math

import numpy as np

from reserver.model.specs.request import Request
from reserver.scheduler.state.host_arrays import Hosts, SlotTable, total
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column, Snapshot
from reserver.scheduler.state.topology import Layout, Units

# A nearness is the logarithm of the share of the request that is free: 0 where all of it is.
# Each need of which nothing is free costs this much, and each that could never be met costs more.
NOTHING = -100.0
_NEVER = 3 * NOTHING


class LooseShape(RequestShape):
    """Blind to unit rules, which another amount might meet."""

    heeds_units = False


def slot_of(layout: Layout, provider: int, resource: str) -> int:
    return layout.slots[layout.nodes[provider].path, resource]


def largest(units: Units, limit: int) -> int:
    """The largest amount up to the limit that the unit rules allow, or 0."""
    amount = min(limit, units.max_unit) // units.step_size * units.step_size
    return amount if amount >= units.min_unit else 0


class Nearness:
    def __init__(self, snapshot: Snapshot, request: Request) -> None:
        self._snapshot = snapshot
        self.shape = LooseShape(request)
        self._table = SlotTable(snapshot, self.shape)
        self._values: Column = np.zeros(0, np.float32)
        self._by_layout: Column = np.zeros(0)
        self._version = 0

    def values(self) -> Column:
        """For each row, whatever its status."""
        snapshot = self._snapshot
        if self._version != snapshot.version:
            if layouts := snapshot.layouts[len(self._by_layout) :]:
                self._by_layout = np.append(self._by_layout, [self._when_empty(x) for x in layouts])
            if added := len(snapshot.hosts) - len(self._values):
                self._values = np.pad(self._values, (0, added))
            for hosts in self._table.batches(snapshot.changed_since(self._version)):
                self._values[hosts.rows] = self._measure(hosts)
            self._version = snapshot.version
        return self._values

    def _measure(self, hosts: Hosts) -> Column:
        shape = self.shape
        shares = np.minimum(hosts.free / shape.amounts, 1.0)
        shares = np.multiply.reduceat(shares, shape.first_demands)
        # A need for several providers is as near as its best few are, on average.
        shares.sort(axis=1)
        best = np.arange(shares.shape[1], 0, -1)[:, None] <= shape.providers[:, None]
        share = total(shares * best) / shape.providers
        if max(shape.repeats) > 1:
            share = np.minimum(share, hosts.per_need(hosts.total_free / shape.totals))
        near = np.log(np.maximum(share, math.exp(NOTHING))).sum(axis=0)
        fixed = self._by_layout[self._snapshot.layout[hosts.rows]]
        return np.where(fixed > NOTHING, np.minimum(near, fixed), near + fixed)

    def _when_empty(self, layout: Layout) -> float:
        """What traits and unit rules cost, however much is free."""
        near = 0.0 if self.shape.has_traits(layout) else _NEVER
        for need in self.shape.sized:
            shares = (
                math.prod(
                    largest(layout.units[slot_of(layout, provider, resource)], amount) / amount
                    for resource, amount in need.resources
                )
                for provider in self.shape.servers(need, layout)
            )
            share = max(shares, default=0.0)
            near += math.log(share) if share else _NEVER
        return near

"""Measures how far each host is from fitting one shape, remeasuring only hosts that changed."""

import math

import numpy as np

from reserver.model.specs.request import Request
from reserver.scheduler.state.host_arrays import HostArrays, SlotTable, total
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column, Snapshot
from reserver.scheduler.state.topology import Topology

# A distance is minus the logarithm of the share of the request that is free, so 0 means all of it.
# Each need of which nothing is free adds this much, and each that could never be met adds more.
FAR = 100.0
_NEVER = 3 * FAR


class Distances:
    def __init__(self, snapshot: Snapshot, request: Request, spans: bool) -> None:
        self._snapshot = snapshot
        # Unit rules are not checked, because another amount might meet them.
        self.shape = RequestShape(request, check_units=False, spans=spans)
        self._table = SlotTable(snapshot, self.shape)
        self._values: Column = np.zeros(0, np.float32)
        self._fixed: Column = np.zeros(0)  # by topology
        self._version = 0

    def values(self) -> Column:
        """Return the distance of each row, whatever its status."""
        snapshot = self._snapshot
        if self._version != snapshot.version:
            if new := snapshot.topologies[len(self._fixed) :]:
                self._fixed = np.append(self._fixed, [self._when_empty(each) for each in new])
            if added := len(snapshot.hosts) - len(self._values):
                self._values = np.pad(self._values, (0, added))
            for hosts in self._table.batches(snapshot.changed_since(self._version)):
                self._values[hosts.rows] = self._measure(hosts)
            self._version = snapshot.version
        return self._values

    def _measure(self, hosts: HostArrays) -> Column:
        shape = self.shape
        shares = np.minimum(hosts.free / shape.amounts, 1.0)
        shares = np.multiply.reduceat(shares, shape.first_terms)
        # A need for several providers is as near as its best few are, on average.
        shares.sort(axis=1)
        best = np.arange(shares.shape[1], 0, -1)[:, None] <= shape.providers[:, None]
        share = total(shares * best) / shape.providers
        if max(shape.repeats) > 1:
            share = np.minimum(share, hosts.per_need(hosts.total_free / shape.totals))
        if shape.spans:
            summed = hosts.per_need(np.minimum(hosts.total_free / shape.totals, 1.0))
            share = np.where(shape.spanning, summed, share)
        distance = -np.log(np.maximum(share, math.exp(-FAR))).sum(axis=0)
        fixed = self._fixed[hosts.topologies]
        return np.where(fixed < FAR, np.maximum(distance, fixed), distance + fixed)

    def _when_empty(self, topology: Topology) -> float:
        """The distance that is due to traits and unit rules, however much is free."""
        shape = self.shape.on(topology)
        distance = 0.0 if shape.has_traits(topology) else _NEVER
        for need in shape.sized:
            shares = [
                math.prod(topology.units[slot].largest(amount) / amount for slot, amount in takes)
                for takes in shape.options(need, topology).values()
            ]
            divided = shape.divides(need, topology)
            share = min(sum(shares), 1.0) if divided else max(shares, default=0.0)
            distance += -math.log(share) if share else _NEVER
        return distance

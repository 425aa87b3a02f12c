"""Weighers rank the hosts that fit, by array, and a strategy is a mix of them.

A weight is kept until its host changes, so it may depend only on that host and the shape.
"""

from typing import NamedTuple, Protocol

import numpy as np

from reserver.scheduler.hosts import Hosts, total
from reserver.scheduler.snapshot import Column


class Weigher(Protocol):
    name: str

    def weigh(self, hosts: Hosts) -> Column:
        """For each host that fits, a number from 0 to 1."""


class Spare:
    """The share of each class asked for that would still be free, averaged."""

    name = "spare"

    def weigh(self, hosts: Hosts) -> Column:
        shares = (hosts.total_free - hosts.shape.totals) / np.maximum(total(hosts.capacity), 1)
        spare: Column = np.add.reduce(shares) / len(shares)
        return spare


class Idle:
    """Falls as the load that the host last reported rises."""

    name = "idle"

    def weigh(self, hosts: Hosts) -> Column:
        return np.reciprocal(1.0 + hosts.snapshot.load[hosts.rows])


class Strategy(NamedTuple):
    # Each with its multiplier. A negative one prefers low weights.
    weighers: tuple[tuple[Weigher, float], ...]
    # Within a host: take the fullest provider that fits, or else the emptiest.
    best_fit: bool


STRATEGIES = {
    "spread": Strategy(((Spare(), 1.0), (Idle(), 0.1)), best_fit=False),
    "pack": Strategy(((Spare(), -1.0),), best_fit=True),
}

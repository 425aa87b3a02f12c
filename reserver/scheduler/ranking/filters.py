"""Filters rule out whole hosts, by array. One may pass a host that the solver then rejects.

A verdict is kept until its host changes, so it may depend only on that host and the shape.
"""

from typing import Protocol

import numpy as np

from reserver.scheduler.state.host_arrays import Hosts, total
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import STATUSES, Column


class Filter(Protocol):
    name: str

    def reasons(self, shape: RequestShape) -> list[str]:
        """For each check, the words that follow "3 hosts" where three fail it."""

    def passes(self, hosts: Hosts) -> Column:
        """Booleans, check by host."""


class Status:
    name = "status"
    _not_up = np.arange(1, len(STATUSES), dtype=np.int8)[:, None]

    def reasons(self, shape: RequestShape) -> list[str]:
        return list(STATUSES[1:])

    def passes(self, hosts: Hosts) -> Column:
        return np.not_equal(hosts.snapshot.status[hosts.rows], self._not_up)


class Traits:
    name = "traits"

    def reasons(self, shape: RequestShape) -> list[str]:
        wanted = [f"the traits {' '.join(shape.traits)}"] if shape.traits else []
        wanted += [str(need) for need in shape.needs if not need.resources]
        return [f"not matching {' or '.join(wanted)}"]

    def passes(self, hosts: Hosts) -> Column:
        return hosts.has_traits[None]


class Room:
    name = "room"

    def reasons(self, shape: RequestShape) -> list[str]:
        return [
            f"with no room for {need}" + (f" and {repeats - 1} more like it" * (repeats > 1))
            for need, repeats in zip(shape.sized, shape.repeats, strict=True)
        ]

    def passes(self, hosts: Hosts) -> Column:
        shape = hosts.shape
        able = total(hosts.per_need(hosts.free >= shape.amounts))
        enough: Column = able >= shape.providers
        if max(shape.repeats) > 1:
            enough &= hosts.per_need(hosts.total_free >= shape.totals)
        return enough


FILTERS: tuple[Filter, ...] = (Status(), Traits(), Room())

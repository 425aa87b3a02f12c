"""The built-in filters. They rule out whole hosts, and may pass one that the solver rejects.

A result is cached until its host changes, so it may depend only on that host and the shape.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from reserver.scheduler.state.host_arrays import HostArrays, total
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import STATUSES, Column

_NOT_UP = np.arange(1, len(STATUSES), dtype=np.int8)[:, None]


class Filter(NamedTuple):
    # Returns booleans, with a row for each of the filter's checks and a column for each host.
    passes: Callable[[HostArrays], Column]
    # For each check, the words that follow "3 hosts" in a rejection when three hosts fail it.
    reasons: Callable[[RequestShape], list[str]]


def _trait_reasons(shape: RequestShape) -> list[str]:
    wanted = [f"the traits {' '.join(shape.traits)}"] if shape.traits else []
    wanted += [str(need) for need in shape.needs if not need.resources]
    return [f"not matching {' or '.join(wanted)}"]


def _has_room(hosts: HostArrays) -> Column:
    shape = hosts.shape
    enough = total(hosts.per_need(hosts.free >= shape.amounts)) >= shape.providers
    if max(shape.repeats) > 1:
        enough &= hosts.per_need(hosts.total_free >= shape.totals)
    if shape.spans:
        enough |= shape.spanning & hosts.per_need(hosts.total_free >= shape.totals)
    return enough


def _room_reasons(shape: RequestShape) -> list[str]:
    return [
        f"with no room for {need}" + (f" and {repeats - 1} more like it" * (repeats > 1))
        for need, repeats in zip(shape.sized, shape.repeats, strict=True)
    ]


FILTERS = (
    Filter(lambda hosts: hosts.snapshot.status[hosts.rows] != _NOT_UP, lambda _: [*STATUSES[1:]]),
    Filter(lambda hosts: hosts.table.has_traits[hosts.topologies][None], _trait_reasons),
    Filter(_has_room, _room_reasons),
)

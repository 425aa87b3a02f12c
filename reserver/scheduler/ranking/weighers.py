"""The built-in weighers, with their multipliers and how they weigh hosts.

A weight is cached until its host changes, so it may depend only on that host and the shape.
"""

from collections.abc import Callable
from functools import reduce
from operator import add, and_
from typing import NamedTuple

import numpy as np

from reserver.scheduler.state.host_arrays import MOST_DEVICE_CLASSES, HostArrays
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column


class Weigher(NamedTuple):
    name: str
    spread: float  # its multiplier under the strategy "spread"
    pack: float  # its multiplier under the strategy "pack"
    # Returns a weight for each host. None stands for all zeros, and costs nothing.
    weigh: Callable[[HostArrays], Column | None] = lambda hosts: None
    # How far from 0 a weight can be for a shape. At 0, `weigh` is not called for that shape.
    max_weight: Callable[[RequestShape], int] = lambda shape: 1
    reversible: bool = True  # whether its multiplier may be negative
    tie_break: bool = False  # whether it only breaks ties on a host that `fragments` weighs
    refines: str | None = None  # a weigher that, if it is turned off or reversed, turns this off


def _idle(hosts: HostArrays) -> Column:
    return np.reciprocal(1.0 + hosts.snapshot.load[hosts.rows])


def _save_devices(hosts: HostArrays) -> Column | None:
    """Minus one for each device class not asked for. A class on every host cancels out."""
    table = hosts.table
    return -table.other_devices[hosts.topologies] if table.any_other_devices else None


def _fill_devices(hosts: HostArrays) -> Column:
    """A fifth for devices in use, a fifth if one of those has room, and the rest for fullness.

    At the default multipliers, `spare` cancels all but 0.2 of the fullness, and each fifth counts
    0.4. So either outweighs fullness and `idle` together, and `near_device` outweighs them all.
    """
    shape, weight = hosts.shape, 0.6 - 0.6 * hosts.spare()
    for term in shape.device_terms:
        free = hosts.free[term]
        in_use = free < hosts.capacity[term]
        with_room = in_use & (free >= shape.amounts.item(term))
        fifth = 0.2 / len(shape.device_terms)
        weight += fifth * np.logical_or.reduce(in_use) + fifth * np.logical_or.reduce(with_room)
    return weight * hosts.table.has_devices[hosts.topologies]


def _busy_devices(hosts: HostArrays) -> Column | None:
    """The share of each of the host's devices that is taken, averaged.

    A share, so that one device in use does not draw all other work to its host.
    """
    if not hosts.table.any_other_devices:
        return None
    snapshot = hosts.snapshot
    slots = hosts.table.device_slots.take(hosts.topologies, axis=1) + snapshot.start[hosts.rows]
    capacity = snapshot.capacity.take(slots, mode="clip")
    taken = np.minimum(snapshot.used.take(slots, mode="clip"), capacity) / np.maximum(capacity, 1)
    return np.add.reduce(taken) / np.maximum(np.add.reduce(capacity > 0), 1)


def _near_device(hosts: HostArrays) -> Column | None:
    """Minus the share of the devices that cannot be on one NUMA node with the CPUs."""
    if hosts.table.most_numa == 1:
        return None
    shape, pieces = hosts.shape, hosts.pieces_by_numa()
    wanted = [shape.pieces.item(need) for need in shape.devices]
    found = reduce(add, map(np.minimum, [pieces[need] for need in shape.devices], wanted))
    return np.maximum.reduce(found * _hold(hosts, shape.cpus)) / sum(wanted) - 1


def _one_node(hosts: HostArrays) -> Column | None:
    """Minus one if no NUMA node has room for both the CPUs and the memory."""
    if hosts.table.most_numa == 1:
        return None
    return np.logical_or.reduce(_hold(hosts, hosts.shape.compute)) - 1.0


def _hold(hosts: HostArrays, needs: list[int]) -> Column:
    """By NUMA node and host: whether the node has room for each of the needs."""
    pieces = hosts.pieces_by_numa()
    return reduce(and_, [pieces[need] >= hosts.shape.pieces.item(need) for need in needs])


spare = Weigher("spare", 1, -1, HostArrays.spare, tie_break=True)
idle = Weigher("idle", 0.1, 0.1, _idle, tie_break=True)
save_devices = Weigher("save_devices", 2, 2, _save_devices, lambda shape: MOST_DEVICE_CLASSES)
near_device = Weigher("near_device", 2, 2, _near_device, lambda s: s.may_be_far, reversible=False)
one_node = Weigher("one_node", 2, 2, _one_node, lambda shape: shape.may_be_split, reversible=False)
fill_devices = Weigher(
    "fill_devices",
    2,
    0,
    _fill_devices,
    lambda s: bool(s.device_terms),
    reversible=False,
    tie_break=True,
)
busy_devices = Weigher(
    "busy_devices",
    1,
    0,
    _busy_devices,
    lambda shape: not shape.device_terms,
    tie_break=True,
    refines="save_devices",
)
# These two only choose among the providers of one host: see search/provider_order.py.
even_devices = Weigher("even_devices", -1, -1, max_weight=lambda shape: 0)
numa_memory = Weigher("numa_memory", 0.5, 0.5, max_weight=lambda shape: 0)
# This one depends on earlier requests, so `Ranking` applies it: see packing/fragmentation.py.
fragments = Weigher("fragments", 0, 1, max_weight=lambda shape: 0, reversible=False)

_ALL = (
    *(spare, idle, save_devices, near_device, one_node, fill_devices, busy_devices),
    *(even_devices, numa_memory, fragments),
)
BUILT_IN = {each.name: each for each in _ALL}

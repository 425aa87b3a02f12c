"""The built-in weighers, as they rank hosts. preference.py applies them within a host.

A weight is kept until its host changes, so it may depend only on that host and the shape.
"""

from collections.abc import Callable
from functools import reduce
from operator import add, and_
from typing import NamedTuple

import numpy as np

from reserver.scheduler.state.host_arrays import MOST_DEVICE_CLASSES, Hosts, total
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column


class Weigher(NamedTuple):
    name: str
    # A weight for each host that fits. None stands for all zeros, and costs nothing.
    weigh: Callable[[Hosts], Column | None] = lambda hosts: None
    # For a shape, how far from 0 a weight can be: 0 where the weigher has no say among hosts.
    reach: Callable[[RequestShape], int] = lambda shape: 1


def _spare(hosts: Hosts) -> Column:
    """The share of each class asked for that would still be free, averaged."""
    shares = (hosts.total_free - hosts.shape.totals) / np.maximum(total(hosts.capacity), 1)
    spare: Column = np.add.reduce(shares) / len(shares)
    return spare


def _idle(hosts: Hosts) -> Column:
    return np.reciprocal(1.0 + hosts.snapshot.load[hosts.rows])


def _save_devices(hosts: Hosts) -> Column | None:
    """Less one for each class of device not asked for, so a class on every host cancels out."""
    table = hosts.table
    return -table.other_devices[hosts.layouts] if table.any_other_devices else None


def _near_device(hosts: Hosts) -> Column | None:
    """Less the share of the devices that cannot be on one NUMA node with the CPUs."""
    if hosts.table.most_homes == 1:
        return None
    shape, pieces = hosts.shape, hosts.pieces_by_home()
    wanted = [shape.pieces.item(need) for need in shape.devices]
    found = reduce(add, map(np.minimum, [pieces[need] for need in shape.devices], wanted))
    far: Column = np.maximum.reduce(found * _hold(hosts, shape.cpus)) / sum(wanted) - 1
    return far


def _one_node(hosts: Hosts) -> Column | None:
    """Less one where no NUMA node has both the CPUs and the memory."""
    if hosts.table.most_homes == 1:
        return None
    split: Column = np.logical_or.reduce(_hold(hosts, hosts.shape.compute)) - 1.0
    return split


def _hold(hosts: Hosts, needs: list[int]) -> Column:
    """Home by host: whether it has room for each of the needs."""
    pieces = hosts.pieces_by_home()
    held: Column = reduce(and_, [pieces[need] >= hosts.shape.pieces.item(need) for need in needs])
    return held


spare = Weigher("spare", _spare)
idle = Weigher("idle", _idle)
save_devices = Weigher("save_devices", _save_devices, lambda shape: MOST_DEVICE_CLASSES)
near_device = Weigher("near_device", _near_device, lambda shape: shape.may_be_far)
one_node = Weigher("one_node", _one_node, lambda shape: shape.may_be_split)
even_devices = Weigher("even_devices", reach=lambda shape: 0)
numa_memory = Weigher("numa_memory", reach=lambda shape: 0)
# It depends on the requests seen so far, so a ranking applies it itself: see fragments.py.
fragments = Weigher("fragments", reach=lambda shape: 0)

_AMONG_HOSTS = (spare, idle, save_devices, near_device, one_node)
BUILT_IN = {each.name: each for each in (*_AMONG_HOSTS, even_devices, numa_memory, fragments)}

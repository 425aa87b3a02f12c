"""Some hosts of the snapshot as arrays for one shape: what built-in filters and weighers see."""

from collections.abc import Iterator

import numpy as np

from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column, Snapshot
from reserver.scheduler.state.topology import Layout

# Added to any host's start and clipped, this gives the snapshot's empty slot 0.
NO_SLOT = -(2**31)
_CELLS_AT_ONCE = 2**16
MOST_DEVICE_CLASSES = 8


class SlotTable:
    """For each layout, the slots from which each of a shape's demands could be met."""

    def __init__(self, snapshot: Snapshot, shape: RequestShape) -> None:
        self.snapshot = snapshot
        self.shape = shape
        self.slots: Column = np.zeros((len(shape.amounts), 1, 0), np.int32)
        self.has_traits: Column = np.zeros(0, np.bool_)
        # Need by home by provider by layout: whether that provider serves the need in that home.
        self.at_home: Column = np.zeros((len(shape.sized), 1, 1, 0), np.bool_)
        self.most_homes = 1
        # By layout: how many classes of device it has that the shape does not ask for.
        self.other_devices: Column = np.zeros(0)
        self.any_other_devices = False

    def batches(self, rows: Column) -> Iterator["Hosts"]:
        """The rows in batches, so that temporary arrays stay small."""
        if len(self.has_traits) < len(self.snapshot.layouts):
            self._add_layouts()
        demands, width, _ = self.slots.shape
        step = max(1, _CELLS_AT_ONCE // (demands * width * self.most_homes))
        for first in range(0, len(rows), step):
            yield Hosts(self, rows[first : first + step])

    def _add_layouts(self) -> None:
        shape = self.shape
        demands, old_width, known = self.slots.shape
        layouts = self.snapshot.layouts[known:]
        found = [
            [
                [layout.slots[layout.nodes[provider].path, resource] for provider in servers]
                for need in shape.sized
                for servers in [shape.servers(need, layout)]
                for resource, _ in need.resources
            ]
            for layout in layouts
        ]
        width = max(old_width, *(len(slots) for each in found for slots in each))
        table = np.full((demands, width, known + len(layouts)), NO_SLOT, np.int32)
        table[:, :old_width, :known] = self.slots
        for number, each in enumerate(found, known):
            for demand, slots in enumerate(each):
                table[demand, : len(slots), number] = slots
        self.slots = table
        self.has_traits = np.append(self.has_traits, [shape.has_traits(each) for each in layouts])
        others = [min(len(each.devices - set(shape.size)), MOST_DEVICE_CLASSES) for each in layouts]
        self.other_devices = np.append(self.other_devices, others)
        self.any_other_devices |= any(others)
        if shape.may_be_far or shape.may_be_split:
            self._add_homes(layouts, width)

    def _add_homes(self, layouts: list[Layout], width: int) -> None:
        needs, old_homes, old_width, known = self.at_home.shape
        self.most_homes = max(old_homes, *(each.home_count for each in layouts))
        table = np.zeros((needs, self.most_homes, width, known + len(layouts)), np.bool_)
        table[:, :old_homes, :old_width, :known] = self.at_home
        for number, layout in enumerate(layouts, known):
            for at, need in enumerate(self.shape.sized):
                for position, provider in enumerate(self.shape.servers(need, layout)):
                    if home := layout.homes[provider]:
                        table[at, home, position, number] = True
                    else:
                        # The root's CPUs and memory are as near to one node as to another.
                        homes = 1 if need.sort == "device" else layout.home_count
                        table[at, :homes, position, number] = True
        self.at_home = table


class Hosts:
    """The last axis of every array is the host.

    `free` and `capacity` are demand by provider by host. They hold only the providers that
    could serve the demand, padded with zeros.
    """

    def __init__(self, table: SlotTable, rows: Column) -> None:
        self.snapshot = snapshot = table.snapshot
        self.shape = table.shape
        self.rows = rows
        self.table = table
        self.layouts = layouts = snapshot.layout[rows]
        slots = table.slots.take(layouts, axis=2) + snapshot.start[rows]
        self.has_traits: Column = table.has_traits[layouts]
        self.capacity: Column = snapshot.capacity.take(slots, mode="clip")
        self.free: Column = np.maximum(self.capacity - snapshot.used.take(slots, mode="clip"), 0)
        self.total_free: Column = total(self.free)
        self._pieces_by_home: Column | None = None

    def per_need(self, by_demand: Column) -> Column:
        """The least over each need's classes."""
        if len(self.shape.first_demands) == len(by_demand):
            return by_demand
        return np.minimum.reduceat(by_demand, self.shape.first_demands)

    def pieces_by_home(self) -> Column:
        """Need by home by host: how many of the need's pieces the home has room for."""
        if self._pieces_by_home is None:
            pieces = self.per_need(self.free // self.shape.amounts)
            pieces = np.minimum(pieces, self.shape.most_each)[:, None]
            at_home = self.table.at_home.take(self.layouts, axis=3)
            self._pieces_by_home = np.add.reduce(at_home * pieces, axis=2)
        return self._pieces_by_home

    def most_instances(self) -> Column:
        """A number of instances that each host cannot exceed. Exact for a flat host."""
        pieces = total(self.per_need(self.free // self.shape.amounts))
        most: Column = (pieces // self.shape.pieces).min(axis=0)
        return most


def total(by_provider: Column) -> Column:
    """The sum over each host's providers."""
    # Flat hosts are common, and a reduction costs much more than an index.
    summed: Column = by_provider[:, 0] if by_provider.shape[1] == 1 else by_provider.sum(axis=1)
    return summed

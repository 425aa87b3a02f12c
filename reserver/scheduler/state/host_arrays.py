"""Arranges hosts as arrays for one shape. Built-in filters and weighers work on these."""

from collections.abc import Iterator

import numpy as np

from reserver.scheduler.state import flat_hosts
from reserver.scheduler.state.request_shape import Need, RequestShape
from reserver.scheduler.state.snapshot import Column, Snapshot
from reserver.scheduler.state.topology import Topology

# Added to any host's start and clipped, this gives the snapshot's empty slot 0.
NO_SLOT = -(2**31)
_CELLS_AT_ONCE = 2**16
MOST_DEVICE_CLASSES = 8


class SlotTable:
    """For each topology, the slots that could serve each of a shape's terms."""

    def __init__(self, snapshot: Snapshot, shape: RequestShape) -> None:
        self.snapshot = snapshot
        self.shape = shape
        self.slots: Column = np.zeros((len(shape.amounts), 1, 0), np.int32)
        # By term and topology: what divides a slot's amounts. Only `allow_flat` needs it.
        self.divisors: Column = np.ones((len(shape.amounts), 1, 0))
        self.has_traits: Column = np.zeros(0, np.bool_)
        # By need, NUMA node, provider and topology: whether the provider serves the need there.
        self.in_numa: Column = np.zeros((len(shape.sized), 1, 1, 0), np.bool_)
        self.most_numa = 1
        # By topology: how many classes of device it has that the shape does not ask for.
        self.other_devices: Column = np.zeros(0)
        self.any_other_devices = False
        # By topology: whether it has a device that the shape asks for. A pool's does not count.
        self.has_devices: Column = np.zeros(0, np.bool_)
        # By device and topology: the slots of all devices. Only a shape without any needs it.
        self.device_slots: Column = np.zeros((0, 0), np.int32)

    def batches(self, rows: Column) -> Iterator["HostArrays"]:
        """The rows in batches, so that temporary arrays stay small."""
        if len(self.has_traits) < len(self.snapshot.topologies):
            self._add_topologies()
        terms, width, _ = self.slots.shape
        cells = max(terms * width * self.most_numa, len(self.device_slots))
        step = max(1, _CELLS_AT_ONCE // cells)
        for first in range(0, len(rows), step):
            yield HostArrays(self, rows[first : first + step])

    def _add_topologies(self) -> None:
        shape = self.shape
        terms, old_width, known = self.slots.shape
        added = self.snapshot.topologies[known:]
        terms_of = [[t for need in shape.sized for t in self._terms(need, each)] for each in added]
        found = [[slots for slots, _ in each] for each in terms_of]
        if shape.request.allow_flat:
            divisors = np.array([[divisor for _, divisor in each] for each in terms_of])
            self.divisors = np.concatenate([self.divisors, divisors.T[:, None]], axis=2)
        width = max(old_width, *(len(slots) for each in found for slots in each))
        table = np.full((terms, width, known + len(added)), NO_SLOT, np.int32)
        table[:, :old_width, :known] = self.slots
        for number, each in enumerate(found, known):
            for term, slots in enumerate(each):
                table[term, : len(slots), number] = slots
        self.slots = table
        matches = [shape.on(each).has_traits(each) for each in added]
        self.has_traits = np.append(self.has_traits, matches)
        others = [min(len(each.devices - set(shape.size)), MOST_DEVICE_CLASSES) for each in added]
        self.other_devices = np.append(self.other_devices, others)
        self.any_other_devices |= any(others)
        asked = [not each.devices.isdisjoint(shape.size) for each in added]
        self.has_devices = np.append(self.has_devices, asked)
        if self.any_other_devices and not shape.device_terms:
            self._list_device_slots()
        if shape.may_be_far or shape.may_be_split:
            self._add_numa_nodes(added, width)

    def _list_device_slots(self) -> None:
        found = [each.device_slots for each in self.snapshot.topologies]
        self.device_slots = np.full((max(map(len, found)), len(found)), NO_SLOT, np.int32)
        for number, slots in enumerate(found):
            self.device_slots[: len(slots), number] = slots

    def _terms(self, need: Need, topology: Topology) -> Iterator[tuple[list[int], float]]:
        """For each of the need's classes, the slots that could serve it, and their divisor."""
        is_flat = self.shape.on(topology) is not self.shape
        if not (is_flat and flat_hosts.is_numa_part(dict(need.resources), need.traits)):
            options = self.shape.options(need, topology).values()
            for at in range(len(need.resources)):
                yield [takes[at][0] for takes in options], 1
            return
        # The root stands in for each of the nodes, with an equal share of what it has. Its unit
        # rules bind the sum of these needs, so they are left to the solver.
        for resource, _ in need.resources:
            counted, size = flat_hosts.counted_as(resource, topology)
            slot = topology.slots.get(("", counted), NO_SLOT)
            yield [slot] * need.providers, size * need.providers

    def _add_numa_nodes(self, topologies: list[Topology], width: int) -> None:
        needs, old_count, old_width, known = self.in_numa.shape
        self.most_numa = max(old_count, *(each.numa_count for each in topologies))
        table = np.zeros((needs, self.most_numa, width, known + len(topologies)), np.bool_)
        table[:, :old_count, :old_width, :known] = self.in_numa
        for number, topology in enumerate(topologies, known):
            for at, need in enumerate(self.shape.sized):
                for position, provider in enumerate(self.shape.options(need, topology)):
                    if numa := topology.numa_of[provider]:
                        table[at, numa, position, number] = True
                    else:
                        # The root's CPUs and memory are as near to one node as to another.
                        count = 1 if need.category == "device" else topology.numa_count
                        table[at, :count, position, number] = True
        self.in_numa = table


class HostArrays:
    """The last axis of every array is the host.

    `free` and `capacity` are indexed by term, provider and host. They hold only the providers that
    could serve the term, padded with zeros.
    """

    def __init__(self, table: SlotTable, rows: Column) -> None:
        self.snapshot = snapshot = table.snapshot
        self.shape = table.shape
        self.rows = rows
        self.table = table
        self.topologies = topologies = snapshot.topology[rows]
        slots = table.slots.take(topologies, axis=2) + snapshot.start[rows]
        self.capacity: Column = snapshot.capacity.take(slots, mode="clip")
        self.free: Column = np.maximum(self.capacity - snapshot.used.take(slots, mode="clip"), 0)
        if self.shape.request.allow_flat:
            divisors = table.divisors.take(topologies, axis=2)
            self.capacity = (self.capacity // divisors).astype(np.int64)
            self.free = (self.free // divisors).astype(np.int64)
        self.total_free: Column = total(self.free)
        self._pieces_by_numa: Column | None = None
        self._spare: Column | None = None

    def spare(self) -> Column:
        """The share of each class asked for that would still be free, averaged."""
        if self._spare is None:
            shares = (self.total_free - self.shape.totals) / np.maximum(total(self.capacity), 1)
            self._spare = np.add.reduce(shares) / len(shares)
        return self._spare

    def per_need(self, by_term: Column) -> Column:
        """Reduce each need's terms to their minimum."""
        if len(self.shape.first_terms) == len(by_term):
            return by_term
        return np.minimum.reduceat(by_term, self.shape.first_terms)

    def pieces_by_numa(self) -> Column:
        """By need, NUMA node and host: how many times the NUMA node could serve the need."""
        if self._pieces_by_numa is None:
            pieces = self.per_need(self.free // self.shape.amounts)
            pieces = np.minimum(pieces, self.shape.most_each)[:, None]
            in_numa = self.table.in_numa.take(self.topologies, axis=3)
            self._pieces_by_numa = np.add.reduce(in_numa * pieces, axis=2)
        return self._pieces_by_numa

    def most_instances(self) -> Column:
        """An upper bound on the instances that each host takes. It is exact for a flat host."""
        pieces = total(self.per_need(self.free // self.shape.amounts))
        if self.shape.spans:
            summed = self.per_need(self.total_free // self.shape.totals)
            pieces = np.where(self.shape.spanning, summed, pieces)
        return (pieces // self.shape.pieces).min(axis=0)


def total(by_provider: Column) -> Column:
    """The sum over each host's providers."""
    # Flat hosts are common, and a reduction costs much more than an index.
    return by_provider[:, 0] if by_provider.shape[1] == 1 else by_provider.sum(axis=1)

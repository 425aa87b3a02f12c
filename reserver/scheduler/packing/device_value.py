"""Estimates the value of a host's free devices to the requests that are likely to come.

This follows fragmentation gradient descent (Weng et al., USENIX ATC 2023). To one shape, the value
is what is free on the devices large enough for it, or nothing if the rest of the shape does not
fit. That notices a shortage of CPUs too late, so part of the value is what the shape could take if
it were repeated. CPUs and memory are summed over the tree, and each device need is judged alone.
"""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from reserver.scheduler.state.host_arrays import NO_SLOT
from reserver.scheduler.state.request_shape import DeviceNeed, RequestShape
from reserver.scheduler.state.resource_classes import category_of
from reserver.scheduler.state.snapshot import Column, Snapshot
from reserver.scheduler.state.topology import Topology

_REPEATED = 0.25  # the part of the value that comes from repeating the shape
_MOST_DEVICES = 64  # of one host; the rest are not looked at


class DeviceValuation:
    """Serves one mix of shapes. A host's state is what is free on its devices and in its sums.

    A sum is a class that is not a device, over the whole tree. A use is one device need of one
    shape, and uses that ask the same of the devices are of one kind.
    """

    def __init__(self, snapshot: Snapshot, mix: list[tuple[RequestShape, float]]) -> None:
        self.snapshot = snapshot
        uses = [(shape, need, share) for shape, share in mix for need in shape.device_needs]
        # Amounts are counted in average requests, so that classes can be compared.
        asked: Counter[str] = Counter()
        shares: Counter[str] = Counter()
        for _, need, share in uses:
            asked.update({need.resource: share * need.total})
            shares.update({need.resource: share})
        self.average = {name: asked[name] / shares[name] for name in asked}
        self.sums = sorted(
            {name for shape, _ in mix for name in shape.size if category_of(name) != "device"}
        )

        kinds: dict[Hashable, tuple[RequestShape, DeviceNeed]] = {}
        for shape, need, _ in uses:
            kinds.setdefault(_kind(shape, need), (shape, need))
        self._kinds = list(kinds.values())
        self._amounts = np.array([need.amount for _, need in self._kinds], np.float64)
        self._counts = np.array([need.need.providers for _, need in self._kinds], np.float64)
        self._kind_of = np.array([list(kinds).index(_kind(*use[:2])) for use in uses])
        by_sum = np.array([[shape.size[name] for shape, _, _ in uses] for name in self.sums])
        # Halfway between counting amounts and counting requests, which favours the small.
        weights = np.array(
            [share / (self.average[need.resource] * need.total) ** 0.5 for _, need, share in uses]
        )
        self._once = (1 - _REPEATED) * weights
        self._repeated = _REPEATED * weights * [need.total for _, need, _ in uses]
        # For each sum: instances per unit of it, and infinity for the uses that take none.
        self._rates = [
            (np.where(sizes, (1 + 1e-12) / np.maximum(sizes, 1), 0), np.where(sizes, 0, np.inf))
            for sizes in by_sum
        ]

        # These are by topology.
        self.devices: list[list[int]] = []  # the slots of the wanted classes
        self._serves: list[Column] = []
        self._sum_slots: list[list[list[int]]] = []
        self.width = self._sum_width = 1
        self.catch_up()

    def read(self, rows: Column) -> Column:
        """Return a row for each host: its topology, then what is free in each relevant slot."""
        snapshot = self.snapshot
        topologies = snapshot.topology[rows]
        slots = self._slots[topologies] + snapshot.start[rows][:, None]
        free = snapshot.capacity.take(slots, mode="clip") - snapshot.used.take(slots, mode="clip")
        free[:, 0] = topologies
        return free

    def unpack(self, read: Column) -> tuple[Column, Column, Column]:
        """The topologies, what is free on each device, and what is free in each sum."""
        free = np.maximum(read, 0.0)
        sums = free[:, 1 + self.width :]
        if self._sum_width > 1:
            sums = sums.reshape(len(read), len(self.sums), self._sum_width).sum(axis=2)
        return read[:, 0], free[:, 1 : 1 + self.width], sums

    def value(self, topologies: Column, devices: Column, sums: Column) -> Column:
        """Return the value of each state, roughly in average requests."""
        # The axes are device, state and kind, since sums over the first axis are quickest.
        free = devices.T[:, :, None]
        pieces = np.floor(free / self._amounts)
        pieces *= self._serving.take(topologies, axis=1)
        able = np.minimum(pieces, 1)
        enough = np.add.reduce(able) >= self._counts
        able *= free
        usable = (np.add.reduce(able) * enough).take(self._kind_of, axis=1)
        times = (np.add.reduce(pieces) / self._counts * enough).take(self._kind_of, axis=1)
        for at, (rates, offset) in enumerate(self._rates):
            np.minimum(times, sums[:, at, None] * rates + offset, out=times)
        np.floor(times, out=times)
        usable *= times > 0
        return usable @ self._once + times @ self._repeated

    def serving(self, shape: RequestShape, need: DeviceNeed, topology: Topology) -> list[bool]:
        """For each of the topology's devices, whether it could serve the need."""
        options = shape.options(need.need, topology) if shape.has_traits(topology) else {}
        slots = {topology.slots[topology.nodes[each].path, need.resource] for each in options}
        return [slot in slots for slot in self.devices[topology.number]]

    def catch_up(self) -> None:
        """Extend the tables to the topologies that have joined the fleet."""
        if len(self.devices) == len(self.snapshot.topologies):
            return
        for topology in self.snapshot.topologies[len(self.devices) :]:
            classes = [units.resource for units in topology.units]
            devices = [slot for slot, name in enumerate(classes) if name in self.average]
            self.devices.append(devices[:_MOST_DEVICES])
            by_kind = [self.serving(*kind, topology) if devices else [] for kind in self._kinds]
            self._serves.append(np.array(by_kind, np.bool_).T)
            sums = [[at for at, name in enumerate(classes) if name == each] for each in self.sums]
            self._sum_slots.append(sums)
            self.width = max(self.width, len(self.devices[-1]))
            self._sum_width = max([self._sum_width, *map(len, sums)])

        count, columns = len(self.devices), 1 + self.width + len(self.sums) * self._sum_width
        self._slots = np.full((count, columns), NO_SLOT, np.int64)
        self._serving = np.zeros((self.width, count, len(self._kinds)))
        # By topology and device: a number shared by the devices that serve the same kinds.
        self.likeness = np.zeros((count, self.width), np.int64)
        for number, (devices, serves) in enumerate(zip(self.devices, self._serves, strict=True)):
            self._slots[number, 1 : 1 + len(devices)] = devices
            self._serving[: len(devices), number] = serves
            marks = [each.tobytes() for each in serves]
            self.likeness[number, : len(devices)] = [marks.index(each) for each in marks]
            for at, slots in enumerate(self._sum_slots[number]):
                first = 1 + self.width + at * self._sum_width
                self._slots[number, first : first + len(slots)] = slots
        self.in_demand: Column = np.logical_or.reduce(self._serving, axis=(0, 2))
        # The cache of losses by shape and state. It is emptied since the states' format changed.
        self.known: dict[Hashable, dict[bytes, list[float]]] = {}
        self.known_cells = 0


def _kind(shape: RequestShape, need: DeviceNeed) -> Hashable:
    return shape.traits, need.need.traits, need.need.providers, need.resource, need.amount

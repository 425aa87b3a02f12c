"""What a host's free devices are worth to the requests that are likely to come.

The idea is that of fragmentation gradient descent (Weng et al., USENIX ATC 2023): to one shape,
devices are worth what is free on those large enough for it, and nothing if the host has no room
for the rest of it. That sees a shortage of CPUs only once it has struck, so part of the worth is
what the shape could take if it came again and again.

This is an estimate. It adds up CPUs and memory over the tree, and judges each device need alone.
"""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from reserver.scheduler.state.host_arrays import NO_SLOT
from reserver.scheduler.state.request_shape import DeviceNeed, RequestShape
from reserver.scheduler.state.resource_classes import sort_of
from reserver.scheduler.state.snapshot import Column, Snapshot
from reserver.scheduler.state.topology import Layout

_REPEATED = 0.25  # the part of the worth that comes from repeating the shape
_MOST_DEVICES = 64  # of one host; the rest are not looked at


class Outlook:
    """For one mix of shapes. A host's state is what is free on its devices, then in its pools.

    A pool is a class that is not a device. A want is one device need of one shape, and wants
    that ask the same of the devices are of one kind.
    """

    def __init__(self, snapshot: Snapshot, mix: list[tuple[RequestShape, float]]) -> None:
        self.snapshot = snapshot
        wants = [(shape, need, share) for shape, share in mix for need in shape.device_needs]
        # Amounts are counted in average requests, so that classes can be compared.
        asked: Counter[str] = Counter()
        shares: Counter[str] = Counter()
        for _, need, share in wants:
            asked.update({need.resource: share * need.total})
            shares.update({need.resource: share})
        self.average = {name: asked[name] / shares[name] for name in asked}
        self.pools = sorted(
            {name for shape, _ in mix for name in shape.size if sort_of(name) != "device"}
        )

        kinds: dict[Hashable, tuple[RequestShape, DeviceNeed]] = {}
        for shape, need, _ in wants:
            kinds.setdefault(_kind(shape, need), (shape, need))
        self._kinds = list(kinds.values())
        self._amounts = np.array([need.amount for _, need in self._kinds], np.float64)
        self._counts = np.array([need.need.providers for _, need in self._kinds], np.float64)
        self._kind_of = np.array([list(kinds).index(_kind(*want[:2])) for want in wants])
        self._sizes = np.array([[shape.size[name] for shape, _, _ in wants] for name in self.pools])
        # Halfway between counting amounts and counting requests, which favours the small.
        weights = np.array(
            [share / (self.average[need.resource] * need.total) ** 0.5 for _, need, share in wants]
        )
        self._once = (1 - _REPEATED) * weights
        self._repeated = _REPEATED * weights * [need.total for _, need, _ in wants]
        # Each pool with the wants per unit of it, and what lifts those that take none of it.
        self._rates = [
            (np.where(sizes, (1 + 1e-12) / np.maximum(sizes, 1), 0), np.where(sizes, 0, np.inf))
            for sizes in self._sizes
        ]

        # These are by layout.
        self.devices: list[list[int]] = []  # the slots of the wanted classes
        self._serves: list[Column] = []
        self._pool_slots: list[list[list[int]]] = []
        self.width = self._pool_width = 1
        self._tabulate()

    def catch_up(self) -> None:
        if len(self.devices) < len(self.snapshot.layouts):
            self._tabulate()

    def read(self, rows: Column) -> Column:
        """Host by column: the layout, then what is free in each slot that matters."""
        snapshot = self.snapshot
        layouts = snapshot.layout[rows]
        slots = self._slots[layouts] + snapshot.start[rows][:, None]
        free = snapshot.capacity.take(slots, mode="clip") - snapshot.used.take(slots, mode="clip")
        free[:, 0] = layouts
        return free

    def unpack(self, read: Column) -> tuple[Column, Column, Column]:
        """The layouts, what is free on each device, and what is free in each pool."""
        free = np.maximum(read, 0.0)
        pools = free[:, 1 + self.width :]
        if self._pool_width > 1:
            pools = pools.reshape(len(read), len(self.pools), self._pool_width).sum(axis=2)
        return read[:, 0], free[:, 1 : 1 + self.width], pools

    def worth(self, layouts: Column, devices: Column, pools: Column) -> Column:
        """For each state, in about average requests."""
        # Device by state by kind, since sums over the first axis are the quickest.
        free = devices.T[:, :, None]
        pieces = np.floor(free / self._amounts)
        pieces *= self._serving.take(layouts, axis=1)
        able = np.minimum(pieces, 1)
        enough = np.add.reduce(able) >= self._counts
        able *= free
        usable = (np.add.reduce(able) * enough).take(self._kind_of, axis=1)
        times = (np.add.reduce(pieces) / self._counts * enough).take(self._kind_of, axis=1)
        for pool, (rates, lift) in enumerate(self._rates):
            np.minimum(times, pools[:, pool, None] * rates + lift, out=times)
        np.floor(times, out=times)
        usable *= times > 0
        worth: Column = usable @ self._once + times @ self._repeated
        return worth

    def serving(self, shape: RequestShape, need: DeviceNeed, layout: Layout) -> list[bool]:
        """For each of the layout's devices, whether it could serve the need."""
        servers = shape.servers(need.need, layout) if shape.has_traits(layout) else []
        slots = {layout.slots[layout.nodes[each].path, need.resource] for each in servers}
        return [slot in slots for slot in self.devices[layout.number]]

    def _tabulate(self) -> None:
        for layout in self.snapshot.layouts[len(self.devices) :]:
            classes = [units.resource for units in layout.units]
            devices = [slot for slot, name in enumerate(classes) if name in self.average]
            self.devices.append(devices[:_MOST_DEVICES])
            by_kind = [self.serving(*kind, layout) if devices else [] for kind in self._kinds]
            self._serves.append(np.array(by_kind, np.bool_).T)
            pools = [[at for at, name in enumerate(classes) if name == each] for each in self.pools]
            self._pool_slots.append(pools)
            self.width = max(self.width, len(self.devices[-1]))
            self._pool_width = max([self._pool_width, *map(len, pools)])

        count, columns = len(self.devices), 1 + self.width + len(self.pools) * self._pool_width
        self._slots = np.full((count, columns), NO_SLOT, np.int64)
        self._serving = np.zeros((self.width, count, len(self._kinds)))
        # Layout by device: a number shared by those that serve the same kinds.
        self.likeness = np.zeros((count, self.width), np.int64)
        for number, (devices, serves) in enumerate(zip(self.devices, self._serves, strict=True)):
            self._slots[number, 1 : 1 + len(devices)] = devices
            self._serving[: len(devices), number] = serves
            marks = [each.tobytes() for each in serves]
            self.likeness[number, : len(devices)] = [marks.index(each) for each in marks]
            for pool, slots in enumerate(self._pool_slots[number]):
                first = 1 + self.width + pool * self._pool_width
                self._slots[number, first : first + len(slots)] = slots
        self.in_demand: Column = np.logical_or.reduce(self._serving, axis=(0, 2))
        # What `fragments` found for each shape and state. The states have a new form now.
        self.known: dict[Hashable, dict[bytes, list[float]]] = {}
        self.known_cells = 0


def _kind(shape: RequestShape, need: DeviceNeed) -> Hashable:
    return shape.traits, need.need.traits, need.need.providers, need.resource, need.amount

"""The weigher `fragments`: how much of a host's device value one more instance would take."""

import numpy as np

from reserver.scheduler.packing.device_value import DeviceValuation
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column

_CELLS_REMEMBERED = 2**18
_DEVICES_AT_ONCE = 1024


class Fragmentation:
    """Weighs hosts for one shape under one valuation."""

    def __init__(self, valuation: DeviceValuation, shape: RequestShape) -> None:
        self.valuation = valuation
        self._shape = shape
        self._needs = [each for each in shape.device_needs if each.resource in valuation.average]
        self._takes = np.array([shape.size[name] for name in valuation.sums], np.float64)
        # This loss gets the weight -0.5. It is about what the shape takes if it wastes nothing.
        self._half = max(1, sum(x.total / valuation.average[x.resource] for x in self._needs))
        # Several devices are taken fullest first. A single one is chosen by its loss.
        self._chooses = sum(each.need.providers for each in self._needs) == 1
        # By need, topology and device: whether the device could serve the need.
        self._serving: Column = np.zeros((len(self._needs), 0, 0), np.bool_)

    def applies(self, topologies: Column) -> Column:
        """Whether each topology has devices that the request mix could use."""
        self.valuation.catch_up()
        return self.valuation.in_demand[topologies]

    def weigh(self, rows: Column) -> Column:
        """Return weights from 0, where no value is lost, down to -1."""
        losses = np.array([each[0] for each in self._losses(rows)])
        return self._half / (self._half + losses) - 1

    def by_slot(self, row: int) -> dict[int, float]:
        """If the shape takes one device, return the loss for each device's slot."""
        topology = self.valuation.snapshot.topology.item(row)
        self.valuation.catch_up()
        if not self._chooses or not self.valuation.in_demand.item(topology):
            return {}
        (losses,) = self._losses(np.array([row]))
        return dict(zip(self.valuation.devices[topology], losses[1:], strict=False))

    def _losses(self, rows: Column) -> list[list[float]]:
        """Return each host's least loss, then its loss for each device. States are cached."""
        valuation = self.valuation
        if valuation.known_cells > _CELLS_REMEMBERED:
            valuation.known, valuation.known_cells = {}, 0
        known = valuation.known.setdefault(self._shape.key, {})
        read = valuation.read(rows)
        states = read.view(f"V{read.strides[0]}")[:, 0].tolist()
        new = list({state: None for state in states if state not in known})
        step = _DEVICES_AT_ONCE // valuation.width
        for first in range(0, len(new), step):
            some = new[first : first + step]
            batch = np.frombuffer(b"".join(some), read.dtype).reshape(len(some), -1)
            known.update(zip(some, self._compute_losses(batch).tolist(), strict=True))
        valuation.known_cells += len(new) * read.shape[1]
        return [known[state] for state in states]

    def _compute_losses(self, read: Column) -> Column:
        valuation = self.valuation
        if self._serving.shape[1] < len(valuation.devices):
            self._tabulate()
        topologies, devices, sums = valuation.unpack(read)
        hosts = np.arange(len(read))
        if self._chooses:
            amount = self._needs[0].amount
            able = self._serving[0][topologies] & (devices >= amount)
            # Each device stands for the later ones that are equivalent and equally full.
            marks = np.where(able, devices * valuation.width + valuation.likeness[topologies], -1)
            first_alike = (marks[:, :, None] == marks[:, None]).argmax(axis=2)
            host_of, device_of = np.nonzero(able & (first_alike == np.arange(valuation.width)))
            after = devices[host_of]
            after[np.arange(len(host_of)), device_of] -= amount
        else:
            host_of, after = hosts, self._take_fullest(topologies, devices)
        both = np.concatenate([hosts, host_of])
        sums = sums[both]
        sums[len(hosts) :] -= self._takes
        devices = np.concatenate([devices, after])
        value = valuation.value(topologies[both], devices, np.maximum(sums, 0))
        # Rounded, so that equal losses tie whatever the order of the sums.
        lost: Column = np.rint((value[host_of] - value[len(hosts) :]) * 2**30) / 2**30
        if not self._chooses:
            return lost[:, None]
        losses = np.full((len(hosts), 1 + valuation.width), np.inf)
        losses[host_of, 1 + device_of] = lost
        losses[:, 1:] = losses[hosts[:, None], 1 + first_alike]
        losses[:, 0] = np.minimum.reduce(losses, axis=1)
        return losses

    def _take_fullest(self, topologies: Column, devices: Column) -> Column:
        after, hosts = devices.copy(), np.arange(len(devices))[:, None]
        for need, serving in zip(self._needs, self._serving, strict=True):
            able = serving[topologies] & (after >= need.amount)
            order = np.where(able, after, np.inf).argsort(axis=1, kind="stable")
            taken = hosts, order[:, : need.need.providers]
            after[taken] -= need.amount * able[taken]
        return after

    def _tabulate(self) -> None:
        valuation, (needs, known, width) = self.valuation, self._serving.shape
        table = np.zeros((needs, len(valuation.devices), valuation.width), np.bool_)
        table[:, :known, :width] = self._serving
        for topology in valuation.snapshot.topologies[known:]:
            for at, need in enumerate(self._needs):
                serving = valuation.serving(self._shape, need, topology)
                table[at, topology.number, : len(serving)] = serving
        self._serving = table

"""The weigher `fragments`: how much of a host's worth one more instance of a shape would take."""

import numpy as np

from reserver.scheduler.packing.device_value import Outlook
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column

_CELLS_REMEMBERED = 2**18
_DEVICES_AT_ONCE = 1024


class Fragments:
    """For one shape under one outlook."""

    def __init__(self, outlook: Outlook, shape: RequestShape) -> None:
        self.outlook = outlook
        self._shape = shape
        self._needs = [each for each in shape.device_needs if each.resource in outlook.average]
        self._takes = np.array([shape.size[name] for name in outlook.pools], np.float64)
        # The loss that weighs a half: about what the shape takes where it strands nothing.
        self._half = max(1, sum(x.total / outlook.average[x.resource] for x in self._needs))
        # Several devices are taken fullest first. A single one is chosen by its loss.
        self._chooses = sum(each.need.providers for each in self._needs) == 1
        # Need by layout by device.
        self._serving: Column = np.zeros((len(self._needs), 0, 0), np.bool_)

    def applies(self, layouts: Column) -> Column:
        """Whether each has devices that the mix could use."""
        self.outlook.catch_up()
        applies: Column = self.outlook.in_demand[layouts]
        return applies

    def weigh(self, rows: Column) -> Column:
        """From 0, where nothing is lost, down to -1."""
        losses = np.array([each[0] for each in self._losses(rows)])
        weights: Column = self._half / (self._half + losses) - 1
        return weights

    def by_slot(self, row: int) -> dict[int, float]:
        """The loss if the shape's one device is the one with that slot. Empty for other shapes."""
        layout = self.outlook.snapshot.layout.item(row)
        self.outlook.catch_up()
        if not self._chooses or not self.outlook.in_demand.item(layout):
            return {}
        (losses,) = self._losses(np.array([row]))
        return dict(zip(self.outlook.devices[layout], losses[1:], strict=False))

    def _losses(self, rows: Column) -> list[list[float]]:
        """For each host the least loss, then that with each device. Like states are judged once."""
        outlook = self.outlook
        if outlook.known_cells > _CELLS_REMEMBERED:
            outlook.known, outlook.known_cells = {}, 0
        known = outlook.known.setdefault(self._shape.key, {})
        read = outlook.read(rows)
        states = read.view(f"V{read.strides[0]}")[:, 0].tolist()
        new = list({state: None for state in states if state not in known})
        step = _DEVICES_AT_ONCE // outlook.width
        for first in range(0, len(new), step):
            some = new[first : first + step]
            found = self._judge(np.frombuffer(b"".join(some), read.dtype).reshape(len(some), -1))
            known.update(zip(some, found.tolist(), strict=True))
        outlook.known_cells += len(new) * read.shape[1]
        return [known[state] for state in states]

    def _judge(self, read: Column) -> Column:
        outlook = self.outlook
        if self._serving.shape[1] < len(outlook.devices):
            self._tabulate()
        layouts, devices, pools = outlook.unpack(read)
        hosts = np.arange(len(read))
        if self._chooses:
            amount = self._needs[0].amount
            able = self._serving[0][layouts] & (devices >= amount)
            # Each device stands for those after it that are like it and as full.
            marks = np.where(able, devices * outlook.width + outlook.likeness[layouts], -1)
            twins = (marks[:, :, None] == marks[:, None]).argmax(axis=2)
            whose, which = np.nonzero(able & (twins == np.arange(outlook.width)))
            after = devices[whose]
            after[np.arange(len(whose)), which] -= amount
        else:
            whose, after = hosts, self._take_fullest(layouts, devices)
        both = np.concatenate([hosts, whose])
        pools = pools[both]
        pools[len(hosts) :] -= self._takes
        worth = outlook.worth(layouts[both], np.concatenate([devices, after]), np.maximum(pools, 0))
        # Rounded, so that equal losses tie whatever the order of the sums.
        lost: Column = np.rint((worth[whose] - worth[len(hosts) :]) * 2**30) / 2**30
        if not self._chooses:
            return lost[:, None]
        losses = np.full((len(hosts), 1 + outlook.width), np.inf)
        losses[whose, 1 + which] = lost
        losses[:, 1:] = losses[hosts[:, None], 1 + twins]
        losses[:, 0] = np.minimum.reduce(losses, axis=1)
        return losses

    def _take_fullest(self, layouts: Column, devices: Column) -> Column:
        after, hosts = devices.copy(), np.arange(len(devices))[:, None]
        for need, serving in zip(self._needs, self._serving, strict=True):
            able = serving[layouts] & (after >= need.amount)
            order = np.where(able, after, np.inf).argsort(axis=1, kind="stable")
            taken = hosts, order[:, : need.need.providers]
            after[taken] -= need.amount * able[taken]
        return after

    def _tabulate(self) -> None:
        outlook, (needs, known, width) = self.outlook, self._serving.shape
        table = np.zeros((needs, len(outlook.devices), outlook.width), np.bool_)
        table[:, :known, :width] = self._serving
        for layout in outlook.snapshot.layouts[known:]:
            for at, need in enumerate(self._needs):
                serving = outlook.serving(self._shape, need, layout)
                table[at, layout.number, : len(serving)] = serving
        self._serving = table

"""Every host's score for one shape, kept current by scoring only the hosts that changed."""

import numpy as np

from reserver.scheduler.candidates import Candidates
from reserver.scheduler.packing.device_value import DeviceValuation
from reserver.scheduler.packing.fragmentation import Fragmentation
from reserver.scheduler.ranking.filters import FILTERS
from reserver.scheduler.ranking.strategy import Strategy
from reserver.scheduler.ranking.weighers import BUILT_IN
from reserver.scheduler.state.host_arrays import HostArrays, SlotTable
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column, Snapshot

# A host that may fit scores from 1 to 3, or from -3 to -1 if it is avoided. A score of `OUT - n`
# means that the host was ruled out for reason number n.
OUT = -4.0
_BLOCK = 256
# Scales down the weighers that only break ties on a host that `fragments` weighs.
_TIE_BREAK = 2e-4


class Scores:
    """A column whose highest entry is found without reading all of it."""

    def __init__(self, values: Column) -> None:
        self.values = values
        # No value in a block is above its ceiling, so a value may be lowered in place.
        self._ceilings = np.maximum.reduceat(values, np.arange(0, len(values), _BLOCK))

    def set(self, rows: Column, values: Column) -> None:
        values = values.astype(self.values.dtype)
        self.values[rows] = values
        np.maximum.at(self._ceilings, rows // _BLOCK, values)

    def best(self) -> int | None:
        """The first of the rows with the highest score, unless all are out."""
        while len(self._ceilings):
            block = int(self._ceilings.argmax())
            ceiling = self._ceilings.item(block)
            if ceiling <= OUT:
                return None
            first = block * _BLOCK
            row = first + int(self.values[first : first + _BLOCK].argmax())
            if self.values.item(row) == ceiling:
                return row
            self._ceilings[block] = self.values[row]
        return None


class Ranking:
    def __init__(
        self,
        snapshot: Snapshot,
        shape: RequestShape,
        strategy: Strategy,
        valuation: DeviceValuation | None,
    ) -> None:
        self.snapshot = snapshot
        self.shape = shape
        self.strategy = strategy
        self.table = SlotTable(snapshot, shape)
        self._reasons = [reason for each in FILTERS for reason in each.reasons(shape)]
        self._outs = OUT - np.arange(len(self._reasons), dtype=np.float32)[:, None]
        self._reasons += [f"ruled out by the filter {each.name!r}" for each in strategy.filters]
        self._reasons.append("with no way to arrange the whole request on its providers")
        self.reset(valuation)

    def reset(self, valuation: DeviceValuation | None) -> None:
        """Discard all scores, and use this valuation of devices from now on."""
        shape, strategy = self.shape, self.strategy
        self.valuation = valuation
        self.fragments = Fragmentation(valuation, shape) if valuation else None
        # Tie-breaks need the finer floats.
        self.scores = Scores(np.zeros(0, np.float64 if valuation else np.float32))
        # Scaled so that the weights add up to no more than 1 either way.
        times = strategy.multipliers
        built_in = [x for x in BUILT_IN.values() if times[x.name] and x.max_weight(shape)]
        plugins = [each for each in strategy.weighers if times[each.name]]
        scale = sum(abs(times[each.name]) * each.max_weight(shape) for each in built_in)
        scale += sum(abs(times[each.name]) for each in plugins)
        scale += times["fragments"] if valuation else 0
        self._fragments_multiplier = times["fragments"] / scale if valuation else 0
        self._weighers = [(x.weigh, times[x.name] / scale, x.tie_break) for x in built_in]
        self._plugins = [(each.weigh, times[each.name] / scale) for each in plugins]
        self._version = 0

    @property
    def nbytes(self) -> int:
        return self.scores.values.nbytes + self.table.slots.nbytes + self.table.in_numa.nbytes

    def refresh(self) -> None:
        snapshot = self.snapshot
        if self._version == snapshot.version:
            return
        if added := len(snapshot.hosts) - len(self.scores.values):
            self.scores = Scores(np.pad(self.scores.values, (0, added), constant_values=OUT))
        for hosts in self.table.batches(snapshot.changed_since(self._version)):
            self.scores.set(hosts.rows, self._score(hosts))
        self._version = snapshot.version

    def reject(self, row: int) -> None:
        """Rule out a host on which the solver failed, until that host changes."""
        self.scores.values[row] = OUT - (len(self._reasons) - 1)

    def removed(self, among: Column | None) -> list[tuple[int, str]]:
        """How many hosts each reason ruled out, of all or of those in a mask."""
        values = self.scores.values if among is None else self.scores.values[among]
        return [
            (int(np.count_nonzero(values == OUT - number)), reason)
            for number, reason in enumerate(self._reasons)
            if reason != "vacant"
        ]

    def _score(self, hosts: HostArrays) -> Column:
        passes = np.concatenate([each.passes(hosts) for each in FILTERS])
        # The first check that a host fails is the one with the highest code.
        out: Column = np.maximum.reduce(np.where(passes, -np.inf, self._outs))
        score = np.where(self.snapshot.avoided[hosts.rows], -2.0, 2.0)
        fits = out == -np.inf
        if not np.count_nonzero(fits):
            return out
        damping = self._add_fragments(hosts, fits, score)
        for weigh, multiplier, tie_break in self._weighers:
            if (weights := weigh(hosts)) is not None:
                score += (multiplier * damping if tie_break else multiplier) * weights
        score = np.where(fits, score, out)
        if self._plugins or self.strategy.filters:
            self._apply_plugins(hosts.rows, score)
        return score

    def _add_fragments(self, hosts: HostArrays, fits: Column, score: Column) -> Column | float:
        """Add to `score`, and return the factor for the weighers that only break ties."""
        if self.fragments is None:
            return 1.0
        weighed = fits & self.fragments.applies(hosts.topologies)
        if not len(rows := hosts.rows[weighed]):
            return 1.0
        score[weighed] += self._fragments_multiplier * self.fragments.weigh(rows)
        return np.where(weighed, _TIE_BREAK, 1.0)

    def _apply_plugins(self, rows: Column, score: Column) -> None:
        """A plug-in sees only the hosts that are still in, and is not called with none."""
        left = np.flatnonzero(score > OUT)
        for number, plugin in enumerate(self.strategy.filters, len(self._outs)):
            if len(left):
                passes = plugin.passes(self.snapshot, self.shape, rows[left])
                score[left[~passes]] = OUT - number
                left = left[passes]
        if len(left):
            candidates = Candidates(self.snapshot, self.shape, rows[left])
            for weigh, multiplier in self._plugins:
                score[left] += multiplier * weigh(candidates)

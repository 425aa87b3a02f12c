"""Shrinks a request until it fits on one host, and checks the result with the solver."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from reserver.model.specs.request import Request
from reserver.scheduler.diagnosis.host_reason import Fits
from reserver.scheduler.state.request_shape import Need, RequestShape
from reserver.scheduler.state.topology import Topology

# For each need: the number of equal parts, the number of providers, then each class's amount.
Sizes = list[list[int]]
_REPEATS, _PROVIDERS, _AMOUNTS = range(3)


class SmallerRequest(NamedTuple):
    request: Request
    share: float  # the product of the shares kept of each number
    changes: tuple[tuple[Need, str, int], ...]  # "parts", "count" or a class, and its new number


class Shrinker:
    def __init__(
        self, shape: RequestShape, topology: Topology, free: list[int], fits: Fits
    ) -> None:
        self._units, self._free, self._solve = topology.units, free, fits
        self._shape, self._needs, self._topology = shape, shape.sized, topology
        self._options = [shape.options(need, topology).values() for need in shape.sized]
        self._asked = [
            [repeats, need.providers, *(amount for _, amount in need.resources)]
            for need, repeats in zip(shape.sized, shape.repeats, strict=True)
        ]
        self._verdicts: dict[str, bool] = {}

    def run(self) -> SmallerRequest | None:
        offers = [self._offers(number) for number in range(len(self._needs))]
        if not all(offers):
            return None
        sizes = [self._clamp(*each) for each in zip(self._asked, offers, strict=True)]
        found = sizes if self._fits(sizes) else self._resolve_conflict(sizes)
        if found is None or found == self._asked:
            return None
        changes = tuple(
            (need, label, new)
            for need, asked, kept in zip(self._needs, self._asked, found, strict=True)
            for label, old, new in zip(
                ("parts", "count", *dict(need.resources)), asked, kept, strict=True
            )
            if new != old
        )
        return SmallerRequest(self._build(found), self._share(found), changes)

    def _offers(self, number: int) -> list[list[int]]:
        """The most of each class that each provider could give the need, best first."""
        offers = [
            [self._units[slot].largest(min(amount, self._free[slot])) for slot, amount in takes]
            for takes in self._options[number]
        ]
        if self._shape.divides(self._needs[number], self._topology):
            offers = [[min(sum(most for (most,) in offers), self._asked[number][_AMOUNTS])]]
        return sorted(filter(all, offers), key=math.prod, reverse=True)

    @staticmethod
    def _clamp(asked: list[int], offers: list[list[int]]) -> list[int]:
        """The most that one need could get if it were alone: fewer providers, or less of each."""
        choices = [
            [count, *map(min, zip(*offers[:count], strict=True))]
            for count in range(1, min(asked[_PROVIDERS], len(offers)) + 1)
        ]
        return [asked[_REPEATS], *max(choices, key=math.prod)]

    def _resolve_conflict(self, sizes: Sizes) -> Sizes | None:
        """The needs fit alone but not together. Lower one number if that is enough, or several."""
        floor = [[1, 1, *self._least_amounts(number)] for number in range(len(sizes))]
        if not self._fits(floor):
            return None
        adjustable = [
            (number, at)
            for number, each in enumerate(sizes)
            for at in range(len(each))
            if each[at] > floor[number][at]
        ]
        singly = [
            self._raise(lowered, number, at, sizes[number][at])
            for number, at in adjustable
            if self._fits(lowered := _with(sizes, number, at, floor[number][at]))
        ]
        if singly:
            return max(singly, key=self._share)
        # Raise amounts first, since one full-size part is more useful than many tiny ones.
        for number, at in sorted(adjustable, key=lambda each: each[1] < _AMOUNTS):
            floor = self._raise(floor, number, at, sizes[number][at])
        return floor

    def _least_amounts(self, number: int) -> list[int]:
        """The smallest amounts that some provider with room allows."""
        choices = []
        for takes in self._options[number]:
            least = []
            for slot, asked in takes:
                units = self._units[slot]
                amount = -(-units.min_unit // units.step_size) * units.step_size
                least.append(amount * (amount <= min(asked, units.max_unit, self._free[slot])))
            choices.append(least)
        return min(filter(all, choices))

    def _raise(self, sizes: Sizes, number: int, at: int, limit: int) -> Sizes:
        """Given sizes that fit, raise one number as near to the limit as still fits."""
        values: Sequence[int] = range(sizes[number][at], limit + 1)
        guesses = []
        if at >= _AMOUNTS:
            slots = [takes[at - _AMOUNTS][0] for takes in self._options[number]]
            values = values[:: math.gcd(*(self._units[slot].step_size for slot in slots))]
            # What some provider has left is the likely answer, and saves a long bisection.
            likely = {self._units[slot].largest(self._free[slot]) for slot in slots}
            guesses = [values.index(each) for each in sorted(likely)[::-1] if each in values][:3]
        good, bad = 0, len(values)
        probes = [bad - 1, *(guess + more for guess in guesses for more in (0, 1))]
        while bad - good > 1:
            probe = next((each for each in probes if good < each < bad), (good + bad) // 2)
            if self._fits(_with(sizes, number, at, values[probe])):
                good = probe
            else:
                bad = probe
        return _with(sizes, number, at, values[good])

    def _fits(self, sizes: Sizes) -> bool:
        if (key := repr(sizes)) not in self._verdicts:
            self._verdicts[key] = self._solve(self._build(sizes))
        return self._verdicts[key]

    def _share(self, sizes: Sizes) -> float:
        pairs = zip(sizes, self._asked, strict=True)
        return math.prod(math.prod(kept) / math.prod(asked) for kept, asked in pairs)

    def _build(self, sizes: Sizes) -> Request:
        request = self._shape.request
        resources, parts = dict(request.resources), dict(request.parts)
        for need, (repeats, count, *amounts) in zip(self._needs, sizes, strict=True):
            kept = dict(zip(dict(need.resources), amounts, strict=True))
            if need.part is None:
                resources |= kept
                continue
            like = [each.part for each in self._shape.needs if each.part and each[1:] == need[1:]]
            for name in like[:repeats]:
                parts[name] = replace(parts[name], resources=kept, count=count)
            for name in like[repeats:]:
                del parts[name]
        subtrees = (tuple(filter(parts.__contains__, names)) for names in request.same_subtree)
        return replace(
            request, resources=resources, parts=parts, same_subtree=tuple(filter(None, subtrees))
        )


def _with(sizes: Sizes, number: int, at: int, value: int) -> Sizes:
    changed = [list(each) for each in sizes]
    changed[number][at] = value
    return changed

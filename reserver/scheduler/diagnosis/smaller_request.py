"""Makes a request small enough for one host, and proves it by solving."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from reserver.model.specs.request import Request
from reserver.scheduler.diagnosis.distance import LooseShape, largest, slot_of
from reserver.scheduler.state.request_shape import Need
from reserver.scheduler.state.topology import Layout

# What is kept of a need: how many like parts, how many providers, and then each class's amount.
Sizes = list[list[int]]
_REPEATS, _PROVIDERS, _AMOUNTS = range(3)


class Smaller(NamedTuple):
    request: Request
    share: float  # the product of the shares kept of each number
    changes: tuple[tuple[Need, str, int], ...]  # "parts", "count" or a class, and its new number


class Shrinker:
    """`fits` solves a request on the host. It may say no to all once its work is spent."""

    def __init__(
        self,
        request: Request,
        shape: LooseShape,
        layout: Layout,
        free: list[int],
        fits: Callable[[Request], bool],
    ) -> None:
        self._request, self._layout, self._free, self._solve = request, layout, free, fits
        self._shape, self._needs = shape, shape.sized
        self._servers = [shape.servers(need, layout) for need in shape.sized]
        self._asked = [
            [repeats, need.providers, *(amount for _, amount in need.resources)]
            for need, repeats in zip(shape.sized, shape.repeats, strict=True)
        ]
        self._verdicts: dict[str, bool] = {}

    def run(self) -> Smaller | None:
        offers = [self._offers(number) for number in range(len(self._needs))]
        if not all(offers):
            return None
        sizes = [self._clamp(*each) for each in zip(self._asked, offers, strict=True)]
        found = sizes if self._fits(sizes) else self._untangle(sizes)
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
        return Smaller(self._build(found), self._share(found), changes)

    def _offers(self, number: int) -> list[list[int]]:
        """The most of each class that each provider could give the need, best first."""
        layout, offers = self._layout, []
        for provider in self._servers[number]:
            offer = [
                largest(layout.units[slot], min(amount, self._free[slot]))
                for resource, amount in self._needs[number].resources
                for slot in [slot_of(layout, provider, resource)]
            ]
            if all(offer):
                offers.append(offer)
        return sorted(offers, key=math.prod, reverse=True)

    @staticmethod
    def _clamp(asked: list[int], offers: list[list[int]]) -> list[int]:
        """The most that one need could get if it were alone: fewer providers, or less of each."""
        choices = [
            [count, *map(min, zip(*offers[:count], strict=True))]
            for count in range(1, min(asked[_PROVIDERS], len(offers)) + 1)
        ]
        return [asked[_REPEATS], *max(choices, key=math.prod)]

    def _untangle(self, sizes: Sizes) -> Sizes | None:
        """The needs get in each other's way. Lower one number if that will do, or else several."""
        floor = [[1, 1, *self._least_amounts(number)] for number in range(len(sizes))]
        if not self._fits(floor):
            return None
        knobs = [
            (number, at)
            for number, each in enumerate(sizes)
            for at in range(len(each))
            if each[at] > floor[number][at]
        ]
        singly = [
            self._raise(lowered, number, at, sizes[number][at])
            for number, at in knobs
            if self._fits(lowered := _with(sizes, number, at, floor[number][at]))
        ]
        if singly:
            return max(singly, key=self._share)
        # Amounts first: one part of the full size is more use than many tiny ones.
        for number, at in sorted(knobs, key=lambda knob: knob[1] < _AMOUNTS):
            floor = self._raise(floor, number, at, sizes[number][at])
        return floor

    def _least_amounts(self, number: int) -> list[int]:
        """The smallest amounts that some provider with room allows."""
        choices = []
        for provider in self._servers[number]:
            least = []
            for resource, asked in self._needs[number].resources:
                slot = slot_of(self._layout, provider, resource)
                units = self._layout.units[slot]
                amount = -(-units.min_unit // units.step_size) * units.step_size
                least.append(amount * (amount <= min(asked, units.max_unit, self._free[slot])))
            choices.append(least)
        return min(filter(all, choices))

    def _raise(self, sizes: Sizes, number: int, at: int, limit: int) -> Sizes:
        """Sizes that fit, with one number as near to the limit as still fits."""
        values: Sequence[int] = range(sizes[number][at], limit + 1)
        if at >= _AMOUNTS:
            resource, _ = self._needs[number].resources[at - _AMOUNTS]
            slots = [slot_of(self._layout, each, resource) for each in self._servers[number]]
            values = values[:: math.gcd(*(self._layout.units[slot].step_size for slot in slots))]
            # What some provider has left is the likely answer, and saves a long bisection.
            likely = {largest(self._layout.units[slot], self._free[slot]) for slot in slots}
            guesses = [values.index(each) for each in sorted(likely)[::-1] if each in values][:3]
        else:
            guesses = []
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
        request = self._request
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

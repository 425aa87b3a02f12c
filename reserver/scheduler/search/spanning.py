"""Divides an instance's top-level CPUs and memory among the fewest NUMA nodes that have room."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from reserver.scheduler.search.tree_problem import Step, TreeProblem
from reserver.scheduler.state.topology import Units

# Enough for every set of up to 11 nodes. After that, each class goes to its roomiest nodes.
_SETS_TRIED = 2048


class Offer(NamedTuple):
    """The most of a class that one provider could give."""

    units: Units
    most: int


class Share(NamedTuple):
    provider: int
    slot: int
    amount: int


def could_split(amount: int, offers: Sequence[Offer]) -> bool:
    """A quick test, which may pass an amount that `splits` finds no way to divide."""
    usable = [each.units for each in offers if each.most and each.units.largest(amount)]
    step = math.gcd(*(each.step_size for each in usable))
    return bool(usable) and not amount % step and amount <= sum(each.most for each in offers)


def splits(amount: int, offers: Sequence[Offer], spend: Callable[[], None]) -> Iterator[list[int]]:
    """Yield each way to take the amount from the offers, the most from the earliest ones first."""
    # What the offers from each position on could give, and the step that any sum of theirs is in.
    room, steps = [0], [0]
    for units, most in reversed(offers):
        room.insert(0, room[0] + most)
        steps.insert(0, math.gcd(steps[0], units.step_size if most else 0))

    def choices(at: int, left: int) -> Iterator[int]:
        if left > room[at] or left % steps[at]:
            return
        units, least = offers[at].units, left - room[at + 1]
        most = units.largest(min(left, offers[at].most))
        yield from range(most, max(least, units.min_unit) - 1, -units.step_size)
        if least <= 0:
            yield 0

    # A stack of generators, since a host may have too many providers for recursion.
    levels, taken = [choices(0, amount)], [0] * len(offers)
    while levels:
        spend()
        at = len(levels) - 1
        if (choice := next(levels[at], None)) is None:
            levels.pop()
            continue
        taken[at] = choice
        if left := amount - sum(taken[: at + 1]):
            levels.append(choices(at + 1, left))
        else:
            yield taken[: at + 1] + [0] * (len(offers) - at - 1)


class Span:
    """The ways to serve one instance's divided needs, given what is free after its other needs."""

    def __init__(
        self, problem: TreeProblem, room: list[int], held: int, spend: Callable[[], None]
    ) -> None:
        """`held` has the providers of the instance's other top-level resources."""
        self._problem, self._spend = problem, spend
        self._wanted = [each for each in problem.trait_holders if not each & held]
        units = problem.topology.units
        self._offers = [
            {
                provider: Offer(units[slot], most)
                for provider, ((slot, _),) in step.options.items()
                if (most := units[slot].largest(room[slot]))
            }
            for step in problem.divided
        ]
        self._amounts = [step.need.resources[0][1] for step in problem.divided]

    def ways(self, near: set[int]) -> Iterator[list[Share]]:
        """Yield those on the fewest providers first. `near` has the NUMA nodes to prefer."""
        numa_of = self._problem.topology.numa_of
        everyone = sorted(
            {provider for offers in self._offers for provider in offers},
            key=lambda each: (numa_of[each] not in near, -self._room_on(each), each),
        )
        if not self._is_enough(everyone):
            return
        sets = (
            c for size in range(1, len(everyone)) for c in itertools.combinations(everyone, size)
        )
        for providers in filter(self._is_enough, itertools.islice(sets, _SETS_TRIED)):
            yield from self._ways_on(providers, [], 0)
        yield from self._ways_on(everyone, [], 0)

    def _room_on(self, provider: int) -> float:
        pairs = zip(self._offers, self._amounts, strict=True)
        return sum(offers[provider].most / amount for offers, amount in pairs if provider in offers)

    def _is_enough(self, providers: Sequence[int]) -> bool:
        return self._has_traits(providers) and all(
            sum(offers[each].most for each in providers if each in offers) >= amount
            for offers, amount in zip(self._offers, self._amounts, strict=True)
        )

    def _has_traits(self, providers: Sequence[int]) -> bool:
        return all(any(holders >> each & 1 for each in providers) for holders in self._wanted)

    def _ways_on(
        self, providers: Sequence[int], shares: list[Share], number: int
    ) -> Iterator[list[Share]]:
        if number == len(self._offers):
            if self._has_traits([each.provider for each in shares]):
                yield shares
            return
        offers, step = self._offers[number], self._problem.divided[number]
        order = sorted(
            (each for each in providers if each in offers),
            key=lambda p: (not any(holders >> p & 1 for holders in self._wanted), -offers[p].most),
        )
        for amounts in splits(self._amounts[number], [offers[p] for p in order], self._spend):
            yield from self._ways_on(providers, shares + _shares(step, order, amounts), number + 1)


def _shares(step: Step, providers: list[int], amounts: list[int]) -> list[Share]:
    pairs = zip(providers, amounts, strict=True)
    return [Share(each, step.options[each][0][0], amount) for each, amount in pairs if amount]

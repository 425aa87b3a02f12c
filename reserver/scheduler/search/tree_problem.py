"""The solver's problem for one shape on one topology: its choices, and the rules on them.

A set of providers is an int, with one bit for each. A rule's `allows` says whether the rule can
still be met if `provider` joins those `held` under it, given the providers that are `to_come`.
"""

import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from reserver.scheduler.state.request_shape import Need, RequestShape, Takes
from reserver.scheduler.state.resource_classes import Category
from reserver.scheduler.state.topology import Topology


class Isolate(NamedTuple):
    pieces: int

    def allows(self, held: int, provider: int, to_come: int) -> bool:
        reach = held | 1 << provider | to_come
        return not held >> provider & 1 and reach.bit_count() >= self.pieces


class SameSubtree(NamedTuple):
    """As in Placement, one of the chosen providers must be at or above all the others."""

    topology: Topology

    def allows(self, held: int, provider: int, to_come: int) -> bool:
        held |= 1 << provider
        top = provider
        while top >= 0:
            if (held | to_come) >> top & 1 and not held & ~self.topology.subtrees[top]:
                return True
            top = self.topology.parents[top]
        return False


class RequiredTraits(NamedTuple):
    """The top-level traits that the root lacks must come with the top-level resources."""

    trait_holders: tuple[int, ...]

    def allows(self, held: int, provider: int, to_come: int) -> bool:
        return all(each & (held | 1 << provider | to_come) for each in self.trait_holders)


Rule = Isolate | SameSubtree | RequiredTraits


class Step(NamedTuple):
    need: Need
    options: dict[int, Takes]
    option_bits: int  # the providers in `options`
    # For each rule on this step: its number, and the options of the rule's later steps.
    rules: list[tuple[int, int]]
    category: Category | None


class TreeProblem:
    def __init__(self, shape: RequestShape, topology: Topology) -> None:
        self.shape = shape
        self.topology = topology
        self.positional = bool(shape.same_subtree)
        self.max_units = [units.max_unit for units in topology.units]
        options = [(need, shape.options(need, topology)) for need in shape.needs]
        self.all_steps = [Step(n, each, _bits(each), [], n.category) for n, each in options]
        # The needs that several providers may share are served together, after all the others.
        self.divided = [step for step in self.all_steps if shape.divides(step.need, topology)]
        self.steps = sorted((s for s in self.all_steps if s not in self.divided), key=self._order)
        self.rules: list[Rule] = []
        self.trait_holders = tuple(
            _bits(number for number, node in enumerate(topology.nodes) if choice & node.traits)
            for choice in shape.non_root_traits(topology)
        )
        parts = [step for step in self.steps if step.need.part is not None]
        if shape.isolate:
            self._bind(Isolate(sum(step.need.providers for step in parts)), parts)
        for names in shape.same_subtree:
            self._bind(SameSubtree(topology), [step for step in parts if step.need.part in names])
        if self.trait_holders:
            top = [step for step in self.steps + self.divided if step.need.part is None]
            self._bind(RequiredTraits(self.trait_holders), top)

    @functools.cached_property
    def division_matters(self) -> bool:
        """Whether the way that one instance's needs are divided can decide if the next fits."""
        divided, whole = _slots(self.divided), _slots(self.steps)
        free_form = all(self.topology.units[slot].allows_any for slot in divided)
        return bool(self.trait_holders or divided & whole or not free_form)

    @functools.cached_property
    def slots(self) -> list[list[int]]:
        """For each provider, the slots that the shape could draw on."""
        return [
            sorted({slot for step in self.all_steps for slot, _ in step.options.get(provider, ())})
            for provider in range(len(self.topology.nodes))
        ]

    @functools.cached_property
    def kinds(self) -> list[int]:
        """For each provider, a number shared by those that the shape cannot tell apart."""
        numbers: dict[Hashable, int] = {}
        marks = [*(step.option_bits for step in self.all_steps), *self.trait_holders]
        # The options of a need that is served whole already reflect min_unit and step_size.
        units = self.topology.units if self.divided else self.max_units
        return [
            numbers.setdefault(
                (
                    tuple(each >> provider & 1 for each in marks),
                    tuple(units[slot] for slot in slots),
                ),
                len(numbers),
            )
            for provider, slots in enumerate(self.slots)
        ]

    def _order(self, step: Step) -> tuple[int, ...]:
        """Sort forced choices first, then possible subtree roots, then scarce and large needs."""
        paths = (self.topology.nodes[provider].path for provider in step.options)
        depth = min((path.count("/") for path in paths), default=0) if self.positional else 0
        slack = len(step.options) - step.need.providers
        return slack > 0, depth, slack, -sum(amount for _, amount in step.need.resources)

    def _bind(self, rule: Rule, steps: list[Step]) -> None:
        later = 0
        for step in reversed(steps):
            step.rules.append((len(self.rules), later))
            later |= step.option_bits
        self.rules.append(rule)


cached_problem = functools.lru_cache(maxsize=4096)(TreeProblem)


def _slots(steps: list[Step]) -> set[int]:
    return {slot for step in steps for takes in step.options.values() for slot, _ in takes}


def _bits(providers: Iterable[int]) -> int:
    return sum(1 << provider for provider in providers)

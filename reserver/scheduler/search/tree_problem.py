"""A shape set against a layout: the choices that the solver has, and the rules that bind them.

A set of providers is an int, with one bit for each.
"""

import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from reserver.scheduler.state.request_shape import Need, RequestShape
from reserver.scheduler.state.resource_classes import Sort
from reserver.scheduler.state.topology import Layout


class Rule(Protocol):
    def allows(self, held: int, provider: int, to_come: int) -> bool:
        """Whether the rule can still be met if `provider` joins those `held` under it.

        `to_come` is where later choices under the rule could fall: none, at the last choice.
        """


class Isolate(NamedTuple):
    pieces: int

    def allows(self, held: int, provider: int, to_come: int) -> bool:
        reach = held | 1 << provider | to_come
        return not held >> provider & 1 and reach.bit_count() >= self.pieces


class SameSubtree(NamedTuple):
    """As in Placement, one of the chosen providers must be at or above all the others."""

    layout: Layout

    def allows(self, held: int, provider: int, to_come: int) -> bool:
        held |= 1 << provider
        top = provider
        while top >= 0:
            if (held | to_come) >> top & 1 and not held & ~self.layout.subtrees[top]:
                return True
            top = self.layout.parents[top]
        return False


class BringTraits(NamedTuple):
    """The top-level traits that the root lacks must come with the top-level resources."""

    bearers: tuple[int, ...]

    def allows(self, held: int, provider: int, to_come: int) -> bool:
        return all(each & (held | 1 << provider | to_come) for each in self.bearers)


class Step(NamedTuple):
    need: Need
    # For each provider that could serve the need, the slots and amounts that it would give.
    options: dict[int, tuple[tuple[int, int], ...]]
    servers: int
    # The rules that bind it: each one's number, and where later steps under it could fall.
    rules: list[tuple[int, int]]
    sort: Sort | None


class Plan:
    def __init__(self, shape: RequestShape, layout: Layout) -> None:
        self.shape = shape
        self.layout = layout
        self.positional = bool(shape.same_subtree)
        self.max_units = [units.max_unit for units in layout.units]
        self.steps = sorted((_step(shape, need, layout) for need in shape.needs), key=self._order)
        self.rules: list[Rule] = []
        self._bearers = tuple(
            _bits(number for number, node in enumerate(layout.nodes) if choice & node.traits)
            for choice in shape.beyond_root(layout)
        )
        parts = [step for step in self.steps if step.need.part is not None]
        if shape.isolate:
            self._bind(Isolate(sum(step.need.providers for step in parts)), parts)
        for names in shape.same_subtree:
            self._bind(SameSubtree(layout), [step for step in parts if step.need.part in names])
        if self._bearers:
            top = [step for step in self.steps if step.need.part is None]
            self._bind(BringTraits(self._bearers), top)

    @functools.cached_property
    def slots(self) -> list[list[int]]:
        """For each provider, the slots that the shape could draw on."""
        return [
            sorted({slot for step in self.steps for slot, _ in step.options.get(provider, ())})
            for provider in range(len(self.layout.nodes))
        ]

    @functools.cached_property
    def kinds(self) -> list[int]:
        """For each provider, a number shared by those that the shape cannot tell apart."""
        numbers: dict[Hashable, int] = {}
        marks = [*(step.servers for step in self.steps), *self._bearers]
        return [
            numbers.setdefault(
                (
                    tuple(each >> provider & 1 for each in marks),
                    tuple(self.max_units[slot] for slot in slots),
                ),
                len(numbers),
            )
            for provider, slots in enumerate(self.slots)
        ]

    def _order(self, step: Step) -> tuple[int, ...]:
        """Forced choices first, then what could head a subtree, then the scarce and the large."""
        paths = (self.layout.nodes[provider].path for provider in step.options)
        depth = min((path.count("/") for path in paths), default=0) if self.positional else 0
        slack = len(step.options) - step.need.providers
        return slack > 0, depth, slack, -sum(amount for _, amount in step.need.resources)

    def _bind(self, rule: Rule, steps: list[Step]) -> None:
        later = 0
        for step in reversed(steps):
            step.rules.append((len(self.rules), later))
            later |= step.servers
        self.rules.append(rule)


@functools.lru_cache(maxsize=4096)
def plan_for(shape: RequestShape, layout: Layout) -> Plan:
    return Plan(shape, layout)


def _step(shape: RequestShape, need: Need, layout: Layout) -> Step:
    options = {
        provider: tuple(
            (layout.slots[layout.nodes[provider].path, resource], amount)
            for resource, amount in need.resources
        )
        for provider in shape.servers(need, layout)
    }
    return Step(need, options, _bits(options), [], need.sort)


def _bits(providers: Iterable[int]) -> int:
    return sum(1 << provider for provider in providers)

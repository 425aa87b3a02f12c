"""What a request wants of one host's tree. Many requests have the same shape."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from reserver.errors import BadInput
from reserver.model.specs.request import Request, trait_rule
from reserver.scheduler.state.resource_classes import Sort, sort_of
from reserver.scheduler.state.topology import Layout


class Need(NamedTuple):
    """What one provider serves whole: a part, or one class of the top-level resources."""

    part: str | None
    resources: tuple[tuple[str, int], ...]
    traits: tuple[str, ...] = ()
    providers: int = 1

    @property
    def sort(self) -> Sort | None:
        """None if it takes nothing. CPUs with anything else are CPUs, and so on down."""
        sorts = {sort_of(resource) for resource, _ in self.resources}
        order: tuple[Sort, ...] = ("cpu", "device", "memory", "disk")
        return next((each for each in order if each in sorts), None)

    def __str__(self) -> str:
        terms = " ".join([*(f"{name}={amount}" for name, amount in self.resources), *self.traits])
        times = f"{self.providers} times " if self.providers > 1 else ""
        return terms if self.part is None else f"part {self.part!r} ({times}{terms})"


class DeviceNeed(NamedTuple):
    """One class of device in a need."""

    need: Need
    resource: str
    amount: int

    @property
    def total(self) -> int:
        return self.amount * self.need.providers


def shape_key(request: Request) -> Hashable:
    parts = tuple(
        (name, tuple(part.resources.items()), part.traits, part.count)
        for name, part in request.parts.items()
    )
    resources = tuple(request.resources.items())
    return resources, request.traits, parts, request.same_subtree, request.isolate


class RequestShape:
    heeds_units = True

    def __init__(self, request: Request) -> None:
        self.key = shape_key(request)
        self.traits = request.traits
        self.same_subtree = request.same_subtree
        self.isolate = request.isolate
        self.needs = [Need(None, (each,)) for each in request.resources.items()] + [
            Need(name, tuple(sorted(part.resources.items())), part.traits, part.count)
            for name, part in request.parts.items()
        ]
        # The array filters see the needs that take something, and equal parts as one.
        equal: dict[Hashable, list[Need]] = {}
        for need in self.needs:
            if need.resources:
                equal.setdefault((need.part is None, need[1:]), []).append(need)
        if not equal:
            raise BadInput("request.resources: ask for some resource, such as VCPU=1")
        self.sized = [needs[0] for needs in equal.values()]
        self.repeats = [len(needs) for needs in equal.values()]

        # A demand is one class of one sized need. These broadcast over the arrays of `Hosts`.
        classes = [len(need.resources) for need in self.sized]
        amounts = [amount for need in self.sized for _, amount in need.resources]
        self.first_demands = np.cumsum([0, *classes[:-1]])
        self.providers = np.array([need.providers for need in self.sized])[:, None]
        self.pieces = self.providers * np.array(self.repeats)[:, None]
        self.most_each = np.array(self.repeats)[:, None, None]  # pieces on one provider
        self.amounts = np.array(amounts)[:, None, None]
        self.totals = self.amounts[:, 0] * self.pieces.repeat(classes, axis=0)

        self.size: Counter[str] = Counter()
        for need in self.needs:
            self.size.update({name: amount * need.providers for name, amount in need.resources})
        self.device_needs = [
            DeviceNeed(need, name, amount)
            for need in self.needs
            for name, amount in need.resources
            if sort_of(name) == "device"
        ]
        # Positions in `sized`.
        sorts = [need.sort for need in self.sized]
        self.cpus = [at for at, sort in enumerate(sorts) if sort == "cpu"]
        self.devices = [at for at, sort in enumerate(sorts) if sort == "device"]
        self.compute = [at for at, sort in enumerate(sorts) if sort in ("cpu", "memory")]
        self.in_subtree = {name for names in self.same_subtree for name in names}
        self.may_be_far = self._may_part("cpu", "device")
        self.may_be_split = self._may_part("cpu", "memory")

    def _may_part(self, *sorts: Sort) -> bool:
        """Whether it has needs of all these sorts, which no one same_subtree keeps together."""
        needs = [need for need in self.needs if need.sort in sorts]
        parts = {need.part for need in needs}
        bound = any(parts <= set(names) for names in self.same_subtree)
        return len({need.sort for need in needs}) == len(sorts) and not bound

    def servers(self, need: Need, layout: Layout) -> list[int]:
        """The providers that could serve the need, given room."""
        rule = trait_rule(need.traits)
        forbidden = trait_rule(self.traits).forbidden if need.part is None else rule.forbidden
        return [
            provider
            for provider, node in enumerate(layout.nodes)
            if all(
                (slot := layout.slots.get((node.path, resource))) is not None
                and (not self.heeds_units or layout.units[slot].allows(amount))
                for resource, amount in need.resources
            )
            and rule.required <= node.traits
            and forbidden.isdisjoint(node.traits)
            and all(choice & node.traits for choice in rule.any_of)
        ]

    def beyond_root(self, layout: Layout) -> list[frozenset[str]]:
        """Sets of traits, one of each of which must come with the top-level resources."""
        rule = trait_rule(self.traits)
        wanted = [*(frozenset([trait]) for trait in sorted(rule.required)), *rule.any_of]
        return [choice for choice in wanted if choice.isdisjoint(layout.nodes[0].traits)]

    def has_traits(self, layout: Layout) -> bool:
        """Whether the top-level traits, and the parts that are only traits, could be met."""
        if trait_rule(self.traits).forbidden & layout.nodes[0].traits:
            return False
        offered: set[str] = set()
        for need in self.needs:
            if need.part is None and self.traits:
                offered.update(*(layout.nodes[each].traits for each in self.servers(need, layout)))
            elif not need.resources and len(self.servers(need, layout)) < need.providers:
                return False
        return all(choice & offered for choice in self.beyond_root(layout))

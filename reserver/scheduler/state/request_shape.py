"""A request's resources, traits and parts. Many requests have the same shape."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from reserver.errors import BadInput
from reserver.model.specs.request import Request, trait_rule
from reserver.scheduler.state import flat_hosts
from reserver.scheduler.state.resource_classes import CATEGORIES, Category, category_of, may_span
from reserver.scheduler.state.topology import Topology

# The slot and the amount of each class that one provider would give to a need.
Takes = tuple[tuple[int, int], ...]


class Need(NamedTuple):
    """A part, or one class of the top-level resources. One provider serves it, unless it spans."""

    part: str | None
    resources: tuple[tuple[str, int], ...]
    traits: tuple[str, ...] = ()
    providers: int = 1

    @property
    def category(self) -> Category | None:
        """The first of `CATEGORIES` that the need takes, or None if it is only traits."""
        found = {category_of(resource) for resource, _ in self.resources}
        return next((each for each in CATEGORIES if each in found), None)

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
    return (
        resources,
        request.traits,
        parts,
        request.same_subtree,
        request.isolate,
        request.allow_flat,
    )


class RequestShape:
    def __init__(self, request: Request, check_units: bool = True, spans: bool = False) -> None:
        """With `spans`, several providers may share each top-level amount of CPUs or memory."""
        self._check_units = check_units
        self.spans = spans
        self.key = shape_key(request)
        self.request = request  # one of the requests that have this shape
        self.traits = request.traits
        self.same_subtree = request.same_subtree
        self.isolate = request.isolate
        self.needs = [Need(None, (each,)) for each in request.resources.items()] + [
            Need(name, tuple(sorted(part.resources.items())), part.traits, part.count)
            for name, part in request.parts.items()
        ]
        # `sized` holds the needs that take some resource, with equal parts counted in `repeats`.
        equal: dict[Hashable, list[Need]] = {}
        for need in self.needs:
            if need.resources:
                equal.setdefault((need.part is None, need[1:]), []).append(need)
        if not equal:
            raise BadInput("request.resources: ask for some resource, such as VCPU=1")
        self.sized = [needs[0] for needs in equal.values()]
        self.repeats = [len(needs) for needs in equal.values()]

        # A term is one class of one sized need. These arrays broadcast over `HostArrays`.
        classes = [len(need.resources) for need in self.sized]
        amounts = [amount for need in self.sized for _, amount in need.resources]
        self.first_terms = np.cumsum([0, *classes[:-1]])
        self.providers = np.array([need.providers for need in self.sized])[:, None]
        self.pieces = self.providers * np.array(self.repeats)[:, None]
        self.most_each = np.array(self.repeats)[:, None, None]  # pieces on one provider
        self.amounts = np.array(amounts)[:, None, None]
        self.totals = self.amounts[:, 0] * self.pieces.repeat(classes, axis=0)
        self.spanning = np.array([self._may_span(need) for need in self.sized])[:, None]

        self.size: Counter[str] = Counter()
        for need in self.needs:
            self.size.update({name: amount * need.providers for name, amount in need.resources})
        self.device_needs = [
            DeviceNeed(need, name, amount)
            for need in self.needs
            for name, amount in need.resources
            if category_of(name) == "device"
        ]
        terms = [category_of(name) for need in self.sized for name, _ in need.resources]
        self.device_terms = [at for at, each in enumerate(terms) if each == "device"]
        # Positions in `sized`.
        categories = [need.category for need in self.sized]
        self.cpus = [at for at, each in enumerate(categories) if each == "cpu"]
        self.devices = [at for at, each in enumerate(categories) if each == "device"]
        self.compute = [at for at, each in enumerate(categories) if each in ("cpu", "memory")]
        self.in_subtree = {name for names in self.same_subtree for name in names}
        self.may_be_far = self._may_separate("cpu", "device")
        self.may_be_split = self._may_separate("cpu", "memory")
        self._flat: dict[bool, RequestShape] = {}  # by whether the host lists huge pages

    def on(self, topology: Topology) -> "RequestShape":
        """The shape that a host of this topology has to fit."""
        if not (self.request.allow_flat and topology.is_flat):
            return self
        if (pages := flat_hosts.lists_pages(topology)) not in self._flat:
            request = flat_hosts.flattened(self.request, topology)
            self._flat[pages] = RequestShape(request, self._check_units, self.spans)
        return self._flat[pages]

    def _may_separate(self, *categories: Category) -> bool:
        """Whether it has needs of all these categories, and no same_subtree joins them all."""
        needs = [need for need in self.needs if need.category in categories]
        parts = {need.part for need in needs}
        bound = any(parts <= set(names) for names in self.same_subtree)
        return len({need.category for need in needs}) == len(categories) and not bound

    def _may_span(self, need: Need) -> bool:
        return self.spans and need.part is None and may_span(need.resources[0][0])

    def divides(self, need: Need, topology: Topology) -> bool:
        """Whether several of this topology's providers may share the need."""
        return self._may_span(need) and len(self._providers(need, topology, False)) > 1

    def options(self, need: Need, topology: Topology) -> dict[int, Takes]:
        """The providers that could serve the need if they had room, with what each would give."""
        # Where a need is divided, the unit rules bind each share and not the whole.
        whole = not self.divides(need, topology)
        return self._providers(need, topology, self._check_units and whole)

    def _providers(self, need: Need, topology: Topology, check_units: bool) -> dict[int, Takes]:
        rule = trait_rule(need.traits)
        forbidden = trait_rule(self.traits).forbidden if need.part is None else rule.forbidden
        options = {}
        for provider, (path, traits, _) in enumerate(topology.nodes):
            takes = []
            for resource, amount in need.resources:
                slot = topology.slots.get((path, resource))
                if slot is None or (check_units and not topology.units[slot].allows(amount)):
                    break
                takes.append((slot, amount))
            else:
                matches = rule.required <= traits and forbidden.isdisjoint(traits)
                if matches and all(choice & traits for choice in rule.any_of):
                    options[provider] = tuple(takes)
        return options

    def non_root_traits(self, topology: Topology) -> list[frozenset[str]]:
        """For each set, a provider of the top-level resources must have one of its traits."""
        rule = trait_rule(self.traits)
        wanted = [*(frozenset([trait]) for trait in sorted(rule.required)), *rule.any_of]
        return [choice for choice in wanted if choice.isdisjoint(topology.nodes[0].traits)]

    def suits(self, topology: Topology) -> bool:
        """Whether the tree has providers with the classes and traits, whatever their room."""
        shape = self.on(topology)
        enough = (len(shape.options(need, topology)) >= need.providers for need in shape.needs)
        return all(enough) and shape.has_traits(topology)

    def has_traits(self, topology: Topology) -> bool:
        """Whether the top-level traits, and the parts that are only traits, could be met."""
        if trait_rule(self.traits).forbidden & topology.nodes[0].traits:
            return False
        offered: set[str] = set()
        for need in self.needs:
            if need.part is None and self.traits:
                offered.update(*(topology.nodes[p].traits for p in self.options(need, topology)))
            elif not need.resources and len(self.options(need, topology)) < need.providers:
                return False
        return all(choice & offered for choice in self.non_root_traits(topology))

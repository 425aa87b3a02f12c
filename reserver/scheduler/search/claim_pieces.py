"""Takes a live claim apart into what must come from one provider each, and puts it together."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from reserver.model.specs.host import Allocations, Mappings, Provider
from reserver.model.specs.request import Part, Request, Resources, trait_rule
from reserver.scheduler.state.resource_classes import may_span

_NUMA_CLASSES = frozenset({"VCPU", "PCPU", "MEMORY_MB"})


class LiveClaim(NamedTuple):
    """A live claim, with its allocations in the host's old tree."""

    id: str
    request: Request
    allocations: Allocations
    mappings: Mappings


class Piece(NamedTuple):
    """What must come from one provider: one of a part's `count`, or one top-level class."""

    part: str | None
    resources: Resources
    path: str

    def __str__(self) -> str:
        terms = " ".join(f"{name}={amount}" for name, amount in self.resources.items())
        return terms if self.part is None else f"part {self.part!r} ({terms or 'traits only'})"

    @property
    def numa(self) -> bool:
        return self.part is None and not _NUMA_CLASSES.isdisjoint(self.resources)

    @property
    def may_span(self) -> bool:
        return self.part is None and all(map(may_span, self.resources))


def pieces_of(claim: LiveClaim) -> Iterator[Piece]:
    """Amounts come from the allocations, which in a resize may differ from the request."""
    left = Counter({(p, c): n for p, each in claim.allocations.items() for c, n in each.items()})
    for name, paths in claim.mappings.items():
        asked = claim.request.parts.get(name, Part()).resources
        for path in paths:
            resources = {c: min(n, left[path, c]) for c, n in asked.items() if left[path, c]}
            left.subtract({(path, c): n for c, n in resources.items()})
            yield Piece(name, resources, path)
    for (path, resource), amount in (+left).items():
        yield Piece(None, {resource: amount}, path)


def joined(lost: list[Piece]) -> list[Piece]:
    """Make one piece of a top-level class that spanned several providers."""
    found: dict[Hashable, Piece] = {}
    for number, piece in enumerate(lost):
        key = tuple(piece.resources) if piece.may_span else number
        first = found.setdefault(key, piece)
        if first is not piece:
            amounts = {c: n + first.resources[c] for c, n in piece.resources.items()}
            found[key] = first._replace(resources=amounts)
    return list(found.values())


def may_divide(piece: Piece, options: list[str]) -> bool:
    return piece.may_span and len(options) > 1


def serves(provider: Provider, piece: Piece, claim: LiveClaim) -> bool:
    inventory, request = provider.inventory, claim.request
    if not piece.resources.keys() <= inventory.keys():
        return False
    if not all(inventory[c].allows(n) for c, n in piece.resources.items()) and not piece.may_span:
        return False
    if piece.part is None:
        return trait_rule(request.traits).forbidden.isdisjoint(provider.traits)
    wanted = request.parts.get(piece.part, Part()).traits
    traits = set(provider.traits)
    return meets(traits, wanted) and trait_rule(wanted).forbidden.isdisjoint(traits)


def meets(traits: set[str], wanted: tuple[str, ...]) -> bool:
    rule = trait_rule(wanted)
    return rule.required <= traits and all(choice & traits for choice in rule.any_of)


def assembled(pieces: list[Piece]) -> tuple[Allocations, Mappings]:
    allocations: Allocations = {}
    mappings: Mappings = {}
    for part, resources, path in pieces:
        if part is not None:
            mappings[part] = tuple(sorted((*mappings.get(part, ()), path)))
        for resource, amount in resources.items():
            taken = allocations.setdefault(path, {})
            taken[resource] = taken.get(resource, 0) + amount
    return allocations, mappings

"""Carries a host's live claims over to its new tree.

What still has its provider and class stays, even over a lowered ceiling. The rest is placed again.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from reserver.model.specs.host import Allocations, Host, Mappings, Provider
from reserver.model.specs.request import Part, Request, Resources, trait_rule

# The bound on the last, complete search, in providers looked at. Each search before it, which
# demands what is only preferred, gets a tenth of that.
BOUND = 1_000_000

_NUMA_CLASSES = frozenset({"VCPU", "PCPU", "MEMORY_MB"})


class Tenant(NamedTuple):
    """One live claim, in the host's old tree."""

    id: str
    request: Request
    allocations: Allocations
    mappings: Mappings


class Misfit(NamedTuple):
    id: str
    reason: str


class _Piece(NamedTuple):
    """What one provider serves whole: one of a part's `count`, or one top-level class."""

    part: str | None
    resources: Resources
    path: str

    def __str__(self) -> str:
        terms = " ".join(f"{name}={amount}" for name, amount in self.resources.items())
        return terms if self.part is None else f"part {self.part!r} ({terms or 'traits only'})"

    @property
    def numa(self) -> bool:
        return self.part is None and not _NUMA_CLASSES.isdisjoint(self.resources)


class _Mover(NamedTuple):
    tenant: Tenant
    kept: list[_Piece]
    # Each piece that lost its place, with the providers that could serve it, given room.
    lost: list[tuple[_Piece, list[str]]]


def refit(host: Host, tenants: list[Tenant]) -> dict[str, tuple[Allocations, Mappings]] | Misfit:
    """New allocations and mappings in `host`, the new tree, for the tenants that must change."""
    providers = dict(host.providers())
    free = Counter({(p, c): n for p, each in host.capacity().items() for c, n in each.items()})
    movers = []
    for tenant in tenants:
        mover = _Mover(tenant, [], [])
        for piece in _pieces(tenant):
            there = providers.get(piece.path)
            if there is not None and piece.resources.keys() <= there.inventory.keys():
                mover.kept.append(piece)
                free.subtract({(piece.path, c): n for c, n in piece.resources.items()})
            elif options := [p for p, one in providers.items() if _serves(one, piece, tenant)]:
                mover.lost.append((piece, options))
            else:
                why = "has the classes, traits and unit sizes for"
                parts = tenant.request.parts.values()
                named = (*tenant.request.traits, *(t for each in parts for t in each.traits))
                traits = (
                    f" (its request has the traits {listed})" if (listed := " ".join(named)) else ""
                )
                return Misfit(tenant.id, f"no provider in the new tree {why} {piece}{traits}")
        if mover.lost:
            movers.append(mover)

    # One that cannot fit even alone is the one to name, and would make the search thrash.
    for mover in movers:
        alone = _Search(providers, free, [mover], together=False)
        if isinstance(misfit := alone.run(BOUND // 10), Misfit) and not alone.gave_up:
            return misfit
    pinned = [m._replace(lost=[(p, _namesakes(p, o) or o) for p, o in m.lost]) for m in movers]
    for some, together in (pinned, True), (pinned, False), (movers, True):
        found = _Search(providers, free, some, together).run(BOUND // 10)
        if not isinstance(found, Misfit):
            return found
    return _Search(providers, free, movers, together=False).run(BOUND)


def _pieces(tenant: Tenant) -> Iterator[_Piece]:
    """Amounts come from the allocations, which in a resize may differ from the request."""
    left = Counter({(p, c): n for p, each in tenant.allocations.items() for c, n in each.items()})
    for name, paths in tenant.mappings.items():
        asked = tenant.request.parts.get(name, Part()).resources
        for path in paths:
            resources = {c: min(n, left[path, c]) for c, n in asked.items() if left[path, c]}
            left.subtract({(path, c): n for c, n in resources.items()})
            yield _Piece(name, resources, path)
    for (path, resource), amount in (+left).items():
        yield _Piece(None, {resource: amount}, path)


def _serves(provider: Provider, piece: _Piece, tenant: Tenant) -> bool:
    inventory, request = provider.inventory, tenant.request
    if not all(c in inventory and inventory[c].allows(n) for c, n in piece.resources.items()):
        return False
    if piece.part is None:
        return trait_rule(request.traits).forbidden.isdisjoint(provider.traits)
    wanted = request.parts.get(piece.part, Part()).traits
    traits = set(provider.traits)
    return _brings(traits, wanted) and trait_rule(wanted).forbidden.isdisjoint(traits)


def _brings(traits: set[str], wanted: tuple[str, ...]) -> bool:
    rule = trait_rule(wanted)
    return rule.required <= traits and all(choice & traits for choice in rule.any_of)


def _namesakes(piece: _Piece, options: list[str]) -> list[str]:
    """A provider with the same last name is taken to be the same device."""
    name = piece.path.partition("/")[2].rpartition("/")[2]
    return [path for path in options if name and path.endswith(f"/{name}")]


def _shared_depth(path: str, other: str) -> int:
    names, others = path.split("/"), other.split("/")
    return sum(names[:depth] == others[:depth] for depth in range(1, len(names) + 1))


class _Search:
    """Backtracking over every lost piece, a tenant at a time. Use it once.

    `together` demands one provider for a tenant's top-level CPUs and memory, where one has both.
    """

    def __init__(
        self,
        providers: dict[str, Provider],
        free: Counter[tuple[str, str]],
        movers: list[_Mover],
        together: bool,
    ) -> None:
        self.gave_up = False
        self._providers = providers
        self._root = next(iter(providers))
        self._free = free.copy()
        self._together = together
        self._movers = sorted(
            (m._replace(lost=sorted(m.lost, key=self._hardness)) for m in movers),
            key=lambda m: (self._hardness(m.lost[0])[0], sum(self._hardness(e)[1] for e in m.lost)),
        )
        self._steps = [(m, index) for m in self._movers for index in range(len(m.lost))]
        self._held = {m.tenant.id: list(m.kept) for m in movers}
        self._positional = any(m.tenant.request.same_subtree for m in movers)
        # For each provider, a number shared by those that no tenant can tell apart.
        marks: defaultdict[str, list[Hashable]] = defaultdict(list)
        for depth, (mover, index) in enumerate(self._steps):
            for path in mover.lost[index][1]:
                marks[path].append(depth)
        for mover in movers:
            for piece in mover.kept:
                marks[piece.path].append((mover.tenant.id, str(piece)))
        numbers: dict[Hashable, int] = {}
        self._kinds = {
            path: numbers.setdefault(
                (path == self._root, each.traits, tuple(each.inventory.items()), *marks[path]),
                len(numbers),
            )
            for path, each in providers.items()
        }
        self._dead_ends: defaultdict[int, set[Hashable]] = defaultdict(set)
        self._work = 0
        self._deepest = 0

    def run(self, bound: int) -> dict[str, tuple[Allocations, Mappings]] | Misfit:
        if misfit := self._shortage():
            return misfit
        # A stack of generators, since a full host is too deep for recursion.
        levels: list[Iterator[bool]] = []
        while len(levels) < len(self._steps):
            self._deepest = max(self._deepest, len(levels))
            levels.append(self._choose(len(levels)))
            while levels and not next(levels[-1], False):
                levels.pop()
            self.gave_up = bool(levels) and self._work > bound
            if not levels or self.gave_up:
                return self._misfit()
        return {tenant: _outcome(pieces) for tenant, pieces in self._held.items()}

    def _hardness(self, lost: tuple[_Piece, list[str]]) -> tuple[int, float]:
        """Few options first, then large shares."""
        piece, options = lost
        room = {c: max(1, *(self._free[p, c] for p in options)) for c in piece.resources}
        return len(options), -sum(n / room[c] for c, n in piece.resources.items())

    def _shortage(self) -> Misfit | None:
        """Sums show most misfits at once, where a search would have to try every order."""
        room: Counter[str] = Counter()
        for (_, resource), amount in (+self._free).items():
            room[resource] += amount
        for mover, index in self._steps:
            piece = mover.lost[index][0]
            for resource, amount in piece.resources.items():
                if amount > room[resource]:
                    left = f"the new tree has only {room[resource]} {resource} left"
                    return Misfit(mover.tenant.id, f"{left} for {piece}")
                room[resource] -= amount
        return None

    def _choose(self, depth: int) -> Iterator[bool]:
        """Put a piece on each provider in turn; resumed, take it back."""
        mover, index = self._steps[depth]
        (piece, options), held = mover.lost[index], self._held[mover.tenant.id]
        if depth in self._dead_ends and self._state(held) in self._dead_ends[depth]:
            return
        self._work += len(options)
        roomy = [p for p in options if self._has_room(p, piece)]
        for path in sorted(roomy, key=lambda p: self._rank(p, mover, index)):
            held.append(piece._replace(path=path))
            if self._obeys(mover, index):
                takes = {(path, c): n for c, n in piece.resources.items()}
                self._free.subtract(takes)
                yield True
                self._free.update(takes)
            held.pop()
        self._dead_ends[depth].add(self._state(held))

    def _has_room(self, path: str, piece: _Piece) -> bool:
        return all(n <= self._free[path, c] for c, n in piece.resources.items())

    def _rank(self, path: str, mover: _Mover, index: int) -> tuple[float, ...]:
        """The same device, then near the tenant's other pieces, then the emptiest."""
        piece, inventory = mover.lost[index][0], self._providers[path].inventory
        held = self._held[mover.tenant.id]
        self._work += len(held)
        mates = [each for each, _ in mover.lost[index:] if piece.numa and each.numa] or [piece]
        classes = [c for each in mates for c in each.resources if c in inventory]
        return (
            not _namesakes(piece, [path]),
            not (piece.numa and any(each.numa and each.path == path for each in held)),
            not all(self._has_room(path, each) for each in mates),
            -sum(_shared_depth(path, each.path) for each in held),
            -min((self._free[path, c] / (inventory[c].capacity or 1) for c in classes), default=0),
        )

    def _obeys(self, mover: _Mover, index: int) -> bool:
        """Whether the tenant's rules can still be met, with the piece just added."""
        request, held = mover.tenant.request, self._held[mover.tenant.id]
        piece, later = held[-1], mover.lost[index + 1 :]
        beside = [each for each in held[:-1] if each.path == piece.path]
        for resource, amount in piece.resources.items():
            total = amount + sum(each.resources.get(resource, 0) for each in beside)
            if total > self._providers[piece.path].inventory[resource].max_unit:
                return False
        if piece.part is None:
            if self._together and piece.numa and self._parts_company(piece, held):
                return False
            paths = {self._root, *(each.path for each in held if each.part is None)}
            paths.update(*(options for each, options in later if each.part is None))
            return _brings({t for p in paths for t in self._providers[p].traits}, request.traits)
        if any(e.part == piece.part or (request.isolate and e.part is not None) for e in beside):
            return False
        for names in request.same_subtree:
            if piece.part in names:
                paths = {each.path for each in held if each.part in names}
                tops = paths.union(*(options for each, options in later if each.part in names))
                if not any(all(f"{p}/".startswith(f"{top}/") for p in paths) for top in tops):
                    return False
        return True

    def _parts_company(self, piece: _Piece, held: list[_Piece]) -> bool:
        return any(
            each.numa
            and each.path != piece.path
            and piece.resources.keys() <= self._providers[each.path].inventory.keys()
            for each in held
        )

    def _state(self, held: list[_Piece]) -> Hashable:
        """Equal for states that differ only by a swap of like providers or like subtrees."""
        self._work += len(self._providers)
        mine = defaultdict(list)
        for piece in held:
            mine[piece.path].append((piece.part or "", *piece.resources.items()))

        def look(path: str) -> tuple[Any, ...]:
            provider = self._providers[path]
            below = provider.children if self._positional else ()
            return (
                self._kinds[path],
                *[self._free[path, resource] for resource in provider.inventory],
                tuple(sorted(mine.get(path, ()))),
                tuple(sorted(look(f"{path}/{child.name}") for child in below)),
            )

        return look(self._root) if self._positional else tuple(sorted(map(look, self._providers)))

    def _misfit(self) -> Misfit:
        mover, index = self._steps[self._deepest]
        piece, request = mover.lost[index][0], mover.tenant.request
        if self.gave_up:
            why = f"the search met its bound on work before it found room for {piece}"
            return Misfit(mover.tenant.id, why)
        if piece.part is None:
            rules = {"its traits": bool(request.traits)}
        else:
            rules = {
                "count": len(mover.tenant.mappings[piece.part]) > 1,
                "same_subtree": any(piece.part in names for names in request.same_subtree),
                "isolate": request.isolate,
            }
        why = f"no provider in the new tree has room for {piece}"
        if named := " and ".join(name for name, binds in rules.items() if binds):
            why += f" in keeping with {named}"
        if len(self._movers) > 1:
            why += ", however the other instances are arranged"
        return Misfit(mover.tenant.id, why)


def _outcome(pieces: list[_Piece]) -> tuple[Allocations, Mappings]:
    allocations: Allocations = {}
    mappings: Mappings = {}
    for part, resources, path in pieces:
        if part is not None:
            mappings[part] = tuple(sorted((*mappings.get(part, ()), path)))
        for resource, amount in resources.items():
            taken = allocations.setdefault(path, {})
            taken[resource] = taken.get(resource, 0) + amount
    return allocations, mappings

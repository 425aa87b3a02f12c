"""Carries a host's live claims over to its new provider tree.

An allocation stays if its provider and class remain, even over capacity. Others are placed again,
and top-level CPUs and memory span several providers only if the claims do not fit otherwise.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from reserver.model.specs.host import Allocations, Host, Mappings, Provider
from reserver.scheduler.search.claim_pieces import (
    LiveClaim,
    Piece,
    assembled,
    joined,
    may_divide,
    meets,
    pieces_of,
    serves,
)
from reserver.scheduler.search.solver import SearchLimit
from reserver.scheduler.search.spanning import Offer, splits
from reserver.scheduler.state.pools import NOTHING_SHARED, Shared
from reserver.scheduler.state.topology import Units

# The limit on the last, complete search, in providers examined. The earlier searches also insist
# on what is only preferred, and each gets a tenth of this.
WORK_LIMIT = 1_000_000


class Misfit(NamedTuple):
    id: str
    reason: str


class _Displaced(NamedTuple):
    claim: LiveClaim
    kept: list[Piece]
    # Each piece whose provider is gone, with the providers that could serve it if they had room.
    lost: list[tuple[Piece, list[str]]]


def refit(
    host: Host, claims: list[LiveClaim], shared: Shared = NOTHING_SHARED
) -> dict[str, tuple[Allocations, Mappings]] | Misfit:
    """Return new allocations and mappings in `host` for the claims that must change."""
    providers = {**dict(host.providers()), **shared}
    free = Counter({(p, c): n for p, each in host.capacity().items() for c, n in each.items()})
    displaced = []
    for claim in claims:
        entry, lost = _Displaced(claim, [], []), []
        for piece in pieces_of(claim):
            there = providers.get(piece.path)
            if there is not None and piece.resources.keys() <= there.inventory.keys():
                entry.kept.append(piece)
                free.subtract({(piece.path, c): n for c, n in piece.resources.items()})
            else:
                lost.append(piece)
        for piece in joined(lost):
            if options := [p for p, one in providers.items() if serves(one, piece, claim)]:
                entry.lost.append((piece, options))
            else:
                why = f"has the classes, traits and unit sizes for {piece}"
                parts = claim.request.parts.values()
                if named := [*claim.request.traits, *(t for each in parts for t in each.traits)]:
                    why += f" (its request has the traits {' '.join(named)})"
                return Misfit(claim.id, f"no provider in the new tree {why}")
        if entry.lost:
            displaced.append(entry)

    # A claim that cannot fit even alone is the one to report, and would make the search thrash.
    for entry in displaced:
        alone = _Search(providers, free, [entry], together=False, spans=True)
        if isinstance(misfit := alone.run(WORK_LIMIT // 10), Misfit) and not alone.gave_up:
            return misfit
    pinned = [d._replace(lost=[(p, _same_name(p, o) or o) for p, o in d.lost]) for d in displaced]
    for some, together in (pinned, True), (pinned, False), (displaced, True):
        found = _Search(providers, free, some, together).run(WORK_LIMIT // 10)
        if not isinstance(found, Misfit):
            return found
    found = _Search(providers, free, displaced, together=False).run(WORK_LIMIT)
    if isinstance(found, Misfit) and any(may_divide(*e) for d in displaced for e in d.lost):
        return _Search(providers, free, displaced, together=False, spans=True).run(WORK_LIMIT)
    return found


def _same_name(piece: Piece, options: list[str]) -> list[str]:
    """A provider with the same last name is taken to be the same device."""
    name = piece.path.partition("/")[2].rpartition("/")[2]
    return [path for path in options if name and path.endswith(f"/{name}")]


def _shared_depth(path: str, other: str) -> int:
    names, others = path.split("/"), other.split("/")
    return sum(names[:depth] == others[:depth] for depth in range(1, len(names) + 1))


class _Search:
    """Backtracks over every lost piece, one claim at a time. Use each instance once.

    `together` keeps a claim's top-level CPUs and memory on one provider, if that one has both.
    `spans` lets several providers share them, once all the other pieces of all claims are placed.
    """

    def __init__(
        self,
        providers: dict[str, Provider],
        free: Counter[tuple[str, str]],
        displaced: list[_Displaced],
        together: bool,
        spans: bool = False,
    ) -> None:
        self.gave_up = False
        self._providers = providers
        self._root = next(iter(providers))
        self._free = free.copy()
        self._together, self._spans = together, spans
        self._displaced = [d._replace(lost=sorted(d.lost, key=self._hardness)) for d in displaced]
        self._displaced.sort(
            key=lambda d: (self._hardness(d.lost[0])[0], sum(self._hardness(e)[1] for e in d.lost))
        )
        for entry in self._displaced:
            entry.lost.sort(key=self._divides)
        self._steps = [(d, index) for d in self._displaced for index in range(len(d.lost))]
        self._steps.sort(key=lambda step: self._divides(step[0].lost[step[1]]))
        self._held = {d.claim.id: list(d.kept) for d in displaced}
        # For each depth, the claims whose pieces so far still bind one that is to come.
        self._unfinished: list[list[str]] = [[] for _ in self._steps]
        first: dict[str, int] = {}
        last = {entry.claim.id: depth for depth, (entry, _) in enumerate(self._steps)}
        for depth, (entry, _) in enumerate(self._steps):
            first.setdefault(entry.claim.id, depth)
        for claim, begins in first.items():
            for depth in range(begins, last[claim] + 1):
                self._unfinished[depth].append(claim)
        self._positional = any(d.claim.request.same_subtree for d in displaced)
        # For each provider, a number shared by those that no claim can tell apart.
        marks: defaultdict[str, list[Hashable]] = defaultdict(list)
        for depth, (entry, index) in enumerate(self._steps):
            for path in entry.lost[index][1]:
                marks[path].append(depth)
        for entry in displaced:
            for piece in entry.kept:
                marks[piece.path].append((entry.claim.id, str(piece)))
        numbers: dict[Hashable, int] = {}
        self._kinds = {
            path: numbers.setdefault(
                (path == self._root, each.traits, tuple(each.inventory.items()), *marks[path]),
                len(numbers),
            )
            for path, each in providers.items()
        }
        self._dead_ends: defaultdict[int, set[Hashable]] = defaultdict(set)
        self._work = self._work_limit = 0
        self._deepest = 0

    def run(self, work_limit: int) -> dict[str, tuple[Allocations, Mappings]] | Misfit:
        self._work_limit = work_limit
        try:
            return self._shortage() or self._descend()
        except SearchLimit:
            self.gave_up = True
            return self._misfit()

    def _descend(self) -> dict[str, tuple[Allocations, Mappings]] | Misfit:
        # A stack of generators, since a full host is too deep for recursion.
        levels: list[Iterator[bool]] = []
        while len(levels) < len(self._steps):
            self._deepest = max(self._deepest, len(levels))
            levels.append(self._choose(len(levels)))
            while levels and not next(levels[-1], False):
                levels.pop()
            if not levels:
                return self._misfit()
            self._spend()
        return {claim: assembled(pieces) for claim, pieces in self._held.items()}

    def _divides(self, lost: tuple[Piece, list[str]]) -> bool:
        return self._spans and may_divide(*lost)

    def _hardness(self, lost: tuple[Piece, list[str]]) -> tuple[int, float]:
        """Sort pieces with few options first, and then those that take a large share."""
        piece, options = lost
        room = {c: max(1, *(self._free[p, c] for p in options)) for c in piece.resources}
        return len(options), -sum(n / room[c] for c, n in piece.resources.items())

    def _shortage(self) -> Misfit | None:
        """Sums show most misfits at once, where a search would have to try every order."""
        room: Counter[str] = Counter()
        for (_, resource), amount in (+self._free).items():
            room[resource] += amount
        for entry, index in self._steps:
            piece = entry.lost[index][0]
            for resource, amount in piece.resources.items():
                if amount > room[resource]:
                    left = f"the new tree has only {room[resource]} {resource} left"
                    return Misfit(entry.claim.id, f"{left} for {piece}")
                room[resource] -= amount
        return None

    def _choose(self, depth: int) -> Iterator[bool]:
        """Put a piece on each provider in turn, and take it back when resumed."""
        entry, index = self._steps[depth]
        (piece, options), held = entry.lost[index], self._held[entry.claim.id]
        if depth in self._dead_ends and self._state(depth) in self._dead_ends[depth]:
            return
        self._work += len(options)
        roomy = [p for p in options if self._has_room(p, piece)]
        for path in sorted(roomy, key=lambda p: self._rank(p, entry, index)):
            held.append(piece._replace(path=path))
            if self._obeys(entry, index):
                takes = {(path, c): n for c, n in piece.resources.items()}
                self._free.subtract(takes)
                yield True
                self._free.update(takes)
            held.pop()
        if self._divides(entry.lost[index]):
            yield from self._divide(entry, index)
        self._dead_ends[depth].add(self._state(depth))

    def _divide(self, entry: _Displaced, index: int) -> Iterator[bool]:
        """Share a piece among several providers in each way, beginning with the fewest."""
        (piece, options), held = entry.lost[index], self._held[entry.claim.id]
        ((resource, amount),) = piece.resources.items()
        offers = {path: self._offer(path, resource, held) for path in options}
        used = {each.path for each in held}
        paths = sorted(options, key=lambda p: (-offers[p].most, p not in used))
        for amounts in splits(amount, [offers[path] for path in paths], self._spend):
            takes = {(path, resource): n for path, n in zip(paths, amounts, strict=True) if n}
            held += [Piece(None, {resource: n}, path) for (path, _), n in takes.items()]
            if len(takes) > 1 and self._obeys(entry, index):
                self._free.subtract(takes)
                yield True
                self._free.update(takes)
            del held[-len(takes) :]

    def _offer(self, path: str, resource: str, held: list[Piece]) -> Offer:
        each = self._providers[path].inventory[resource]
        units = Units(resource, each.min_unit, each.max_unit, each.step_size)
        taken = sum(piece.resources.get(resource, 0) for piece in held if piece.path == path)
        return Offer(units, units.largest(min(self._free[path, resource], each.max_unit - taken)))

    def _spend(self) -> None:
        self._work += 1
        if self._work > self._work_limit:
            raise SearchLimit

    def _has_room(self, path: str, piece: Piece) -> bool:
        inventory = self._providers[path].inventory
        return all(
            n <= self._free[path, c] and inventory[c].allows(n) for c, n in piece.resources.items()
        )

    def _rank(self, path: str, entry: _Displaced, index: int) -> tuple[float, ...]:
        """Prefer the same device, then one near the claim's other pieces, then the emptiest."""
        piece, inventory = entry.lost[index][0], self._providers[path].inventory
        held = self._held[entry.claim.id]
        self._work += len(held)
        companions = [each for each, _ in entry.lost[index:] if piece.numa and each.numa] or [piece]
        classes = [c for each in companions for c in each.resources if c in inventory]
        return (
            not _same_name(piece, [path]),
            not (piece.numa and any(each.numa and each.path == path for each in held)),
            not all(self._has_room(path, each) for each in companions),
            -sum(_shared_depth(path, each.path) for each in held),
            -min((self._free[path, c] / (inventory[c].capacity or 1) for c in classes), default=0),
        )

    def _obeys(self, entry: _Displaced, index: int) -> bool:
        """Whether the claim's rules can still be met, with the piece just added."""
        request, held = entry.claim.request, self._held[entry.claim.id]
        piece, later = held[-1], entry.lost[index + 1 :]
        beside = [each for each in held[:-1] if each.path == piece.path]
        for resource, amount in piece.resources.items():
            total = amount + sum(each.resources.get(resource, 0) for each in beside)
            if total > self._providers[piece.path].inventory[resource].max_unit:
                return False
        if piece.part is None:
            if self._together and piece.numa and self._splits_numa(piece, held):
                return False
            paths = {self._root, *(each.path for each in held if each.part is None)}
            paths.update(*(options for each, options in later if each.part is None))
            return meets({t for p in paths for t in self._providers[p].traits}, request.traits)
        if any(e.part == piece.part or (request.isolate and e.part is not None) for e in beside):
            return False
        for names in request.same_subtree:
            if piece.part in names:
                paths = {each.path for each in held if each.part in names}
                tops = paths.union(*(options for each, options in later if each.part in names))
                if not any(all(f"{p}/".startswith(f"{top}/") for p in paths) for top in tops):
                    return False
        return True

    def _splits_numa(self, piece: Piece, held: list[Piece]) -> bool:
        return any(
            each.numa
            and each.path != piece.path
            and piece.resources.keys() <= self._providers[each.path].inventory.keys()
            for each in held
        )

    def _state(self, depth: int) -> Hashable:
        """Equal for states that differ only by a swap of equivalent providers or subtrees."""
        self._work += len(self._providers)
        mine = defaultdict(list)
        for claim in self._unfinished[depth]:
            for piece in self._held[claim]:
                mine[piece.path].append((claim, piece.part or "", *piece.resources.items()))

        def key(path: str) -> tuple[Any, ...]:
            provider = self._providers[path]
            below = provider.children if self._positional else ()
            return (
                self._kinds[path],
                *[self._free[path, resource] for resource in provider.inventory],
                tuple(sorted(mine.get(path, ()))),
                tuple(sorted(key(f"{path}/{child.name}") for child in below)),
            )

        return key(self._root) if self._positional else tuple(sorted(map(key, self._providers)))

    def _misfit(self) -> Misfit:
        entry, index = self._steps[self._deepest]
        piece, request = entry.lost[index][0], entry.claim.request
        if self.gave_up:
            why = f"the search reached its work limit before it found room for {piece}"
            return Misfit(entry.claim.id, why)
        if piece.part is None:
            ((resource, amount),) = piece.resources.items()
            inventories = (self._providers[p].inventory[resource] for p in entry.lost[index][1])
            limited = not all(each.allows(amount) for each in inventories)
            rules = {"its traits": bool(request.traits), "the unit sizes": limited}
        else:
            rules = {
                "count": len(entry.claim.mappings[piece.part]) > 1,
                "same_subtree": any(piece.part in names for names in request.same_subtree),
                "isolate": request.isolate,
            }
        why = f"no provider in the new tree has room for {piece}"
        if named := " and ".join(name for name, binds in rules.items() if binds):
            why += f" while satisfying {named}"
        if len(self._displaced) > 1:
            why += ", however the other instances are arranged"
        return Misfit(entry.claim.id, why)

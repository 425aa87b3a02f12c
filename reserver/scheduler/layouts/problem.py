"""Which providers could serve each piece of a query, on all the trees that are alike for it.

The tree is the anchor. Its layouts use its own providers, and the sharing providers of other trees
that are in an aggregate with any of its own.
"""

import collections
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from reserver.model.specs.request import Resources
from reserver.scheduler.layouts.query import UNSUFFIXED, CandidateQuery, Condition, RequestGroup
from reserver.scheduler.layouts.trees import Form, Tree, takes_of
from reserver.scheduler.state.snapshot import Column, Snapshot


class Member(NamedTuple):
    """A provider that a layout may use."""

    tree: Tree | None  # None for the anchor, so that like anchors share their layouts
    provider: int


class Option(NamedTuple):
    """One way to serve a piece."""

    member: int
    takes: tuple[tuple[int, int], ...]  # pairs of a position in the room, and an amount
    covers: int  # a bit for each of the unsuffixed group's required traits that the member has


class Piece(NamedTuple):
    """What one provider serves: a suffixed group, or one class of the unsuffixed group."""

    suffix: str
    resources: Resources
    options: list[Option]


class Problem:
    """The room is how much the query could take from each slot that some option uses."""

    def __init__(
        self,
        query: CandidateQuery,
        anchor: Tree,
        sharing: Sequence[Member],
        in_tree: Mapping[str, Tree],
    ) -> None:
        """`in_tree` has the tree of each suffix that names one."""
        self.query, self._anchor = query, anchor
        self.members = [Member(None, at) for at in range(len(anchor.uuids))] + list(sharing)
        self._slots: dict[tuple[int, int], int] = {}  # the position of each member and slot
        self.pieces = [
            piece
            for suffix, group in query.groups.items()
            for piece in self._pieces(suffix, group, in_tree.get(suffix))
        ]
        # The most constrained go first, so that the search meets its dead ends early.
        self.pieces.sort(
            key=lambda each: (bool(each.suffix), len(each.options), -sum(each.resources.values()))
        )
        self.widest = max(len(each.options) for each in self.pieces)
        self.possible = all(each.options for each in self.pieces) and query.root_traits.holds(
            anchor.form.structure.traits[0]
        )
        self.owners = [member for member, _ in self._slots]  # by position in the room
        self.classes = [self.form(at).structure.units[slot].resource for at, slot in self._slots]

    def form(self, member: int) -> Form:
        return (self.members[member].tree or self._anchor).form

    def rooms(self, snapshot: Snapshot, rows: Column) -> Column:
        """By position and anchor, the room on these anchors. It is equal where the layouts are."""
        slots, most, step = self._bounds
        free = np.where(slots < 0, most, snapshot.free_in(rows, np.maximum(slots[:, 0], 0)))
        return np.minimum(np.maximum(free, 0), most) // step * step

    def has_enough(self, room: tuple[int, ...]) -> bool:
        """Whether the room adds up to what the query takes, in each class."""
        missing = dict(self._totals)
        for resource, amount in zip(self.classes, room, strict=True):
            missing[resource] -= amount
        return all(amount <= 0 for amount in missing.values())

    @functools.cached_property
    def ancestors(self) -> list[int]:
        """For each member, a bit for itself and for each member above it."""
        return [
            sum(
                1 << at
                for at, above in enumerate(self.members)
                if above.tree is member.tree
                and self.form(at).structure.subtrees[above.provider] >> member.provider & 1
            )
            for member in self.members
        ]

    @functools.cached_property
    def twins(self) -> list[int]:
        """For each member, a number that it shares with those that can take its place."""
        serves = collections.defaultdict(list)
        for at, piece in enumerate(self.pieces):
            for option in piece.options:
                serves[option.member].append((at, option.covers))
        places = [0] * len(self.members)
        if self.query.same_subtree:
            above = [each & ~(1 << at) for at, each in enumerate(self.ancestors)]
            parents = functools.reduce(operator.or_, above)
            places = [~at if parents >> at & 1 else each for at, each in enumerate(above)]
        numbers: dict[object, int] = {}
        return [
            numbers.setdefault((member.tree, places[at], *serves[at]), len(numbers))
            for at, member in enumerate(self.members)
        ]

    @functools.cached_property
    def _bounds(self) -> Column:
        return np.array(list(self._find_bounds()), np.int64).reshape(-1, 3, 1).swapaxes(0, 1)

    @functools.cached_property
    def _totals(self) -> collections.Counter[str]:
        totals = collections.Counter[str]()
        for piece in self.pieces:
            totals.update(piece.resources)
        return totals

    def _pieces(self, suffix: str, group: RequestGroup, tree: Tree | None) -> Iterator[Piece]:
        members = [
            at
            for at, member in enumerate(self.members)
            if tree is None or tree is (member.tree or self._anchor)
        ]
        if suffix != UNSUFFIXED:
            yield Piece(suffix, group.resources, list(self._options(group, members, ())))
            return
        # This group may not take from another tree than the anchor if it names a tree.
        members = [at for at in members if tree is None or self.members[at].tree is None]
        members = [at for at in members if self._is_in_aggregates(at, group.aggregates)]
        traits = Condition(forbidden=group.traits.forbidden)
        for resource, amount in group.resources.items():
            one = RequestGroup({resource: amount}, traits)
            options = self._options(one, members, group.traits.required)
            yield Piece(suffix, one.resources, list(options))

    def _is_in_aggregates(self, member: int, condition: Condition) -> bool:
        """For the unsuffixed group, a root's aggregates stand for its whole tree."""
        tree, provider = self.members[member]
        own, root = self.form(member).aggregates[provider], self._anchor.form.aggregates[0]
        if condition.has_forbidden(own) or condition.has_forbidden(root):
            return False
        return condition.has_required(own) or (tree is None and condition.has_required(root))

    def _options(
        self, group: RequestGroup, members: list[int], to_cover: Sequence[frozenset[str]]
    ) -> Iterator[Option]:
        slots = self._slots
        for member in members:
            form, provider = self.form(member), self.members[member].provider
            if (takes := takes_of(group, form, provider)) is not None:
                placed = tuple((slots.setdefault((member, s), len(slots)), n) for s, n in takes)
                traits = form.structure.traits[provider]
                covers = sum(1 << at for at, each in enumerate(to_cover) if each & traits)
                yield Option(member, placed, covers)

    def _find_bounds(self) -> Iterator[tuple[int, int, int]]:
        """By position: the anchor's slot or -1, the most to take, and what divides all amounts."""
        unsuffixed, suffixed = [0] * len(self._slots), [[0] for _ in self._slots]
        for piece in self.pieces:
            for option in piece.options:
                for position, amount in option.takes:
                    if piece.suffix:
                        suffixed[position].append(amount)
                    else:
                        unsuffixed[position] = amount
        for (member, slot), one, amounts in zip(self._slots, unsuffixed, suffixed, strict=True):
            most = one + (max(amounts) if self.query.isolate else sum(amounts))
            most = min(most, self.form(member).structure.units[slot].max_unit)
            if other := self.members[member].tree:
                slot, most = -1, min(most, max(other.free[slot], 0))
            step = math.gcd(one, *amounts)
            yield slot, most // step * step, step

"""Lists the allocation candidates of a query: one layout of each tree, then a second, and so on.

Trees with the same providers and the same room for the query share one search, so the cost of a
further tree is little more than a look-up.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from reserver.model.specs.request import Resources
from reserver.scheduler.layouts.enumeration import OWN_DEAD_ENDS, Budget, Enumeration
from reserver.scheduler.layouts.problem import Member, Option, Problem
from reserver.scheduler.layouts.query import CandidateQuery
from reserver.scheduler.layouts.trees import Tree, Trees
from reserver.scheduler.state.snapshot import Column

# These bound an answer whatever its limit, but it may always have as many as there are trees.
MOST_CANDIDATES = 50_000
MOST_GROUPS_IN_ALL = 300_000  # candidates times request groups, which is what its size follows
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 64, 2048  # trees whose room is found together


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """A provider for each piece of the query."""

    problem: Problem
    options: tuple[Option, ...]

    def allocations(self) -> dict[Member, Resources]:
        allocations: dict[Member, Resources] = {}
        for piece, option in zip(self.problem.pieces, self.options, strict=True):
            for resource, amount in piece.resources.items():
                amounts = allocations.setdefault(self.problem.members[option.member], {})
                amounts[resource] = amounts.get(resource, 0) + amount
        return allocations

    def mappings(self) -> dict[str, list[Member]]:
        mappings: dict[str, list[Member]] = {}
        for piece, option in zip(self.problem.pieces, self.options, strict=True):
            members = mappings.setdefault(piece.suffix, [])
            if (member := self.problem.members[option.member]) not in members:
                members.append(member)
        return mappings


Candidate = tuple[Tree, Layout]  # the tree is the layout's anchor


class Listing(NamedTuple):
    candidates: list[Candidate]
    cut_short: bool  # by one of our own bounds, and not by the query's limit


def list_candidates(trees: Trees, query: CandidateQuery, rng: np.random.Generator) -> Listing:
    """The trees come in random order, so that a limit does not always hide the same ones."""
    up = int(np.count_nonzero(trees.kinds))
    most = max(up, min(MOST_CANDIDATES, MOST_GROUPS_IN_ALL // len(query.groups)))
    search = _Search(trees, query)
    wanted = query.limit if query.limit and query.limit <= most else most + 1
    at_once = min(max(wanted, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
    found = list(itertools.islice(search.candidates(rng, at_once), wanted))
    return Listing(found[:most], len(found) > most or search.budget.exhausted)


class _Alike:
    """The trees that have the same layouts, in the same order."""

    __slots__ = ("first", "later", "trees")

    def __init__(self, layouts: Iterator[tuple[Layout, bool]]) -> None:
        # With each layout: whether it has only sharing providers, so that it is listed once.
        self.first, self.later = next(layouts, None), layouts
        self.trees: list[Tree] = []


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Solver:
    problem: Problem
    enumeration: Enumeration


_Key = tuple[Any, ...]  # a solver, a turn, and then the room. Trees with one key are alike.


class _Search:
    def __init__(self, trees: Trees, query: CandidateQuery) -> None:
        self._trees, self._query = trees, query
        self.budget = Budget()
        self._in_tree: dict[str, Tree] = {}
        self._sharing = collections.defaultdict[str, list[Member]](list)  # by aggregate
        for tree in trees.sharing.values():
            for provider in tree.form.structure.sharing:
                for aggregate in tree.form.aggregates[provider]:
                    self._sharing[aggregate].append(Member(tree, provider))
        asked = (each.aggregates.names for each in query.groups.values())
        self._aggregates = frozenset(self._sharing).union(*asked)  # no others matter
        self._solvers: dict[object, _Solver | None] = {}
        self._listed: set[frozenset[object]] = set()

    def candidates(self, rng: np.random.Generator, at_once: int) -> Iterator[Candidate]:
        rows, first_turn = rng.permutation(self._anchors()), int(rng.integers(2**16))
        keyed = itertools.chain.from_iterable(
            self._with_keys(rows[at : at + at_once], first_turn + at)
            for at in range(0, len(rows), at_once)
        )
        known, active = dict[_Key, _Alike](), list[_Alike]()
        for tree, key in keyed:
            if (alike := known.get(key)) is None:
                alike = known[key] = _Alike(self._layouts(key[0], tree, key[1], key[2:]))
                if alike.first:
                    active.append(alike)
            if alike.first:
                layout, once = alike.first
                if not (once and alike.trees):
                    yield tree, layout
                alike.trees.append(tree)
        while active:
            unfinished = []
            for alike in active:
                if following := next(alike.later, None):
                    layout, once = following
                    yield from ((tree, layout) for tree in alike.trees[: 1 if once else None])
                    unfinished.append(alike)
            active = unfinished

    def _anchors(self) -> Column:
        """Their rows."""
        kinds = self._trees.kinds
        for suffix, group in self._query.groups.items():
            if group.in_tree:
                tree = self._trees.with_provider(group.in_tree)
                if tree is None or not kinds[tree.row]:
                    return np.zeros(0, np.intp)
                self._in_tree[suffix] = tree
        # A tree that shares nothing serves only the layouts that it anchors.
        alone = [each.row for each in self._in_tree.values() if not each.form.structure.sharing]
        return np.array(alone[:1]) if alone else np.flatnonzero(kinds)

    def _with_keys(self, rows: Column, first_turn: int) -> Iterator[tuple[Tree, _Key]]:
        """Those of the trees that have a solver, in the same order.

        This works on columns, since following each tree's objects would mostly wait for memory.
        """
        trees: list[Tree] = self._trees.column[rows].tolist()
        by_kind = collections.defaultdict[int, list[int]](list)
        by_solver = collections.defaultdict[_Solver, list[int]](list)
        for at, kind in enumerate(self._trees.kinds[rows].tolist()):
            by_kind[kind].append(at)
        for places in by_kind.values():
            if solver := self._solver(trees[places[0]]):
                by_solver[solver] += places
        keys: list[_Key] = [()] * len(trees)
        for solver, places in by_solver.items():
            among = np.array(places)
            # Like trees begin with different layouts, since a limit may leave room for only one.
            turns = (first_turn + among) % solver.problem.widest
            rooms = solver.problem.rooms(self._trees.snapshot, rows[among])
            own = zip(itertools.repeat(solver), turns.tolist(), *rooms.tolist())
            for at, key in zip(places, own, strict=True):
                keys[at] = key
        return itertools.compress(zip(trees, keys, strict=True), keys)

    def _solver(self, tree: Tree) -> _Solver | None:
        structure = tree.form.structure
        aggregates = [each & self._aggregates for each in tree.form.aggregates]
        key = tree if structure.sharing else (structure, *aggregates)
        if key not in self._solvers:
            near = (m for each in aggregates for name in each for m in self._sharing.get(name, ()))
            sharing = [member for member in dict.fromkeys(near) if member.tree is not tree]
            problem = Problem(self._query, tree, sharing, self._in_tree)
            solver = _Solver(problem, Enumeration(problem)) if problem.possible else None
            self._solvers[key] = solver
        return self._solvers[key]

    def _layouts(
        self, solver: _Solver, anchor: Tree, turn: int, room: tuple[int, ...]
    ) -> Iterator[tuple[Layout, bool]]:
        problem, own_sharing, repeats = solver.problem, anchor.form.structure.sharing, 0
        for options in solver.enumeration.run(room, turn, self.budget):
            members = [problem.members[each.member] for each in options]
            if once := all(each.tree or each.provider in own_sharing for each in members):
                # Sharing providers alone can be reached from many anchors.
                identity: frozenset[object] = frozenset(
                    (piece.suffix, *piece.resources, member.tree or anchor, member.provider)
                    for piece, member in zip(problem.pieces, members, strict=True)
                )
                if identity in self._listed:
                    repeats += 1
                    if repeats > OWN_DEAD_ENDS and not self.budget.spend():
                        return
                    continue
                self._listed.add(identity)
            yield Layout(problem, options), once

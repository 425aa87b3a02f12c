"""Finds the layouts of one problem, one at a time, by backtracking."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from reserver.scheduler.layouts.problem import Option, Problem
from reserver.scheduler.layouts.query import UNSUFFIXED

# A search may meet this many dead ends on the way to each layout. Any more count against its
# query's budget, so that hard hosts can neither hold a call for long nor shut out the easy ones.
OWN_DEAD_ENDS = 100
SHARED_DEAD_ENDS = 100_000


@dataclasses.dataclass
class Budget:
    dead_ends: int = SHARED_DEAD_ENDS

    @property
    def exhausted(self) -> bool:
        return self.dead_ends < 0

    def spend(self) -> bool:
        self.dead_ends -= 1
        return not self.exhausted


class _State(NamedTuple):
    """What the choices so far leave for the later ones. A set of members is a bit set."""

    room: tuple[int, ...]
    closed: int  # the members that isolation, or the rule of one provider for a tree, rules out
    covered: int
    # Two sets for each `same_subtree`: the members at or above all its chosen ones, and the chosen.
    subtrees: tuple[int, ...]


class Enumeration:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        query, pieces = problem.query, problem.pieces
        unsuffixed = query.groups.get(UNSUFFIXED)
        self._to_cover = (1 << len(unsuffixed.traits.required)) - 1 if unsuffixed else 0
        # For each piece, what the later ones could still add: traits, and members to each subtree.
        self._later_covers = _later([_union(o.covers for o in each.options) for each in pieces])
        members = [_union(1 << o.member for o in each.options) for each in pieces]
        self._later_members = [
            _later([m * (each.suffix in suffixes) for each, m in zip(pieces, members, strict=True)])
            for suffixes in query.same_subtree
        ]

    def run(self, room: tuple[int, ...], turn: int, budget: Budget) -> Iterator[tuple[Option, ...]]:
        """Yield an option for each piece, in every way. `turn` says which option is tried first."""
        if not self._problem.has_enough(room):
            return
        start = _State(room, 0, 0, (-1, 0) * len(self._later_members))
        last, chosen = len(self._problem.pieces) - 1, list[Option]()
        dead: set[object] = set()
        found = dead_ends = 0
        stack = [(start, self._steps(0, start, turn), found)]
        while stack:
            depth, (state, steps, found_before) = len(stack) - 1, stack[-1]
            if (step := next(steps, None)) is None:
                stack.pop()
                if found > found_before or not stack:
                    continue
                dead.add(self._essence(depth, state))
            else:
                chosen[depth:], after = step[:1], step[1]
                if depth == last:
                    found, dead_ends = found + 1, 0
                    yield tuple(chosen)
                    continue
                if not dead or self._essence(depth + 1, after) not in dead:
                    stack.append((after, self._steps(depth + 1, after, turn), found))
                    continue
            dead_ends += 1
            if dead_ends > OWN_DEAD_ENDS and not budget.spend():
                return

    def _steps(self, depth: int, state: _State, turn: int) -> Iterator[tuple[Option, _State]]:
        problem = self._problem
        suffix, _, options = problem.pieces[depth]
        first = turn % len(options)
        for option in options[first:] + options[:first]:
            member, takes, covers = option
            covered, closed = state.covered | covers, state.closed
            if closed >> member & 1 or covered | self._later_covers[depth] != self._to_cover:
                continue
            room = list(state.room)
            for position, amount in takes:
                room[position] -= amount
            if min(room) < 0 or (subtrees := self._subtrees(depth, member, state)) is None:
                continue
            # The unsuffixed group, which isolation does not bind, has been served by now.
            if suffix and problem.query.isolate:
                closed |= 1 << member
            if not problem.query.nested:
                closed |= self._others_in_tree[member]
            yield option, _State(tuple(room), closed, covered, subtrees)

    def _subtrees(self, depth: int, member: int, state: _State) -> tuple[int, ...] | None:
        """In each `same_subtree`, one of the chosen members must be at or above all the others."""
        problem, subtrees = self._problem, list(state.subtrees)
        for at, suffixes in enumerate(problem.query.same_subtree):
            if problem.pieces[depth].suffix in suffixes:
                above = subtrees[2 * at] & problem.ancestors[member]
                tops = (subtrees[2 * at + 1] | 1 << member) & above
                later = self._later_members[at][depth]
                if not tops and not above & later:
                    return None
                subtrees[2 * at : 2 * at + 2] = (above, tops) if later else (0, 0)
        return tuple(subtrees)

    @functools.cached_property
    def _others_in_tree(self) -> list[int]:
        members = self._problem.members
        return [
            sum(1 << at for at, o in enumerate(members) if o.tree is each.tree and o is not each)
            for each in members
        ]

    def _essence(self, depth: int, state: _State) -> object:
        """A value that is equal for states which differ only in which of some twins was used."""
        twins = self._problem.twins
        members = [[twin, *(s >> at & 1 for s in state.subtrees)] for at, twin in enumerate(twins)]
        for member, amount in zip(self._problem.owners, state.room, strict=True):
            members[member].append(amount)
        still_open = (each for at, each in enumerate(members) if not state.closed >> at & 1)
        # A closed member serves nothing more, but may yet be the top of a subtree.
        closed = (
            each[: 1 + len(state.subtrees)]
            for at, each in enumerate(members)
            if state.closed >> at & 1
        )
        return depth, state.covered, *sorted(map(tuple, still_open)), 0, *sorted(map(tuple, closed))


def _union(sets: Iterator[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _later(sets: list[int]) -> list[int]:
    """For each set, the union of those after it."""
    unions = [0] * len(sets)
    for at in range(len(sets) - 1, 0, -1):
        unions[at - 1] = unions[at] | sets[at]
    return unions

"""A Ganeti cluster as the planner's `Fleet`. The scheduler ranks, and Ganeti's rules narrow."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import product
from typing import cast

from reserver.ganeti.capacity import Capacity
from reserver.ganeti.cluster import Limit, Nodes
from reserver.ganeti.moves import Move, with_primary, with_secondary
from reserver.ganeti.ranking import Ranking
from reserver.ganeti.rules import Route, Rules
from reserver.scheduler.planning.problem import Amounts, Job, Option, Step

# The search weighs every pair of DRBD nodes up to this many nodes, and else only the best pairs.
_MOST_NODES_FOR_PAIRS = 16
_BEST_SECONDARIES = 4
_MOST_NAMES_SHOWN = 3


class Fleet:
    def __init__(self, rules: Rules, moves: Sequence[Move]) -> None:
        self.is_exact = True
        self._rules, self._cluster = rules, rules.cluster
        self._capacity = Capacity(self._cluster)
        self._made: list[tuple[Move, Nodes]] = []
        self._tier_of = {
            move: {n: at for at, tier in enumerate(move.tiers) for ns in tier.values() for n in ns}
            for move in moves
        }
        usable = set[str]().union(*self._tier_of.values())
        self._ranking = Ranking(self._cluster, filter(usable.__contains__, self._cluster.nodes))
        # The nodes that may become the primary of another node's secondary.
        self._peers = {n for move in moves if len(move.start) == 2 for n in move.start}
        for move in filter(_needs_pair, moves):
            if len(self._tier_of[move]) <= _MOST_NODES_FOR_PAIRS:
                self._peers.update(self._tier_of[move])

    def place(self, moves: Job, planned: Sequence[Option] = ()) -> Sequence[Option] | None:
        """A move frees its old room at once. The planner works out which jobs must wait for it."""
        (move,) = moves
        for route in [planned[0].value] if planned else self._ranked_routes(move):
            if self._rules.obstacle(move.instance, route) or self._stranded(move, route[-1]):
                continue
            option = self._option(move, route)
            self._cluster.move(move.name, move.instance, move.start, route[-1])
            self._made.append((move, route[-1]))
            return [option]
        return None

    def finish(self, step: Step) -> None:
        """`place` has freed the room already."""

    def mark(self) -> int:
        return len(self._made)

    def undo(self, mark: int) -> None:
        while len(self._made) > mark:
            move, nodes = self._made.pop()
            self._cluster.move(move.name, move.instance, nodes, move.start)

    def room(self, limit: Hashable) -> int:
        return self._cluster.room(cast(Limit, limit))

    def source(self, move: Move) -> str | None:
        return move.start[0] if move.start else None

    def frees(self, move: Move) -> Amounts:
        if not (move.needs_primary or move.needs_secondary):
            return self._option(move, move.beginnings[0]).frees
        # No move may choose a node that another leaves, so only what a first migration
        # borrows on the secondary is of use to others.
        first = move.beginnings[0]
        return cast(Amounts, self._rules.demand(move.instance, first, peers=self._peers).takes)

    def hosts(self, move: Move) -> list[str]:
        if not (move.needs_primary or move.needs_secondary):
            return [move.beginnings[0][-1][0]]
        extend = with_primary if move.needs_primary else with_secondary
        found = [
            host
            for host in self._ranked(move, self._tier_of[move], strict=False)
            if any(self._fits(move, extend(each, host)) for each in move.beginnings)
        ]
        return self._best(move, found, _MOST_NODES_FOR_PAIRS)

    def options(self, move: Move, host: str, freed: Amounts) -> Iterator[Option]:
        for at, route in self._routes_to(move, host):
            option = self._option(move, route)
            fits = (n <= self.room(each) + freed.get(each, 0) for each, n in option.takes.items())
            if all(fits) and not self._rules.forbidden(move.instance, route):
                waived = self._rules.may_waive(move.start) and not self._fits(move, route, True)
                yield option._replace(cost=8 * self._tier_of[move].get(host, 0) + 2 * waived + at)

    def reason(self, move: Move) -> str:
        """Why a move that `place` has just refused cannot be made."""
        rules, instance, first = self._rules, move.instance, move.beginnings[-1]
        if blocked := self._blocking_node(move):
            return (
                f"the instances of {blocked} could not all restart elsewhere even now, which blocks"
                " every allocation unless --no-capacity-checks is given"
            )
        if obstacle := rules.obstacle(instance, first):
            return f"it cannot migrate to its secondary {obstacle.node}: {obstacle.reason}"
        if not move.needs_primary:
            found = self._objections(move, first, with_secondary, self._tier_of[move])
            return f"no node can be its secondary: {_summary({**found, **move.ruled_out})}"
        found = self._objections(move, first, with_primary, self._tier_of[move])
        if (primary := next((n for n in self._tier_of[move] if n not in found), None)) is None:
            return f"no node can be its primary: {_summary({**found, **move.ruled_out})}"
        others = [each for each in self._beside(move, primary) if each != primary]
        found = self._objections(move, with_primary(first, primary), with_secondary, others)
        return f"no primary has a secondary, and beside {primary}: {_summary(found)}"

    def _objections(
        self, move: Move, route: Route, extend: Callable[[Route, str], Route], nodes: Iterable[str]
    ) -> dict[str, str]:
        found = {}
        for node in nodes:
            whole = extend(route, node)
            end = whole[-1][:1] if extend is with_primary else whole[-1]
            if obstacle := self._rules.obstacle(move.instance, whole):
                where = "" if obstacle.node == node else f" on {obstacle.node}"
                found[node] = obstacle.reason + where
            elif self._stranded(move, end):
                found[node] = "it would break shared-storage N+1"
        return found

    def _ranked_routes(self, move: Move) -> Iterator[Route]:
        """Waived soft rules are still kept if possible, and so is the way to the secondary."""
        if self._blocking_node(move):
            return
        strictness = (True, False) if self._rules.may_waive(move.start) else (True,)
        tags, nodes = self._cluster.tags, self._cluster.nodes
        for tier, first, strict in product(move.tiers or [{}], move.beginnings, strictness):
            if not self._fits(move, first):
                continue
            among, one_way = [node for each in tier.values() for node in each], []
            for route in self._completed(move, first, among, strict):
                if tags.may_migrate(nodes[route[-1][0]], nodes[route[-1][-1]]):
                    yield route
                else:
                    one_way.append(route)
            yield from one_way

    def _completed(
        self, move: Move, first: Route, among: list[str], strict: bool
    ) -> Iterator[Route]:
        if not (move.needs_primary or move.needs_secondary):
            yield first
            return
        for node in self._ranked(move, among, strict):
            route = (with_primary if move.needs_primary else with_secondary)(first, node)
            if not self._fits(move, route, strict, since=len(first) - 1):
                continue
            if not _needs_pair(move):
                yield route
            elif not self._stranded(move, (node,)):
                for secondary in self._secondaries(move, node, strict):
                    whole = with_secondary(route, secondary)
                    if self._fits(move, whole, strict, since=len(first) - 1):
                        yield whole

    def _routes_to(self, move: Move, host: str) -> Iterator[tuple[int, Route]]:
        """Each comes with the position of its beginning."""
        for at, first in enumerate(move.beginnings):
            if not (move.needs_primary or move.needs_secondary):
                if host == first[-1][0]:
                    yield at, first
            elif host not in self._tier_of[move]:
                return
            elif _needs_pair(move):
                ranked = self._secondaries(move, host, strict=False)
                for secondary in self._best(move, ranked, _BEST_SECONDARIES):
                    yield at, with_secondary(with_primary(first, host), secondary)
            else:
                yield at, (with_primary if move.needs_primary else with_secondary)(first, host)

    def _best(self, move: Move, ranked: list[str], count: int) -> list[str]:
        if not _needs_pair(move) or len(self._tier_of[move]) <= _MOST_NODES_FOR_PAIRS:
            return ranked
        self.is_exact &= len(ranked) <= count
        return ranked[:count]

    def _ranked(self, move: Move, among: Iterable[str], strict: bool) -> list[str]:
        if move.needs_primary:
            return self._ranking.primaries(move, list(among), strict)
        return self._ranking.secondaries(move, move.start[0], list(among), strict)

    def _secondaries(self, move: Move, primary: str, strict: bool) -> list[str]:
        return self._ranking.secondaries(move, primary, self._beside(move, primary), strict)

    def _beside(self, move: Move, node: str) -> Sequence[str]:
        return move.tiers[self._tier_of[move][node]][self._cluster.nodes[node].group]

    def _fits(self, move: Move, route: Route, strict: bool = False, since: int = 0) -> bool:
        """`since` leaves out the first steps, to which there is no alternative."""
        return not self._rules.obstacle(move.instance, route[since:], strict)

    def _option(self, move: Move, route: Route) -> Option:
        takes, frees = self._rules.demand(move.instance, route, peers=self._peers)
        if move.capacity is not None and self._rules.may_waive(move.start):
            # The search cannot see shared-storage N+1, of which DRBD N+1 is nearly a part.
            strict = self._rules.demand(move.instance, (move.start, route[-1]), True, self._peers)
            if needed := {k: n for k, n in strict.takes.items() if k[0] == "failover"}:
                takes, self.is_exact = takes | needed, False
        host = route[-1][move.needs_secondary and not move.needs_primary]
        return Option(host, cast(Amounts, takes), cast(Amounts, frees), route)

    def _blocking_node(self, move: Move) -> str | None:
        """A new instance cannot mend shared-storage N+1 where that fails already."""
        if move.start or not move.capacity or not move.tiers:
            return None
        return self._capacity.failing_node(move.capacity)

    def _stranded(self, move: Move, nodes: Nodes) -> str | None:
        """A node that would fail shared-storage N+1 with the instance on these nodes."""
        if move.capacity is None:
            return None
        self._cluster.move(move.name, move.instance, move.start, nodes)
        own = self._cluster.nodes[nodes[0]].group
        failing = self._capacity.failing_node(dict.fromkeys([own, *move.capacity]))
        self._cluster.move(move.name, move.instance, nodes, move.start)
        return failing


def _needs_pair(move: Move) -> bool:
    return move.needs_primary and move.needs_secondary


def _summary(reasons: dict[str, str]) -> str:
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    parts = []
    for reason, names in by_reason.items():
        more = len(names) - _MOST_NAMES_SHOWN
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
        parts.append(f"{shown} ({reason})")
    return "; ".join(parts) or "there is none to choose from"

"""Works on one query: chooses hosts, solves their trees, and charges them until taken back."""

from collections.abc import Hashable

import numpy as np

from reserver.model.query import Placement, PlacementQuery
from reserver.scheduler.ranking.scores import OUT, Ranking, Scores
from reserver.scheduler.search.constraints import Constraint, Members, exclusions, pool_room, scope
from reserver.scheduler.search.provider_order import ProviderOrder
from reserver.scheduler.search.solver import Search, SearchLimit
from reserver.scheduler.search.tree_problem import TreeProblem, cached_problem
from reserver.scheduler.state.snapshot import Column

# Limits on backtracking, in the solver's units of work, for one search and for a whole query.
# Once the query's limit is spent, each further host still gets a short search.
WORK_PER_SEARCH = 200_000
WORK_PER_QUERY = 1_000_000
WORK_WHEN_SPENT = 200


class Attempt:
    def __init__(self, ranking: Ranking, query: PlacementQuery) -> None:
        self.ranking = ranking
        self._whole = ranking.shape  # the shape in which nothing spans
        self.snapshot = snapshot = ranking.snapshot
        self.query = query
        self.placed: list[Placement] = []
        self.scope = scope(snapshot, query)
        self.members = Members(snapshot, query) if query.request.group else None
        # The rows on which a search reached its work limit.
        self.undecided: set[int] = set()
        self._exclusions = exclusions(snapshot, query)
        avoid = dict.fromkeys(query.avoid, 1)
        self._avoided = snapshot.by_domain("host", avoid) > 0 if avoid else None
        self._work = 0
        # Hosts in the same state fail in the same way. True means the work limit was reached.
        self._failures: dict[Hashable, bool] = {}

    def let_span(self, ranking: Ranking) -> None:
        """From now on, let CPUs and memory span NUMA nodes on a host where they must."""
        self.ranking = ranking
        self.undecided.clear()

    def constraints(self) -> list[Constraint]:
        """The constraints other than the scope, given what has been placed so far."""
        return self._exclusions + (self.members.constraints() if self.members else [])

    def pool_room(self) -> list[Constraint]:
        """The rankings do not follow what is free in the pools, so these constraints do."""
        return pool_room(self.snapshot, self._whole.size) if self.snapshot.pools else []

    def fill(self, within: Column | None = None) -> None:
        """Place as many as fit, up to the count, on all hosts or on those in a mask."""
        while len(self.placed) < self.query.count:
            if not self._place_one(within):
                self._repack()
                return

    def keep(self, placements: list[Placement]) -> None:
        self.placed += placements
        self._charge(placements, 1)

    def take_back(self) -> list[Placement]:
        placements, self.placed = self.placed, []
        self._charge(placements, -1)
        return placements

    def scores(self, within: Column | None = None) -> Scores:
        """The shape's scores, under this query's constraints and preferences."""
        self.ranking.refresh()
        masks = [each.passes for each in self.scope + self.constraints() + self.pool_room()]
        if within is not None:
            masks.append(within)
        preference = self.members.preference() if self.members else None
        if not masks and preference is None and self._avoided is None:
            return self.ranking.scores
        values = self.ranking.scores.values
        if preference is not None or self._avoided is not None:
            masks.append(values > OUT)
        if self._avoided is not None:
            values = np.where(self._avoided & (values > 0), values - 4, values)
        if preference is not None:
            # Not being avoided outranks the preference, which outranks the score.
            values = values + 4.0 * (preference + (values > 0) * (preference.max() + 1))
        return Scores(np.where(np.logical_and.reduce(masks), values, OUT))

    def solve(self, row: int, instances: int) -> list[Placement] | None:
        """Find room for this many more instances on one host, without charging them."""
        topology, shape = self.snapshot.topology_of(row), self.ranking.shape
        problem = cached_problem(self._whole.on(topology), topology)
        found = self._search(problem, row, instances)
        if not found and shape.spans and (spanning := cached_problem(shape, topology)).divided:
            found = self._search(problem := spanning, row, instances)
        if not found and self._failures[problem, instances, *self.snapshot.free(row)]:
            self.undecided.add(row)
        return found

    def _search(self, problem: TreeProblem, row: int, instances: int) -> list[Placement] | None:
        free = self.snapshot.free(row)
        state = (problem, instances, *free)
        if state not in self._failures:
            work_limit = max(WORK_WHEN_SPENT, min(WORK_PER_SEARCH, WORK_PER_QUERY - self._work))
            multipliers = self.ranking.strategy.multipliers
            fragments = self.ranking.fragments
            losses = fragments.by_slot(row) if fragments and instances == 1 else {}
            order = ProviderOrder(problem, self.snapshot.capacities(row), multipliers, losses)
            search = Search(problem, free, instances, order, work_limit)
            try:
                if placements := search.run(self.snapshot.hosts[row].name):
                    return placements
                self._failures[state] = False
            except SearchLimit:
                self._failures[state] = True
            finally:
                self._work += search.work
        return None

    def _place_one(self, within: Column | None) -> bool:
        scores = self.scores(within)
        while (row := scores.best()) is not None:
            if placements := self.solve(row, 1):
                self.keep(placements)
                return True
            if row not in self.undecided:
                self.ranking.reject(row)
            elif scores is self.ranking.scores:
                # Nothing was proved, so the next query must see this host again.
                scores = Scores(scores.values.copy())
            if scores is not self.ranking.scores:
                scores.values[row] = OUT
        return False

    def _repack(self) -> None:
        """Instances placed one by one may block each other, so solve each host's together.

        Hosts are independent but for their pools, of which every instance takes the same. So
        placing the most on each host places the most overall.
        """
        by_host: dict[str, list[Placement]] = {}
        for placement in self.placed:
            by_host.setdefault(placement.host, []).append(placement)
        missing = self.query.count - len(self.placed)
        for name, placements in by_host.items():
            row = self.snapshot.rows[name]
            if all(node.is_pool for node in self.snapshot.topology_of(row).nodes[1:]):
                continue
            while missing and not (self.members and self.members.is_full(row)):
                self._charge(placements, -1)
                better = self.solve(row, len(placements) + 1)
                by_host[name] = placements = better or placements
                self._charge(placements, 1)
                if not better:
                    break
                missing -= 1
        self.placed = [each for placements in by_host.values() for each in placements]

    def _charge(self, placements: list[Placement], sign: int) -> None:
        for placement in placements:
            self.snapshot.charge(placement.host, placement.allocations, sign)
            if self.members:
                self.members.add(placement.host, sign)

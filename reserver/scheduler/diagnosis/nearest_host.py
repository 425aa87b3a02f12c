"""Finds the host that came nearest to holding an instance, and what would fit there."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from reserver.model.specs.request import Request
from reserver.scheduler.diagnosis.distance import FAR, Distances
from reserver.scheduler.diagnosis.host_reason import host_reason, unknown_names
from reserver.scheduler.diagnosis.smaller_request import Shrinker, SmallerRequest
from reserver.scheduler.ranking.scores import Ranking
from reserver.scheduler.search.attempt import Attempt
from reserver.scheduler.search.constraints import Constraint, present
from reserver.scheduler.search.provider_order import ProviderOrder
from reserver.scheduler.search.solver import Search, SearchLimit
from reserver.scheduler.search.tree_problem import TreeProblem
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import STATUSES, Column

# Limits on examining one host: the number of solves, and the solver's units of work in each.
SOLVES_PER_HOST = 150
WORK_PER_SOLVE = 2000
# A large solve counts as an extra one for every so many pairs of a need and a provider.
_PAIRS_PER_SOLVE = 1000
# For each host to be examined, this many may be skipped for being in a state already seen.
_REPEATS_SKIPPED = 8
_STATES_CACHED = 128
_ROUNDING = 1e-4


class Diagnosis(NamedTuple):
    nearest: str | None = None  # the host that came nearest
    reason: str | None = None  # why the request does not fit there
    smaller: SmallerRequest | None = None  # may derive from another request of the same shape
    unknown: str | None = None  # the classes and traits that no host has at all
    ruled_out: tuple[str, str] | None = None  # a host that has room, and what rules it out


class NearestHostFinder:
    """Serves one shape, and caches its findings because rejections can come by the thousand."""

    def __init__(self, attempt: Attempt) -> None:
        self._snapshot, self._strategy = attempt.snapshot, attempt.ranking.strategy
        spans = attempt.ranking.shape.spans
        self._distances = Distances(attempt.snapshot, attempt.query.request, spans)
        self._shape = self._distances.shape
        self._by_state: dict[Hashable, Diagnosis] = {}
        self._unknown: str | None = None
        self._topologies_seen = 0

    def diagnose(self, constraints: list[Constraint], hosts: int) -> Diagnosis:
        """Examine at most `hosts` hosts, nearest first."""
        snapshot, distances = self._snapshot, self._distances.values()
        if self._topologies_seen != len(snapshot.topologies):
            self._topologies_seen = len(snapshot.topologies)
            self._unknown = unknown_names(self._shape.request, snapshot.topologies)
        if self._unknown:
            return Diagnosis(unknown=self._unknown)
        allowed = snapshot.status[: len(distances)] == STATUSES.index("up")
        for each in constraints:
            allowed &= each.passes
        nearest, best, best_share = None, Diagnosis(), 0.0
        for row, found in self._nearest(np.where(allowed, distances, np.inf), hosts):
            share = found.smaller.share if found.smaller else 0.0
            if found.reason and (not nearest or share > best_share):
                nearest, best, best_share = snapshot.hosts[row].name, found, share
            # No host that is further away can do better.
            if distances.item(row) >= (-math.log(best_share) - _ROUNDING if best_share else FAR):
                break
        ruled_out = self._ruled_out((distances <= 0) & ~allowed, constraints, hosts)
        return best._replace(nearest=nearest, ruled_out=ruled_out)

    def _ruled_out(
        self, roomy: Column, constraints: list[Constraint], hosts: int
    ) -> tuple[str, str] | None:
        snapshot = self._snapshot
        for each in constraints:
            if each.names_host:  # whoever asks for one host has no use for another
                roomy = roomy & each.passes
        if not roomy.any():
            return None
        # Prefer the host with the fewest things against it. A status counts less than a constraint.
        down = snapshot.status[: len(roomy)] != STATUSES.index("up")
        against = down + sum(1.5 * ~each.passes for each in constraints)
        ranks = np.where(roomy & present(snapshot), against, np.inf)
        for row, found in self._nearest(ranks, hosts):
            if found.reason is None:
                reasons = [STATUSES[snapshot.status[row]]] if down[row] else []
                reasons += [each.reason for each in constraints if not each.passes[row]]
                if any(each.startswith("excluded") for each in reasons):
                    continue  # the caller ruled it out, so suggesting it would not help
                return snapshot.hosts[row].name, " and ".join(reasons)
        return None

    def _nearest(self, ranks: Column, hosts: int) -> Iterator[tuple[int, Diagnosis]]:
        """Yield one row for each distinct state, lowest rank first. This overwrites `ranks`."""
        snapshot, seen = self._snapshot, set[Hashable]()
        for _ in range(hosts * _REPEATS_SKIPPED):
            row = int(ranks.argmin())
            if len(seen) == hosts or ranks.item(row) == np.inf:
                return
            ranks[row] = np.inf
            state = (snapshot.topology.item(row), *snapshot.free(row))
            if self._strategy.filters:
                # A plug-in can tell any two hosts apart, and sees their load.
                state = (-1, row, snapshot.version, *state)
            if state not in seen:
                seen.add(state)
                if state not in self._by_state:
                    if len(self._by_state) >= _STATES_CACHED:
                        self._by_state.clear()
                    self._by_state[state] = self._examine(row)
                yield row, self._by_state[state]

    def _examine(self, row: int) -> Diagnosis:
        snapshot, strategy = self._snapshot, self._strategy
        topology, free = snapshot.topology_of(row), snapshot.free(row)
        shape = self._shape.on(topology)
        sizes, pairs = snapshot.capacities(row), len(shape.needs) * len(topology.nodes)
        solves = itertools.count(step=1 + pairs // _PAIRS_PER_SOLVE)

        def solved(request: Request) -> bool:
            if next(solves) >= SOLVES_PER_HOST:
                return False
            problem = TreeProblem(RequestShape(request, spans=shape.spans), topology)
            order = ProviderOrder(problem, sizes, strategy.multipliers)
            search = Search(problem, list(free), 1, order, WORK_PER_SOLVE)
            try:
                return problem.shape.has_traits(topology) and search.run("") is not None
            except SearchLimit:
                return False

        def filter_reason(request: Request) -> str | None:
            for plugin in strategy.filters:
                if not plugin.passes(snapshot, RequestShape(request), np.array([row])).item():
                    return f"the filter {plugin.name!r} rules it out"
            return None

        roomy = self._distances.values().item(row) <= 0 and solved(shape.request)
        why = filter_reason(shape.request) if roomy else host_reason(shape, topology, free, solved)
        if why is None:
            return Diagnosis()
        shrinker = Shrinker(shape, topology, free, lambda x: solved(x) and not filter_reason(x))
        return Diagnosis(reason=why, smaller=shrinker.run())


# A finder lasts as long as the scheduler keeps its shape's ranking.
_FINDERS: WeakKeyDictionary[Ranking, NearestHostFinder] = WeakKeyDictionary()


def diagnose(attempt: Attempt, hosts: int) -> Diagnosis:
    """Diagnose the instance that did not fit. Those that did must still be charged."""
    if (finder := _FINDERS.get(attempt.ranking)) is None:
        finder = _FINDERS[attempt.ranking] = NearestHostFinder(attempt)
    return finder.diagnose(attempt.scope + attempt.constraints(), hosts)

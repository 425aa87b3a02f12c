"""Finds the host that came nearest to holding an instance, and what would fit there."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from reserver.model.specs.request import Request
from reserver.scheduler.candidates import Candidates
from reserver.scheduler.diagnosis.distance import NOTHING, Nearness
from reserver.scheduler.diagnosis.host_reason import obstacle, unknown_names
from reserver.scheduler.diagnosis.smaller_request import Shrinker, Smaller
from reserver.scheduler.ranking.scores import Ranking
from reserver.scheduler.ranking.strategy import Strategy
from reserver.scheduler.search.attempt import Attempt
from reserver.scheduler.search.constraints import Constraint, present
from reserver.scheduler.search.provider_order import Preference
from reserver.scheduler.search.solver import Search, SearchLimit
from reserver.scheduler.search.tree_problem import Plan
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import STATUSES, Column, Snapshot

# Bounds on the study of one host: solves, and the solver's units of work in each.
SOLVES_PER_HOST = 150
WORK_PER_SOLVE = 2000
# A solve counts once more for each so many pairs of a need and a provider.
_PAIRS_PER_SOLVE = 1000
# For each host that may be studied, this many in a state already seen may be passed over.
_TWINS = 8
_STUDIES_KEPT = 128
_ROUNDING = 1e-4


class Study(NamedTuple):
    """What is true of every host with one layout and the same amounts free."""

    obstacle: str | None  # None if the request fits
    smaller: Smaller | None


class Advice(NamedTuple):
    nearest: str | None = None
    obstacle: str | None = None
    smaller: Smaller | None = None  # only its shape is this request's
    unknown: str | None = None  # what no host has at all
    barred: tuple[str, str] | None = None  # a host that has room, and what rules it out


class Adviser:
    """For one shape. It keeps what it learns, since refusals come by the thousand."""

    def __init__(self, snapshot: Snapshot, request: Request, strategy: Strategy) -> None:
        self._snapshot, self._request, self._strategy = snapshot, request, strategy
        self._nearness = Nearness(snapshot, request)
        self._studies: dict[Hashable, Study] = {}
        self._unknown: tuple[int, str | None] = (0, None)

    def advise(self, constraints: list[Constraint], hosts: int) -> Advice:
        """Look closely at no more than so many hosts."""
        snapshot, near = self._snapshot, self._nearness.values()
        if self._unknown[0] != len(snapshot.layouts):
            self._unknown = len(snapshot.layouts), unknown_names(self._request, snapshot.layouts)
        if self._unknown[1]:
            return Advice(unknown=self._unknown[1])
        allowed = snapshot.status[: len(near)] == STATUSES.index("up")
        for each in constraints:
            allowed &= each.passes
        best, share = Advice(), 0.0
        for row, study in self._nearest(np.where(allowed, near, -np.inf), hosts):
            if study.obstacle and (not best.nearest or _share(study) > share):
                best = Advice(snapshot.hosts[row].name, study.obstacle, study.smaller)
                share = _share(study)
            # No host further down can do better.
            if near.item(row) <= (math.log(share) + _ROUNDING if share else NOTHING):
                break
        return best._replace(barred=self._barred((near >= 0) & ~allowed, constraints, hosts))

    def _barred(
        self, roomy: Column, constraints: list[Constraint], hosts: int
    ) -> tuple[str, str] | None:
        snapshot = self._snapshot
        if not roomy.any():
            return None
        # Best is a host that only one thing rules out, and that thing its status.
        down = snapshot.status[: len(roomy)] != STATUSES.index("up")
        against = down + sum(1.5 * ~each.passes for each in constraints)
        ranks = np.where(roomy & present(snapshot), -1.0 * against, -np.inf)
        for row, study in self._nearest(ranks, hosts):
            if study.obstacle is None:
                reasons = [STATUSES[snapshot.status[row]]] if down[row] else []
                reasons += [each.reason for each in constraints if not each.passes[row]]
                if any(each.startswith("excluded") for each in reasons):
                    continue  # the asker ruled it out, so it is no advice
                return snapshot.hosts[row].name, " and ".join(reasons)
        return None

    def _nearest(self, ranks: Column, hosts: int) -> Iterator[tuple[int, Study]]:
        """Rows from the highest rank down, one for each state. Uses up `ranks`."""
        snapshot, seen = self._snapshot, set[Hashable]()
        for _ in range(hosts * _TWINS):
            row = int(ranks.argmax())
            if len(seen) == hosts or ranks.item(row) == -np.inf:
                return
            ranks[row] = -np.inf
            state = (snapshot.layout.item(row), *snapshot.free(row))
            if self._strategy.filters:
                # A plug-in can tell any two hosts apart, and sees their load.
                state = (-1, row, snapshot.version)
            if state not in seen:
                seen.add(state)
                if state not in self._studies:
                    if len(self._studies) >= _STUDIES_KEPT:
                        self._studies.clear()
                    self._studies[state] = self._study(row)
                yield row, self._studies[state]

    def _study(self, row: int) -> Study:
        snapshot, request, strategy = self._snapshot, self._request, self._strategy
        layout, free, sizes = snapshot.layout_of(row), snapshot.free(row), snapshot.capacities(row)
        pairs = len(self._nearness.shape.needs) * len(layout.nodes)
        solves = itertools.count(step=1 + pairs // _PAIRS_PER_SOLVE)

        def solved(request: Request) -> bool:
            if next(solves) >= SOLVES_PER_HOST:
                return False
            plan = Plan(RequestShape(request), layout)
            preference = Preference(plan, sizes, strategy.multipliers)
            search = Search(plan, list(free), 1, preference, WORK_PER_SOLVE)
            try:
                return plan.shape.has_traits(layout) and search.run("") is not None
            except SearchLimit:
                return False

        def veto(request: Request) -> str | None:
            for plugin in strategy.filters:
                if not plugin.passes(
                    Candidates(snapshot, RequestShape(request), np.array([row]))
                ).item():
                    return f"the filter {plugin.name!r} rules it out"
            return None

        case = request, self._nearness.shape, layout, free
        roomy = self._nearness.values().item(row) >= 0 and solved(request)
        found = veto(request) if roomy else obstacle(*case, solved)
        if found is None:
            return Study(None, None)
        return Study(found, Shrinker(*case, lambda less: solved(less) and not veto(less)).run())


def _share(study: Study) -> float:
    return study.smaller.share if study.smaller else 0.0


# An adviser lasts as long as the scheduler keeps its shape's ranking.
_ADVISERS: WeakKeyDictionary[Ranking, Adviser] = WeakKeyDictionary()


def advise(attempt: Attempt, hosts: int) -> Advice:
    """About the instance that did not fit, with those that did still charged."""
    if (adviser := _ADVISERS.get(attempt.ranking)) is None:
        adviser = Adviser(attempt.snapshot, attempt.query.request, attempt.ranking.strategy)
        _ADVISERS[attempt.ranking] = adviser
    return adviser.advise(attempt.scope + attempt.constraints(), hosts)

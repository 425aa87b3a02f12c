"""The scheduler's entry point."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence

from reserver.model.query import Placement, PlacementQuery, Rejection
from reserver.model.specs.request import Request
from reserver.scheduler.diagnosis.rejection import EMPTY_FLEET, refuse
from reserver.scheduler.packing.device_value import Outlook
from reserver.scheduler.packing.request_mix import Demand
from reserver.scheduler.ranking.scores import OUT, Ranking
from reserver.scheduler.ranking.strategy import Strategy
from reserver.scheduler.search.affinity import try_other_domains
from reserver.scheduler.search.attempt import Attempt
from reserver.scheduler.state.request_shape import RequestShape, shape_key
from reserver.scheduler.state.snapshot import Snapshot

# The rankings kept for the shapes most recently asked for.
_MOST_RANKINGS = 1024
_MOST_RANKING_BYTES = 64 * 2**20


class Scheduler:
    def __init__(
        self,
        snapshot: Snapshot,
        strategy: str = "spread",
        filters: Sequence[str] = (),
        weighers: Mapping[str, float] = {},
    ) -> None:
        self.snapshot = snapshot
        self._strategy = Strategy(strategy, filters, weighers)
        self._rankings: OrderedDict[Hashable, Ranking] = OrderedDict()
        self._demand = Demand() if self._strategy.multipliers["fragments"] else None
        self._outlook: Outlook | None = None

    def place(self, query: PlacementQuery) -> list[Placement] | Rejection:
        """Placements are already charged to the snapshot. A refusal leaves it unchanged.

        Only this method teaches the scheduler what to expect.
        """
        if not self.snapshot:
            return EMPTY_FLEET
        attempt = self.attempt(query)
        if len(attempt.placed) >= query.least:
            self._learn(attempt, refused=False)
            return attempt.placed
        try:
            return refuse(attempt)
        finally:
            attempt.take_back()
            self._learn(attempt, refused=True)

    def fit(self, query: PlacementQuery) -> list[Placement] | None:
        """As `place`, without the cost of putting a refusal into words."""
        if not self.snapshot:
            return None
        attempt = self.attempt(query)
        if len(attempt.placed) >= query.least:
            return attempt.placed
        attempt.take_back()
        return None

    def candidates(self, query: PlacementQuery) -> int:
        """How many hosts pass the filters. The solver may still reject some."""
        if not self.snapshot:
            return 0
        return int((Attempt(self._ranking(query.request), query).scores().values > OUT).sum())

    def attempt(self, query: PlacementQuery) -> Attempt:
        """Place as many as fit, even if that is too few, and leave them charged."""
        attempt = Attempt(self._ranking(query.request), query)
        group = query.request.group
        try:
            attempt.fill()
            if group and group.policy == "affinity" and 0 < len(attempt.placed) < query.count:
                try_other_domains(attempt, group.domain)
        except Exception:
            # A plug-in may fail halfway through a gang.
            attempt.take_back()
            raise
        return attempt

    def _learn(self, attempt: Attempt, refused: bool) -> None:
        query, shape, demand = attempt.query, attempt.ranking.shape, self._demand
        # A move, or a try after some host has failed, is no new demand.
        if demand is None or not shape.device_needs or query.exclude or query.within:
            return
        demand.count(query.request, shape, refused)
        if demand.review(len(self.snapshot)):
            self._outlook = Outlook(self.snapshot, demand.mix)

    def _ranking(self, request: Request) -> Ranking:
        key, rankings = shape_key(request), self._rankings
        if (ranking := rankings.get(key)) is not None:
            rankings.move_to_end(key)
            if ranking.outlook is not self._outlook:
                ranking.follow(self._outlook)
            return ranking
        ranking = Ranking(self.snapshot, RequestShape(request), self._strategy, self._outlook)
        ranking.refresh()
        size = ranking.nbytes + sum(each.nbytes for each in rankings.values())
        while rankings and (size > _MOST_RANKING_BYTES or len(rankings) >= _MOST_RANKINGS):
            size -= rankings.popitem(last=False)[1].nbytes
        rankings[key] = ranking
        return ranking

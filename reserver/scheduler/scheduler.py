"""The scheduler's entry point."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence

from reserver.model.query import Placement, PlacementQuery, Rejection
from reserver.model.specs.request import Request
from reserver.scheduler.diagnosis.rejection import build_rejection, no_hosts
from reserver.scheduler.packing.device_value import DeviceValuation
from reserver.scheduler.packing.request_mix import RequestMix
from reserver.scheduler.ranking.scores import OUT, Ranking
from reserver.scheduler.ranking.strategy import Strategy
from reserver.scheduler.search.affinity import try_other_domains
from reserver.scheduler.search.attempt import Attempt
from reserver.scheduler.state.request_shape import RequestShape, shape_key
from reserver.scheduler.state.snapshot import Snapshot

# Limits on the cache of rankings, which keeps those of the most recently used shapes.
_MOST_RANKINGS = 1024
_MOST_RANKING_BYTES = 64 * 2**20


class Scheduler:
    def __init__(
        self,
        snapshot: Snapshot,
        strategy: str = "spread",
        filters: Sequence[str] = (),
        weighers: Mapping[str, float] = {},
        spans: bool = True,
    ) -> None:
        """Without `spans`, one provider serves each amount whole, as Placement's API demands."""
        self.snapshot, self._spans = snapshot, spans
        self._strategy = Strategy(strategy, filters, weighers)
        self.has_plugin_filters = bool(filters)
        self._rankings: OrderedDict[Hashable, Ranking] = OrderedDict()
        self._mix = RequestMix() if self._strategy.multipliers["fragments"] else None
        self._valuation: DeviceValuation | None = None

    def place(self, query: PlacementQuery) -> list[Placement] | Rejection:
        """Charge the placements to the snapshot. A rejection leaves the snapshot unchanged.

        Only this method adds to the request mix, from which future requests are predicted.
        """
        if not self.snapshot:
            return no_hosts(self.snapshot)
        attempt = self.attempt(query)
        if len(attempt.placed) >= query.least:
            self._learn(attempt, rejected=False)
            return attempt.placed
        try:
            return build_rejection(attempt)
        finally:
            attempt.take_back()
            self._learn(attempt, rejected=True)

    def fit(self, query: PlacementQuery) -> list[Placement] | None:
        """Like `place`, but return None instead of spending time on explaining a rejection."""
        found = self.fit_or_shortfall(query)
        return None if isinstance(found, int) else found

    def fit_or_shortfall(self, query: PlacementQuery) -> list[Placement] | int:
        """Like `fit`, but instead of None, return how many instances at least lack room."""
        if not self.snapshot:
            return query.least
        if query.least > 1 and (most := self._most_instances(query)) < query.least:
            return query.least - most  # which spares placing a gang that almost fits
        attempt = self.attempt(query)
        if len(attempt.placed) >= query.least:
            return attempt.placed
        return query.least - len(attempt.take_back())

    def candidates(self, query: PlacementQuery) -> int:
        """How many hosts pass the filters. The solver may still reject some."""
        if not self.snapshot:
            return 0
        return int((self.begin(query).scores().values > OUT).sum())

    def nearest_to_fitting(self, query: PlacementQuery) -> list[str]:
        """The hosts that would pass the filters if they were empty, by how little they lack now."""
        with self.snapshot.emptied():
            attempt = self.begin(query)
            rows = (attempt.scores().values > OUT).nonzero()[0]
        lacking: list[float] = []
        for hosts in attempt.ranking.table.batches(rows):
            lacking += (1 - hosts.total_free / hosts.shape.totals).clip(0).sum(axis=0).tolist()
        ranked = sorted(zip(lacking, rows.tolist(), strict=True))
        return [self.snapshot.hosts[row].name for _, row in ranked]

    def begin(self, query: PlacementQuery, may_span: bool = True) -> Attempt:
        """An attempt that has placed nothing yet."""
        attempt = Attempt(self._ranking(query.request), query)
        if may_span and self._may_span(query.request):
            attempt.let_span(self._ranking(query.request, spans=True))
        return attempt

    def attempt(self, query: PlacementQuery) -> Attempt:
        """Place as many as fit, even if that is too few, and leave them charged.

        An instance spans NUMA nodes only if no host has room for it otherwise.
        """
        attempt = self.begin(query, may_span=False)
        try:
            _fill(attempt)
            if len(attempt.placed) < query.count and self._may_span(query.request):
                attempt.let_span(self._ranking(query.request, spans=True))
                _fill_further(attempt)
        except Exception:
            # A plug-in may fail after some of the instances have been charged.
            attempt.take_back()
            raise
        return attempt

    def _most_instances(self, query: PlacementQuery) -> int:
        attempt = self.begin(query)
        hosts = attempt.ranking.table.batches((attempt.scores().values > OUT).nonzero()[0])
        return sum(int(each.most_instances().clip(0, query.count).sum()) for each in hosts)

    def _may_span(self, request: Request) -> bool:
        return self._spans and not self.snapshot.spannable.isdisjoint(request.resources)

    def _learn(self, attempt: Attempt, rejected: bool) -> None:
        query, shape, mix = attempt.query, attempt.ranking.shape, self._mix
        # A move, or a retry after a host has failed, is not a new request.
        if mix is None or not shape.device_needs or query.exclude or query.within:
            return
        mix.count(query.request, shape, rejected)
        if mix.review(len(self.snapshot)):
            self._valuation = DeviceValuation(self.snapshot, mix.shapes)

    def _ranking(self, request: Request, spans: bool = False) -> Ranking:
        key, rankings = (shape_key(request), spans), self._rankings
        if (ranking := rankings.get(key)) is not None:
            rankings.move_to_end(key)
            if ranking.valuation is not self._valuation:
                ranking.reset(self._valuation)
            return ranking
        shape = RequestShape(request, spans=spans)
        ranking = Ranking(self.snapshot, shape, self._strategy, self._valuation)
        ranking.refresh()
        size = ranking.nbytes + sum(each.nbytes for each in rankings.values())
        while rankings and (size > _MOST_RANKING_BYTES or len(rankings) >= _MOST_RANKINGS):
            size -= rankings.popitem(last=False)[1].nbytes
        rankings[key] = ranking
        return ranking


def _fill(attempt: Attempt) -> None:
    group = attempt.query.request.group
    attempt.fill()
    if group and group.policy == "affinity" and 0 < len(attempt.placed) < attempt.query.count:
        try_other_domains(attempt, group.domain)


def _fill_further(attempt: Attempt) -> None:
    group = attempt.query.request.group
    if not group or group.policy != "affinity":
        attempt.fill()
        return
    # Another domain may hold the most now, so begin again.
    before = attempt.take_back()
    _fill(attempt)
    if len(attempt.placed) <= len(before):
        attempt.take_back()
        attempt.keep(before)

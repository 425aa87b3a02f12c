"""Selects hosts for the flows. It only proposes: the guards on the flow's write decide."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from reserver.conf import Settings
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.query import PlacementQuery, Rejection, Selection, Wait
from reserver.model.storage import charges
from reserver.model.storage.records import Counter, HostRecord, Route
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.runtime.loop import Batch, Loop, Stage
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling import preemption, server_groups
from reserver.worker.scheduling.host_cache import HostCache
from reserver.worker.scheduling.selection_batch import SelectionBatch

T = TypeVar("T")

# Looking for other workers' changes takes at most a twentieth of the time.
_REFRESH_RATIO, _REFRESH_SECONDS = 20, 0.02


@dataclasses.dataclass(slots=True)
class _Waiting:
    query: PlacementQuery
    exact: bool  # it needs a host cache that is known to be up to date
    again: bool = False  # its last selection lost a race


class HostSelector:
    def __init__(
        self,
        ledger: Ledger,
        loop: Loop,
        settings: Settings,
        timeouts: Timeouts,
        other: "HostSelector | None" = None,
    ) -> None:
        """`other` is that of this process's other loop. They tell each other of silent cells."""
        self._loop, self._other = loop, other
        if other:
            other._other = self
        self.optimistic = settings.scheduler_driver == "optimistic"
        self._ledger, self._cells, self._timeouts = ledger, settings.cell_urls, timeouts
        self._cache = HostCache(timeouts)
        self._groups = server_groups.GroupCache(self._cache.snapshot)
        self._scheduler = Scheduler(
            self._cache.snapshot, settings.strategy, settings.filters, settings.weighers
        )
        self._rehearsals = Batch(loop, Stage.REHEARSE, self._rehearse_all)
        self._selections = Batch(loop, Stage.SELECT, self._select_all)
        self._refresh_at = 0.0
        # Only these projects' counters are read beforehand. The write's guard catches the others.
        self._with_quota: set[str] = set()

    @property
    def has_intervals(self) -> bool:
        """Whether any host may have some, as far as the cache knows."""
        return bool(self._cache.timelines.by_host) or self._cache.has_invalid_hosts

    def select(
        self, query: PlacementQuery, exact: bool, again: bool
    ) -> Selection | Rejection | Wait:
        """The host cache counts a selection, so write it at once and then call `note_write`."""
        waiting = _Waiting(query, exact, again)
        while (found := self._selections(waiting)) is None:
            pass
        if isinstance(found, Exception):
            raise found
        if self.optimistic and isinstance(found, Selection):
            found.guards.unguarded += (charges.HOST,)
        return found

    def note_write(self, selection: Selection, stored: bool) -> None:
        is_known = stored and not selection.guards.intervals  # The cache has only its charges.
        (self._cache.note_stored if is_known else self._cache.invalidate)(selection.charged)

    def note_silence(self, route: Route) -> None:
        """A cell with a bus of its own may be dead, so prefer the others until it reports."""
        if route.cell and route.cell.lower() in self._cells:
            self._cache.suspect(route.cell, now := self._ledger.now())
            if other := self._other:
                other._loop.post(functools.partial(other._cache.suspect, route.cell, now))

    def invalidate(self, hosts: Iterable[str]) -> None:
        self._cache.invalidate(hosts)

    def rehearse(self, queries: list[PlacementQuery], work: Callable[[SelectionBatch], T]) -> T:
        """Run `work` on an exact batch that knows these queries' groups and quotas, and undo it."""
        result = self._rehearsals((queries, work))
        if isinstance(result, Exception):
            raise result
        return result

    def drifted(self, hosts: Collection[str]) -> dict[str, str]:
        """The hosts whose counters refuse what their inventory offers, each with that reason."""

        def read(reader: Reader) -> dict[str, str]:
            counters = reader.counters(charges.HOST + each for each in hosts)
            return {
                host: "has a counter that has drifted: run `reserver audit --fix`"
                for host, record in reader.records(HostRecord, hosts).items()
                for name, room in charges.host_counters(host, record.spec().capacity()).items()
                if counters[charges.HOST + host].get(name, Counter(0, 0)).ceiling < room
            }

        return self._ledger.read(read)

    def _rehearse_all(
        self, rehearsals: list[tuple[list[PlacementQuery], Callable[[SelectionBatch], Any]]]
    ) -> list[Any]:
        results = []
        for queries, work in rehearsals:
            batch, _ = self._begin([_Waiting(each, True) for each in queries], True, ahead=True)
            try:
                results.append(work(batch))
            except Exception as error:
                results.append(error)
            finally:
                batch.undo()
        return results

    def _select_all(
        self, waiting: list[_Waiting]
    ) -> list[Selection | Rejection | Wait | Exception | None]:
        """None means that the query must come again with the next batch."""
        batch, exact = self._begin(waiting, any(each.exact for each in waiting))
        results: list[Selection | Rejection | Wait | Exception | None] = [None] * len(waiting)
        # Those that need exactness go first, while the cache holds nothing that is not stored.
        for index, each in sorted(enumerate(waiting), key=lambda pair: not pair[1].exact):
            query, group = each.query, batch.group(each.query.request)
            if group and group.changing:
                continue
            try:
                found = preemption.select(query, batch, exact and each.exact)
            except Exception as error:
                results[index] = error  # one request's fault must not fail the others
                continue
            if isinstance(found, Selection):
                results[index], exact = found, False
            elif exact and each.exact:
                results[index] = found
                if isinstance(found, Wait) and found.earmark:
                    break  # The rest must see its victims and its earmark.
            else:
                # A rejection must rest on the ledger, not on a cache or on selections not stored.
                each.exact = True
        return results

    def _begin(
        self, waiting: list[_Waiting], exact: bool, ahead: bool = False
    ) -> tuple[SelectionBatch, bool]:
        """A new batch, and whether its host cache is known to be up to date.

        With `ahead`, it also knows when the instances of its projects and groups end.
        """
        monotonic, cache = self._ledger.monotonic, self._cache
        refresh = exact or cache.has_invalid_hosts or monotonic() >= self._refresh_at
        grouped = [each.query.request for each in waiting if each.query.request.group]
        projects = {
            project
            for each in waiting
            if each.query.quota
            if (project := each.query.request.project) in self._with_quota or exact or each.again
        }

        new_batch = functools.partial(
            SelectionBatch, self._scheduler, cache, self._ledger, self._timeouts
        )

        def read(reader: Reader) -> tuple[SelectionBatch, bool]:
            is_exact = refresh and cache.refresh(reader, exact)
            quotas = reader.quotas(projects)
            for project in projects:
                ceilings = [each.ceiling for each in quotas[charges.PROJECT + project].values()]
                limited = any(each < charges.UNLIMITED for each in ceilings)
                (self._with_quota.add if limited else self._with_quota.discard)(project)
            groups = self._groups.read(reader, grouped, exact)
            server_groups.with_intervals(reader, groups, only_promised=not ahead)
            scopes = (charges.PROJECT + each for each in projects & self._with_quota)
            return new_batch(groups, quotas, reader.intervals(scopes, not ahead)), is_exact

        cache.timelines.catch_up(self._ledger.now())
        if not (refresh or grouped or projects):
            return new_batch({}, {}, {}), False
        began = monotonic()
        begun = self._ledger.read(read)
        if refresh:
            pause = min(1.0, max(_REFRESH_SECONDS, (monotonic() - began) * _REFRESH_RATIO))
            self._refresh_at = monotonic() + pause
        return begun

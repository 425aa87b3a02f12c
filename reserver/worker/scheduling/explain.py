"""Questions about a request that change nothing: would it fit, and how many would."""

import functools
from typing import Any

import msgspec
from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.backends import EXTERNAL
from reserver.model.messages import results
from reserver.model.query import PlacementQuery, Rejection
from reserver.model.specs.request import Request
from reserver.scheduler.capacity import capacity
from reserver.scheduler.explain import explain
from reserver.scheduler.no_candidate import NO_HOSTS
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.runtime.loop import Loop, on_loop
from reserver.worker.scheduling import server_groups
from reserver.worker.scheduling.host_cache import HostCache
from reserver.worker.scheduling.host_selector import HostSelector
from reserver.worker.scheduling.selection_batch import SelectionBatch


class Explainer:
    def __init__(self, selector: HostSelector, loop: Loop) -> None:
        self._selector, self.loop = selector, loop

    @on_loop
    def explain(self, spec: Request) -> results.Explanation:
        query = PlacementQuery.for_boot(spec)
        return self._selector.rehearse([query], functools.partial(_explain, query))

    @on_loop
    def capacity(self, spec: Request, by: str | None) -> results.Capacity:
        query = PlacementQuery.for_boot(spec)
        return self._selector.rehearse([query], functools.partial(_capacity, query, by))


class ExternalExplainer:
    """It reads the external hosts afresh for each question, and needs no flows.

    No quota applies there, and a group is named by Nova's UUID, in any project.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def explain(self, spec: Request) -> results.Explanation:
        query, batch = self._ledger.read(_on_external_hosts, spec)
        if not batch.scheduler.snapshot:
            return results.Explanation(False, NO_HOSTS, "no-capacity")
        found = _explain(query, batch)
        less = found.would_fit and {k: v for k, v in found.would_fit.items() if k != "project"}
        return replace(found, would_fit=less)

    def capacity(self, spec: Request, by: str | None) -> results.Capacity:
        query, batch = self._ledger.read(_on_external_hosts, spec)
        if not batch.scheduler.snapshot:
            return results.Capacity(0, True, by, reason=NO_HOSTS)
        return _capacity(query, by, batch)


def _on_external_hosts(reader: Reader, spec: Request) -> tuple[PlacementQuery, SelectionBatch]:
    spec, cache = (
        replace(spec.without_seed(), project=""),
        HostCache(None, EXTERNAL, with_pools=True),
    )
    cache.refresh(reader, exact=True)
    scheduler, groups = Scheduler(cache.snapshot, spans=False), server_groups.read(reader, [spec])
    query = PlacementQuery(spec, spec.count, spec.least)
    return query, SelectionBatch(scheduler, cache.routes, groups, {})


def _explain(query: PlacementQuery, batch: SelectionBatch) -> results.Explanation:
    allowed = batch.restrict(query)
    if isinstance(allowed, Rejection):
        fewer = _fewer(query, batch)
        return results.Explanation(False, allowed.reason, allowed.cause, would_fit=fewer)
    found = explain(batch.scheduler, allowed)
    if allowed.count == query.count:
        return found
    quota = f"The quota allows {allowed.count} of the {query.count}."
    return replace(found, reason=f"{quota} {found.reason}")


def _fewer(query: PlacementQuery, batch: SelectionBatch) -> dict[str, Any] | None:
    """The request with as many instances as the quota and the hosts both allow."""
    allowed = batch.restrict(replace(query, least=1))
    count = 0 if isinstance(allowed, Rejection) else len(batch.fit(allowed))
    fewer = replace(query.request, count=count, min_count=None)
    return msgspec.json.decode(msgspec.json.encode(fewer)) if count else None


def _capacity(query: PlacementQuery, by: str | None, batch: SelectionBatch) -> results.Capacity:
    single = batch.restrict(replace(query, count=1, least=1, quota={}))
    if isinstance(single, Rejection):
        return results.Capacity(0, True, by, reason=single.reason)
    room = capacity(batch.scheduler, single, by)  # type: ignore[arg-type]
    allowed, _ = batch.quota_room(query)
    room = replace(room, domains={name: min(n, allowed) for name, n in room.domains.items()})
    if allowed > room.count:
        return room
    reason = f"the quota of project {query.request.project!r} allows no more than that"
    return replace(room, count=allowed, exact=room.exact or not by, reason=reason)

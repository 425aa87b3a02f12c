"""Questions about a request that change nothing: would it fit, and how many would."""

import functools
from typing import Any

import msgspec
from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import limits
from reserver.model.backends import EXTERNAL
from reserver.model.messages import results
from reserver.model.query import PlacementQuery, Rejection, Selection, Wait
from reserver.model.specs.request import Request
from reserver.model.text import list_names
from reserver.scheduler.capacity import capacity
from reserver.scheduler.explain import explain
from reserver.scheduler.no_candidate import NO_HOSTS
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.runtime.loop import Loop, on_loop
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling import preemption, server_groups, slots
from reserver.worker.scheduling.host_cache import HostCache
from reserver.worker.scheduling.host_selector import HostSelector
from reserver.worker.scheduling.selection_batch import SelectionBatch
from reserver.worker.scheduling.victims import Victims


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

    def __init__(self, ledger: Ledger, timeouts: Timeouts) -> None:
        self._ledger, self._timeouts = ledger, timeouts

    def explain(self, spec: Request) -> results.Explanation:
        query, batch = self._ledger.read(self._read, spec)
        if not batch.scheduler.snapshot:
            return results.Explanation(False, NO_HOSTS, "no-capacity")
        found = _explain(query, batch)
        less = found.would_fit and {k: v for k, v in found.would_fit.items() if k != "project"}
        return replace(found, would_fit=less)

    def capacity(self, spec: Request, by: str | None) -> results.Capacity:
        query, batch = self._ledger.read(self._read, spec)
        if not batch.scheduler.snapshot:
            return results.Capacity(0, True, by, reason=NO_HOSTS)
        return _capacity(query, by, batch)

    def _read(self, reader: Reader, spec: Request) -> tuple[PlacementQuery, SelectionBatch]:
        spec = replace(spec.without_seed(), project="", booking=None)
        cache = HostCache(None, EXTERNAL, with_pools=True)
        cache.refresh(reader, exact=True)
        scheduler, groups = (
            Scheduler(cache.snapshot, spans=False),
            server_groups.read(reader, [spec]),
        )
        batch = SelectionBatch(scheduler, cache, self._ledger, self._timeouts, groups, {}, {})
        return PlacementQuery(spec, spec.count, spec.least), batch


def _explain(query: PlacementQuery, batch: SelectionBatch) -> results.Explanation:
    if query.request.booking:
        return _explain_slots(query, batch)
    allowed = batch.restrict(query)
    if isinstance(allowed, Rejection):
        fewer = _fewer(query, batch)
        return results.Explanation(False, allowed.reason, allowed.cause, would_fit=fewer)
    with batch.during(allowed) as during:
        found = explain(batch.scheduler, during)
        found = (
            found
            if found.fits
            else replace(found, reason=found.reason + batch.note_on_withheld(query))
        )
    if not found.fits and (
        plan := preemption.plan(preemption.with_time_to_evict(query, batch), batch)
    ):
        hosts, count = tuple(each.host for each in plan.placements), len(plan.victims)
        evicting = f"by evicting {count} pre-emptible instance{'s' * (count > 1)}"
        how = evicting if count else "once the guests that are leaving have left"
        where = list_names(sorted(set(hosts)))
        return results.Explanation(True, f"It would fit on {where} {how}.", hosts=hosts)
    if allowed.count == query.count:
        return found
    quota = f"The quota allows {allowed.count} of the {query.count}."
    return replace(found, reason=f"{quota} {found.reason}")


def _explain_slots(query: PlacementQuery, batch: SelectionBatch) -> results.Explanation:
    found = slots.select(query, batch)
    if isinstance(found, Rejection):
        return results.Explanation(False, found.reason, found.cause)
    if isinstance(found, Wait):
        return results.Explanation(True, f"It would fit, but {found.reason}.")
    hosts = tuple(each.host for each in found.placements)
    where = f"the booking {query.request.booking!r}, on {list_names(sorted(set(hosts)))}"
    return results.Explanation(True, f"It would fit in {where}.", hosts=hosts)


def _fewer(query: PlacementQuery, batch: SelectionBatch) -> dict[str, Any] | None:
    """The request with as many instances as the quota and the hosts both allow."""
    allowed = batch.restrict(replace(query, least=1))
    count = 0 if isinstance(allowed, Rejection) else len(batch.fit(allowed))
    fewer = replace(query.request, count=count, min_count=None)
    return msgspec.json.decode(msgspec.json.encode(fewer)) if count else None


def _capacity(query: PlacementQuery, by: str | None, batch: SelectionBatch) -> results.Capacity:
    if query.request.booking:
        found = slots.select(replace(query, count=limits.COUNT, least=1), batch)
        if not isinstance(found, Selection):
            return results.Capacity(0, True, by, reason=found.reason)
        reason = f"the booking {query.request.booking!r} has no more free slots"
        return results.Capacity(len(found.placements), True, by, reason=reason)
    single = batch.restrict(replace(query, count=1, least=1, quota={}))
    if isinstance(single, Rejection):
        return results.Capacity(0, True, by, reason=single.reason)
    room = _room(single, by, batch)
    allowed, _ = batch.quota_room(query)
    room = replace(room, domains={name: min(n, allowed) for name, n in room.domains.items()})
    if allowed > room.count:
        return room
    reason = f"the quota of project {query.request.project!r} allows no more than that"
    return replace(room, count=allowed, exact=room.exact or not by, reason=reason)


def _room(query: PlacementQuery, by: Any, batch: SelectionBatch) -> results.Capacity:
    """The count is of those that fit with no eviction."""
    with batch.during(query) as during:
        room, note = capacity(batch.scheduler, during, by), batch.note_on_withheld(query).strip()
    if batch.timelines.yielding:
        query = preemption.with_time_to_evict(query, batch)
        with batch.timelines.adjusted() as withhold:
            Victims(query, batch, withhold, batch.timelines.by_host).choose_all()
            most = capacity(batch.scheduler, batch.around_maintenance(query), None).count
        if most > room.count:
            return replace(room, reason=f"{most} would fit by evicting pre-emptible instances")
    withheld = "room that is booked or earmarked does not count" if note else None
    return replace(room, reason=room.reason or withheld)

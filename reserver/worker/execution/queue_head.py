"""Says when the head of the queue will start, and earmarks its room once it has waited too long."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from reserver.errors import NotFound
from reserver.model.query import Placement, PlacementQuery, Rejection
from reserver.model.rules import reservations
from reserver.model.specs import window
from reserver.model.specs.term import FOREVER, Term
from reserver.model.storage import timeline
from reserver.model.storage.records import Earmark
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import list_names, timestamp
from reserver.worker.scheduling import preemption
from reserver.worker.scheduling.earliest import earliest
from reserver.worker.scheduling.selection_batch import SelectionBatch

if TYPE_CHECKING:
    from reserver.worker.execution.runner import Runner

_PLAN_AGAIN_MS = 30_000
_PLANS_AT_A_TIME = 5


class Queued(NamedTuple):
    rev: int
    query: PlacementQuery
    alike: bytes  # the same for requests that get the same answer
    shape: bytes  # the same for those that need the same room, whatever their quotas
    since: int
    expected_at: int | None


class _Plan(NamedTuple):
    expected_at: int | None = None
    earmark: Earmark | None = None


class QueueHead:
    """The head is the first request that would fit the empty fleet. Only it has an earmark."""

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self._too_large: dict[bytes, int] = {}  # and until when that is believed
        self._planned: tuple[str, bool, int] = ("", False, 0)  # who, whether starving, until when

    def tend(self, queue: Mapping[str, Queued]) -> bool:
        """Return whether any request has been changed."""
        runner, now = self._runner, self._runner.ledger.now()
        waiting = {id: each for id, each in queue.items() if not each.query.request.booking}
        starving = {id for id, each in waiting.items() if self._is_starving(each, now)}
        self._too_large = {key: until for key, until in self._too_large.items() if until > now}
        head, plan, plans = None, None, 0
        for id, each in waiting.items() if starving or runner.selector.has_intervals else ():
            if each.alike in self._too_large:
                continue
            # Its earmark may not have been stored, or another worker may have taken it away.
            is_served = id not in starving or each.query.earmark
            if is_served and self._planned[:2] == (id, id in starving) and now < self._planned[2]:
                head = id
                break
            if (plans := plans + 1) > _PLANS_AT_A_TIME:
                return False
            work = functools.partial(_plan, each.query, id in starving)
            if (plan := runner.selector.rehearse([each.query], work)) is not None:
                head, self._planned = id, (id, id in starving, now + _PLAN_AGAIN_MS)
                break
            self._too_large[each.alike] = now + _PLAN_AGAIN_MS
        former = (id for id, each in waiting.items() if each.query.earmark or each.expected_at)
        changes = {id: _Plan() for id in former if id != head}
        if head and plan and plan != (waiting[head].expected_at, waiting[head].query.earmark):
            changes[head] = plan
        for id, change in changes.items():
            self._store(id, change)
        return bool(changes)

    def _is_starving(self, request: Queued, now: int) -> bool:
        after = self._runner.timeouts.starve_ms
        return after is not None and now - request.since >= after

    def _store(self, id: str, plan: _Plan) -> None:
        def store(unit: UnitOfWork, now: int) -> None:
            if not reservations.queued(reservation := unit.reservation):
                self._planned = ("", False, 0)
                return
            was, new = reservation.earmark, plan.earmark
            reservation.expected_at, reservation.earmark = plan
            if new and (not was or was.hosts != new.hosts):
                when = f" from {timestamp(new.term.start)}" if new.term.start else ""
                detail = (
                    f"it is first in the queue, and has earmarked {list_names(new.hosts)}{when}"
                )
                reservations.note(reservation, now, self._runner.name, detail)
            elif was and not new:
                reservations.note(reservation, now, self._runner.name, "it gave up its earmark")

        try:
            self._runner.records.open(id).write(store)
        except NotFound:
            return


def _plan(query: PlacementQuery, is_starving: bool, batch: SelectionBatch) -> _Plan | None:
    """None if it would not even fit the empty fleet."""
    request, now, timeouts = query.request, batch.now, batch.timeouts
    wait_ms = timeouts.hold_ms(request.ttl) + timeouts.grace_ms

    def term_from(start: int) -> Term:
        return Term.of_hold(request, start + wait_ms).from_time(start)

    query, mark = replace(query, count=query.least), batch.mark()
    found = earliest(query, batch, term_from, now, window.horizon(now))
    batch.undo(mark)
    start = batch.term(found.query).start if found else None
    if not (placed := found.placements if found else _on_emptied_hosts(query, batch)):
        return None
    if not is_starving:
        return _Plan(start)
    # It has no end, so that nothing can be booked just after it and then keep it from starting.
    term = Term.of(request, FOREVER, start if start and start > now else 0)
    return _Plan(start, preemption.earmark(timeline.HEAD, query, placed, term))


def _on_emptied_hosts(query: PlacementQuery, batch: SelectionBatch) -> list[Placement]:
    """Nobody knows when it will fit, so it keeps the hosts that it has, or takes the emptiest."""
    allowed = batch.restrict(replace(query, quota={}))
    if not batch.snapshot or isinstance(allowed, Rejection) or batch.exceeds_quota(query):
        return []
    allowed = batch.around_maintenance(allowed)
    ranked, sizes = batch.scheduler.nearest_to_fitting(allowed), [1]
    while sizes[-1] < len(ranked):
        sizes.append(sizes[-1] + 1 + sizes[-1] // 2)
    choices = [query.earmark.hosts] if query.earmark else []
    with batch.snapshot.emptied():
        for hosts in (*choices, *(ranked[:size] for size in sizes)):
            if placed := batch.scheduler.fit(replace(allowed, among=hosts)):
                return placed
    return []

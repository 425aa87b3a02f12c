"""Explains and stores Nova's failed requests, on a thread of its own so that no answer waits."""

import dataclasses
import logging
import threading
import time
from urllib.parse import unquote

from reserver.errors import ReserverError
from reserver.ledger.store import Ledger
from reserver.model import ids, limits
from reserver.model.query import Rejection
from reserver.model.specs.host import totals
from reserver.model.specs.request import Request
from reserver.placement.fleet_cache import FleetCache
from reserver.scheduler.layouts.query import CandidateQuery
from reserver.scheduler.no_candidate import explain_empty
from reserver.worker.external import failures
from reserver.worker.external.allocations import Origin, Wanted
from reserver.worker.external.failures import Failure

LOG = logging.getLogger(__name__)

NO_PROJECT = "nova"  # a query for candidates does not say whose server it is for
MOST_WAITING = 200
# A record costs ten times as long as it took, or at least this, from a budget that time refills.
_LEAST_COST_SECONDS, _COST_RATIO, _BUDGET_SECONDS = 0.1, 10, 10
# After a refusal Nova tries its next host at once. If it gets that one, there is nothing to store.
_NEXT_CLAIM_SECONDS = 1


@dataclasses.dataclass
class _Waiting:
    failure: Failure
    due: float
    query: CandidateQuery | None = None  # None for refused claims
    refusals: int = 0


class FailureLog:
    """Safe to share between threads. Only calls that have a global request id are recorded."""

    def __init__(self, ledger: Ledger, cache: FleetCache) -> None:
        self._ledger, self._cache = ledger, cache
        self._changed = threading.Condition()
        self._waiting: dict[tuple[str | None, str], _Waiting] = {}
        self._running, self._hurried, self._dropped = False, 0, 0
        self._spent_until = time.monotonic() - _BUDGET_SECONDS

    def no_candidate(self, origin: Origin, query: CandidateQuery, query_string: str) -> None:
        asked = totals({suffix: group.resources for suffix, group in query.groups.items()})
        request = Request(project=NO_PROJECT, resources=asked)
        failure = self._failure(origin, request, f"asked for candidates: {unquote(query_string)}")
        self._add(query_string, _Waiting(failure, time.monotonic(), query))

    def refused(self, origin: Origin, claim: Wanted, why: str) -> None:
        project = claim.project[: limits.NAME_LENGTH]
        request = Request(name=claim.id, project=project, resources=totals(claim.held))
        due = time.monotonic() + _NEXT_CLAIM_SECONDS
        self._add(claim.id, _Waiting(self._failure(origin, request, why), due, refusals=1))

    def flush(self, seconds: float) -> bool:
        """Store all that waits without any pause, and say whether that was done in time."""
        with self._changed:
            self._hurried += 1
            self._changed.notify_all()
            done = self._changed.wait_for(lambda: not self._running, seconds)
            self._hurried -= 1
            return done

    def _failure(self, origin: Origin, request: Request, detail: str) -> Failure:
        now = self._ledger.now()
        return Failure(origin, now, ids.serial(now), request, detail)

    def _add(self, subject: str, waiting: _Waiting) -> None:
        if not waiting.failure.origin.is_global:
            return
        key = waiting.failure.origin.request_id, subject
        with self._changed:
            if earlier := self._waiting.get(key):
                waiting.refusals += earlier.refusals
            elif len(self._waiting) >= MOST_WAITING:
                self._dropped += 1
                return
            self._waiting[key] = waiting
            self._changed.notify_all()
            if not self._running:
                threading.Thread(target=self._run, name="failures", daemon=True).start()
                self._running = True

    def _run(self) -> None:
        while waiting := self._next():
            began = time.monotonic()
            try:
                self._store(waiting)
            except Exception as error:
                id, fault = waiting.failure.origin.request_id, not isinstance(error, ReserverError)
                LOG.warning("cannot record why %s failed: %s", id, error, exc_info=fault)
            now = time.monotonic()
            cost = max(_LEAST_COST_SECONDS, min(_COST_RATIO * (now - began), 2 * _BUDGET_SECONDS))
            self._spent_until = max(self._spent_until, now - _BUDGET_SECONDS) + cost

    def _next(self) -> _Waiting | None:
        with self._changed:
            while self._waiting:
                key = min(self._waiting, key=lambda each: self._waiting[each].due)
                pause = max(self._waiting[key].due, self._spent_until) - time.monotonic()
                if pause <= 0 or self._hurried:
                    self._report_dropped(at_least=MOST_WAITING * 10)
                    return self._waiting.pop(key)
                self._changed.wait(pause)
            self._report_dropped(at_least=1)
            self._running = False
            self._changed.notify_all()
            return None

    def _report_dropped(self, at_least: int) -> None:
        if self._dropped >= at_least:
            LOG.warning("%d failed requests came too fast to be recorded", self._dropped)
            self._dropped = 0

    def _store(self, waiting: _Waiting) -> None:
        failure = waiting.failure
        if waiting.query:
            with self._cache.current() as trees:
                why = explain_empty(trees, waiting.query)
        else:
            claims = "its claim was" if waiting.refusals == 1 else f"{waiting.refusals} claims were"
            why = Rejection("refused", f"Nova chose a host, but {claims} refused. {failure.detail}")
            failure = failure._replace(detail=f"claimed for {failure.request.name}")
        self._ledger.decide(failures.record, failure, why)

"""A reservation that this worker owns. Every write checks the fencing token and the deadline."""

import functools
import logging
from typing import TypeVar

from flows.exceptions import GivenUp, Suspended
from flows.protocols import Signal
from reserver.model.rules import quarantine, reservations
from reserver.model.storage.records import ReservationRecord
from reserver.model.storage.unit_of_work import Rule, UnitOfWork
from reserver.worker.queries import diagnosis
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.timeouts import Timeouts

LOG = logging.getLogger(__name__)

T = TypeVar("T")

_QUARANTINE_POLL_MS, _SWEEP_MS = 5000, 1000


class Lease:
    def __init__(self, worker: str, timeouts: Timeouts, record: OpenRecord) -> None:
        self.worker, self.timeouts, self.record = worker, timeouts, record
        self.reload = record.reload
        self.fencing_token = record.unit.reservation.fencing_token
        self.due: set[str] = set()  # the claims that its commit has left to be ordered
        self.failure: Exception | None = None  # after one, the unit may differ from the ledger

    @property
    def unit(self) -> UnitOfWork:
        return self.record.unit

    @property
    def reservation(self) -> ReservationRecord:
        return self.record.unit.reservation

    @property
    def all_stored(self) -> bool:
        """Whether the unit shows nothing that the ledger does not."""
        return self.record.is_stored and self.failure is None

    def write(self, rule: Rule[T], *, retry: bool = True) -> T:
        """`OpenRecord.write`, for as long as the flow may go forward.

        It raises `GivenUp` once the reservation has been cancelled or has expired, and `Suspended`
        if the lease is lost or a claim is in quarantine.
        """
        results: list[T] = []

        def unless_decided(unit: UnitOfWork, now: int) -> bool:
            if reservations.undecided(unit.reservation) and quarantine.any_in(unit.all_claims()):
                reservations.let_go(unit.reservation, now + _QUARANTINE_POLL_MS)
                return False
            reservations.give_up_if_futile(unit, now, self.worker)
            if reservations.undecided(unit.reservation):
                results.append(rule(unit, now))
            return True

        if not self.record.write(functools.partial(self._as_owner, unless_decided), retry=retry):
            raise Suspended
        if self.reservation.state in ("reverting", "reverted"):
            raise GivenUp
        return results[-1]

    def revert(self, undo: Rule[T]) -> T:
        """The last write of a flow that has been given up, which `write` would not make."""
        return self.record.write(functools.partial(self._as_owner, undo))

    def check(self) -> None:
        """Raise what a write would, and renew the lease if that is due."""
        if self.record.is_stored:
            self.write(lambda unit, now: None)

    def wait(self, seconds: float, signal: Signal | None = None) -> None:
        """Wait, and meanwhile keep the lease and watch the deadline."""
        ledger = self.record.ledger
        until = ledger.loop.monotonic() + seconds
        while (left := until - ledger.loop.monotonic()) > 0:
            expires = ((self.reservation.expires_at or 0) - ledger.now() + 1) / 1000
            self.record.wait(max(0.001, min(left, expires, self.timeouts.renew_seconds)), signal)
            if signal and signal.is_set:
                return
            self.check()

    def under_way(self, moves: tuple[str, ...]) -> tuple[str, ...]:
        """Those of these other reservations that may yet free their sources, and are not stuck.

        It raises `Suspended` if one is overdue, or a sweep that waits for this flow would never
        come to that one.
        """
        ledger = self.record.ledger
        units = list(filter(None, ledger.reservations.many(list(moves))))
        now, timeouts = ledger.now(), self.timeouts
        if any(each.reservation.due_at and each.reservation.due_at <= now for each in units):
            self.write(lambda unit, now: reservations.let_go(unit.reservation, now + _SWEEP_MS))
            raise Suspended
        return tuple(u.reservation.id for u in units if diagnosis.is_under_way(u, now, timeouts))

    def suspend(self, outage: Exception) -> Suspended:
        line = "reservation %s is left for later: %s; request_id=%r"
        LOG.warning(line, self.reservation.id, outage, self.reservation.request_id)
        self.failure = outage
        return Suspended()

    def _as_owner(self, rule: Rule[T], unit: UnitOfWork, now: int) -> T:
        reservation = unit.reservation
        if reservation.fencing_token != self.fencing_token:
            raise Suspended
        result = rule(unit, now)
        lease_ms = self.timeouts.lease_under_load_ms(self.record.ledger.write_ms)
        # Renewing at every write would also rewrite the index on due_at at every write.
        if reservation.owner and (reservation.due_at or 0) - now <= lease_ms * 3 // 4:
            reservation.due_at = now + lease_ms
        unit.leased = True
        return result

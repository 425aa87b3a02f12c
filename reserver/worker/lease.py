"""A reservation in a worker's hands: every write checks the fencing token and the deadline."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from flows.exceptions import GivenUp, Suspended
from reserver.errors import NotFound, Unavailable
from reserver.model.rules import quarantine, reservations
from reserver.model.storage.records import ReservationRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.execution.move_throttle import MoveThrottle
from reserver.worker.execution.order_sender import OrderSender
from reserver.worker.runtime.batched_ledger import BatchedLedger, OpenRecord
from reserver.worker.runtime.loop import Loop, Signal
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling.host_selector import HostSelector

LOG = logging.getLogger(__name__)

_DOUBT_POLL_MS = 5000

P = ParamSpec("P")
Rule = Callable[[UnitOfWork, int], object]


@dataclasses.dataclass(frozen=True)
class Tools:
    name: str  # the worker's
    timeouts: Timeouts
    loop: Loop
    desk: BatchedLedger
    placer: HostSelector
    courier: OrderSender
    lanes: MoveThrottle

    def lease_ms(self) -> int:
        """Longer while writes are slow, or daemons would keep taking each other's work."""
        usual = self.timeouts.lease_ms
        return min(4 * usual, max(usual, 4 * self.desk.write_ms))


def step(method: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[Any, P], None]:
    """An outage is no reason to revert: leave, and let the lease lapse."""

    @functools.wraps(method)
    def run(self: "Lease", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(self, *args, **kwargs)
        except (Unavailable, NotFound) as error:
            line = "reservation %s is left for later: %s; request_id=%r"
            LOG.warning(line, self.reservation.id, error, self.reservation.request_id)
            self.intact = False
            raise Suspended from None

    return run


class Lease:
    def __init__(self, tools: Tools, file: OpenRecord) -> None:
        self.tools, self.file = tools, file
        self.fencing_token = file.unit.reservation.fencing_token
        self.intact = True  # the case shows nothing that the ledger does not

    @property
    def reservation(self) -> ReservationRecord:
        return self.file.unit.reservation

    @step
    def open(self) -> None:
        self._write(lambda unit, now: None)

    @step
    def park_if_goal(self, state: str) -> None:
        def park(unit: UnitOfWork, now: int) -> None:
            # Guarded like any write, so a goal that was raised meanwhile is not missed.
            if unit.reservation.goal == state:
                reservations.park(unit.reservation)

        if self.reservation.goal == state:
            self._write(park)
            if self.reservation.owner is None:
                raise Suspended

    def _wait(self, signal: Signal, seconds: float) -> None:
        loop, timeouts = self.tools.loop, self.tools.timeouts
        until = loop.monotonic() + seconds
        while (left := until - loop.monotonic()) > 0:
            expires = ((self.reservation.expires_at or 0) - self.tools.desk.now() + 1) / 1000
            if loop.wait(signal, max(0.001, min(left, expires, timeouts.lease_ms / 3000))):
                return
            self.open()

    def _write(self, rule: Rule) -> None:
        while not self._try_undecided(rule):
            pass
        self._leave_if_given_up()

    def _leave_if_given_up(self) -> None:
        if self.reservation.state in ("reverting", "reverted"):
            raise GivenUp

    def _review(self, now: int) -> None:
        """Before each write: is there a reason to give up?"""
        reservation = self.reservation
        if reservations.overdue(reservation, now):
            reason = f"the deadline passed while it was {reservation.state}"
            if reservation.last_error:
                reason += f"; {reservation.last_error}"
            reservations.give_up(reservation, "expired", reason, now, self.tools.name)

    def _try_undecided(self, rule: Rule) -> bool:
        doubted = False

        def in_time(unit: UnitOfWork, now: int) -> None:
            nonlocal doubted
            if doubted := reservations.undecided(unit.reservation) and quarantine.any_in(
                unit.all_claims()
            ):
                reservations.let_go(unit.reservation, now + _DOUBT_POLL_MS)
                return
            self._review(now)
            if reservations.undecided(unit.reservation):
                rule(unit, now)

        stored = self._try(in_time)
        if stored and doubted:
            raise Suspended
        return stored

    def _try(self, rule: Rule) -> bool:
        """Apply a rule and store the result, if the reservation is still this job's."""
        reservation, now = self.reservation, self.tools.desk.now()
        if reservation.fencing_token != self.fencing_token:
            raise Suspended
        try:
            rule(self.file.unit, now)
        except Exception:
            self.file.reload()  # the undo must not store half a step
            raise
        lease = self.tools.lease_ms()
        # Renewing at every write would also rewrite the index on due_at at every write.
        if reservation.owner and (reservation.due_at or 0) - now <= lease * 3 // 4:
            reservation.due_at = now + lease
        return self.file.save(fenced=True)

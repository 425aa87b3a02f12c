"""A reservation under a lease: what the steps of `flows.boot` do."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from flows.signals import GivenUp, Suspended, TryAnotherHost
from reserver.errors import NotFound, Unavailable
from reserver.model import claims, ids, reservations
from reserver.model.case import Case
from reserver.model.records import ClaimRecord, HostRecord, InstanceRecord, ReservationRecord
from reserver.model.reservations import some
from reserver.scheduler.ask import Refusal
from reserver.worker.courier import Courier, Parcel
from reserver.worker.desk import Desk, File
from reserver.worker.loop import Loop, Signal
from reserver.worker.placer import Choice, Placer, Wish
from reserver.worker.timing import Timing

LOG = logging.getLogger(__name__)

P = ParamSpec("P")
Rule = Callable[[Case, int], object]

MOST_FAILED_TRIES = 100  # for one instance


@dataclasses.dataclass(frozen=True)
class Tools:
    name: str  # the worker's
    timing: Timing
    loop: Loop
    desk: Desk
    placer: Placer
    courier: Courier


def step(method: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[Any, P], None]:
    """An outage is no reason to revert: leave, and let the lease lapse."""

    @functools.wraps(method)
    def run(self: "Job", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(self, *args, **kwargs)
        except (Unavailable, NotFound) as error:
            LOG.warning("reservation %s is left for later: %s", self.reservation.id, error)
            self.intact = False
            raise Suspended from None

    return run


class Job:
    def __init__(self, tools: Tools, file: File, exact: bool = False) -> None:
        self.tools, self.file = tools, file
        self.token = file.case.reservation.token
        self.placed = Signal()  # its first choice of hosts is stored
        self.ended = Signal()
        self.intact = True  # the case shows nothing that the ledger does not
        self._exact = exact
        self._failed: dict[str, tuple[str, bool]] = {}  # by claim: why, and is the host to blame
        self._booked: set[str] = set()

    @property
    def reservation(self) -> ReservationRecord:
        return self.file.case.reservation

    @step
    def open(self) -> None:
        self._write(lambda case, now: None)

    @step
    def abandon(self, error: str) -> None:
        def finish(case: Case, now: int) -> None:
            # Only a fault in a step comes here undecided.
            reason = f"the worker failed: {error}"[:1000]
            reservations.give_up(case.reservation, "refused", reason, now, self.tools.name)
            if case.reservation.state == "reverting":
                reservations.finish_revert(case, now, self.tools.name)
            self._booked = self.tools.courier.book(case, now)

        while not self._try(finish):
            pass
        self.tools.loop.set(self.placed)
        self.tools.courier.deliver(self.file, self._booked)

    @step
    def reserve(self) -> None:
        while wish := self._wish():
            answer = self.tools.placer.choose(wish)
            stored = False
            try:
                stored = self._try_undecided(functools.partial(self._hold, answer))
            finally:
                if isinstance(answer, Choice):
                    held = stored and self.reservation.state == "reserved"
                    self.tools.placer.stored(answer, held)
            self._leave_if_given_up()
        self.tools.loop.set(self.placed)

    @step
    def confirm(self) -> None:
        self._failed.clear()
        self._write(self._offer)
        resends = 0
        while self.reservation.state == "confirming":
            offered = [each for each in self.file.case.standing() if each.state == "offered"]
            parcel = self._ask(offered)
            self._write(functools.partial(self._record, parcel, not resends))
            if self._failed:
                raise TryAnotherHost
            if self.reservation.state == "confirming":
                self._pause(parcel, resends)
                resends += 1

    @step
    def drop_failed(self) -> None:
        if self._failed and reservations.undecided(self.reservation):
            # Not `_write`: a revert that raises would keep the earlier ones from running.
            while not self._try_undecided(self._drop_failed):
                pass
            dropped = [c for c in self.file.case.all_claims() if c.id in self._booked]
            self.tools.placer.reconsider(claim.host for claim in dropped)
            for instance_id in {claim.instance_id: None for claim in dropped}:
                self.tools.courier.deliver_later(instance_id, self._booked)
        self._failed.clear()

    @step
    def park_if_goal(self, state: str) -> None:
        def park(case: Case, now: int) -> None:
            # Guarded like any write, so a goal that was raised meanwhile is not missed.
            if case.reservation.goal == state:
                reservations.park(case.reservation)

        if self.reservation.goal == state:
            self._write(park)
            if self.reservation.owner is None:
                raise Suspended

    @step
    def commit(self) -> None:
        self._write(self._commit)

    @step
    def start(self) -> None:
        self.tools.courier.deliver(self.file, self._booked)

    def _wish(self) -> Wish | None:
        case, request = self.file.case, self.reservation.request
        if self.reservation.state == "pending":
            return Wish(request, request.count, request.least, exact=self._exact)
        if self.reservation.state != "reserved" or not (homeless := self._homeless()):
            return None
        tried = {c.host: "was already tried" for c in case.tries() if c.error is not None}
        return Wish(request, len(homeless), max(1, request.least - len(case.standing())), tried)

    def _homeless(self) -> list[InstanceRecord]:
        case = self.file.case
        housed = {claim.instance_id for claim in case.standing()}
        return [each for each in case.instances.values() if each.live and each.id not in housed]

    def _hold(self, answer: Choice | Refusal, case: Case, now: int) -> None:
        reservation, by = case.reservation, self.tools.name
        first = reservation.state == "pending"
        if isinstance(answer, Refusal):
            if len(case.standing()) < reservation.request.least:
                cause = answer.cause if first else "refused"
                reason = answer.reason if first else f"{reservation.last_error}; {answer.reason}"
                reservations.give_up(reservation, cause, reason, now, by)
                return
            answer = Choice([], [], {}, case.extra)
        if first:
            self._add_instances(case, len(answer.placements), now)
        homeless = self._homeless()
        case.extra = answer.guards
        case.routes |= answer.routes
        for instance, placed, domain in zip(
            homeless, answer.placements, answer.domains, strict=False
        ):
            claims.hold(
                case, instance, placed.host, placed.allocations, placed.mappings, domain, now
            )
        for instance in homeless[len(answer.placements) :]:
            claims.release(case, instance, now)
            instance.reason = "no other host had room, and the rest are enough"
        detail = f"held on {some(list(answer.routes))}" if answer.routes else "going on with fewer"
        if first:
            reservations.move(reservation, "reserve", now, by, detail)
        else:
            reservations.note(reservation, now, by, detail)

    def _add_instances(self, case: Case, count: int, now: int) -> None:
        reservation, request = case.reservation, case.reservation.request
        name = request.name or request.key or f"vm-{reservation.id[:8]}"
        for number in range(1, count + 1):
            instance = InstanceRecord(
                id=ids.new(),
                name=f"{name}-{number}" if request.count > 1 else name,
                project=reservation.project,
                reservation_id=reservation.id,
                spec=request,
                serial=ids.serial(now),
            )
            case.instances[instance.id] = instance
        reservation.members = tuple(case.instances)

    def _offer(self, case: Case, now: int) -> None:
        if case.reservation.state == "reserved":
            held = [each for each in case.standing() if each.state == "held"]
            for claim in held:
                claims.move(claim, "offer", now)
            hosts = some(list({claim.host: None for claim in held})) or "no new host"
            reservations.move(case.reservation, "offer", now, self.tools.name, f"asked {hosts}")

    def _ask(self, to_order: list[ClaimRecord]) -> Parcel:
        """Send the orders, and wait for the answers while keeping the lease."""
        tools = self.tools
        parcel = tools.courier.send(self.file.case, to_order)
        self._wait(parcel.complete, tools.timing.order_seconds)
        return parcel

    def _wait(self, signal: Signal, seconds: float) -> None:
        loop, timing = self.tools.loop, self.tools.timing
        until = loop.monotonic() + seconds
        while (left := until - loop.monotonic()) > 0:
            expires = ((self.reservation.expires_at or 0) - self.tools.desk.now() + 1) / 1000
            if loop.wait(signal, max(0.001, min(left, expires, timing.lease_ms / 3000))):
                return
            self.open()

    def _pause(self, parcel: Parcel, resends: int) -> None:
        if parcel.complete.is_set and (resends or not parcel.stale):
            timing = self.tools.timing
            self._wait(Signal(), min(timing.back_off_ms(resends) / 2000, timing.order_seconds))
        self.file.reload()  # for the host's epoch and agent, which may have changed

    def _record(self, parcel: Parcel, first: bool, case: Case, now: int) -> None:
        reservation, patience = case.reservation, self.tools.timing.confirm_ms
        standing = case.standing()
        for claim in standing:
            if claim.state != "offered":
                continue
            answer = parcel.answer(claim)
            if answer is not None:
                claims.answered(case, claim, answer, now)
                if answer.outcome == "refused":
                    self._failed[claim.id] = (f"refused: {claim.error}", not answer.blameless)
            elif now - claim.since >= patience and not (parcel.stale and first):
                problem = f"did not answer within {patience / 1000:g} s ({parcel.problem(claim)})"
                self._failed[claim.id] = (problem, True)
            elif not parcel.stale:
                reservation.last_error = f"{claim.host}: {parcel.problem(claim)}"
        if reservation.state == "confirming" and all(c.state == "prepared" for c in standing):
            reservations.move(reservation, "confirm", now, self.tools.name, "every host is ready")

    def _drop_failed(self, case: Case, now: int) -> None:
        reservation, by = case.reservation, self.tools.name
        failed = [each for each in case.standing() if each.id in self._failed]
        for claim in failed:
            problem, blame = self._failed[claim.id]
            claims.drop(claim, now, erase=True, error=problem)
            if blame:
                case.extra.passage(HostRecord, claim.host).blame = problem
        if failed:
            problems = [f"{claim.host} {claim.error}" for claim in failed]
            reservation.last_error = problems[-1]
            reservations.move(reservation, "retry", now, by, some(problems, 3))
        if any(len(case.claims[each.instance_id]) >= MOST_FAILED_TRIES for each in failed):
            reason = f"{MOST_FAILED_TRIES} hosts were tried; the last, {reservation.last_error}"
            reservations.give_up(reservation, "refused", reason, now, by)
        self._booked = self.tools.courier.book(case, now)

    def _commit(self, case: Case, now: int) -> None:
        for claim in case.standing():
            claims.move(claim, "start", now)
            case.instances[claim.instance_id].state = "starting"
        reservations.move(case.reservation, "commit", now, self.tools.name, "the guests may start")
        self._booked = self.tools.courier.book(case, now)

    def _write(self, rule: Rule) -> None:
        while not self._try_undecided(rule):
            pass
        self._leave_if_given_up()

    def _leave_if_given_up(self) -> None:
        if self.reservation.state in ("reverting", "reverted"):
            raise GivenUp

    def _try_undecided(self, rule: Rule) -> bool:
        def in_time(case: Case, now: int) -> None:
            reservation = case.reservation
            if reservations.overdue(reservation, now):
                reason = f"the deadline passed while it was {reservation.state}"
                if reservation.last_error:
                    reason += f"; {reservation.last_error}"
                reservations.give_up(reservation, "expired", reason, now, self.tools.name)
            if reservations.undecided(reservation):
                rule(case, now)

        return self._try(in_time)

    def _try(self, rule: Rule) -> bool:
        """Apply a rule and store the result, if the reservation is still this job's."""
        reservation, now = self.reservation, self.tools.desk.now()
        if reservation.token != self.token:
            raise Suspended
        try:
            rule(self.file.case, now)
        except Exception:
            self.file.reload()  # the undo must not store half a step
            raise
        lease = self.tools.timing.lease_ms
        # Renewing at every write would also rewrite the index on due_at at every write.
        if reservation.owner and (reservation.due_at or 0) - now <= lease * 3 // 4:
            reservation.due_at = now + lease
        return self.file.save(fenced=True)

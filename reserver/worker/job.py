"""The steps that every flow shares: hold claims, have their hosts confirm, commit or abandon."""

import abc
import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

from flows.exceptions import Suspended, TryAnotherHost
from reserver.model.rules import claims, reservations
from reserver.model.storage.records import ClaimRecord, HostRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import list_names
from reserver.worker.execution.order_sender import PendingOrders
from reserver.worker.lease import Lease, Tools, step
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.loop import Signal
from reserver.worker.scheduling.selection_batch import No, Selection, Wish

MOST_FAILED_TRIES = 100  # for one instance
_QUICK_PICKS = 20


class Failure(NamedTuple):
    problem: str
    blame: bool  # it counts against the host


Failures = dict[str, Failure]  # by claim


class Job(Lease, abc.ABC):
    def __init__(self, tools: Tools, file: OpenRecord) -> None:
        super().__init__(tools, file)
        self.placed = Signal()  # its first choice of hosts is stored
        self.ended = Signal()
        self._failed: Failures = {}  # on their way from a step to its revert
        self._booked: set[str] = set()

    @abc.abstractmethod
    def _wish(self) -> Wish | None:
        """What is still to be placed."""

    @abc.abstractmethod
    def _hold(self, wish: Wish, answer: Selection | No, unit: UnitOfWork, now: int) -> None:
        """Turn the placer's answer into claims, or give up."""

    @abc.abstractmethod
    def _undo(self, unit: UnitOfWork, now: int) -> None:
        """Give up all that the reservation holds."""

    def close(self) -> None:
        """The flow's run has ended, in whatever way."""
        self.tools.loop.set(self.placed)

    @step
    def abandon(self, error: str) -> None:
        def finish(unit: UnitOfWork, now: int) -> None:
            # Only a fault in a step comes here undecided.
            reason = f"the worker failed: {error}"[:1000]
            reservations.give_up(unit.reservation, "refused", reason, now, self.tools.name)
            if unit.reservation.state == "reverting":
                self._undo(unit, now)
                reservations.finish_revert(unit, now, self.tools.name)
            self._booked = self.tools.courier.book(unit, now)

        while not self._try(finish):
            pass
        self.tools.loop.set(self.placed)
        self.tools.courier.deliver(self.file, self._booked)

    @step
    def reserve(self) -> None:
        tries, drifted = 0, dict[str, str]()
        while wish := self._wish():
            wish.again, tries = tries > 0, tries + 1
            if tries > _QUICK_PICKS:  # no race is lost this often: the ledger may have drifted
                wish.exclude = {**wish.exclude, **drifted}
                self.tools.loop.sleep(min(0.5, tries / 1000))
            answer = self.tools.placer.choose(wish)
            stored = False
            try:
                stored = self._try_undecided(functools.partial(self._hold, wish, answer))
            finally:
                if isinstance(answer, Selection):
                    held = stored and self.reservation.state == "reserved"
                    self.tools.placer.stored(answer, held)
            self._leave_if_given_up()
            if not stored and tries >= _QUICK_PICKS and isinstance(answer, Selection):
                drifted |= self.tools.placer.drifted(answer.routes)
            if stored and reservations.queued(self.reservation):
                raise Suspended
        self.tools.loop.set(self.placed)

    @step
    def confirm(self) -> None:
        self._write(self._offer)
        resends = 0
        while self.reservation.state == "confirming":
            offered = [each for each in self.file.unit.live_claims() if each.state == "offered"]
            parcel = self._ask(offered)
            self._write_or_leave(functools.partial(self._record, parcel, not resends))
            if self.reservation.state == "confirming":
                self._pause(parcel, resends)
                resends += 1

    @step
    def drop_failed(self) -> None:
        failures, self._failed = self._failed, {}
        if failures and reservations.undecided(self.reservation):
            # Not `_write`: a revert that raises would keep the earlier ones from running.
            while not self._try_undecided(functools.partial(self._drop_failed, failures)):
                pass
            dropped = [c for c in self.file.unit.all_claims() if c.id in self._booked]
            self.tools.placer.reconsider(claim.host for claim in dropped)
            for instance_id in dict.fromkeys(claim.instance_id for claim in dropped):
                self.tools.courier.deliver_later(instance_id, self._booked)

    @step
    def commit(self) -> None:
        self._write(self._commit)

    @step
    def start(self) -> None:
        self.tools.courier.deliver(self.file, self._booked)

    def _tried(self) -> dict[str, str]:
        failed = (each for each in self.file.unit.own_claims() if each.error is not None)
        return {claim.host: "was already tried" for claim in failed}

    def _refuse(self, answer: No, now: int) -> None:
        reservation, (cause, reason) = self.reservation, (answer.cause, answer.reason)
        if reservation.state != "pending":
            cause, reason = "refused", f"{reservation.last_error}. {reason}"
        elif reservation.request.queue_for and reservation.kind == "boot":
            reason = f"It waited {reservation.request.queue_for:g} s. {reason}"
        reservations.give_up(reservation, cause, reason, now, self.tools.name)

    def _offer(self, unit: UnitOfWork, now: int) -> None:
        if unit.reservation.state == "reserved":
            held = [each for each in unit.live_claims() if each.state == "held"]
            for claim in held:
                claims.transition(claim, "offer", now)
            hosts = list_names(list({claim.host: None for claim in held})) or "no new host"
            reservations.transition(
                unit.reservation, "offer", now, self.tools.name, f"asked {hosts}"
            )

    def _ask(self, to_order: list[ClaimRecord]) -> PendingOrders:
        """Send the orders, and wait for the answers while keeping the lease."""
        tools, routes = self.tools, self.file.unit.routes
        to_order = [each for each in to_order if not routes[each.host].fenced]
        parcel = tools.courier.send(self.file.unit, to_order)
        self._wait(parcel.complete, tools.timeouts.order_seconds)
        for claim in to_order:
            if not parcel.reached(claim):
                tools.placer.unanswered(routes[claim.host])
        return parcel

    def _pause(self, parcel: PendingOrders, resends: int) -> None:
        if parcel.complete.is_set and (resends or not parcel.stale):
            timeouts = self.tools.timeouts
            self._wait(Signal(), min(timeouts.back_off_ms(resends) / 2000, timeouts.order_seconds))
        self.file.reload()  # for the host's epoch and agent, which may have changed

    def _write_or_leave(self, rule: Callable[[UnitOfWork, int], Failures]) -> None:
        """Store what the rule records, and try other hosts for the failures that it finds."""
        failures: Failures = {}

        def judge(unit: UnitOfWork, now: int) -> None:
            nonlocal failures
            # A write that lost a race is decided again, perhaps with more answers: the last counts.
            failures = rule(unit, now)

        self._write(judge)
        if failures:
            self._failed = failures
            raise TryAnotherHost

    def _record(self, parcel: PendingOrders, first: bool, unit: UnitOfWork, now: int) -> Failures:
        reservation, standing = unit.reservation, unit.live_claims()
        failures = {
            claim.id: failure
            for claim in standing
            if claim.state == "offered"
            and (failure := self._judge(parcel, claim, claim.since, first, now))
        }
        if reservation.state == "confirming" and all(c.state == "prepared" for c in standing):
            reservations.transition(
                reservation, "confirm", now, self.tools.name, "every host is ready"
            )
        return failures

    def _judge(
        self, parcel: PendingOrders, claim: ClaimRecord, since: int, first: bool, now: int
    ) -> Failure | None:
        """Record the host's answer. Its refusal, or its silence since then, is a failure."""
        unit, answer, patience = (
            self.file.unit,
            parcel.answer(claim),
            self.tools.timeouts.confirm_ms,
        )
        if answer is not None and answer.version == claim.version:
            claims.answered(unit, claim, answer, now)
            if answer.outcome == "refused":
                # With no guard on capacity, a host is right to refuse what overbooks it.
                blame = not (answer.blameless or self.tools.placer.optimistic)
                return Failure(f"refused: {claim.error}", blame)
        elif unit.routes[claim.host].fenced:
            return Failure("is fenced", False)
        # An old epoch is no fault of the host's, so it gets one more order.
        elif now - since >= patience and not (parcel.stale and first):
            problem = f"did not answer within {patience / 1000:g} s ({parcel.problem(claim)})"
            return Failure(problem, True)
        elif not parcel.stale:
            unit.reservation.last_error = f"{claim.host}: {parcel.problem(claim)}"
        return None

    def _drop_failed(self, failures: Failures, unit: UnitOfWork, now: int) -> None:
        reservation, by = unit.reservation, self.tools.name
        failed = [each for each in unit.live_claims() if each.id in failures]
        for claim in failed:
            problem, blame = failures[claim.id]
            claims.drop(claim, now, erase=not claim.inherit, error=problem)
            if blame:
                unit.extra_writes.check_version(HostRecord, claim.host).blame = problem
        if failed:
            problems = [f"{claim.host} {claim.error}" for claim in failed]
            reservation.last_error = problems[-1]
            if reservation.state == "confirming":
                reservations.transition(reservation, "retry", now, by, list_names(problems, 3))
            else:
                reservations.note(reservation, now, by, list_names(problems, 3))
        kept = [claim for claim in failed if claim.keep_disk and not claim.inherit]
        if kept and not any(each.reported_state == "running" for each in unit.live_claims()):
            reason = (
                f"{kept[0].host} {kept[0].error}. It may have run since the backup, and another "
                f"host would start it on a new disk; its own is {kept[0].disk}"
            )
            reservations.give_up(reservation, "refused", reason, now, by)
        tries = collections.Counter(each.instance_id for each in unit.own_claims())
        if max(tries.values()) >= MOST_FAILED_TRIES:
            reason = f"{MOST_FAILED_TRIES} hosts were tried; the last, {reservation.last_error}"
            reservations.give_up(reservation, "refused", reason, now, by)
        self._booked = self.tools.courier.book(unit, now)

    def _commit(self, unit: UnitOfWork, now: int) -> None:
        for claim in unit.live_claims():
            claims.transition(claim, "start", now)
            if (instance := unit.instances[claim.instance_id]).state == "held":
                instance.state = "starting"
        assert all(each.state != "held" for each in unit.instances.values()), "one has no claim"
        reservations.transition(
            unit.reservation, "commit", now, self.tools.name, "the guests may start"
        )
        self._booked = self.tools.courier.book(unit, now)

"""The steps that boots and moves share, each beside its undo.

The reservation's row is the flow's logbook. A step stores its progress in the same transaction as
its change, and does nothing if the row shows it done. So a flow is resumed by running it again.
For the same reason a step may store the next one's change with its own, if nothing comes between.
taskflow passes a step its arguments by name, from the store that the worker's `Runner` fills.
"""

import abc
import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace
from taskflow import retry, task

from flows.exceptions import GivenUp, Locked, Suspended, TryAnotherHost
from flows.protocols import (
    Failure,
    Failures,
    HostSelector,
    Lease,
    OrderSender,
    PendingOrders,
    Signal,
    Verdict,
)
from reserver.errors import NotFound, Unavailable
from reserver.model.kinds import KINDS
from reserver.model.query import Hints, PlacementQuery, Rejection, Selection, Wait
from reserver.model.rules import (
    claims,
    eviction,
    instances,
    live_moves,
    outbox,
    reconcile,
    reservations,
)
from reserver.model.specs.host import root_of
from reserver.model.storage.records import ClaimRecord, HostRecord
from reserver.model.storage.unit_of_work import Conflict, UnitOfWork
from reserver.model.text import list_names, span

LOG = logging.getLogger(__name__)

MOST_FAILED_TRIES = 100  # for one instance
_MOST_LOST_RACES = 20  # after so many, suspect that a host's counter has drifted
POLL_SECONDS = (0.02, 1)  # at first, and at most


def suspend_on_outage(method: Callable[..., None]) -> Callable[..., None]:
    """An outage of the ledger is no reason to revert: the flow leaves, and its lease expires."""

    @functools.wraps(method)
    def run(self: task.Task, lease: Lease, **others: Any) -> None:
        try:
            method(self, lease, **others)
        except (Unavailable, NotFound) as outage:
            raise lease.suspend(outage) from None

    return run


class Begin(task.Task):
    """Checks the deadline. Its undo runs last, and so gives up all that the reservation holds."""

    @suspend_on_outage
    def execute(self, lease: Lease) -> None:
        lease.check()

    @suspend_on_outage
    def revert(self, lease: Lease, sender: OrderSender, flow_failures: Any, **_: Any) -> None:
        def undo(unit: UnitOfWork, now: int) -> set[str]:
            # The reservation is still undecided only if a step has raised by mistake.
            error = "; ".join(f"{type(each).__name__}: {each}" for each in errors)
            reason = f"an internal error in Reserver, not a host's refusal: {error}"[:1000]
            reservations.give_up(unit.reservation, "refused", reason, now, lease.worker)
            if unit.reservation.state == "reverting":
                self.release(unit, now)
                reservations.finish_revert(unit, now, lease.worker)
            return outbox.take_due(unit, now, lease.timeouts.lease_ms)

        errors = [each.exception for each in flow_failures.values()]
        for error in errors:
            if not isinstance(error, GivenUp | TryAnotherHost):
                LOG.error("a step of reservation %s failed", lease.reservation.id, exc_info=error)
        sender.deliver(lease.record, lease.revert(undo))

    @abc.abstractmethod
    def release(self, unit: UnitOfWork, now: int) -> None:
        """Drop the reservation's claims."""


class Reserve(task.Task):
    """Selects hosts, and stores a claim for each instance that has none.

    It has no undo of its own, because a gang keeps its good claims from one try to the next.
    """

    @suspend_on_outage
    def execute(
        self,
        lease: Lease,
        selector: HostSelector,
        sender: OrderSender,
        hints: Hints,
        placed: Signal,
    ) -> None:
        lost_races, drifted, pause = 0, dict[str, str](), POLL_SECONDS[0]
        while query := self.query(lease.unit, hints):
            query = replace(query, owner=lease.reservation.id, earmark=lease.reservation.earmark)
            if lost_races >= _MOST_LOST_RACES:
                query = replace(query, exclude={**query.exclude, **drifted})
                lease.record.wait(min(0.5, lost_races / 1000))
            found = selector.select(query, hints.exact or query.follows_others, lost_races > 0)
            try:
                if isinstance(found, Wait):
                    _make_room(lease, selector, sender, found)
                    placed.set()
                    lease.wait(pause)
                    pause = min(pause * 2, POLL_SECONDS[1])
                else:
                    self._store(lease, selector, query, found)
            except Locked as locked:
                lease.reload()
                lease.wait(lease.timeouts.lease_ms / 1000, locked.unlocked)
            except Conflict:
                lease.reload()
                lost_races += 1
                if lost_races >= _MOST_LOST_RACES and isinstance(found, Selection):
                    drifted |= selector.drifted(found.charged)
            else:
                if reservations.queued(lease.reservation):
                    raise Suspended
        placed.set()
        park_at_goal(lease, "reserved")

    def _store(
        self,
        lease: Lease,
        selector: HostSelector,
        query: PlacementQuery,
        found: Selection | Rejection,
    ) -> None:
        stored = False
        try:
            lease.write(functools.partial(self.hold, lease, query, found), retry=False)
            stored = True
        finally:
            if isinstance(found, Selection):
                selector.note_write(found, stored)

    @abc.abstractmethod
    def query(self, unit: UnitOfWork, hints: Hints) -> PlacementQuery | None:
        """What is still to be placed, if anything."""

    @abc.abstractmethod
    def hold(
        self,
        lease: Lease,
        query: PlacementQuery,
        found: Selection | Rejection,
        unit: UnitOfWork,
        now: int,
    ) -> None:
        """Turn the selection into claims, or give up."""


class Confirm(task.Task):
    """Offers the claims, and waits until their hosts have prepared the guests."""

    @suspend_on_outage
    def execute(self, lease: Lease, selector: HostSelector, sender: OrderSender) -> None:
        def judge(orders: PendingOrders, unit: UnitOfWork, now: int) -> Verdict:
            failures = judge_answers(lease, selector, orders, unit.live_claims("offered"), now)
            ready = all(each.state == "prepared" for each in unit.live_claims())
            if ready and unit.reservation.state == "confirming":
                detail = "every host is ready"
                reservations.transition(unit.reservation, "confirm", now, lease.worker, detail)
                if unit.reservation.goal == "committed":
                    unit.pass_state()
                    commit(lease, unit, now)
            return unit.live_claims("offered"), failures

        # The offer is stored first, so the ledger knows every claim that a host may have seen.
        if lease.reservation.state == "reserved":
            lease.write(functools.partial(offer, lease))
        if lease.reservation.state == "confirming" and (
            failures := sender.send(lease, lease.unit.live_claims("offered"), judge)
        ):
            raise TryAnotherHost(failures)
        park_at_goal(lease, "confirmed")

    @suspend_on_outage
    def revert(
        self, lease: Lease, selector: HostSelector, sender: OrderSender, result: Any, **_: Any
    ) -> None:
        if failures := failures_of(result):
            end_try(lease, selector, sender, failures)


class Commit(task.Task):
    """Decides the outcome in one write, and then orders the guests started. It has no undo."""

    @suspend_on_outage
    def execute(self, lease: Lease, sender: OrderSender) -> None:
        if lease.reservation.state != "committed":
            lease.write(functools.partial(commit, lease))
        sender.deliver(lease.record, lease.due)


class AnotherHost(retry.Retry):
    """Repeats a try. The deadline and the hosts already tried bound that, not a count here."""

    def execute(self, history: retry.History) -> int:
        return len(history) + 1

    def on_failure(self, history: retry.History) -> retry.Decision:
        return retry.RETRY if history.caused_by(TryAnotherHost, index=-1) else retry.REVERT_ALL


def offer(lease: Lease, unit: UnitOfWork, now: int) -> None:
    if unit.reservation.state == "reserved":
        held = unit.live_claims("held")
        for claim in held:
            claims.transition(claim, "offer", now)
        hosts = list_names(list({claim.host: None for claim in held}))
        detail = f"asked {hosts} to prepare" if hosts else "no new host needs to be asked"
        reservations.transition(unit.reservation, "offer", now, lease.worker, detail)


def commit(lease: Lease, unit: UnitOfWork, now: int) -> None:
    for claim in unit.live_claims():
        instance = unit.instances[claim.instance_id]
        if instance.move and instance.move.live and claim.source is not None:
            source = reconcile.source(unit, instance)
            live_moves.begin(instance, source, claim, now, lease.timeouts.live_ms)
        else:
            claims.transition(claim, "start", now)
        if instance.state in ("held", "evicted"):
            instance.eviction = instance.eviction if instance.live else None
            instances.transition(instance, "commit")
            instances.meter(instance, now)
            eviction.start_lifetime(instance, lease.timeouts.grace_ms, now)
    assert all(each.state != "held" for each in unit.instances.values()), "one has no claim"
    is_live = "migrate" in KINDS[unit.reservation.kind].steps
    detail = "the guests may migrate" if is_live else "the guests may start"
    reservations.transition(unit.reservation, "commit", now, lease.worker, detail)
    lease.due = outbox.take_due(unit, now, lease.timeouts.lease_ms)


def wait_for_drops(lease: Lease, claims_of: Callable[[UnitOfWork], Iterable[ClaimRecord]]) -> None:
    """A claim that was given up may use its disk until its host has answered the drop."""
    pause = POLL_SECONDS[0]
    while any(each.state == "dropping" for each in claims_of(lease.unit)):
        lease.wait(pause)
        lease.reload()
        pause = min(pause * 2, POLL_SECONDS[1])


def already_tried(unit: UnitOfWork) -> dict[str, str]:
    """The hosts that the next query must exclude."""
    return {c.host: "was already tried" for c in unit.own_claims() if c.error is not None}


def reject(lease: Lease, rejection: Rejection, now: int) -> None:
    reservation, cause, reason = lease.reservation, rejection.cause, rejection.reason
    if reservation.state != "pending":
        cause, reason = "refused", f"{reservation.last_error}. {reason}"
    elif reservation.request.queue_for and KINDS[reservation.kind].may_queue:
        reason = f"It waited {span(reservation.request.queue_for)}. {reason}"
    reservations.give_up(reservation, cause, reason, now, lease.worker)


def judge_answers(
    lease: Lease,
    selector: HostSelector,
    orders: PendingOrders,
    asked: list[ClaimRecord],
    now: int,
    since: int | None = None,
) -> Failures:
    """Record the hosts' answers. A refusal is a failure, and so is a silence that lasts too long.

    A silence is counted from `since`, or else from the claim's last transition.
    """
    unit, timeout, failures = lease.unit, lease.timeouts.confirm_ms, {}
    for claim in asked:
        answer, route = orders.answer(claim), unit.routes[claim.host]
        if answer is not None:
            outbox.record_answer(unit, claim, answer, now)
            if answer.outcome == "refused":
                # With no guard on capacity, a host is right to refuse what would overbook it.
                blame = not (answer.blameless or selector.optimistic)
                failures[claim.id] = Failure(f"refused: {claim.error}", blame)
            continue
        if route.fenced:
            failures[claim.id] = Failure("is fenced", False)
            continue
        if not orders.reached(claim):
            selector.note_silence(route)
        # An old epoch is no fault of the host's, so it gets one more order.
        if now - (since or claim.since) >= timeout and (orders.resends or not orders.stale):
            problem = f"did not answer within {timeout / 1000:g} s ({orders.problem(claim)})"
            failures[claim.id] = Failure(problem, True)
        elif not orders.stale:
            unit.reservation.last_error = f"{claim.host}: {orders.problem(claim)}"
    return failures


def failures_of(result: Any) -> Failures:
    """Given what taskflow hands to a step's undo, the failures that the step itself raised."""
    error = getattr(result, "exception", None)
    return error.args[0] if isinstance(error, TryAnotherHost) else {}


def end_try(
    lease: Lease,
    selector: HostSelector,
    sender: OrderSender,
    failures: Failures,
    also: Callable[[UnitOfWork, int], None] | None = None,
) -> None:
    """Drop the claims that failed. The rule `also` is stored in the same write."""

    def drop(unit: UnitOfWork, now: int) -> set[str]:
        _drop_failed(unit, failures, now, lease.worker)
        if also:
            also(unit, now)
        if not reservations.undecided(unit.reservation):
            return set()  # Begin's undo sends the drops
        return outbox.take_due(unit, now, lease.timeouts.lease_ms)

    due: set[str] = set()
    # An undo that raises would keep the earlier ones from running. The next try raises it again.
    with contextlib.suppress(GivenUp):
        due = lease.write(drop)
    dropped = [each for each in lease.unit.all_claims() if each.id in due or each.id in failures]
    selector.invalidate(name for c in dropped for name in (c.host, *map(root_of, c.allocations)))
    for instance_id in dict.fromkeys(each.instance_id for each in dropped if each.id in due):
        sender.deliver_later(instance_id, due)


def _make_room(lease: Lease, selector: HostSelector, sender: OrderSender, wait: Wait) -> None:
    """One write marks the victims and earmarks their room."""

    def store(unit: UnitOfWork, now: int) -> None:
        reservation = unit.reservation
        reservation.last_error = wait.reason
        if wait.earmark:
            unit.extra_writes, reservation.earmark = wait.guards, wait.earmark
            reservation.expected_at = None
            # A queued request's deadline has so far included its whole time in the queue.
            earlier = 0 if reservations.may_wait(reservation) else reservation.expires_at or 0
            # Nor may a later try outlast the intervals that the rest of its gang have.
            is_bound = reservation.spec.lifetime and unit.live_claims()
            reservation.expires_at = earlier if is_bound else max(earlier, wait.deadline)
            evicts = f"it evicts {list_names(list(wait.due))}, and " if wait.due else ""
            reservations.note(reservation, now, lease.worker, f"{evicts}{wait.reason}")

    lease.write(store, retry=False)
    selector.invalidate(wait.earmark.hosts if wait.earmark else ())
    for instance_id, due in wait.due.items():
        sender.deliver_later(instance_id, due)


def _drop_failed(unit: UnitOfWork, failures: Failures, now: int, by: str) -> None:
    reservation = unit.reservation
    failed = [each for each in unit.live_claims() if each.id in failures]
    for claim in failed:
        problem, blame = failures[claim.id]
        claims.drop(claim, now, erase=not claim.inherit, error=problem)
        if blame:
            unit.extra_writes.check_version(HostRecord, claim.host).blame = problem
    if problems := [f"{claim.host} {claim.error}" for claim in failed]:
        reservation.last_error = problems[-1]
        if reservation.state == "confirming":
            reservations.transition(reservation, "retry", now, by, list_names(problems, 3))
        else:
            reservations.note(reservation, now, by, list_names(problems, 3))
    kept = [claim for claim in failed if claim.keep_disk and not claim.inherit]
    if kept and not any(each.reported_state == "running" for each in unit.live_claims()):
        reason = (
            f"{kept[0].host} {kept[0].error}. The guest may have run since the backup was made, "
            f"and another host would start it on a new disk. Its own disk is {kept[0].disk}"
        )
        reservations.give_up(reservation, "refused", reason, now, by)
    tries = collections.Counter(each.instance_id for each in unit.own_claims())
    if max(tries.values()) >= MOST_FAILED_TRIES:
        reason = f"{MOST_FAILED_TRIES} hosts were tried; the last, {reservation.last_error}"
        reservations.give_up(reservation, "refused", reason, now, by)


def park_at_goal(lease: Lease, *goals: str) -> None:
    """Leave the reservation with no owner, if its caller has asked only for one of these."""

    def park(unit: UnitOfWork, now: int) -> None:
        # The write is guarded, so a goal that was raised meanwhile is not missed.
        if unit.reservation.goal in goals:
            reservations.park(unit.reservation)

    if lease.reservation.goal in goals:
        lease.write(park)
        if lease.reservation.owner is None:
            raise Suspended

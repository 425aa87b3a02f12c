"""The flow of a move or a resize. The destination is held, and answers, before anything stops.

What follows the commit, and the way back to the source, is in `reserver.model.rules.reconcile`. A
live move skips the stop, and what follows its commit is in `reserver.model.rules.live_moves`.
"""

from typing import Any

from msgspec.structs import replace
from taskflow import task
from taskflow.patterns import linear_flow

from flows import steps
from flows.exceptions import TryAnotherHost
from flows.protocols import (
    HostSelector,
    Lease,
    MoveThrottle,
    OrderSender,
    PendingOrders,
    Signal,
    Verdict,
)
from flows.steps import suspend_on_outage
from reserver.model.kinds import KINDS
from reserver.model.query import Hints, MovingInstance, PlacementQuery, Rejection, Selection
from reserver.model.rules import claims, reconcile, reservations
from reserver.model.specs.request import Request
from reserver.model.storage import charges
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.storage.unit_of_work import Conflict, UnitOfWork
from reserver.model.text import list_names

_THROTTLE_POLL_SECONDS = 0.25


def flow() -> linear_flow.Flow:
    one_try = linear_flow.Flow("try", retry=steps.AnotherHost("another-host"))
    one_try.add(Reserve("reserve"), Check("check"), StopSource("stop"), Confirm("confirm"))
    first = Begin("begin"), AwaitEarlierMoves("await-earlier-moves")
    return linear_flow.Flow("move").add(*first, one_try, steps.Commit("commit"))


class Begin(steps.Begin):
    def release(self, unit: UnitOfWork, now: int) -> None:
        for instance in unit.moving_instances():
            reconcile.turn_back(unit, instance, now)


class AwaitEarlierMoves(task.Task):
    """A plan may give a move the room that others leave. It holds nothing until they have left."""

    @suspend_on_outage
    def execute(self, lease: Lease, placed: Signal) -> None:
        if not (earlier := reservations.earlier_moves(lease.unit)):
            return
        steps.park_at_goal(lease, "reserved", "confirmed")
        placed.set()
        pause = steps.POLL_SECONDS[0]
        while earlier := lease.under_way(earlier):
            _postpone_deadline(lease, pause)
            lease.wait(pause)
            lease.reload()  # It may have been cancelled.
            pause = min(pause * 2, steps.POLL_SECONDS[1])


class Reserve(steps.Reserve):
    """Holds a second claim for each instance, on the disk that it already has."""

    def query(self, unit: UnitOfWork, hints: Hints) -> PlacementQuery | None:
        reservation, members = unit.reservation, unit.moving_instances()
        if reservation.state not in ("pending", "reserved") or unit.live_claims() or not members:
            return None
        request, tried = reservation.spec, steps.already_tried(unit)
        moving = [MovingInstance.of(each, reconcile.source(unit, each)) for each in members]
        if not KINDS[reservation.kind].changes_size:
            return PlacementQuery.for_move(moving, request, tried)
        old = members[0].spec.size()
        growth = {r: n - old.get(r, 0) for r, n in request.size().items() if n > old.get(r, 0)}
        query = PlacementQuery.for_move([replace(moving[0], spec=request)], Request(), tried)
        return replace(query, resize=True, quota=growth if reservation.state == "pending" else {})

    def hold(
        self,
        lease: Lease,
        query: PlacementQuery,
        found: Selection | Rejection,
        unit: UnitOfWork,
        now: int,
    ) -> None:
        members = [unit.instances[each.id] for each in query.moving]
        had = members[0].spec.size().get("DISK_GB", 0) if query.resize else 0
        if query.moving[0].spec.size().get("DISK_GB", had) < had:  # which every host would refuse
            found = Rejection("refused", f"A disk cannot shrink: DISK_GB must be at least {had}.")
        if isinstance(found, Rejection):
            if earlier := reservations.earlier_moves(unit):
                why = f"It was to have the room that these moves free: {list_names(earlier)}."
                found = replace(found, reason=f"{found.reason} {why}")
            steps.reject(lease, found, now)
            return
        held = claims.hold(unit, members, found, now)
        for instance, moving, claim in zip(members, query.moving, held, strict=True):
            source = reconcile.source(unit, instance)
            claim.disk, claim.inherit, claim.source = source.disk, True, source.number
            claim.replaces = source.id if claim.host == source.host else None
            claim.purpose = "receive" if _is_live(instance) else None
            if instance.move and moving.spec != instance.spec:
                instance.move = replace(instance.move, spec=moving.spec)
        detail = f"held on {list_names(list(found.routes))}"
        reservations.note_held(unit.reservation, now, lease.worker, detail)


class _DropsDestinations(task.Task):
    """The members of a group must agree on a domain, so if one fails, all are placed again."""

    @suspend_on_outage
    def revert(
        self,
        lease: Lease,
        selector: HostSelector,
        sender: OrderSender,
        throttle: MoveThrottle,
        result: Any,
        **_: Any,
    ) -> None:
        def drop_the_rest(unit: UnitOfWork, now: int) -> None:
            for claim in unit.live_claims():
                claims.drop(claim, now, erase=False)
            _count_in_flight(unit, {})

        if failures := steps.failures_of(result):
            throttle.leave(lease)
            steps.end_try(lease, selector, sender, failures, drop_the_rest)


class Check(_DropsDestinations):
    """Waits for a turn on both hosts, then asks if the destination has the room and the disk."""

    @suspend_on_outage
    def execute(
        self, lease: Lease, selector: HostSelector, sender: OrderSender, throttle: MoveThrottle
    ) -> None:
        def judge(orders: PendingOrders, unit: UnitOfWork, now: int) -> Verdict:
            asked = [each for each in unit.live_claims() if each.id in orders.versions]
            failures = steps.judge_answers(lease, selector, orders, asked, now, since=began)
            return [each for each in asked if orders.answer(each) is None], failures

        if lease.reservation.state == "reserved":
            began = _take_turn(lease, throttle)
            if failures := sender.send(lease, lease.unit.live_claims(), judge):
                raise TryAnotherHost(failures)


class StopSource(task.Task):
    """Stops the guests. They stay stopped from one try to the next, so Begin's undo starts them."""

    @suspend_on_outage
    def execute(self, lease: Lease, selector: HostSelector, sender: OrderSender) -> None:
        def stop(unit: UnitOfWork, now: int) -> None:
            cold = [each for each in unit.moving_instances() if not _is_live(each)]
            may_stop = "stop" in KINDS[unit.reservation.kind].steps
            if not may_stop and any(
                i.desired_power == "running" and i.state != "moving" for i in cold
            ):
                reason = "its guest was started after the move was planned, so try again"
                reservations.give_up(unit.reservation, "refused", reason, now, lease.worker)
                return
            stopped = [each for each in cold if reconcile.stop_source(unit, each, now)]
            if hosts := list_names(sorted({reconcile.source(unit, i).host for i in stopped})):
                reservations.note(unit.reservation, now, lease.worker, f"stopping on {hosts}")
            reconcile.settle(unit, now)

        def judge(orders: PendingOrders, unit: UnitOfWork, now: int) -> Verdict:
            reconcile.settle(unit, now)
            asked = _sources(unit, "stopping")
            failures = steps.judge_answers(lease, selector, orders, asked, now)
            for claim in (each for each in asked if each.id in failures):
                problem = f"{claim.host} {failures[claim.id].problem}"
                reason = f"the guest could not be stopped: {problem}"
                reservations.give_up(unit.reservation, "refused", reason, now, lease.worker)
            return _sources(unit, "stopping"), {}

        if lease.reservation.state != "reserved":
            return
        lease.write(stop)
        if stopping := _sources(lease.unit, "stopping"):
            sender.send(lease, stopping, judge)
        steps.wait_for_drops(lease, UnitOfWork.own_claims)


class Confirm(_DropsDestinations, steps.Confirm):
    """Prepares the guests at their destinations as a boot does, and is undone as Check is."""


def _is_live(instance: InstanceRecord) -> bool:
    return bool(instance.move and instance.move.live)


def _sources(unit: UnitOfWork, *states: str) -> list[ClaimRecord]:
    sources = (reconcile.source(unit, each) for each in unit.moving_instances())
    return [each for each in sources if not states or each.state in states]


def _take_turn(lease: Lease, throttle: MoveThrottle) -> int:
    """Wait until the throttle admits the move on all its hosts, and give the time of that."""
    unit = lease.unit
    hosts = {c.host: c.instance_id for c in (*_sources(unit), *unit.live_claims())}
    down = bool(_sources(unit, "stopping", "stopped"))  # a guest that is down does not wait
    # A resumed move is already counted, and must not wait behind one that waits for it.
    if not down and not any(i.move and i.move.throttled_hosts for i in unit.moving_instances()):
        turn, seconds = throttle.enter(lease, set(hosts)), lease.timeouts.renew_seconds
        while not turn.is_set:
            _postpone_deadline(lease, seconds)
            turn.wait(seconds)

    def enter(unit: UnitOfWork, now: int) -> int:
        _count_in_flight(unit, hosts)
        unit.extra_writes.unguarded = (charges.MOVES,) if down else ()
        for host in hosts:
            unit.extra_writes.ceilings[charges.MOVES + host, charges.IN_FLIGHT] = throttle.per_host
        return now

    while True:
        try:
            return lease.write(enter, retry=False)
        except Conflict:  # other workers' moves have filled a host's counter
            lease.reload()
            _postpone_deadline(lease, _THROTTLE_POLL_SECONDS)
            lease.record.wait(_THROTTLE_POLL_SECONDS)


def _postpone_deadline(lease: Lease, seconds: float) -> None:
    """Nothing has stopped yet, so the wait for a turn does not count against the deadline."""
    ttl = lease.timeouts.hold_ms(None) + round(seconds * 1000)

    def postpone(unit: UnitOfWork, now: int) -> None:
        if (unit.reservation.expires_at or 0) - now < ttl * 3 // 4:
            unit.reservation.expires_at = now + ttl

    lease.write(postpone)


def _count_in_flight(unit: UnitOfWork, instance_by_host: dict[str, str]) -> None:
    for instance in unit.moving_instances():
        own = tuple(host for host, id in instance_by_host.items() if id == instance.id)
        instance.move = instance.move and replace(instance.move, throttled_hosts=own)

"""What callers do with reservations: create, commit, cancel, extend and retry them."""

import contextlib
from collections.abc import Iterator

from reserver.errors import Forbidden, NotFound, Refused, Unavailable
from reserver.model import limits
from reserver.model.query import Hints
from reserver.model.rules import claims, disputes, eviction, live_moves, quarantine, reservations
from reserver.model.specs.request import Request
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import span
from reserver.worker.execution.runner import Runner
from reserver.worker.hosts import restore
from reserver.worker.operations import admission
from reserver.worker.operations.admission import NewRequest
from reserver.worker.operations.in_flight import InFlight
from reserver.worker.operations.waiter import Outcome, Waiter
from reserver.worker.queries import diagnosis
from reserver.worker.runtime.batched_ledger import NewReservation, OpenRecord
from reserver.worker.runtime.loop import Batch, Stage, on_loop
from reserver.worker.runtime.timeouts import ms

_SHORT_QUEUE = 200  # a longer one is not looked through for each newcomer
_BUSY_SECONDS = 2


class Reservations:
    def __init__(self, runner: Runner, waiter: Waiter) -> None:
        self.loop, self._records, self._name = runner.loop, runner.records, runner.name
        self._runner, self._waiter = runner, waiter
        self._admitting, self._in_flight = 0, InFlight(self.loop)
        self._look_up: Batch[NewRequest, admission.Verdict] = Batch(
            self.loop, Stage.ADMIT, lambda new: runner.ledger.read(admission.look_up, new)
        )

    @on_loop
    def create(self, new: NewRequest, goal: str, seconds: float) -> Outcome:
        earlier = self._admit([new], goal).get(new.id)
        if earlier and (outcome := self._waiter.outcome(earlier)).done:
            return outcome
        return self._waiter.wait([earlier.reservation.id if earlier else new.id], seconds)[0]

    @on_loop
    def submit(self, new: list[NewRequest]) -> list[str]:
        ids = self.accept(new, "committed")
        self._waiter.wait_until_placed(ids)
        return ids

    def accept(self, new: list[NewRequest], goal: str) -> list[str]:
        """Store the requests, unless they are repeats, and start their flows in order."""
        repeats = self._admit(new, goal)
        return [repeats[each.id].reservation.id if each.id in repeats else each.id for each in new]

    @on_loop
    def raise_goal(self, id: str, goal: str) -> None:
        """To commit a move is also to commit those that must make room for it."""
        todo, seen = [self._records.open(id)], {id}
        for record in todo:
            earlier = reservations.earlier_moves(record.unit) if goal == "committed" else ()
            for each in (each for each in earlier if each not in seen):
                seen.add(each)
                with contextlib.suppress(NotFound):
                    todo.append(self._records.open(each))
        if any(each.unit.reservation.state in ("reverting", "reverted") for each in todo):
            del todo[1:]  # The others would restart their guests for nothing.
        for record in reversed(todo):
            self._raise_goal(record, goal, overrule=True)

    @on_loop
    def cancel(self, id: str, who: str | None = None, reason: str | None = None) -> None:
        def cancel(unit: UnitOfWork, now: int) -> bool:
            by, why = who or self._name, reason or f"{who or 'its caller'} cancelled it"
            reservations.give_up(unit.reservation, "cancelled", why, now, by)
            if unit.reservation.state != "reverting":
                for instance in unit.moving_instances():
                    if instance.move and instance.move.live:
                        live_moves.give_up(instance, why)
                return False
            self._overrule(unit, now, by)
            return True

        self._runner.take(self._records.open(id), cancel)

    @on_loop
    def extend(self, id: str, ttl: float) -> UnitOfWork:
        def extend(unit: UnitOfWork, now: int) -> bool:
            reservation = unit.reservation
            if reservations.overdue(reservation, now):
                return True  # it is too late, so its flow reverts it
            if reservations.undecided(reservation):
                parked = reservation.owner is None and (reservation.due_at or 0) > now
                reservation.expires_at = now + ms(ttl)
                eviction.extend_hold(unit, self._runner.timeouts.grace_ms, now)
                if parked:
                    reservations.park(reservation)
                reservations.note(reservation, now, self._name, f"it now expires in {span(ttl)}")
            return False

        if job := self._runner.take(self._records.open(id), extend):
            job.ended.wait(diagnosis.GRACE_MS / 1000)
        return self._records.open(id).unit

    @on_loop
    def retry(
        self,
        id: str,
        seconds: float,
        who: str | None = None,
        reason: str | None = None,
        by_operator: bool = True,
    ) -> UnitOfWork:
        def make_due(unit: UnitOfWork, now: int) -> bool:
            if reason or diagnosis.waits_for(unit, now, self._runner.timeouts):
                detail = f"retried: {reason}" if reason else "retried"
                reservations.note(unit.reservation, now, who or self._name, detail)
            # Not while undecided: its next step may be to expire, and remove a running guest.
            disputed = any(each.quarantine == quarantine.DISPUTED for each in unit.all_claims())
            if disputed and not disputes.undecided(unit):
                if not by_operator:
                    raise Forbidden(
                        f"reservation {id}: a host's report contradicts the restored ledger, "
                        "and only an operator may resolve that"
                    )
                self._overrule(unit, now, who or self._name)
            for claim in unit.all_claims():
                if claim.due_at is not None:
                    claims.schedule(claim, now)
            return unit.reservation.due_at is not None

        record = self._records.open(id)
        job = self._runner.take(record, make_due)
        due = {c.instance_id: None for c in record.unit.all_claims() if c.due_at is not None}
        ends = [self.loop.spawn(self._runner.sender.resend, each) for each in due]
        until = self.loop.monotonic() + seconds
        for ended in [*ends, job.ended] if job else ends:
            ended.wait(until - self.loop.monotonic())
        return self._records.open(id).unit

    def _admit(self, new: list[NewRequest], goal: str) -> dict[str, UnitOfWork]:
        """Return the earlier reservation of each request that repeats one, by the request's id."""
        admission.refuse_clashing_keys(new)
        repeats: dict[str, UnitOfWork] = {}
        todo, hints = new, Hints(exact=len(new) > 1)
        while todo:
            while self._in_flight.wait_for({name for each in todo for name in each.names()}):
                pass
            found = list(zip(todo, map(admission.passed, self._look_up.many(todo)), strict=True))
            todo = self._store([(n, s) for n, s in found if isinstance(s, Request)], goal, hints)
            repeats |= {
                n.id: self._repeat(n, u, goal) for n, u in found if isinstance(u, UnitOfWork)
            }
        return repeats

    def _store(
        self, fresh: list[tuple[NewRequest, Request]], goal: str, hints: Hints
    ) -> list[NewRequest]:
        """Start flows, which store the requests. Return those that must be looked up again."""
        fresh, later = _first_with_each_key(fresh)
        names = {name for new, _ in fresh for name in new.names()}
        if not fresh or self._in_flight.wait_for(names):
            return [new for new, _ in fresh] + later
        with self._in_flight.alone(names):
            with self._room_for(len(fresh)):
                if queuing := sum(bool(spec.queue_for) for _, spec in fresh):
                    self._let_the_queue_go_first(queuing)
                records = [self._accepted(new, spec, goal) for new, spec in fresh]
                jobs = [self._runner.run(record, hints) for record in records]
            for record in records:
                record.stored_or_ended.wait()
        for record, job in zip(records, jobs, strict=True):
            if not (record.is_stored or record.is_repeat):
                raise job.lease.failure or Unavailable("the worker has stopped")
        return [new for (new, _), r in zip(fresh, records, strict=True) if r.is_repeat] + later

    def _accepted(self, new: NewRequest, spec: Request, goal: str) -> NewReservation:
        now, request = self._records.now(), new.request
        ttl = round((request.queue_for or 0) * 1000) + self._runner.timeouts.hold_ms(request.ttl)
        reservation = reservations.new(new.id, "boot", request, goal, now, ttl)
        reservation.flavored = spec if request.flavor or request.booking else None
        reservation.request_id = new.request_id
        reservations.accept(reservation, now, self._name, self._runner.lease_ms())
        return NewReservation(self._records, UnitOfWork(reservation))

    def _repeat(self, new: NewRequest, earlier: UnitOfWork, goal: str) -> UnitOfWork:
        """A boot under the key of a hold commits it, and any repeat resumes an orphaned flow."""
        reservation = earlier.reservation
        goal = goal if new.request.key else reservation.goal
        if reservation.id in self._runner.jobs and goal == reservation.goal:
            return earlier
        record = OpenRecord(self._records, earlier.copy())  # other repeats have the same unit
        with contextlib.suppress(NotFound):
            self._raise_goal(record, goal, overrule=False)
        return record.unit

    def _raise_goal(self, record: OpenRecord, goal: str, overrule: bool) -> None:
        def raise_goal(unit: UnitOfWork, now: int) -> bool:
            reservation = unit.reservation
            quarantined = quarantine.any_in(unit.all_claims())
            if overrule and quarantined and reservations.undecided(reservation):
                self._resume_after_restore(unit, now)
            reservations.raise_goal(reservation, goal, now, self._name)
            # A live owner finds the new goal when its next write fails its guard.
            short_of_goal = reservation.state != reservation.goal
            parked = (
                reservation.owner is None and short_of_goal and not reservations.queued(reservation)
            )
            return reservation.due_at is not None and (parked or reservation.due_at <= now)

        self._runner.take(record, raise_goal)

    @contextlib.contextmanager
    def _room_for(self, flows: int) -> Iterator[None]:
        """An overloaded worker delays new work a little, then refuses it. Recovery goes on."""
        until = self.loop.monotonic() + _BUSY_SECONDS
        while len(self._runner.jobs) + self._admitting + flows > limits.FLOWS:
            if self.loop.monotonic() >= until:
                raise Unavailable(f"the worker is running {limits.FLOWS} flows; try again later")
            self.loop.sleep(0.05)
        self._admitting += flows
        try:
            yield
        finally:
            self._admitting -= flows

    def _let_the_queue_go_first(self, newcomers: int) -> None:
        queue = self._runner.queue
        queue.wake(now=queue.length < _SHORT_QUEUE)
        if queue.length + newcomers > limits.QUEUED:
            raise Unavailable(f"{limits.QUEUED} requests already wait for room; try again later")

    def _resume_after_restore(self, unit: UnitOfWork, now: int) -> None:
        """Quarantine suspended the hold's expiry, and now its caller has asked it to go on."""
        for claim in unit.all_claims():
            if claim.quarantine == quarantine.DUPLICATED:
                cost = disputes.cost_of_cancel(unit)
                raise Refused(f"{claim.error}: cancel this{cost}, and then adopt that copy")
        if disputes.would_boot(unit):
            self._refuse_if_hosts_are_unreported()
        self._overrule(unit, now, self._name)
        unit.reservation.expires_at = now + self._runner.timeouts.ttl_ms
        unit.reservation.due_at = now

    def _overrule(self, unit: UnitOfWork, now: int, by: str) -> None:
        if disputes.would_restart(unit):
            self._refuse_if_hosts_are_unreported()
        disputes.overrule(unit, now, by)

    def _refuse_if_hosts_are_unreported(self) -> None:
        if why := self._runner.ledger.read(restore.why_not_to_start):
            raise Refused(why)


def _first_with_each_key(
    fresh: list[tuple[NewRequest, Request]],
) -> tuple[list[tuple[NewRequest, Request]], list[NewRequest]]:
    """Set apart those that have the key of an earlier one. They must take no room from the rest."""
    first: dict[object, tuple[NewRequest, Request]] = {}
    later = [each[0] for each in fresh if first.setdefault(each[0].names()[-1], each) is not each]
    return list(first.values()), later

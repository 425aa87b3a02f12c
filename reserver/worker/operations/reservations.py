"""What callers do with reservations and instances. All of it runs on the runner's loop."""

import contextlib
import functools

from reserver.errors import BadInput, NotFound, Refused, Unavailable
from reserver.model import limits
from reserver.model.messages import results
from reserver.model.rules import claims, disputes, quarantine, reservations
from reserver.model.specs.request import Request
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.boot import BootJob
from reserver.worker.execution.runner import Runner
from reserver.worker.hosts import restore
from reserver.worker.operations import admission
from reserver.worker.operations.moves import Moves
from reserver.worker.operations.waiter import Waiter
from reserver.worker.queries import diagnosis
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.loop import Batch
from reserver.worker.runtime.timeouts import ms
from reserver.worker.scheduling import explain
from reserver.worker.scheduling.selection_batch import first_wish

_SHORT_QUEUE = 200  # a longer one is not looked through for each newcomer
_BUSY_SECONDS = 2


class Bookings:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._tools = runner, runner.tools
        self._admitting = 0
        self.moves, self.watch = Moves(runner), Waiter(runner)
        self._desk, self._loop = runner.tools.desk, runner.loop
        self._look_up: Batch[admission.Named, admission.Verdict] = runner.loop.batch(
            lambda named: runner.ledger.read(lambda reader: admission.look_up(reader, named))
        )

    def accept(
        self, named: list[admission.Named], ids: list[str], goal: str, request_id: str | None = None
    ) -> list[str]:
        """Store the requests under these ids, unless repeats, and start their flows in order."""
        _refuse_clashing_keys(named)
        self._await_room(len(named))
        self._admitting += len(named)
        try:
            return self._accept(named, list(ids), goal, request_id)
        finally:
            self._admitting -= len(named)

    def _accept(
        self, named: list[admission.Named], ids: list[str], goal: str, request_id: str | None
    ) -> list[str]:
        todo = list(range(len(named)))
        while todo:
            found = [admission.passed(v) for v in self._look_up.many([named[i] for i in todo])]
            new = {
                i: spec for i, spec in zip(todo, found, strict=True) if isinstance(spec, Request)
            }
            if queuing := sum(bool(spec.queue_for) for spec in new.values()):
                self._let_the_queue_go_first(queuing)
            units = [self._new_case(ids[i], named[i][1], spec, goal) for i, spec in new.items()]
            for unit in units:
                unit.reservation.request_id = request_id
            stored = self._desk.begin(units)
            for unit, written in zip(units, stored, strict=True):
                if written:
                    self._runner.run(
                        BootJob(self._tools, OpenRecord(self._desk, unit), len(named) > 1)
                    )
            repeats = {i: id for i, id in zip(todo, found, strict=True) if isinstance(id, str)}
            for i, id in repeats.items():
                ids[i] = id
            self._repeat(list(repeats.values()), goal)
            # A lost insert with a key is looked up again; without one, it is this call's repeat.
            todo = [i for i, ok in zip(new, stored, strict=True) if not ok and named[i][1].key]
            taken = self._desk.reservations.many([ids[i] for i in todo])
            for i, other in zip(todo, taken, strict=True):
                if other and other.reservation.key != named[i][1].key:
                    raise BadInput("token: already names another call")
        return ids

    def raise_goal(self, id: str, goal: str, adopt: bool = True) -> None:
        def raise_goal(unit: UnitOfWork, now: int) -> bool:
            reservation = unit.reservation
            if (
                adopt
                and reservations.undecided(reservation)
                and quarantine.any_in(unit.all_claims())
            ):
                for claim in unit.all_claims():
                    if claim.quarantine == quarantine.DUPLICATED:
                        cost = disputes.cost_of_cancel(unit)
                        raise Refused(f"{claim.error}: remove that copy, or cancel this{cost}")
                if disputes.would_boot(unit):
                    self._refuse_if_blind()
                # Its expiry was suspended by a restore, and now its caller has spoken.
                self._overrule(unit, now, self._tools.name)
                reservation.expires_at = now + self._tools.timeouts.ttl_ms
                reservation.due_at = now
            reservations.raise_goal(reservation, goal, now, self._tools.name)
            # A live owner finds the new goal when its next write fails its guard.
            parked = reservation.owner is None and reservation.state not in (
                reservation.goal,
                "pending",
            )
            return reservation.due_at is not None and (parked or reservation.due_at <= now)

        self._runner.take(self._desk.open(id), raise_goal)

    def cancel(self, id: str, who: str | None = None, reason: str | None = None) -> None:
        def cancel(unit: UnitOfWork, now: int) -> bool:
            by, why = who or self._tools.name, reason or "its caller cancelled it"
            reservations.give_up(unit.reservation, "cancelled", why, now, by)
            if unit.reservation.state != "reverting":
                return False
            self._overrule(unit, now, by)
            return True

        self._runner.take(self._desk.open(id), cancel)

    def extend(self, id: str, ttl: float) -> UnitOfWork:
        def extend(unit: UnitOfWork, now: int) -> bool:
            reservation = unit.reservation
            if reservations.overdue(reservation, now):
                return True  # too late: its flow reverts it
            if reservations.undecided(reservation):
                parked = reservation.owner is None and (reservation.due_at or 0) > now
                reservation.expires_at = now + ms(ttl)
                if parked:
                    reservations.park(reservation)
                reservations.note(reservation, now, self._tools.name, f"extended to {ttl:g} s")
            return False

        file = self._desk.open(id)
        if job := self._runner.take(file, extend):
            self._loop.wait(job.ended, diagnosis.GRACE_MS / 1000)
        return self._desk.open(id).unit

    def retry(
        self, id: str, seconds: float, who: str | None = None, reason: str | None = None
    ) -> UnitOfWork:
        def hasten(unit: UnitOfWork, now: int) -> bool:
            if reason or diagnosis.waits_for(unit, now, self._tools.timeouts):
                detail = f"retried: {reason}" if reason else "retried"
                reservations.note(unit.reservation, now, who or self._tools.name, detail)
            # Not while undecided: the next step may be to expire, and take a running guest along.
            disputed = any(each.quarantine == quarantine.DISPUTED for each in unit.all_claims())
            if disputed and not disputes.undecided(unit):
                self._overrule(unit, now, who or self._tools.name)
            for claim in unit.all_claims():
                if claim.due_at is not None and not claim.quarantine:
                    claim.due_at = now
            return unit.reservation.due_at is not None

        file = self._desk.open(id)
        job = self._runner.take(file, hasten)
        resend = self._tools.courier.resend
        owed = {c.instance_id: None for c in file.unit.all_claims() if c.due_at is not None}
        ends = [self._loop.spawn(functools.partial(resend, each)) for each in owed]
        until = self._loop.monotonic() + seconds
        for ended in [*ends, job.ended] if job else ends:
            self._loop.wait(ended, until - self._loop.monotonic())
        return self._desk.open(id).unit

    def release(self, instance_id: str, seconds: float) -> UnitOfWork:
        def release(unit: UnitOfWork, now: int) -> set[str] | None:
            instance = unit.instances[instance_id]
            if instance.state == "held":
                return None
            claims.release(unit, instance, now)
            return self._tools.courier.book(unit, now)

        file = self._desk.open_instance(instance_id)
        move = file.unit.instances[instance_id].move
        booked = file.edit(release)
        if move:  # its flow finds that there is nothing left to move
            parked = self._desk.open(move.reservation)
            self._runner.take(parked, lambda unit, _: reservations.parked(unit.reservation))
        if booked is None:
            self._release_hold(file.unit.instances[instance_id].reservation_id, seconds)
            return self.release(instance_id, seconds)

        def drop() -> None:
            self._tools.courier.deliver(file, booked)
            self._runner.queue.look()

        self._loop.wait(self._loop.spawn(drop), seconds)
        return self._desk.open_instance(instance_id).unit

    def apply_fence(self, instance_ids: list[str]) -> None:
        """Let a new fence answer for its host now. Cleanup would, too, as each order fell due."""

        def apply(id: str) -> None:
            file, courier = self._desk.open_instance(id), self._tools.courier
            courier.deliver_later(id, file.edit(courier.book))

        for ended in [self._loop.spawn(functools.partial(apply, id)) for id in instance_ids]:
            self._loop.join(ended)

    def explain(self, spec: Request) -> results.Explanation:
        wish = first_wish(spec)
        return self._tools.placer.rehearse([wish], functools.partial(explain.explain, wish))

    def capacity(self, spec: Request, by: str | None) -> results.Capacity:
        wish = first_wish(spec)
        return self._tools.placer.rehearse([wish], functools.partial(explain.capacity, wish, by))

    def _overrule(self, unit: UnitOfWork, now: int, by: str) -> None:
        if disputes.would_restart(unit):
            self._refuse_if_blind()
        disputes.overrule(unit, now, by)

    def _refuse_if_blind(self) -> None:
        if why := self._runner.ledger.read(restore.blind_spot):
            raise Refused(why)

    def _await_room(self, flows: int) -> None:
        """An overloaded worker delays new work a little, then refuses it. Recovery goes on."""
        until = self._loop.monotonic() + _BUSY_SECONDS
        while len(self._runner.jobs) + self._admitting + flows > limits.FLOWS:
            if self._loop.monotonic() >= until:
                raise Unavailable(f"the worker is running {limits.FLOWS} flows; try again later")
            self._loop.sleep(0.05)

    def _let_the_queue_go_first(self, newcomers: int) -> None:
        queue = self._runner.queue
        queue.look(now=queue.length < _SHORT_QUEUE)
        if queue.length + newcomers > limits.QUEUED:
            raise Unavailable(f"{limits.QUEUED} requests already wait for room; try again later")

    def _new_case(self, id: str, request: Request, spec: Request, goal: str) -> UnitOfWork:
        now, tools = self._desk.now(), self._tools
        ttl = round((request.queue_for or 0) * 1000) + tools.timeouts.hold_ms(request.ttl)
        reservation = reservations.new(id, "boot", request, goal, now, ttl)
        reservation.flavored = spec if request.flavor else None
        reservations.accept(reservation, now, tools.name, tools.lease_ms())
        return UnitOfWork(reservation)

    def _repeat(self, ids: list[str], goal: str) -> None:
        """A boot under the key of a hold commits it, and any repeat revives a lapsed flow."""
        for id, unit in zip(ids, self._desk.reservations.many(ids), strict=True):
            if unit and unit.reservation.due_at is not None:
                with contextlib.suppress(NotFound):
                    self.raise_goal(id, goal, adopt=False)

    def _release_hold(self, reservation_id: str, seconds: float) -> None:
        members = len(self._desk.open(reservation_id).unit.instances)
        if members > 1:
            raise Refused(
                f"it is one of {members} that are held together: "
                f"`reserver cancel {reservation_id}` gives up all of them"
            )
        self.cancel(reservation_id)
        self.watch.wait([reservation_id], max(seconds, 0.05))


def _refuse_clashing_keys(named: list[admission.Named]) -> None:
    first: dict[tuple[str, str], Request] = {}
    for where, request in named:
        if request.key:
            earlier = first.setdefault((request.project, request.key), request)
            if error := admission.differs(where, request, earlier):
                raise error

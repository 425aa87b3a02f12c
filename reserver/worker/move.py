"""A move or a resize: what the steps of `flows.move` do, up to the commit.

What comes after it, and the way back to the source, is in `model.settling`.
"""

import functools

from msgspec.structs import replace

from reserver.model.rules import claims, reconcile, reservations
from reserver.model.specs.request import Request
from reserver.model.storage import charges
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import list_names
from reserver.worker.execution.order_sender import PendingOrders
from reserver.worker.job import Failures, Job
from reserver.worker.lease import Tools, step
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.loop import Signal
from reserver.worker.scheduling.selection_batch import Mover, No, Selection, Wish

_LANE_POLL_SECONDS = 0.25
_DROP_POLL_SECONDS = 1


def wish_for(movers: list[Mover], within: Request, exclude: dict[str, str]) -> Wish:
    return Wish(movers[0].spec, 1, 1, exclude, movers=movers, within=within)


def mover(instance: InstanceRecord, home: ClaimRecord) -> Mover:
    return Mover(instance.id, instance.spec, home.host, home.allocations, home.domain)


class MoveJob(Job):
    def __init__(
        self, tools: Tools, file: OpenRecord, planned: dict[str, str] | None = None
    ) -> None:
        super().__init__(tools, file)
        self._planned = planned or {}
        self._turn: Signal | None = None

    def close(self) -> None:
        super().close()
        self._leave_lane()

    @step
    def check(self) -> None:
        if self.reservation.state != "reserved":
            return
        self._take_lanes()
        began, resends = self.tools.desk.now(), 0
        ready: set[str] = set()
        while unchecked := [c for c in self.file.unit.live_claims() if c.id not in ready]:
            parcel = self._ask(unchecked)
            self._write_or_leave(functools.partial(self._record_check, parcel, began, not resends))
            # A refusal that came during the write is asked for again, and judged then.
            ready |= {c.id for c in unchecked if (a := parcel.answer(c)) and a.outcome == "done"}
            if any(each.id not in ready for each in unchecked):
                self._pause(parcel, resends)
                resends += 1

    @step
    def stop_source(self) -> None:
        if self.reservation.state != "reserved":
            return
        self._write(self._order_stops)
        resends = 0
        while stopping := self._stopping():
            parcel = self._ask(stopping)
            self._write(functools.partial(self._record_stops, parcel, not resends))
            if self._stopping():
                self._pause(parcel, min(resends, 3))
                resends += 1
        pause = 0.02
        while any(each.state == "dropping" for each in self.file.unit.own_claims()):
            self._wait(Signal(), pause)
            self.file.reload()
            pause = min(pause * 2, _DROP_POLL_SECONDS)

    def _members(self) -> list[InstanceRecord]:
        id, instances = self.reservation.id, self.file.unit.instances.values()
        return [each for each in instances if each.move and each.move.reservation == id]

    def _sources(self) -> list[ClaimRecord]:
        return [reconcile.source(self.file.unit, each) for each in self._members()]

    def _stopping(self) -> list[ClaimRecord]:
        return [each for each in self._sources() if each.state == "stopping"]

    def _review(self, now: int) -> None:
        super()._review(now)
        if not self._members():
            reason = "its instance was released, or failed, meanwhile"
            reservations.give_up(self.reservation, "cancelled", reason, now, self.tools.name)

    def _wish(self) -> Wish | None:
        unit, reservation, members = self.file.unit, self.reservation, self._members()
        if reservation.state not in ("pending", "reserved") or unit.live_claims() or not members:
            return None
        movers = [
            replace(mover(each, reconcile.source(unit, each)), planned=self._planned.get(each.id))
            for each in members
        ]
        if reservation.kind == "move":
            return wish_for(movers, reservation.request, self._tried())
        wish = wish_for([replace(movers[0], spec=reservation.request)], Request(), self._tried())
        wish.resize = True
        if reservation.state == "pending":
            old, new = members[0].spec.size(), reservation.request.size()
            wish.quota = {r: n - old.get(r, 0) for r, n in new.items() if n > old.get(r, 0)}
        return wish

    def _hold(self, wish: Wish, answer: Selection | No, unit: UnitOfWork, now: int) -> None:
        reservation, by = unit.reservation, self.tools.name
        if isinstance(answer, No):
            self._refuse(answer, now)
            return
        unit.extra_writes = answer.guards
        unit.routes |= answer.routes
        for who, placed, domain in zip(wish.movers, answer.placements, answer.domains, strict=True):
            instance = unit.instances[who.instance]
            home = reconcile.source(unit, instance)
            claim = claims.hold(
                unit, instance, placed.host, placed.allocations, placed.mappings, domain, now
            )
            claim.disk, claim.inherit, claim.source = home.disk, True, home.number
            claim.replaces = home.id if placed.host == home.host else None
            if wish.resize and instance.move:
                instance.move = replace(instance.move, spec=reservation.request)
        detail = f"held on {list_names(list(answer.routes))}"
        if reservation.state == "pending":
            reservations.transition(reservation, "reserve", now, by, detail)
        else:
            reservations.note(reservation, now, by, detail)

    def _undo(self, unit: UnitOfWork, now: int) -> None:
        for instance in self._members():
            reconcile.turn_back(unit, instance, now)

    def _drop_failed(self, failures: Failures, unit: UnitOfWork, now: int) -> None:
        # The members of a group must agree on a domain, so all of them choose again.
        for claim in unit.live_claims():
            if claim.id not in failures:
                claims.drop(claim, now, erase=False)
        self._set_lanes(unit, {})
        self._leave_lane()
        super()._drop_failed(failures, unit, now)

    def _take_lanes(self) -> None:
        """Wait until both ends have a lane free, unless the guest is already down."""
        unit, lanes = self.file.unit, self.tools.lanes
        ends = {c.host: c.instance_id for c in (*self._sources(), *unit.live_claims())}
        down = any(each.state in ("stopping", "stopped") for each in self._sources())
        # A resumed move already has its lanes, and must not wait behind one that waits for them.
        if not down and not any(
            each.move and each.move.throttled_hosts for each in self._members()
        ):
            self._turn = turn = lanes.enter(set(ends))
            while not turn.is_set:
                self._wait_in_line(turn, self.tools.timeouts.lease_ms / 3000)

        def take(unit: UnitOfWork, now: int) -> None:
            self._set_lanes(unit, ends)
            unit.extra_writes.unguarded = (charges.MOVES,) if down else ()
            for host in ends:
                unit.extra_writes.ceilings[charges.MOVES + host, charges.IN_FLIGHT] = lanes.per_host

        while not self._try_undecided(take):
            self._wait_in_line(Signal(), _LANE_POLL_SECONDS)
        self._leave_if_given_up()

    def _wait_in_line(self, turn: Signal, seconds: float) -> None:
        """Nothing has stopped yet, so time in the line does not count against the deadline."""
        ttl = self.tools.timeouts.ttl_ms + round(seconds * 1000)

        def wait_longer(unit: UnitOfWork, now: int) -> None:
            if (unit.reservation.expires_at or 0) - now < ttl * 3 // 4:
                unit.reservation.expires_at = now + ttl

        self._write(wait_longer)
        self.tools.loop.wait(turn, seconds)

    def _set_lanes(self, unit: UnitOfWork, ends: dict[str, str]) -> None:
        for instance in self._members():
            own = tuple(host for host, id in ends.items() if id == instance.id)
            instance.move = instance.move and replace(instance.move, throttled_hosts=own)

    def _leave_lane(self) -> None:
        if self._turn:
            self.tools.lanes.leave(self._turn)
            self._turn = None

    def _record_check(
        self, parcel: PendingOrders, began: int, first: bool, unit: UnitOfWork, now: int
    ) -> Failures:
        return {
            claim.id: failure
            for claim in unit.live_claims()
            if claim.id in parcel.orders
            and (failure := self._judge(parcel, claim, began, first, now))
        }

    def _order_stops(self, unit: UnitOfWork, now: int) -> None:
        stopped = [each for each in self._members() if reconcile.stop_source(unit, each, now)]
        if hosts := sorted({reconcile.source(unit, each).host for each in stopped}):
            reservations.note(
                unit.reservation, now, self.tools.name, f"stopping on {list_names(hosts)}"
            )
        reconcile.settle(unit, now)

    def _record_stops(self, parcel: PendingOrders, first: bool, unit: UnitOfWork, now: int) -> None:
        reconcile.settle(unit, now)
        for claim in self._stopping():
            if failure := self._judge(parcel, claim, claim.since, first, now):
                reason = f"the guest could not be stopped: {claim.host} {failure.problem}"
                reservations.give_up(unit.reservation, "refused", reason, now, self.tools.name)

"""A boot or a gang: which instances are made, and what happens if not all find room."""

from reserver.model import ids
from reserver.model.rules import claims, reservations
from reserver.model.storage.records import InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import list_names
from reserver.worker.job import Job
from reserver.worker.lease import Tools
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.scheduling.selection_batch import No, Selection, Wish, first_wish


class BootJob(Job):
    def __init__(self, tools: Tools, file: OpenRecord, exact: bool = False) -> None:
        super().__init__(tools, file)
        self._exact = exact

    def _wish(self) -> Wish | None:
        unit, request = self.file.unit, self.reservation.spec
        if self.reservation.state == "pending":
            return first_wish(request, self._exact)
        if self.reservation.state != "reserved" or not (homeless := self._homeless()):
            return None
        least = max(1, request.least - len(unit.live_claims()))
        return Wish(request, len(homeless), least, self._tried())

    def _undo(self, unit: UnitOfWork, now: int) -> None:
        for instance in unit.instances.values():
            claims.release(unit, instance, now)

    def _homeless(self) -> list[InstanceRecord]:
        unit = self.file.unit
        housed = {claim.instance_id for claim in unit.live_claims()}
        return [each for each in unit.instances.values() if each.live and each.id not in housed]

    def _hold(self, wish: Wish, answer: Selection | No, unit: UnitOfWork, now: int) -> None:
        reservation, by = unit.reservation, self.tools.name
        first = reservation.state == "pending"
        if isinstance(answer, No):
            if first and now < reservations.queue_end(reservation):
                if reservation.last_error is None:
                    reservations.note(reservation, now, by, f"queued: {answer.reason}")
                reservation.last_error = answer.reason
                reservations.park(reservation)
                return
            if len(unit.live_claims()) < reservation.request.least:
                if not self._leave_domain(unit, now):
                    self._refuse(answer, now)
                return
            answer = Selection([], [], {}, unit.extra_writes)
        if first:
            self._add_instances(unit, len(answer.placements), now)
            if reservation.request.queue_for:  # the hold's time starts when it has something
                reservation.expires_at = now + self.tools.timeouts.hold_ms(reservation.request.ttl)
                reservation.last_error = None
        homeless = self._homeless()
        unit.extra_writes = answer.guards
        unit.routes |= answer.routes
        for instance, placed, domain in zip(
            homeless, answer.placements, answer.domains, strict=False
        ):
            claims.hold(
                unit, instance, placed.host, placed.allocations, placed.mappings, domain, now
            )
        for instance in homeless[len(answer.placements) :]:
            claims.release(unit, instance, now)
            instance.reason = "no other host had room, and the rest are enough"
        detail = (
            f"held on {list_names(list(answer.routes))}" if answer.routes else "going on with fewer"
        )
        if first and len(answer.placements) < wish.count:
            detail += f"; room or quota for {len(answer.placements)} of the {wish.count} asked for"
        if first:
            reservations.transition(reservation, "reserve", now, by, detail)
        else:
            reservations.note(reservation, now, by, detail)

    def _leave_domain(self, unit: UnitOfWork, now: int) -> bool:
        """An affinity gang's own claims pin it, so it gives them up to try somewhere else."""
        rule, standing = unit.reservation.spec.group, unit.live_claims()
        if not (rule and rule.policy == "affinity" and standing):
            return False
        problem = f"is in a {rule.domain} with no room for the rest of the gang"
        for claim in standing:
            claims.drop(claim, now, erase=True, error=problem)
        reservations.note(unit.reservation, now, self.tools.name, f"{standing[0].host} {problem}")
        return True

    def _add_instances(self, unit: UnitOfWork, count: int, now: int) -> None:
        reservation, request = unit.reservation, unit.reservation.spec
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
            unit.instances[instance.id] = instance
        reservation.members = tuple(unit.instances)

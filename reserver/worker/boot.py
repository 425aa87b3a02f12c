"""A boot or a gang: which instances are made, and what happens if not all find room."""

from reserver.model import claims, ids, reservations
from reserver.model.case import Case
from reserver.model.records import InstanceRecord
from reserver.model.reservations import some
from reserver.worker.desk import File
from reserver.worker.job import Job
from reserver.worker.lease import Tools
from reserver.worker.round import Choice, No, Wish, first_wish


class BootJob(Job):
    def __init__(self, tools: Tools, file: File, exact: bool = False) -> None:
        super().__init__(tools, file)
        self._exact = exact

    def _wish(self) -> Wish | None:
        case, request = self.file.case, self.reservation.spec
        if self.reservation.state == "pending":
            return first_wish(request, self._exact)
        if self.reservation.state != "reserved" or not (homeless := self._homeless()):
            return None
        least = max(1, request.least - len(case.standing()))
        return Wish(request, len(homeless), least, self._tried())

    def _undo(self, case: Case, now: int) -> None:
        for instance in case.instances.values():
            claims.release(case, instance, now)

    def _homeless(self) -> list[InstanceRecord]:
        case = self.file.case
        housed = {claim.instance_id for claim in case.standing()}
        return [each for each in case.instances.values() if each.live and each.id not in housed]

    def _hold(self, wish: Wish, answer: Choice | No, case: Case, now: int) -> None:
        reservation, by = case.reservation, self.tools.name
        first = reservation.state == "pending"
        if isinstance(answer, No):
            if first and now < reservations.queue_end(reservation):
                if reservation.last_error is None:
                    reservations.note(reservation, now, by, f"queued: {answer.reason}")
                reservation.last_error = answer.reason
                reservations.park(reservation)
                return
            if len(case.standing()) < reservation.request.least:
                if not self._leave_domain(case, now):
                    self._refuse(answer, now)
                return
            answer = Choice([], [], {}, case.extra)
        if first:
            self._add_instances(case, len(answer.placements), now)
            if reservation.request.queue_for:  # the hold's time starts when it has something
                reservation.expires_at = now + self.tools.timing.hold_ms(reservation.request.ttl)
                reservation.last_error = None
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
        if first and len(answer.placements) < wish.count:
            detail += f"; room or quota for {len(answer.placements)} of the {wish.count} asked for"
        if first:
            reservations.move(reservation, "reserve", now, by, detail)
        else:
            reservations.note(reservation, now, by, detail)

    def _leave_domain(self, case: Case, now: int) -> bool:
        """An affinity gang's own claims pin it, so it gives them up to try somewhere else."""
        rule, standing = case.reservation.spec.group, case.standing()
        if not (rule and rule.policy == "affinity" and standing):
            return False
        problem = f"is in a {rule.domain} with no room for the rest of the gang"
        for claim in standing:
            claims.drop(claim, now, erase=True, error=problem)
        reservations.note(case.reservation, now, self.tools.name, f"{standing[0].host} {problem}")
        return True

    def _add_instances(self, case: Case, count: int, now: int) -> None:
        reservation, request = case.reservation, case.reservation.spec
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

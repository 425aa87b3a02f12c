"""The flow of a boot: reserve, confirm on the host, and commit; or else revert."""

from msgspec.structs import replace
from taskflow.patterns import linear_flow

from flows import steps
from flows.protocols import Lease
from reserver.model import ids
from reserver.model.query import Hints, PlacementQuery, Rejection, Selection
from reserver.model.rules import claims, eviction, instances, reservations
from reserver.model.specs.term import Term
from reserver.model.storage import timeline
from reserver.model.storage.records import InstanceRecord, ReservationRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import list_names


def flow() -> linear_flow.Flow:
    one_try = linear_flow.Flow("try", retry=steps.AnotherHost("another-host"))
    one_try.add(Reserve("reserve"), steps.Confirm("confirm"))
    return linear_flow.Flow("boot").add(Begin("begin"), one_try, steps.Commit("commit"))


class Begin(steps.Begin):
    def release(self, unit: UnitOfWork, now: int) -> None:
        for instance in unit.instances.values():
            instances.release(unit, instance, now)


class Reserve(steps.Reserve):
    """Creates the instances on the first try, and on later ones replaces the claims that failed."""

    def query(self, unit: UnitOfWork, hints: Hints) -> PlacementQuery | None:
        reservation = unit.reservation
        if reservation.state == "pending":
            return _whole(reservation)
        if reservation.state != "reserved" or not (unplaced := _unplaced(unit)):
            return None
        least = max(1, reservation.spec.least - len(unit.live_claims()))
        rest, tried = _whole(reservation), steps.already_tried(unit)
        return replace(rest, count=len(unplaced), least=least, quota={}, exclude=tried)

    def hold(
        self,
        lease: Lease,
        query: PlacementQuery,
        found: Selection | Rejection,
        unit: UnitOfWork,
        now: int,
    ) -> None:
        reservation, first = unit.reservation, unit.reservation.state == "pending"
        if isinstance(found, Rejection):
            if first and now < reservations.queue_end(reservation):
                _enqueue(lease, reservation, found, now)
            elif len(unit.live_claims()) >= reservation.request.least:
                _release_unplaced(unit, now)
                reservations.note(reservation, now, lease.worker, "going on with fewer instances")
            elif not _leave_domain(unit, now, lease.worker):
                steps.reject(lease, found, now)
            return
        if first:
            _create_instances(unit, len(found.placements), now)
            if _hold_begins_now(reservation):
                reservation.expires_at = now + lease.timeouts.hold_ms(reservation.request.ttl)
            reservation.last_error = None
        unplaced = _unplaced(unit)
        claims.hold(unit, unplaced, found, now)
        if reservation.spec.lifetime or found.slots:
            eviction.hold_term(reservation, unplaced, found, lease.timeouts.grace_ms, now)
        _release_unplaced(unit, now)
        detail = f"held on {list_names(list(found.routes))}"
        if first and (placed := len(found.placements)) < query.count:
            detail += f"; there was room or quota for {placed} of the {query.count} asked for"
        reservations.note_held(reservation, now, lease.worker, detail)
        if reservation.goal != "reserved":
            unit.pass_state()
            steps.offer(lease, unit, now)


def _whole(reservation: ReservationRecord) -> PlacementQuery:
    query = PlacementQuery.for_boot(request := reservation.spec)
    if not request.lifetime or _hold_begins_now(reservation):
        return query
    return replace(query, term=Term.of_hold(request, reservation.expires_at or 0))


def _hold_begins_now(reservation: ReservationRecord) -> bool:
    """The hold of a request that may queue begins when it holds something, or evicts for it."""
    evicts = reservation.earmark and reservation.earmark.kind == timeline.EARMARK
    return reservations.may_wait(reservation) and not evicts


def _enqueue(lease: Lease, reservation: ReservationRecord, why: Rejection, now: int) -> None:
    if not _hold_begins_now(reservation):  # The room that it was making is lost.
        hold_ms = lease.timeouts.hold_ms(reservation.request.ttl)
        reservation.earmark, reservation.expires_at = (
            None,
            reservations.queue_end(reservation) + hold_ms,
        )
    reservation.expected_at = why.expected_at or reservation.expected_at
    reservations.enqueue(reservation, why.reason, now, lease.worker)


def _unplaced(unit: UnitOfWork) -> list[InstanceRecord]:
    placed = {claim.instance_id for claim in unit.live_claims()}
    return [each for each in unit.instances.values() if each.live and each.id not in placed]


def _release_unplaced(unit: UnitOfWork, now: int) -> None:
    for instance in _unplaced(unit):
        instances.release(unit, instance, now)
        instance.reason = "no other host had room, and the rest are enough"


def _leave_domain(unit: UnitOfWork, now: int, by: str) -> bool:
    """An affinity gang is pinned by its own claims, so it drops them to try somewhere else."""
    group, live = unit.reservation.spec.group, unit.live_claims()
    if not (group and group.policy == "affinity" and live):
        return False
    problem = f"is in a {group.domain} with no room for the rest of the gang"
    for claim in live:
        claims.drop(claim, now, erase=True, error=problem)
    reservations.note(unit.reservation, now, by, f"{live[0].host} {problem}")
    return True


def _create_instances(unit: UnitOfWork, count: int, now: int) -> None:
    reservation, request = unit.reservation, unit.reservation.spec
    name = request.name or request.key or f"vm-{reservation.id[:8]}"
    for number in range(1, count + 1):
        instance = InstanceRecord(
            id=ids.new(),
            name=f"{name}-{number}" if request.count > 1 else name,
            project=reservation.project,
            reservation_id=reservation.id,
            spec=request.without_seed(),
            seed=request.seed,
            serial=ids.serial(now),
        )
        unit.instances[instance.id] = instance
    reservation.members = tuple(unit.instances)

"""The rules for a reservation's state, history and lease."""

from reserver.model import ids
from reserver.model.kinds import KINDS, MOVING
from reserver.model.specs.request import Request
from reserver.model.states import ENDED, GOALS, RESERVATION
from reserver.model.storage.records import Event, ReservationRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import list_names

# A long history keeps its beginning and its end.
_FIRST_EVENTS, _LAST_EVENTS = 20, 180


def new(id: str, kind: str, request: Request, goal: str, now: int, ttl: int) -> ReservationRecord:
    return ReservationRecord(
        id=id,
        project=request.project,
        key=request.key,
        kind=kind,
        request=request,
        goal=goal,
        priority=request.priority,
        serial=ids.serial(now),
        created_at=now,
        since=now,
        expires_at=now + ttl,
    )


def accept(reservation: ReservationRecord, now: int, by: str, lease_ms: int) -> None:
    note(reservation, now, by, "accepted")
    take(reservation, now, by, lease_ms)


def note(reservation: ReservationRecord, now: int, by: str, detail: str) -> None:
    history = (*reservation.history, Event(now, reservation.state, by, detail))
    if len(history) > _FIRST_EVENTS + _LAST_EVENTS:
        history = history[:_FIRST_EVENTS] + history[-_LAST_EVENTS:]
    reservation.history = history


def transition(reservation: ReservationRecord, event: str, now: int, by: str, detail: str) -> None:
    """The one way that a reservation changes state."""
    reservation.state = RESERVATION.after(reservation.state, event)
    reservation.since, reservation.earmark, reservation.expected_at = now, None, None
    note(reservation, now, by, detail)
    if reservation.state in ENDED:
        reservation.owner = reservation.due_at = reservation.expires_at = None
        reservation.quiet_since = now


def note_held(reservation: ReservationRecord, now: int, by: str, detail: str) -> None:
    if reservation.state == "pending":
        transition(reservation, "reserve", now, by, detail)
    else:
        reservation.earmark = None
        note(reservation, now, by, detail)


def undecided(reservation: ReservationRecord) -> bool:
    return reservation.state not in ("reverting", *ENDED)


def parked(reservation: ReservationRecord) -> bool:
    return reservation.owner is None and reservation.due_at is not None


def queued(reservation: ReservationRecord) -> bool:
    unowned = reservation.state == "pending" and reservation.owner is None
    return unowned and KINDS[reservation.kind].may_queue


def may_wait(reservation: ReservationRecord) -> bool:
    """Whether its time in the queue counts, as opposed to its hold's."""
    is_new = reservation.state == "pending" and KINDS[reservation.kind].may_queue
    return is_new and bool(reservation.request.queue_for)


def earlier_moves(unit: UnitOfWork) -> tuple[str, ...]:
    """The reservations whose moves must end before this one can hold its room."""
    is_new = unit.reservation.state == "pending" and unit.reservation.kind in MOVING
    plans = (each.move.plan for each in unit.moving_instances() if each.move) if is_new else ()
    return next((plan.after for plan in plans if plan), ())


def enqueue(reservation: ReservationRecord, reason: str, now: int, by: str) -> None:
    if reservation.last_error is None:
        note(reservation, now, by, f"queued: {reason}")
    reservation.last_error = reason
    park(reservation)


def queue_end(reservation: ReservationRecord) -> int:
    return reservation.created_at + round((reservation.request.queue_for or 0) * 1000)


def overdue(reservation: ReservationRecord, now: int) -> bool:
    return reservation.expires_at is not None and reservation.expires_at <= now


def give_up(reservation: ReservationRecord, cause: str, reason: str, now: int, by: str) -> None:
    """Decide to revert. This write and the commit's exclude each other."""
    if undecided(reservation):
        reservation.cause, reservation.reason = cause, reason
        transition(reservation, "revert", now, by, f"{cause}: {reason}")


def give_up_if_futile(unit: UnitOfWork, now: int, by: str) -> None:
    """Give up if the deadline has passed, or if there is nothing left to move."""
    reservation = unit.reservation
    if overdue(reservation, now):
        reason = f"the deadline passed while it was {reservation.state}"
        last_error = f"; {reservation.last_error}" if reservation.last_error else ""
        give_up(reservation, "expired", reason + last_error, now, by)
    gone = reservation.kind == "restart" and not unit.restarting_instances()
    if gone or (reservation.kind in MOVING and not unit.moving_instances()):
        done = KINDS[reservation.kind].done
        reason = f"its instance was released, or failed, before it could be {done}"
        give_up(reservation, "cancelled", reason, now, by)


def finish_revert(unit: UnitOfWork, now: int, by: str) -> None:
    hosts = sorted({each.host for each in unit.own_claims() if each.state == "dropping"})
    counted = f"room stays counted until these hosts answer: {list_names(hosts)}"
    detail = counted if hosts else "nothing is held"
    transition(unit.reservation, "finish", now, by, detail)


def take(reservation: ReservationRecord, now: int, by: str, lease_ms: int) -> None:
    """Become the owner. The new fencing token makes the last owner's writes fail."""
    reservation.owner, reservation.due_at = by, now + lease_ms
    reservation.fencing_token += 1


def let_go(reservation: ReservationRecord, until: int) -> None:
    """Leave it with no owner. The new fencing token makes the last owner's writes fail."""
    reservation.owner, reservation.due_at = None, until
    reservation.fencing_token += 1


def park(reservation: ReservationRecord) -> None:
    assert reservation.expires_at is not None
    let_go(reservation, reservation.expires_at)
    if queued(reservation):
        reservation.due_at = min(reservation.expires_at, queue_end(reservation))


def raise_goal(reservation: ReservationRecord, goal: str, now: int, by: str) -> None:
    if undecided(reservation) and GOALS.index(goal) > GOALS.index(reservation.goal):
        reservation.goal = goal
        note(reservation, now, by, f"its goal is now {goal}")

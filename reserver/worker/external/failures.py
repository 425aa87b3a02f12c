"""Records a request of Nova's that got no candidate, or whose claims were refused."""

from typing import NamedTuple

from reserver.ledger.reader import Reader
from reserver.model import validation
from reserver.model.query import Rejection
from reserver.model.rules import reservations
from reserver.model.specs.request import Request
from reserver.model.storage.records import ReservationRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.worker.external.allocations import Origin
from reserver.worker.queries import nova_requests

_LONGEST_REASON, _LONGEST_DETAIL = 8000, 2000  # MariaDB's TEXT holds 64 KiB


class Failure(NamedTuple):
    origin: Origin
    at: int
    serial: int  # its place among the request's writes
    request: Request
    detail: str  # for the history


def record(reader: Reader, failure: Failure, why: Rejection) -> tuple[WriteSet, None]:
    """A decision for `Ledger.decide`. A request has one reservation for all its failures."""
    request_id, now, by = str(failure.origin.request_id), failure.at, failure.origin.by
    made = reader.reservations_of_request(request_id)
    last_claim = max((each.serial for each in nova_requests.claims_among(made)), default=0)
    if why.cause == "refused" and last_claim > failure.serial:
        return WriteSet(), None  # Nova went on to another host, as it does after a lost race
    id = nova_requests.failure_id(request_id)
    earlier = reader.records(ReservationRecord, [id]).get(id)
    reservation = earlier or reservations.new(
        id, "allocation", failure.request, "committed", now, 0
    )
    unit, reason = UnitOfWork(reservation), validation.storable(why.reason, _LONGEST_REASON)
    reservations.note(reservation, now, by, validation.storable(failure.detail, _LONGEST_DETAIL))
    if earlier is None:
        reservation.request_id, reservation.serial = request_id, failure.serial
        reservations.give_up(reservation, why.cause, reason, now, by)
        reservations.finish_revert(unit, now, by)
        return unit.write_set(), None
    reservations.note(reservation, now, by, f"{why.cause}: {reason}")
    # For pinned CPUs Nova asks a second time, for shared ones, and the first answer matters more.
    if "refused" in (why.cause, earlier.cause) or last_claim > earlier.serial:
        reservation.cause, reservation.reason = why.cause, reason
    reservation.serial = max(reservation.serial, failure.serial)
    return unit.write_set(), None

"""Finds what became of a request, by the id under which Nova's logs know it."""

from reserver.errors import NotFound
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.storage.records import ReservationRecord

PREFIX = "req-"


def failure_id(request_id: str) -> str:
    """The id of the reservation that records the request's empty answers and refused claims."""
    return ids.derived("failure", request_id)


def claims_among(made: list[ReservationRecord]) -> list[ReservationRecord]:
    """Those that took room. A write that also empties a consumer only hands its room over."""
    committed = [each for each in made if each.state == "committed"]
    handovers = {each.created_at for each in committed if not each.spec.size()}
    return [each for each in committed if each.created_at not in handovers]


def outcome(reader: Reader, request_id: str, project: str | None) -> list[ReservationRecord]:
    """Its reservations. The first is the last that failed or took room, which is how it ended."""
    made = [r for r in reader.reservations_of_request(request_id) if project in (None, r.project)]
    decisive = {each.id for each in claims_among(made)} | {r.id for r in made if r.cause}
    last = max(made, key=lambda each: (each.id in decisive, each.serial), default=None)
    return [last, *(each for each in made if each is not last)] if last else []


def unknown(request_id: str) -> NotFound:
    return NotFound(
        f"no reservation has the id, key, name or request id {request_id!r}; if Nova found no "
        "valid host for it, Nova's own filters probably ruled out every candidate, and "
        "nova-scheduler's log says which; "
        "a call that sent no X-OpenStack-Request-Id is not recorded"
    )

"""Whether a request is new, a repeat of one already accepted, or bad input."""

from reserver.errors import BadInput
from reserver.ledger.reader import Reader
from reserver.model import charges
from reserver.model.records import ReservationRecord
from reserver.model.request import Request
from reserver.worker import groups

# A request, and the name that an error gives it.
Named = tuple[str, Request]


def look_up(reader: Reader, named: list[Named]) -> list[str | BadInput | None]:
    """For each: the id of the reservation that it repeats, what is wrong with it, or None."""
    requests = [request for _, request in named]
    by_key = reader.by_keys({(each.project, each.key) for each in requests if each.key})
    earlier = reader.records(ReservationRecord, by_key.values())
    memberships = groups.read(reader, requests)

    def judge(where: str, request: Request) -> str | BadInput | None:
        if id := by_key.get((request.project, request.key or "")):
            return differs(where, request, earlier[id].request) or id
        if request.flavor:
            return BadInput(f"{where}.flavor: no flavor is named {request.flavor!r}")
        rule = request.group
        conflict = rule and memberships[charges.group_id(request)].conflict(rule)
        return BadInput(f"{where}.group: {conflict}") if conflict else None

    return [judge(*each) for each in named]


def differs(where: str, request: Request, earlier: Request) -> BadInput | None:
    if request == earlier:
        return None
    fields = [f for f in Request.__struct_fields__ if getattr(request, f) != getattr(earlier, f)]
    return BadInput(
        f"{where}.key: {request.key!r} already names another request (it differs in "
        f"{', '.join(fields)})"
    )

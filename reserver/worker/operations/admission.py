"""Whether a request is new, a repeat of one already accepted, or bad input."""

from reserver.errors import BadInput
from reserver.ledger.reader import Reader
from reserver.model.specs import flavor
from reserver.model.specs.request import Request
from reserver.model.storage import charges
from reserver.model.storage.records import FlavorRecord, ReservationRecord
from reserver.worker.scheduling import server_groups

# A request, and the name that an error gives it.
Named = tuple[str, Request]
# The id of the reservation that it repeats; or, if new, the request with its flavor applied.
Verdict = str | Request | BadInput


def look_up(reader: Reader, named: list[Named]) -> list[Verdict]:
    requests = [request for _, request in named]
    by_key = reader.by_keys({(each.project, each.key) for each in requests if each.key})
    earlier = reader.records(ReservationRecord, by_key.values())
    flavors = reader.records(FlavorRecord, {each.flavor for each in requests if each.flavor})
    memberships = server_groups.read(reader, requests)

    def judge(where: str, request: Request) -> Verdict:
        if id := by_key.get((request.project, request.key or "")):
            return differs(where, request, earlier[id].request) or id
        rule = request.group
        if conflict := rule and memberships[charges.group_id(request)].conflict(rule):
            return BadInput(f"{where}.group: {conflict}")
        if not request.flavor:
            return request
        if request.flavor not in flavors:
            return BadInput(f"{where}.flavor: no flavor is named {request.flavor!r}")
        try:
            return flavor.apply(flavors[request.flavor].size, request, where)
        except BadInput as error:
            return error

    return [judge(*each) for each in named]


def passed(verdict: Verdict) -> str | Request:
    if isinstance(verdict, BadInput):
        raise verdict
    return verdict


def differs(where: str, request: Request, earlier: Request) -> BadInput | None:
    if request == earlier:
        return None
    fields = [f for f in Request.__struct_fields__ if getattr(request, f) != getattr(earlier, f)]
    return BadInput(
        f"{where}.key: {request.key!r} already names another request (it differs in "
        f"{', '.join(fields)})"
    )

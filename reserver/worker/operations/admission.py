"""Whether a request is new, a repeat of one already accepted, or bad input."""

from typing import NamedTuple

from reserver.errors import BadInput
from reserver.ledger.reader import Reader
from reserver.model import validation
from reserver.model.specs import booking, flavor
from reserver.model.specs.request import Request, check_names
from reserver.model.storage import charges
from reserver.model.storage.records import BookingRecord, FlavorRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.queries import newer_names, windows
from reserver.worker.scheduling import server_groups


class NewRequest(NamedTuple):
    request: Request
    where: str = "request"  # what an error calls it
    id: str = ""  # its reservation's, unless it is a repeat
    request_id: str | None = None  # from the context of the call

    def names(self) -> list[str | tuple[str, str]]:
        """What a repeat has in common with it: the id that its token gives, or its key."""
        return (
            [self.id, (self.request.project, self.request.key)] if self.request.key else [self.id]
        )


# The reservation that it repeats; or, if new, the request with its flavor applied.
Verdict = UnitOfWork | Request | BadInput


def look_up(reader: Reader, new: list[NewRequest]) -> list[Verdict]:
    requests = [each.request for each in new]
    by_key = reader.by_keys({(each.project, each.key) for each in requests if each.key})
    earlier = reader.units({*by_key.values(), *(each.id for each in new if each.id)})
    flavors = reader.records(FlavorRecord, {each.flavor for each in requests if each.flavor})
    groups = server_groups.with_other_rules(reader, requests)

    named = {(each.booking, each.project) for each in requests if each.booking}
    bookings = {key: windows.live(reader, BookingRecord, *key) for key in named}

    def in_booking(request: Request, where: str) -> Request:
        if record := bookings[request.booking or "", request.project]:
            return booking.in_slot(record.spec, request, where)
        has = f"project {request.project!r} has no booking named {request.booking!r}"
        raise BadInput(f"{where}.booking: {has} that is upcoming or active")

    def judge(request: Request, where: str, own_id: str) -> Verdict:
        if id := by_key.get((request.project, request.key or "")):
            return _differs(where, request, earlier[id].reservation.request) or earlier[id]
        if own_id in earlier:
            return BadInput("token: already names another call") if request.key else earlier[own_id]
        group = groups.get(charges.group_id(request)) if (rule := request.group) else None
        if conflict := group and rule and group.conflict(rule):
            return BadInput(f"{where}.group: {conflict}")
        if request.flavor and request.flavor not in flavors:
            return BadInput(f"{where}.flavor: no flavor is named {request.flavor!r}")
        try:
            check_request_names(reader, request, where)
            if request.flavor:
                request = flavor.apply(flavors[request.flavor].size, request, where)
            return in_booking(request, where) if request.booking else request
        except BadInput as error:
            return error

    return [judge(each.request, each.where, each.id) for each in new]


def check_request_names(reader: Reader, request: Request, where: str) -> None:
    if names := validation.newer(request.names()):
        check_names(request, where, newer_names.among(reader, names))


def passed(verdict: Verdict) -> UnitOfWork | Request:
    if isinstance(verdict, BadInput):
        raise verdict
    return verdict


def refuse_clashing_keys(new: list[NewRequest]) -> None:
    first: dict[tuple[str, str], Request] = {}
    for request, where, *_ in new:
        if request.key:
            earlier = first.setdefault((request.project, request.key), request)
            if error := _differs(where, request, earlier):
                raise error


def _differs(where: str, request: Request, earlier: Request) -> BadInput | None:
    if request == earlier:
        return None
    fields = [f for f in Request.__struct_fields__ if getattr(request, f) != getattr(earlier, f)]
    return BadInput(
        f"{where}.key: {request.key!r} already names another request (it differs in "
        f"{', '.join(fields)})"
    )

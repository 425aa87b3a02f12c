"""The calls about bookings, maintenance windows, the calendar and usage."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from reserver.errors import BadInput, NotFound
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import ids, limits, validation
from reserver.model.messages import time_results
from reserver.model.specs import booking, window
from reserver.model.specs.request import Request, parse_request
from reserver.model.specs.term import Term
from reserver.model.storage.records import BookingRecord, MaintenanceRecord
from reserver.model.text import timestamp
from reserver.worker.api import policy
from reserver.worker.api.arguments import ROUND_SECONDS, Name, Names
from reserver.worker.queries import calendar, usage, windows
from reserver.worker.runtime.timeouts import Timeouts

if TYPE_CHECKING:
    from reserver.worker.operations.operations import Loops

_WEEK_MS = 7 * 24 * 3600_000


class TimeMethods:
    """A part of `Api`. A start or an end is ISO 8601, `now` or `+TIME`. A duration is seconds."""

    _ledger: Ledger
    _timeouts: Timeouts
    _loops: Callable[[], Loops]
    _spec: Callable[[Any], Request]

    def booking_create(
        self,
        name: Name,
        request: Any,
        start: Name,
        end: Name | None = None,
        duration: Any = None,
        token: Name | None = None,
    ) -> time_results.Booking:
        booking.check(parse_request(request))
        name, spec = validation.name(name, "name"), self._spec(request)
        wanted = window.parse_window(start, end, duration, self._ledger.now())
        id = ids.derived("booking", spec.project, name, token) if token else ids.new()
        return self._booking(self._loops().bulk.new_bookings.create(id, name, spec, wanted).id)

    def booking_list(self, project: Name | None = None) -> list[time_results.Booking]:
        return self._ledger.read(lambda r: windows.bookings(r, r.windows(BookingRecord, project)))

    def booking_show(self, name: Name, project: Name | None = None) -> time_results.Booking:
        scope = policy.scope(project, strict=False)
        return self._booking(self._ledger.read(windows.booking_named, name, scope).id)

    def booking_extend(
        self, name: Name, end: Name, project: Name | None = None
    ) -> time_results.Booking:
        until, by = window.future(end, "end", self._ledger.now()), policy.caller_name()
        record = self._ledger.read(windows.booking_named, name, policy.scope(project, strict=True))
        self._loops().bulk.bookings.extend(record, until, by)
        return self._booking(record.id)

    def booking_cancel(self, name: Name, project: Name | None = None) -> time_results.Booking:
        record = self._ledger.read(windows.booking_named, name, policy.scope(project, strict=True))
        self._loops().bulk.bookings.cancel(record.id, policy.caller_name(), ROUND_SECONDS)
        return self._booking(record.id)

    def maintenance_create(
        self,
        name: Name,
        start: Name,
        hosts: Names | None = None,
        rack: Name | None = None,
        end: Name | None = None,
        duration: Any = None,
        token: Name | None = None,
    ) -> time_results.Maintenance:
        name = validation.name(name, "name")
        wanted = window.parse_window(start, end, duration, self._ledger.now())
        if wanted.start is None:
            raise BadInput("start: a maintenance window needs a time, and cannot be `earliest`")
        chosen = sorted({*(hosts or ()), *(self._ledger.read(_in_rack, rack) if rack else ())})
        if not chosen:
            raise BadInput("hosts: name some hosts, or a rack")
        id = ids.derived("maintenance", name, token) if token else ids.new()
        term = Term(wanted.start, wanted.end_from(wanted.start))
        record = self._loops().bulk.maintenance.create(id, name, chosen, term)
        return windows.maintenance(record, self._ledger.now())

    def maintenance_list(self) -> list[time_results.Maintenance]:
        records = self._ledger.read(Reader.windows, MaintenanceRecord)
        return [windows.maintenance(each, self._ledger.now()) for each in records]

    def maintenance_cancel(self, name: Name) -> time_results.Maintenance:
        id = self._ledger.read(windows.maintenance_named, name).id
        self._loops().bulk.maintenance.cancel(id)
        record = self._ledger.read(Reader.records, MaintenanceRecord, [id])[id]
        return windows.maintenance(record, self._ledger.now())

    def calendar(
        self, start: Name | None = None, end: Name | None = None, project: Name | None = None
    ) -> time_results.Calendar:
        """By default it is of the week from its start, and that is now."""
        now = self._ledger.now()
        first = window.when(start or "now", "from", now)
        last = _after(first, window.when(end, "to", now) if end else first + _WEEK_MS)
        found = self._ledger.read(calendar.calendar, first, last, project, self._timeouts)
        if not policy.caller.get().confined:
            return found
        # The instances that are stuck may be any project's.
        return replace(found, maintenance=tuple(replace(m, stuck=()) for m in found.maintenance))

    def usage(
        self, start: Name | None = None, end: Name | None = None, project: Name | None = None
    ) -> list[time_results.Usage]:
        """By default it is of all time until now."""
        now = self._ledger.now()
        if (first := window.when(start, "from", now) if start else 0) > now:
            raise BadInput(f"from: {timestamp(first)} is in the future")
        last = _after(first, window.when(end or "now", "to", now))
        return self._ledger.read(usage.usage, first, last, project)

    def _booking(self, id: str) -> time_results.Booking:
        return self._ledger.read(
            lambda r: windows.bookings(r, list(r.records(BookingRecord, [id]).values()))[0]
        )


def _after(start: int, end: int) -> int:
    if end <= start:
        raise BadInput(f"to: {timestamp(end)} is not after the start, {timestamp(start)}")
    return end


def _in_rack(reader: Reader, rack: str) -> list[str]:
    records = reader.hosts_after(None, limits.BATCH + 1, rack=rack)
    validation.at_most(len(records), "rack", limits.BATCH)
    if not records:
        raise NotFound(f"no host is in the rack {rack!r}")
    return [each.id for each in records if not each.is_pool]

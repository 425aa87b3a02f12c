"""Checks the intervals against their owners, and what they promise against the ceilings."""

import collections
import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.model.messages.results import Finding
from reserver.model.specs.term import Term
from reserver.model.storage import charges, intervals, timeline
from reserver.model.storage.records import (
    BookingRecord,
    ClaimRecord,
    Counters,
    InstanceRecord,
    IntervalRecord,
    MaintenanceRecord,
    Record,
    ReservationRecord,
    VersionedRecord,
)
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names, timestamp

_Found = Iterator[tuple[Finding, WriteSet | None]]


class IntervalDrift:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._stored: dict[str, list[IntervalRecord]] = collections.defaultdict(list)
        self._by_scope: dict[str, list[IntervalRecord]] = collections.defaultdict(list)
        for each in (row for page in reader.scan(IntervalRecord) for row in page):
            self._stored[each.owner].append(each)
            self._by_scope[each.scope].append(each)

    def of_instance(self, instance: InstanceRecord, claims: Sequence[ClaimRecord]) -> _Found:
        if instance.is_timed or instance.id in self._stored:
            subject = f"{instance.name} ({instance.id})"
            yield from self._compare(instance, subject, intervals.of_instance(instance, claims))

    def of_the_rest(self, counters: Counters) -> _Found:
        """Call this after every instance has been seen."""
        for each in self._reader.unended_reservations():
            yield from self._compare(each, f"reservation {each.id}", intervals.of_reservation(each))
        for booking in self._reader.windows(BookingRecord):
            subject = f"booking {booking.name} of {booking.project}"
            yield from self._compare(booking, subject, intervals.of_window(booking))
            if booking.state == "degraded":
                show = shlex.join(
                    ["booking", "show", f"--project={booking.project}", "--", booking.name]
                )
                yield (
                    Finding("degraded", subject, str(booking.reason), help=f"reserver {show}"),
                    None,
                )
        for window in self._reader.windows(MaintenanceRecord):
            subject = f"maintenance {window.name}"
            yield from self._compare(window, subject, intervals.of_window(window))
            if window.stuck:
                detail = f"these instances are still on its hosts: {list_names(list(window.stuck))}"
                yield (
                    Finding("maintenance-stuck", subject, detail, help="reserver maintenance list"),
                    None,
                )
        for owner in list(self._stored):
            yield from self._compare(Record(id=owner), owner, [])
        yield from self._overbooked(counters)

    def _compare(self, owner: Record, subject: str, due: list[IntervalRecord]) -> _Found:
        stored = self._stored.pop(owner.id, [])
        if {each.id: each for each in stored} == {each.id: each for each in due}:
            return
        repair = WriteSet(unguarded=("",))
        intervals.write(repair, stored, due)
        if isinstance(owner, VersionedRecord):  # It must not have changed since it was read.
            repair.check_version(type(owner), owner.id, owner.version)
        elif isinstance(owner, InstanceRecord | ReservationRecord):
            repair.updates.append(replace(owner, rev=owner.rev + 1))
        detail = "the intervals that are stored for it are not those that it calls for"
        yield Finding("interval-drift", subject, detail), repair

    def _overbooked(self, counters: Counters) -> _Found:
        """A host may have shrunk, or a quota been lowered, since the bookings were made."""
        now = self._reader.now()
        for scope, rows in sorted(self._by_scope.items()):
            starts = sorted({each.term.start for each in rows if each.kind == timeline.SLOT})
            if not starts:
                continue
            firm = [each for each in rows if each.kind != timeline.HEAD]
            term = Term(max(starts[0], now))
            for name, more in sorted(timeline.promised(firm, term).items()):
                counter = counters[scope].get(name)
                if counter and counter.used <= counter.ceiling < counter.used + more:
                    detail = (
                        f"{counter.used + more} are promised at some time from "
                        f"{timestamp(term.start)}, but the limit is {counter.ceiling}"
                    )
                    yield (
                        Finding(
                            "overbooked",
                            charges.label(scope, name),
                            detail,
                            help="reserver calendar",
                        ),
                        None,
                    )

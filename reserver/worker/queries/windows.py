"""Looks up bookings and maintenance windows, and describes them."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from reserver.errors import NotFound
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.messages import results, time_results
from reserver.model.storage import charges
from reserver.model.storage.records import BookingRecord, MaintenanceRecord, WindowRecord
from reserver.model.text import timestamp
from reserver.worker.queries.names import Scope

W = TypeVar("W", bound=WindowRecord)


def live_name(name: str, project: str | None = None) -> str:
    return ids.derived("window", project or "", name)


def live(reader: Reader, kind: type[W], name: str, project: str | None = None) -> W | None:
    """The one of that name that is not over."""
    return next(iter(reader.live_windows(kind, [live_name(name, project)]).values()), None)


def booking_named(reader: Reader, name: str, scope: Scope) -> BookingRecord:
    """As with instances, a caller who only reads need not name the project."""
    found = reader.window_named(BookingRecord, name, scope.project)
    if own := [each for each in found if scope.project or each.project == scope.own]:
        return own[0]
    projects = sorted({each.project for each in found})
    if len(projects) == 1 and not scope.strict:
        return found[0]
    others = f"; give the project, which may be {' or '.join(map(repr, projects[:5]))}"
    missing = f"project {scope.project or scope.own!r} has no booking named {name!r}"
    raise NotFound(missing + others * bool(found))


def maintenance_named(reader: Reader, name: str) -> MaintenanceRecord:
    if found := reader.window_named(MaintenanceRecord, name):
        return found[0]
    raise NotFound(f"no maintenance window is named {name!r}")


def taken_slots(reader: Reader, bookings: Sequence[BookingRecord]) -> dict[str, set[int]]:
    counters = reader.counters(charges.SLOTS + each.id for each in bookings if each.live_name)
    return {
        each.id: {
            int(n) for n, counter in counters[charges.SLOTS + each.id].items() if counter.used
        }
        for each in bookings
    }


def bookings(reader: Reader, records: Sequence[BookingRecord]) -> list[time_results.Booking]:
    taken, now = taken_slots(reader, records), reader.now()
    return [
        time_results.Booking(
            name=each.name,
            project=each.project,
            state=state_of(each, now),
            start=timestamp(each.starts_at),
            end=timestamp(each.ends_at),
            slots=each.spec.count,
            used=len(taken[each.id]),
            reason=each.reason,
            hosts=tuple(sorted({slot.host for slot in each.slots})),
            request=msgspec.to_builtins(each.spec),
        )
        for each in records
    ]


def maintenance(record: MaintenanceRecord, now: int) -> time_results.Maintenance:
    return time_results.Maintenance(
        name=record.name,
        state=state_of(record, now),
        start=timestamp(record.starts_at),
        end=timestamp(record.ends_at),
        hosts=record.hosts,
        empties_from=timestamp(max(record.opens_at, record.created_at)),
        stuck=tuple(results.NotMoved(id, reason) for id, reason in record.stuck.items()),
    )


def state_of(window: WindowRecord, now: int) -> str:
    """The clock may be ahead of the state that was last stored."""
    if window.live_name and now >= window.ends_at:
        return "ended"
    return "active" if window.state == "upcoming" and now >= window.starts_at else window.state

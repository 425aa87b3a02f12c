"""What callers do with bookings: create, extend and cancel them."""

import contextlib
import functools

from msgspec.structs import replace

from reserver.errors import BadInput, Refused
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.query import PlacementQuery, Rejection
from reserver.model.rules import eviction, instances, outbox
from reserver.model.specs.request import Request
from reserver.model.specs.window import Window
from reserver.model.storage.intervals import write_window
from reserver.model.storage.records import BookingRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import timestamp
from reserver.worker.execution.runner import Runner
from reserver.worker.operations import windows
from reserver.worker.operations.booking_reviews import BookingReviews, next_review
from reserver.worker.operations.in_flight import InFlight
from reserver.worker.queries import windows as stored
from reserver.worker.runtime.loop import on_loop
from reserver.worker.scheduling import booking_planner
from reserver.worker.scheduling.selection_batch import SelectionBatch


class Bookings:
    def __init__(self, runner: Runner, reviews: BookingReviews) -> None:
        self.loop, self._runner, self._reviews = runner.loop, runner, reviews
        self._in_flight = InFlight(runner.loop)

    @on_loop
    def create(self, id: str, name: str, spec: Request, window: Window) -> BookingRecord:
        """One that does not fit is stored too, as refused."""
        decision = functools.partial(_create, id, name, spec, window)
        # Those of one loop would all choose the same room.
        with self._in_flight.alone({"create"}):
            record = windows.decide(self._runner, [PlacementQuery.for_boot(spec)], decision)
        if record.live_name and record.opens_at <= self._runner.ledger.now():
            self._reviews.review(record.id)
        return record

    @on_loop
    def extend(self, booking: BookingRecord, end: int, by: str) -> None:
        """If its hosts are taken by then and it has no instances, its slots are placed again."""
        queries = [PlacementQuery.for_boot(booking.spec)]
        decision = functools.partial(_extend, booking.id, end, by)
        try:
            with contextlib.suppress(Refused):
                windows.decide(self._runner, queries, functools.partial(decision, False), True)
                return
            windows.decide(self._runner, queries, functools.partial(decision, True), True)
        except Refused as why:
            raise Refused(f"cannot extend the booking {booking.name!r}: {why}") from None

    @on_loop
    def cancel(self, id: str, by: str, seconds: float) -> None:
        """Its instances are evicted. It waits a while for their hosts' answers."""
        due = windows.decide(self._runner, [], functools.partial(_cancel, id, by))
        self._reviews.send_orders(due, seconds)


def _create(
    id: str, name: str, spec: Request, window: Window, batch: SelectionBatch
) -> tuple[WriteSet, BookingRecord]:
    def read(reader: Reader) -> BookingRecord | None:
        repeated = reader.records(BookingRecord, [id]).get(id)
        return repeated or stored.live(reader, BookingRecord, name, spec.project)

    if earlier := batch.read(read):
        times = window.start, window.end_from(earlier.starts_at)
        if earlier.id == id or (earlier.spec, earlier.starts_at, earlier.ends_at) == (spec, *times):
            return WriteSet(), earlier
        raise BadInput(f"name: project {spec.project!r} already has a booking named {name!r}")
    found, now = booking_planner.book(spec, window, batch), batch.now
    start = max(window.start or 0, now) if isinstance(found, Rejection) else found.term.start
    record = BookingRecord(
        id=id,
        version=ids.number(),
        rev=ids.number(),
        name=name,
        live_name=stored.live_name(name, spec.project),
        project=spec.project,
        spec=spec,
        opens_at=start - batch.timeouts.grace_ms,
        starts_at=start,
        ends_at=window.end_from(start),
        due_at=None,
        created_at=now,
    )
    if isinstance(found, Rejection):
        windows.close(record, "refused")
        record.reason = found.reason
        return write_window(WriteSet(), None, record), record
    record.slots, record.due_at = tuple(found.slots), min(record.opens_at, next_review(record, now))
    return write_window(found.guards, None, record), record


def _extend(
    id: str, end: int, by: str, may_move: bool, batch: SelectionBatch
) -> tuple[WriteSet, None]:
    old, unit = batch.read(_with_instances, id)
    if old.live_name is None or old.ends_at <= batch.now:
        raise Refused(f"it is {stored.state_of(old, batch.now)}")
    if end < old.ends_at:
        raise BadInput(f"end: {timestamp(end)} is before its present end, {timestamp(old.ends_at)}")
    new = replace(old, ends_at=end)
    if may_move and not unit.instances:
        found = booking_planner.place_again(new, range(len(new.slots)), {}, batch)
        if isinstance(found, Rejection):
            raise Refused(found.reason)
        new.slots, unit.extra_writes = tuple(found.slots), found.guards
    for each in unit.instances.values():
        life = each.lifetime
        if life and life.ends_at == old.ends_at < end and each.live and not each.eviction:
            eviction.set_end(each, life.own_end, end, batch.timeouts.grace_ms, batch.now)
            instances.note(each, batch.now, by, f"its booking now ends at {timestamp(end)}")
    return write_window(unit.write_set(), old, new), None


def _cancel(id: str, by: str, batch: SelectionBatch) -> tuple[WriteSet, dict[str, set[str]]]:
    old, unit = batch.read(_with_instances, id)
    if old.live_name is None:
        return WriteSet(), {}
    windows.close(new := replace(old, reason=f"{by} cancelled it"), "cancelled")
    reason, now = f"its booking {old.name!r} was cancelled", batch.now
    for each in unit.instances.values():
        grace_ms = each.lifetime.grace_ms if each.lifetime else 0
        eviction.mark(unit, each, "cancelled", reason, now + grace_ms, now, by)
    due = outbox.take_due(unit, now, batch.timeouts.lease_ms)
    return write_window(unit.write_set(), old, new), dict.fromkeys(unit.instances, due)


def _with_instances(reader: Reader, id: str) -> tuple[BookingRecord, UnitOfWork]:
    return reader.records(BookingRecord, [id])[id], reader.unit_of(reader.instances_in_booking(id))

"""What callers do with the bookings that they have: extend and cancel them."""

import contextlib
import functools

from msgspec.structs import replace

from reserver.errors import BadInput, Refused
from reserver.ledger.reader import Reader
from reserver.model.query import PlacementQuery, Rejection
from reserver.model.rules import eviction, instances, outbox
from reserver.model.storage.intervals import write_window
from reserver.model.storage.records import BookingRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import timestamp
from reserver.worker.execution.runner import Runner
from reserver.worker.operations.time import windows
from reserver.worker.operations.time.booking_reviews import BookingReviews
from reserver.worker.queries import windows as stored
from reserver.worker.runtime.loop import on_loop
from reserver.worker.scheduling import booking_planner
from reserver.worker.scheduling.selection_batch import SelectionBatch


class Bookings:
    def __init__(self, runner: Runner, reviews: BookingReviews) -> None:
        self.loop, self._runner, self._reviews = runner.loop, runner, reviews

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
    return windows.read(reader, BookingRecord, id), reader.unit_of(reader.instances_in_booking(id))

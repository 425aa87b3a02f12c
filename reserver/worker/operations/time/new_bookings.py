"""Makes bookings. Those that arrive together share one look at the fleet, and one transaction."""

import dataclasses
import functools

from reserver.errors import BadInput, Unavailable
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.query import PlacementQuery, Rejection
from reserver.model.specs.request import Request
from reserver.model.specs.window import Window
from reserver.model.storage.intervals import write_window
from reserver.model.storage.records import BookingRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.execution.runner import Runner
from reserver.worker.operations.in_flight import InFlight
from reserver.worker.operations.time import windows
from reserver.worker.operations.time.booking_reviews import BookingReviews, next_review
from reserver.worker.queries import windows as stored
from reserver.worker.runtime.loop import on_loop
from reserver.worker.scheduling import booking_planner
from reserver.worker.scheduling.booking_planner import Booked
from reserver.worker.scheduling.selection_batch import SelectionBatch

_AT_A_TIME = 50


@dataclasses.dataclass(eq=False)
class _Wanted:
    id: str
    name: str
    spec: Request
    window: Window
    lost_races: int = 0
    outcome: BookingRecord | Exception | None = None

    @property
    def live_name(self) -> str:
        return stored.live_name(self.name, self.spec.project)


class NewBookings:
    def __init__(self, runner: Runner, reviews: BookingReviews) -> None:
        self.loop, self._runner, self._reviews = runner.loop, runner, reviews
        self._in_flight, self._waiting = InFlight(runner.loop), list[_Wanted]()

    @on_loop
    def create(self, id: str, name: str, spec: Request, window: Window) -> BookingRecord:
        """One that does not fit is stored too, as refused."""
        self._waiting.append(wanted := _Wanted(id, name, spec, window))
        try:
            while wanted.outcome is None:
                if not self._in_flight.wait_for({"create"}):
                    with self._in_flight.alone({"create"}):
                        self._create_some()
        finally:
            self._waiting.remove(wanted)
        if isinstance(record := wanted.outcome, Exception):
            raise record
        if record.live_name and record.opens_at <= self._runner.ledger.now():
            self._reviews.review(record.id)
        return record

    def _create_some(self) -> None:
        some = [each for each in self._waiting if each.outcome is None]
        some = sorted(some, key=lambda each: each.lost_races)[:_AT_A_TIME]
        queries = [PlacementQuery.for_boot(each.spec) for each in some]
        decided = self._runner.selector.rehearse(queries, functools.partial(_decide, some))
        written = windows.write(self._runner, [writes for _, _, writes in decided])
        for (wanted, record, _), is_stored in zip(decided, written, strict=True):
            wanted.lost_races += not is_stored
            if is_stored or wanted.lost_races >= windows.TRIES:
                wanted.outcome = record if is_stored else Unavailable(windows.KEEPS_CHANGING)
        if not any(written):
            self.loop.sleep(min(each.lost_races for each in some) / 100)


def _decide(
    some: list[_Wanted], batch: SelectionBatch
) -> list[tuple[_Wanted, BookingRecord, WriteSet]]:
    """The batch counts a booking as if it had no end. So once it has one, another is only taken
    if it fits as it is, and otherwise waits for the next batch.
    """
    earlier, decided, names = batch.read(_earlier, some), [], set()
    for wanted in some:
        group = batch.group(wanted.spec)
        if record := earlier.get(wanted.id) or earlier.get(wanted.live_name):
            wanted.outcome = _repeated(wanted, record)
        elif wanted.live_name not in names and not (group and group.changing):
            book = booking_planner.book_if_it_fits if batch.mark() else booking_planner.book
            try:
                found = book(wanted.spec, wanted.window, batch)
            except Exception as error:  # One request's fault must not fail the others.
                wanted.outcome, found = error, None
            if found:
                record = _record(wanted, found, batch)
                guards = WriteSet() if isinstance(found, Rejection) else found.guards
                decided.append((wanted, record, write_window(guards, None, record)))
                names.add(wanted.live_name)
    return decided


def _earlier(reader: Reader, some: list[_Wanted]) -> dict[str, BookingRecord]:
    """By id, and by live name."""
    live = reader.live_windows(BookingRecord, (each.live_name for each in some))
    return reader.records(BookingRecord, (each.id for each in some)) | live


def _repeated(wanted: _Wanted, earlier: BookingRecord) -> BookingRecord | BadInput:
    asked = wanted.spec, wanted.window.start, wanted.window.end_from(earlier.starts_at)
    if earlier.id == wanted.id or asked == (earlier.spec, earlier.starts_at, earlier.ends_at):
        return earlier
    return BadInput(
        f"name: project {earlier.project!r} already has a booking named {earlier.name!r}"
    )


def _record(wanted: _Wanted, found: Booked | Rejection, batch: SelectionBatch) -> BookingRecord:
    now = batch.now
    start = max(wanted.window.start or 0, now) if isinstance(found, Rejection) else found.term.start
    record = BookingRecord(
        id=wanted.id,
        version=ids.number(),
        rev=ids.number(),
        name=wanted.name,
        live_name=wanted.live_name,
        project=wanted.spec.project,
        spec=wanted.spec,
        opens_at=start - batch.timeouts.grace_ms,
        starts_at=start,
        ends_at=wanted.window.end_from(start),
        due_at=None,
        created_at=now,
    )
    if isinstance(found, Rejection):
        windows.close(record, "refused")
        record.reason = found.reason
    else:
        record.slots = tuple(found.slots)
        record.due_at = min(record.opens_at, next_review(record, now))
    return record

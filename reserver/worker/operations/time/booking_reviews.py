"""Keeps each booking's promise: clears its room in time, and finds other room if a host fails."""

import contextlib
import functools
import logging
from collections.abc import Mapping

from msgspec.structs import replace

from reserver.errors import NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model.query import PlacementQuery, Rejection
from reserver.model.specs.term import Term
from reserver.model.storage import timeline
from reserver.model.storage.intervals import write_window
from reserver.model.storage.records import BookingRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.execution.runner import Runner, Timer
from reserver.worker.operations.in_flight import InFlight
from reserver.worker.operations.time import windows
from reserver.worker.scheduling import booking_planner, preemption
from reserver.worker.scheduling.selection_batch import SelectionBatch

LOG = logging.getLogger(__name__)

# A lost or edited host is noticed at once. These are for the rest, such as a foreign guest.
_UPCOMING_MS, _ACTIVE_MS, _DEGRADED_MS = 3600_000, 60_000, 10_000
_LOST_HOSTS_SECONDS = 2

_Orders = Mapping[str, set[str]]  # for each instance, the claims to be ordered


class BookingReviews:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._in_flight = runner, InFlight(runner.loop)
        self._look_for_lost_hosts_at = 0.0
        runner.timers.append(Timer(self._due, self.review))

    def review(self, id: str) -> None:
        with self._in_flight.alone({"review"}):  # Two might choose the same room.
            for booking in self._read(id):
                queries = [PlacementQuery.for_boot(booking.spec)]
                decision = functools.partial(_review, id, self._runner.name)
                self.send_orders(windows.decide(self._runner, queries, decision), 0)

    def clear(self, id: str, hosts: Mapping[str, str], term: Term) -> None:
        """Take the booking's slots off these hosts, if it overlaps the term."""
        for booking in self._read(id):
            queries = [PlacementQuery.for_boot(booking.spec)]
            with contextlib.suppress(NotFound):
                windows.decide(self._runner, queries, functools.partial(_clear, id, hosts, term))

    def send_orders(self, due: _Orders, seconds: float) -> None:
        runner, loop = self._runner, self._runner.loop
        until = loop.monotonic() + seconds

        def send(id: str) -> None:
            runner.sender.deliver(runner.records.open_instance(id), due[id])

        for ended in [loop.spawn(send, id) for id in due]:
            ended.wait(until - loop.monotonic())

    def _read(self, id: str) -> list[BookingRecord]:
        return list(self._runner.ledger.read(Reader.records, BookingRecord, [id]).values())

    def _due(self, reader: Reader, now: int, limit: int) -> list[str]:
        due, runner = reader.due(BookingRecord, now, limit), self._runner
        if runner.loop.monotonic() < self._look_for_lost_hosts_at and runner.timeouts.down_ms:
            return due
        self._look_for_lost_hosts_at = runner.loop.monotonic() + _LOST_HOSTS_SECONDS
        lost = reader.bookings_on_lost_hosts(runner.timeouts.heard_since(now))
        return list(dict.fromkeys([*due, *lost]))


def next_review(booking: BookingRecord, now: int) -> int:
    pause = _UPCOMING_MS if now < booking.opens_at else _ACTIVE_MS
    steps = (booking.opens_at, booking.starts_at, booking.ends_at)
    soon = now + (_DEGRADED_MS if booking.state == "degraded" else pause)
    return min([soon, *(each for each in steps if each > now)])


def _review(id: str, by: str, batch: SelectionBatch) -> tuple[WriteSet, _Orders]:
    old, now = batch.read(windows.read, BookingRecord, id), batch.now
    if old.live_name is None:
        return WriteSet(), {}
    new = replace(old, state="active" if now >= old.starts_at else "upcoming", reason=None)
    if now >= old.ends_at:
        windows.close(new, "ended")
        return write_window(WriteSet(), old, new), {}
    lost = booking_planner.problems(old, batch)
    if moved := _place_again(new, lost, batch):
        new.due_at = now  # to see whether their new room has to be cleared
        return write_window(moved, old, new), {}
    if lost:
        first = min(lost)
        new.state = "degraded"
        new.reason = (
            f"{len(lost)} of its {len(old.slots)} slots have no room: {old.slots[first].host} "
            f"{lost[first]}, and no other host can take them"
        )
        if old.state != "degraded":
            LOG.warning(
                "booking %r of project %r is degraded: %s", old.name, old.project, new.reason
            )
    writes, due, new.due_at = WriteSet(), dict[str, set[str]](), next_review(new, now)
    if now >= old.opens_at:
        if victims := booking_planner.victims(old, lost, batch):
            taker = f"the booking {old.name!r} of project {old.project!r}"
            writes, due = preemption.mark_victims(batch, victims, taker, by) or (writes, due)
            new.due_at = min(new.due_at, now + _DEGRADED_MS)
        new.due_at = min([new.due_at, *_when_hosts_are_late(old, batch)])
    return write_window(writes, old, new), due


def _place_again(
    booking: BookingRecord, lost: dict[int, str], batch: SelectionBatch
) -> WriteSet | None:
    """A host that keeps refusing guests is left too, if there is a better one."""
    snapshot = batch.snapshot
    avoided = {snapshot.hosts[row].name: "is avoided" for row in snapshot.avoided.nonzero()[0]}
    shaky = {n: "is avoided" for n, slot in enumerate(booking.slots) if slot.host in avoided}
    if not (leaving := lost or shaky):
        return None
    exclude = {booking.slots[n].host: why for n, why in lost.items()} if lost else avoided
    found = booking_planner.place_again(booking, list(leaving), exclude, batch, in_part=True)
    if lost and isinstance(found, Rejection):  # Its own host may have room in another layout.
        found = booking_planner.place_again(booking, list(lost), {}, batch, in_part=True)
    if isinstance(found, Rejection) or tuple(found.slots) == booking.slots:
        return None
    booking.slots = tuple(found.slots)
    return found.guards


def _when_hosts_are_late(booking: BookingRecord, batch: SelectionBatch) -> list[int]:
    rows = (each for slot in booking.slots for each in batch.timelines.of(slot.host))
    ends = (i.term.end + batch.timeouts.confirm_ms for i in rows if i.kind == timeline.INSTANCE)
    return [each for each in ends if each > batch.now]


def _clear(
    id: str, hosts: Mapping[str, str], term: Term, batch: SelectionBatch
) -> tuple[WriteSet, None]:
    old = batch.read(windows.read, BookingRecord, id)
    numbers = [number for number, slot in enumerate(old.slots) if slot.host in hosts]
    if not (old.live_name and numbers and old.term.overlaps(term)):
        return WriteSet(), None
    found = booking_planner.place_again(old, numbers, hosts, batch)
    if isinstance(found, Rejection):
        raise Refused(
            f"the booking {old.name!r} of project {old.project!r} has slots on "
            f"{old.slots[numbers[0]].host} during that time, and they fit nowhere else: "
            f"{found.reason}"
        )
    new = replace(old, slots=tuple(found.slots), due_at=min(old.due_at or 0, old.opens_at))
    return write_window(found.guards, old, new), None

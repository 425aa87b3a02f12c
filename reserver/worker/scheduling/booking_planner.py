"""Finds room for a booking's slots, and sees whether they still have it."""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from reserver.model.query import Placement, PlacementQuery, Rejection
from reserver.model.specs import window as windows
from reserver.model.specs.host import root_of
from reserver.model.specs.request import Request
from reserver.model.specs.term import Term
from reserver.model.specs.window import Window
from reserver.model.storage import intervals, timeline
from reserver.model.storage.records import BookingRecord, Slot, TakenSlot
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import timestamp
from reserver.worker.scheduling import slots
from reserver.worker.scheduling.earliest import Found, earliest
from reserver.worker.scheduling.selection_batch import SelectionBatch
from reserver.worker.scheduling.victims import Victims


class Booked(NamedTuple):
    slots: list[Slot]
    term: Term
    guards: WriteSet


def book(spec: Request, window: Window, batch: SelectionBatch) -> Booked | Rejection:
    """A rejection names the first window of the same length that would fit."""
    query, start = _wanted(spec, window, batch), max(window.start or 0, batch.now)
    allowed = batch.restrict(query)
    placed = allowed if isinstance(allowed, Rejection) else batch.place(allowed)
    if not isinstance(placed, Rejection):
        return _booked(query, placed, batch)
    if window.start is not None:
        window = Window(None, None, window.end_from(start) - start)
        mark, found = batch.mark(), _earliest(query, window, start, batch)
        batch.undo(mark)
        at = found and f"from {timestamp(batch.term(found.query).start)}"
        hint = f"The first later window that fits is {at}." if at else "No later window fits."
        return replace(placed, reason=f"{placed.reason} {hint}")
    if found := _earliest(query, window, start, batch):
        return _booked(found.query, found.placements, batch)
    limit = timestamp(window.end or windows.horizon(batch.now))
    return replace(
        placed, reason=f"{placed.reason} No later window that ends by {limit} fits either."
    )


def book_if_it_fits(spec: Request, window: Window, batch: SelectionBatch) -> Booked | None:
    """It tries no later start, and spends no time on a reason."""
    allowed = batch.restrict(query := _wanted(spec, window, batch))
    placed = None if isinstance(allowed, Rejection) else batch.fit(allowed)
    return _booked(query, placed, batch) if placed else None


def place_again(
    booking: BookingRecord,
    numbers: Collection[int],
    exclude: Mapping[str, str],
    batch: SelectionBatch,
    in_part: bool = False,
) -> Booked | Rejection:
    """All of the booking's slots, with new places for these or, `in_part`, for some of them."""
    keys = {intervals.slot_key(TakenSlot(booking.id, number)) for number in numbers}
    query = replace(_query(booking, batch), count=len(numbers), least=len(numbers), exclude=exclude)
    placed = _place(whole := replace(query, replaced=keys), booking, batch)
    if isinstance(placed, Rejection) and in_part and len(numbers) > 1:
        placed = _place(whole := replace(query, least=1), booking, batch)
    if isinstance(placed, Rejection):
        return placed
    found = _booked(whole, placed, batch)
    new = dict(zip(numbers, found.slots, strict=False))
    return found._replace(slots=[new.get(n, old) for n, old in enumerate(booking.slots)])


def problems(booking: BookingRecord, batch: SelectionBatch) -> dict[int, str]:
    """The slots that cannot count on their room, each with the rest of a sentence on its host."""
    query, snapshot = _query(booking, batch), batch.snapshot
    found, domains = dict[int, str](), slots.groups_domains(query, batch)
    for number, slot in enumerate(booking.slots):
        if (status := snapshot.status_of(slot.host)) != "up":
            found[number] = "is not in the fleet" if status == "vacant" else f"is {status}"
        elif domains and slot.domain not in domains:
            found[number] = "is apart from the affinity group"
        elif not slots.could_hold(query, slot, batch):
            found[number] = "no longer fits the request"
        elif _lacks_room(booking, slot, found, batch):
            late = batch.now >= booking.opens_at
            found[number] = "has not freed the room" if late else "no longer has the room"
    return found


def victims(booking: BookingRecord, lost: Collection[int], batch: SelectionBatch) -> list[str]:
    """The pre-emptible instances that are in the way of its slots."""
    kept = [each for number, each in enumerate(booking.slots) if number not in lost]
    hosts = {root_of(path) for each in kept for path in each.allocations}
    with batch.timelines.adjusted() as withhold:
        counted = functools.partial(_counted, booking, lost, batch)
        found = Victims(_query(booking, batch), batch, withhold, hosts, counted)
        found.choose_all()
        found.spare_those_not_needed([(each.host, each.allocations) for each in kept])
    return sorted(found.chosen)


def _lacks_room(
    booking: BookingRecord, slot: Slot, lost: Collection[int], batch: SelectionBatch
) -> bool:
    query, hosts = _query(booking, batch), set(map(root_of, slot.allocations))
    counted = functools.partial(_counted, booking, lost, batch)
    with batch.timelines.adjusted() as withhold:
        if batch.now >= booking.opens_at:
            Victims(query, batch, withhold, hosts, counted).choose_all()
        else:
            for host in hosts:
                withhold(host, timeline.promised(counted(host), batch.term(query)))
        return batch.timelines.is_overbooked(slot.host, slot.allocations)


def _counted(
    booking: BookingRecord, lost: Collection[int], batch: SelectionBatch, host: str
) -> timeline.Intervals:
    """The head of the queue comes after any booking that it finds."""
    keys = {intervals.slot_key(TakenSlot(booking.id, number)) for number in lost}
    rows = (each for each in batch.timelines.of(host) if each.kind != timeline.HEAD)
    return [each for each in rows if each.kind != timeline.SLOT or each.slot not in keys]


def _place(
    query: PlacementQuery, booking: BookingRecord, batch: SelectionBatch
) -> list[Placement] | Rejection:
    if isinstance(allowed := batch.restrict(query), Rejection):
        return allowed
    if batch.now < booking.opens_at:
        return batch.place(allowed)
    with batch.timelines.adjusted() as withhold:  # A promise is no longer enough.
        Victims(query, batch, withhold, batch.timelines.by_host).choose_all()
        return batch.place(allowed)


def _wanted(spec: Request, window: Window, batch: SelectionBatch) -> PlacementQuery:
    start = max(window.start or 0, batch.now)
    term = Term.of(spec, window.end_from(start), start)
    return replace(PlacementQuery.for_boot(spec), term=term, is_booking=True)


def _query(booking: BookingRecord, batch: SelectionBatch) -> PlacementQuery:
    query = PlacementQuery.for_boot(booking.spec)
    return replace(query, term=booking.term.from_time(batch.now), quota={}, is_booking=True)


def _earliest(
    query: PlacementQuery, window: Window, first: int, batch: SelectionBatch
) -> Found | None:
    def term_from(start: int) -> Term:
        return Term.of(query.request, window.end_from(start), start)

    last = window.end - 1 if window.end else windows.horizon(batch.now) - (window.length or 0)
    return earliest(query, batch, term_from, first, last)


def _booked(query: PlacementQuery, placed: list[Placement], batch: SelectionBatch) -> Booked:
    found = batch.claim(query, placed)
    pairs = zip(found.placements, found.domains, strict=True)
    places = [Slot(each.host, each.allocations, domain) for each, domain in pairs]
    return Booked(places, batch.term(query), found.guards)

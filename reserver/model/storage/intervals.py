"""Which intervals a record has. Like its charges, they follow from the record and nothing else."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from reserver.model import ids
from reserver.model.specs.term import FOREVER, Term
from reserver.model.states import GIVEN_UP
from reserver.model.storage import charges, timeline
from reserver.model.storage.records import (
    BookingRecord,
    Charges,
    ClaimRecord,
    HostRecord,
    InstanceRecord,
    IntervalRecord,
    MaintenanceRecord,
    ReservationRecord,
    Slot,
    TakenSlot,
    WindowRecord,
)
from reserver.model.storage.write_set import Demand, WriteSet

_TIMED_SCOPES = (charges.HOST, charges.PROJECT, charges.GROUP)


def of_instance(instance: InstanceRecord, claims: Sequence[ClaimRecord]) -> list[IntervalRecord]:
    if not instance.is_timed:
        return []
    term, marked = instance.term, instance.eviction if instance.live else None
    term = replace(term, end=marked.deadline) if marked else term
    own = (each.allocations for each in claims if each.state not in GIVEN_UP)
    stays_on = {scope for each in own for scope in charges.on_hosts(each)}
    kept_on = charges.on_hosts(charges.kept_disk(instance, claims))
    dropped_at = max((each.since for each in claims if each.state == "dropping"), default=0)
    found = []
    for scope, amounts in instance.charges.items():
        if not scope.startswith(_TIMED_SCOPES):
            continue
        row = _new(scope, timeline.INSTANCE, instance.id, term, amounts, instance.slot)
        row.leaving = marked is not None
        if scope.startswith(charges.HOST) and scope not in stays_on:
            row.term, row.leaving = Term(end=dropped_at, keeps_disk=scope in kept_on), True
        comes_back = row.term.end < FOREVER or row.term.preemptible
        if row.slot or (comes_back and timeline.freed_by(row)):
            found.append(row)
    return found


def of_reservation(reservation: ReservationRecord) -> list[IntervalRecord]:
    if (mark := reservation.earmark) is None:
        return []
    rows = [_new(s, mark.kind, reservation.id, mark.term, each) for s, each in mark.charges.items()]
    return [replace(each, opens_at=mark.term.start) for each in rows]


def of_window(window: WindowRecord) -> list[IntervalRecord]:
    if window.live_name is None:
        return []
    if isinstance(window, BookingRecord):
        rows = list(_of_booking(window))
    else:
        assert isinstance(window, MaintenanceRecord)
        term, scopes = Term(window.starts_at, window.ends_at), window.hosts
        rows = [_new(charges.HOST + h, timeline.MAINTENANCE, window.id, term, {}) for h in scopes]
    return [replace(each, opens_at=window.opens_at) for each in rows]


def slot_key(slot: TakenSlot) -> str:
    return f"{slot.booking}/{slot.number}"


def term_in(scope: str, term: Term) -> Term:
    """Nothing is evicted for the sake of a quota or a group, so there all work is firm."""
    return term if scope.startswith(charges.HOST) else term.firm()


def write(
    writes: WriteSet, before: Iterable[IntervalRecord], after: Iterable[IntervalRecord]
) -> None:
    """Store the difference, and demand room for all that it newly promises."""
    old, new = {each.id: each for each in before}, {each.id: each for each in after}
    for id, row in (old | new).items():
        if old.get(id) == new.get(id):
            continue
        writes.intervals[id] = new.get(id)
        if row.scope.startswith(charges.HOST):  # by which workers learn of the change
            writes.check_version(HostRecord, row.scope.removeprefix(charges.HOST))
        if id in new and (term := _newly_promised(old.get(id), row)):
            writes.demands.append(Demand(row.scope, tuple(row.amounts), term, row.kind))


def write_window(writes: WriteSet, old: WindowRecord | None, new: WindowRecord) -> WriteSet:
    """Add a window, or replace it unless an instance has taken one of its slots meanwhile."""
    if old is None:
        writes.inserts.append(new)
    else:
        writes.edit(new, alone=True)
    write(writes, of_window(old) if old else (), of_window(new))
    return writes


def _newly_promised(old: IntervalRecord | None, new: IntervalRecord) -> Term | None:
    """The head of the queue needs no room yet. What an instance adds to a counter is demanded
    by that counter's growth, so here only its extension counts.
    """
    if new.kind == timeline.HEAD or new.leaving:
        return None
    if new.kind != timeline.INSTANCE and (old is None or old.amounts != new.amounts):
        return new.term
    if old is None or old.leaving or new.term.end <= old.term.end:
        return None
    return replace(new.term, start=old.term.end)


def _of_booking(booking: BookingRecord) -> Iterator[IntervalRecord]:
    id, term, quota = booking.id, booking.term, charges.quota_share(booking.spec)
    row = _new(charges.PROJECT + booking.project, timeline.SLOT, id, term, quota, TakenSlot(id, 0))
    yield replace(row, times=len(booking.slots))
    for number, slot in enumerate(booking.slots):
        for scope, amounts in _slot_charges(booking, slot).items():
            yield _new(scope, timeline.SLOT, id, term, amounts, TakenSlot(id, number))


def _slot_charges(booking: BookingRecord, slot: Slot) -> Charges:
    found = charges.on_hosts(slot.allocations)
    if slot.domain is not None:
        found[charges.GROUP + charges.group_id(booking.spec)] = {slot.domain: 1}
    return found


def _new(
    scope: str,
    kind: str,
    owner: str,
    term: Term,
    amounts: dict[str, int],
    slot: TakenSlot | None = None,
) -> IntervalRecord:
    key = (slot.booking if scope.startswith(charges.PROJECT) else slot_key(slot)) if slot else None
    return IntervalRecord(
        id=ids.derived(owner, scope, kind, key or ""),
        scope=scope,
        kind=kind,
        owner=owner,
        term=term_in(scope, term),
        amounts=amounts,
        slot=key,
    )

"""Places instances in a booking's slots, whose room the booking has already got."""

from typing import NamedTuple

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.model.query import (
    MovingInstance,
    Placement,
    PlacementQuery,
    Rejection,
    Selection,
    Wait,
)
from reserver.model.specs.host import Allocations, own_and_pooled
from reserver.model.storage import charges, intervals, timeline
from reserver.model.storage.records import BookingRecord, Slot, TakenSlot
from reserver.model.text import list_names, timestamp
from reserver.worker.queries import windows
from reserver.worker.scheduling.selection_batch import SelectionBatch


class OpenBooking(NamedTuple):
    record: BookingRecord
    taken: set[int]  # with those of this batch


def select(query: PlacementQuery, batch: SelectionBatch) -> Selection | Rejection | Wait:
    """For a boot that names a booking, or for an evicted instance that has kept its slot."""
    kept = query.moving[0] if query.moving else None
    booking, name = open_booking(query, batch), query.request.booking
    if booking is None or batch.now >= booking.record.ends_at:
        return Rejection("refused", f"The booking {name!r} has ended or was cancelled.")
    record = booking.record
    if batch.now < record.starts_at:
        reason = f"The slots of the booking {name!r} open at {timestamp(record.starts_at)}."
        return Rejection("no-capacity", reason, record.starts_at)
    free = [number for number in range(len(record.slots)) if number not in booking.taken]
    free = [kept.slot.number] if kept and kept.slot else free
    if query.has_seed:
        query = batch.without_old_agents(query, "pass on ssh_keys or user_data")
    mark, placed, not_yet = batch.mark(), dict[int, Placement](), list[str]()
    for number in free if len(free) >= query.least else ():
        slot = record.slots[number]
        if len(placed) == query.count:
            break
        if groups_domains(query, batch) - {slot.domain}:
            continue
        if placement := _fit(query, slot, kept.allocations if kept else {}, batch):
            placed[number] = placement
        elif could_hold(query, slot, batch):
            not_yet.append(slot.host)
    if len(placed) >= query.least:
        return _take(query, booking, placed, batch)
    batch.undo(mark)
    if len(placed) + len(not_yet) >= query.least:
        return Wait(f"guests have yet to leave its slots on {list_names(sorted(set(not_yet)))}")
    return Rejection("no-capacity", _why_not(query, record, free, batch))


def for_move(
    query: PlacementQuery, instance: MovingInstance, batch: SelectionBatch
) -> Placement | None:
    """An instance follows its slot, if that has been placed again."""
    booking = instance.slot and open_booking(replace(query, moving=[instance]), batch)
    if not (booking and instance.slot):
        return None
    slot = booking.record.slots[instance.slot.number]
    if slot.host != instance.host and (placement := _fit(query, slot, {}, batch)):
        batch.moved_into_slots.add(instance.id)
        return placement
    return None


def groups_domains(query: PlacementQuery, batch: SelectionBatch) -> set[str]:
    """Where the instances of its affinity group are. They may have moved away from its slots."""
    rule, group = query.request.group, batch.group(query.request)
    return set(group.members) if rule and group and rule.policy == "affinity" else set()


def holding_back(
    query: PlacementQuery, of_group: timeline.Intervals, batch: SelectionBatch
) -> list[str]:
    """The domain of each slot that keeps a moving affinity group where it is.

    The movers' own slots, and those on hosts that are being left, will follow the group.
    """
    if not (booked := [each for each in of_group if each.kind == timeline.SLOT]):
        return []
    status_of, timelines = batch.snapshot.status_of, batch.timelines
    hosts = timelines.promised - batch.snapshot.pools.by_name.keys()
    left = (each for each in hosts if each in query.exclude or status_of(each) != "up")
    follow = {each.slot for host in left for each in timelines.of(host)}
    follow.update(intervals.slot_key(each.slot) for each in query.moving if each.slot)
    return [domain for each in booked if each.slot not in follow for domain in each.amounts]


def could_hold(query: PlacementQuery, slot: Slot, batch: SelectionBatch) -> bool:
    """Whether the request fits the slot on its host as that is now, if nothing were in the way."""
    mark = batch.mark()
    fits = _fit(query, slot, {}, batch, as_if_empty=True)
    batch.undo(mark)
    return fits is not None


def open_booking(query: PlacementQuery, batch: SelectionBatch) -> OpenBooking | None:
    slot = query.moving[0].slot if query.moving else None
    key = slot.booking if slot else (query.request.project, query.request.booking)

    def read(reader: Reader) -> OpenBooking | None:
        if isinstance(key, str):
            record = reader.records(BookingRecord, [key]).get(key)
        else:
            record = windows.live(reader, BookingRecord, key[1] or "", key[0])
        if record is None or record.live_name is None:
            return None
        return OpenBooking(record, windows.taken_slots(reader, [record])[record.id])

    if key not in batch.bookings:
        batch.bookings[key] = batch.read(read)
    return batch.bookings[key]


def _fit(
    query: PlacementQuery,
    slot: Slot,
    own: Allocations,
    batch: SelectionBatch,
    as_if_empty: bool = False,
) -> Placement | None:
    """Leave the scheduler only what the slot has and is really free, or is the instance's own."""
    snapshot, host = batch.snapshot, slot.host
    if host not in snapshot:
        return None
    row, (on_host, pooled) = snapshot.rows[host], own_and_pooled(host, slot.allocations)
    booked = charges.host_counters(host, on_host)
    has = charges.on_hosts(own)
    with batch.timelines.adjusted() as withhold:
        withhold(host, {})
        free, capacity, kept_back = snapshot.free(row), snapshot.capacities(row), {}
        for (path, resource), at in snapshot.topology_of(row).slots.items():
            if not path or path.startswith("/"):
                name = f"{path}:{resource}"
                there = free[at] + has.get(charges.HOST + host, {}).get(name, 0)
                room = min(
                    booked.get(name, 0), capacity[at], capacity[at] if as_if_empty else there
                )
                kept_back[name] = free[at] - room
        withhold(host, kept_back)
        for pool in pooled:
            withhold(pool, {name: -n for name, n in has.get(charges.HOST + pool, {}).items()})
        request = replace(query.request, group=None)  # The slots keep to its policy.
        one = replace(query, request=request, count=1, least=1, among=[host], moving=())
        if as_if_empty and pooled:
            with snapshot.pools.emptied():
                mark, found = batch.mark(), batch.fit(one)
                batch.undo(mark)
        else:
            found = batch.fit(one)
        return found[0] if found else None


def _take(
    query: PlacementQuery, booking: OpenBooking, placed: dict[int, Placement], batch: SelectionBatch
) -> Selection:
    record, found = booking.record, batch.claim(query, list(placed.values()))
    booking.taken.update(placed)
    found.guards.term, found.guards.unguarded = None, (charges.PROJECT,)
    found.guards.check_version(BookingRecord, record.id, record.version)
    found.guards.ceilings |= {(charges.SLOTS + record.id, str(number)): 1 for number in placed}
    taken = tuple(TakenSlot(record.id, number) for number in placed)
    return replace(found, slots=taken, booked_until=record.ends_at)


def _why_not(
    query: PlacementQuery, record: BookingRecord, free: list[int], batch: SelectionBatch
) -> str:
    has = f"The booking {record.name!r} has {len(free)} of its {len(record.slots)} slots free"
    if len(free) < query.least:
        return f"{has}. An instance keeps its slot until it is released."
    if groups_domains(query, batch) - {record.slots[number].domain for number in free}:
        return f"{has}, but its affinity group is moving away from them. They will follow it."
    for host in (record.slots[number].host for number in free):
        status = batch.snapshot.status_of(host).replace("vacant", "not in the fleet")
        if why := query.exclude.get(host) or (status != "up" and f"is {status}"):
            return f"{has}, but {host} {why}. `reserver booking show` says if they have moved."
    return f"{has}, but the request does not fit them."

"""Archives old reservations, and deletes what else is no longer needed, a batch at a time."""

import functools

import msgspec

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import ids
from reserver.model.kinds import KINDS
from reserver.model.rules import reservations
from reserver.model.storage import charges
from reserver.model.storage.records import (
    ArchiveRecord,
    BookingRecord,
    ClaimRecord,
    MaintenanceRecord,
    UsageRecord,
)
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.worker.queries import describe
from reserver.worker.runtime.timeouts import Timeouts

BATCH = 200


def archive_some(ledger: Ledger, timeouts: Timeouts) -> bool:
    """Returns whether more may be left. A write that loses a race is repeated by a later call."""
    write_sets = ledger.read(functools.partial(_plan_writes, timeouts))
    return bool(write_sets) and sum(ledger.write(write_sets)) >= BATCH


def _plan_writes(timeouts: Timeouts, reader: Reader) -> list[WriteSet]:
    now = reader.now()
    cutoff = now - timeouts.archive_ms
    chunks = [WriteSet(deletes=[each]) for each in reader.expired_chunks(now, BATCH)]
    others = _groups(reader, cutoff) + _windows(reader, cutoff) + chunks
    return _reservations(reader, cutoff, now, timeouts) + others


def _reservations(reader: Reader, cutoff: int, now: int, timeouts: Timeouts) -> list[WriteSet]:
    units, write_sets = reader.units(reader.quiet_reservations(cutoff, BATCH)), []
    # A call that reuses a token gets the same reservation id, which may be archived already.
    earlier = reader.records(ArchiveRecord, units)
    for unit in units.values():
        reservation, quiet_since = unit.reservation, _quiet_since(unit, now)
        if quiet_since > cutoff:
            reservation.quiet_since = quiet_since
            write_sets.append(writes := unit.write_set())
            writes.deletes += _outdated_claims(unit, cutoff)
            continue
        reservations.note(reservation, now, "cleanup", "archived")
        document = msgspec.to_builtins(describe.reservation(unit, now, timeouts))
        writes = WriteSet(deletes=[reservation])
        (writes.updates if reservation.id in earlier else writes.inserts).append(
            ArchiveRecord(id=reservation.id, project=reservation.project, at=now, document=document)
        )
        if KINDS[reservation.kind].creates_instances:
            writes.deletes += [*unit.instances.values(), *unit.all_claims()]
            writes.inserts += (
                UsageRecord(id=ids.new(), project=i.project, ended_at=i.usage[-1].at, usage=i.usage)
                for i in unit.instances.values()
                if i.usage
            )
        write_sets.append(writes)
    return write_sets


def _outdated_claims(unit: UnitOfWork, cutoff: int) -> list[ClaimRecord]:
    """Nova rewrites a server all its life, so its first reservation sheds the old claims."""
    if not KINDS[unit.reservation.kind].creates_instances:
        return []
    claims = (c for id, each in unit.instances.items() if each.consumer for c in unit.claims[id])
    return [each for each in claims if each.state == "dropped" and each.since <= cutoff]


def _groups(reader: Reader, cutoff: int) -> list[WriteSet]:
    """An instance that joins a group meanwhile raises its `rev`, which makes the delete fail."""
    empty = reader.empty_groups(cutoff, BATCH)
    scopes = {each.id: (charges.GROUP + each.id, charges.APART + each.id) for each in empty}
    counters = reader.counters(scope for both in scopes.values() for scope in both)
    return [
        WriteSet(deletes=[g], unused_counters=[(s, n) for s in scopes[g.id] for n in counters[s]])
        for g in empty
    ]


def _windows(reader: Reader, cutoff: int) -> list[WriteSet]:
    """The bookings and maintenance windows that have long been over."""
    bookings = reader.windows_over_since(BookingRecord, cutoff, BATCH)
    counters = reader.counters(charges.SLOTS + each.id for each in bookings)
    found = [
        WriteSet(deletes=[m]) for m in reader.windows_over_since(MaintenanceRecord, cutoff, BATCH)
    ]
    for each in bookings:
        scope = charges.SLOTS + each.id
        found.append(
            WriteSet(deletes=[each], unused_counters=[(scope, n) for n in counters[scope]])
        )
    return found


def _quiet_since(unit: UnitOfWork, now: int) -> int:
    """When its last claim was dropped, or now if a host has yet to confirm a drop."""
    reservation = unit.reservation
    # An instance is archived with its boot, so a boot also waits for the claims of later moves.
    own = (
        list(unit.all_claims())
        if KINDS[reservation.kind].creates_instances
        else unit.own_claims() + unit.awaited_claims()
    )
    if any(each.state != "dropped" or each.drop_undelivered for each in own):
        return now
    for instance in unit.instances.values():
        has_failed = instance.state == "failed" and not unit.claims[instance.id][-1].erase
        disk_is_kept = has_failed or instance.state == "evicted"
        if KINDS[reservation.kind].creates_instances and disk_is_kept:
            return now  # Only a release erases that disk, so the instance must stay until then.
        if instance.consumer and instance.consumer.migrations and not instance.live:
            return now  # A migration holds its host, and may yet hand it back.
    return max([reservation.since, *(each.since for each in own)])

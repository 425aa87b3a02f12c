"""Takes old ended reservations and empty groups out of the live tables, in bounded batches."""

import functools

import msgspec

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.rules import reservations
from reserver.model.storage import charges
from reserver.model.storage.records import ArchiveRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.worker.queries import describe
from reserver.worker.runtime.timeouts import Timeouts

BATCH = 200


def archive_some(ledger: Ledger, timeouts: Timeouts) -> bool:
    """Whether there may be more to do. A change that loses a race is made again later."""
    write_sets = ledger.read(functools.partial(_review, timeouts))
    return bool(write_sets) and sum(ledger.write(write_sets)) >= BATCH


def _review(timeouts: Timeouts, reader: Reader) -> list[WriteSet]:
    now = reader.now()
    cutoff = now - timeouts.archive_ms
    return _reservations(reader, cutoff, now, timeouts) + _groups(reader, cutoff)


def _reservations(reader: Reader, cutoff: int, now: int, timeouts: Timeouts) -> list[WriteSet]:
    units, write_sets = reader.units(reader.quiet_reservations(cutoff, BATCH)), []
    # A token that is used again gives the same id again.
    earlier = reader.records(ArchiveRecord, units)
    for unit in units.values():
        reservation, quiet_since = unit.reservation, _quiet_since(unit, now)
        if quiet_since > cutoff:
            reservation.quiet_since = quiet_since
            write_sets.append(unit.write_set())
            continue
        reservations.note(reservation, now, "cleanup", "archived")
        document = msgspec.to_builtins(describe.reservation(unit, now, timeouts))
        writes = WriteSet(deletes=[reservation])
        (writes.updates if reservation.id in earlier else writes.inserts).append(
            ArchiveRecord(id=reservation.id, project=reservation.project, at=now, document=document)
        )
        if reservation.kind == "boot":
            writes.deletes += [*unit.instances.values(), *unit.all_claims()]
        write_sets.append(writes)
    return write_sets


def _groups(reader: Reader, cutoff: int) -> list[WriteSet]:
    """Whoever joins one meanwhile raises its `rev`, which turns the removal back."""
    empty = {charges.GROUP + each.id: each for each in reader.empty_groups(cutoff, BATCH)}
    counters = reader.counters(empty)
    return [
        WriteSet(deletes=[group], unused_counters=[(scope, domain) for domain in counters[scope]])
        for scope, group in empty.items()
    ]


def _quiet_since(unit: UnitOfWork, now: int) -> int:
    """When the last of its claims was dropped, and known to be by its host. Or else now."""
    reservation = unit.reservation
    # An instance goes with its boot, so a boot also waits for the claims of its moves.
    own = (
        list(unit.all_claims())
        if reservation.kind == "boot"
        else unit.own_claims() + unit.awaited_claims()
    )
    if any(each.state != "dropped" or each.drop_undelivered for each in own):
        return now
    for instance in unit.instances.values():
        disk_is_kept = instance.state == "failed" and not unit.claims[instance.id][-1].erase
        if reservation.kind == "boot" and disk_is_kept:
            return now  # until it is released, which is the only way to erase that disk
    return max([reservation.since, *(each.since for each in own)])

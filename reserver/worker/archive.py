"""Takes old ended reservations and empty groups out of the live tables, in bounded batches."""

import functools

import msgspec

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import charges, reservations
from reserver.model.case import Case
from reserver.model.change import Change
from reserver.model.records import ArchiveRecord
from reserver.worker import describe
from reserver.worker.timing import Timing

BATCH = 200


def archive_some(ledger: Ledger, timing: Timing) -> bool:
    """Whether there may be more to do. A change that loses a race is made again later."""
    changes = ledger.read(functools.partial(_review, timing))
    return bool(changes) and sum(ledger.write(changes)) >= BATCH


def _review(timing: Timing, reader: Reader) -> list[Change]:
    now = reader.now()
    cutoff = now - timing.archive_ms
    return _reservations(reader, cutoff, now, timing) + _groups(reader, cutoff)


def _reservations(reader: Reader, cutoff: int, now: int, timing: Timing) -> list[Change]:
    cases, changes = reader.cases(reader.quiet_reservations(cutoff, BATCH)), []
    # A token that is used again gives the same id again.
    earlier = reader.records(ArchiveRecord, cases)
    for case in cases.values():
        reservation, quiet_since = case.reservation, _quiet_since(case, now)
        if quiet_since > cutoff:
            reservation.quiet_since = quiet_since
            changes.append(case.change())
            continue
        reservations.note(reservation, now, "cleanup", "archived")
        document = msgspec.to_builtins(describe.reservation(case, now, timing))
        change = Change(deletes=[reservation])
        (change.updates if reservation.id in earlier else change.inserts).append(
            ArchiveRecord(id=reservation.id, project=reservation.project, at=now, document=document)
        )
        if reservation.kind == "boot":
            change.deletes += [*case.instances.values(), *case.all_claims()]
        changes.append(change)
    return changes


def _groups(reader: Reader, cutoff: int) -> list[Change]:
    """Whoever joins one meanwhile raises its `rev`, which turns the removal back."""
    empty = {charges.GROUP + each.id: each for each in reader.empty_groups(cutoff, BATCH)}
    counters = reader.counters(empty)
    return [
        Change(deletes=[group], spent=[(scope, domain) for domain in counters[scope]])
        for scope, group in empty.items()
    ]


def _quiet_since(case: Case, now: int) -> int:
    """When the last of its claims was dropped, and known to be by its host. Or else now."""
    reservation = case.reservation
    # An instance goes with its boot, so a boot also waits for the claims of its moves.
    own = list(case.all_claims()) if reservation.kind == "boot" else case.tries() + case.duties()
    if any(each.state != "dropped" or each.unheard for each in own):
        return now
    for instance in case.instances.values():
        disk_is_kept = instance.state == "failed" and not case.claims[instance.id][-1].erase
        if reservation.kind == "boot" and disk_is_kept:
            return now  # until it is released, which is the only way to erase that disk
    return max([reservation.since, *(each.since for each in own)])

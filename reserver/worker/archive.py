"""Moves old ended reservations out of the live tables, a bounded batch at a time."""

import functools

import msgspec

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.case import Case
from reserver.model.change import Change
from reserver.model.records import ArchiveRecord
from reserver.worker import describe
from reserver.worker.timing import Timing

BATCH = 200


def archive_some(ledger: Ledger, timing: Timing) -> bool:
    """Whether there may be more to do. A change that loses a race is made again later."""
    changes = ledger.read(functools.partial(_review, timing))
    return bool(changes) and sum(ledger.write(changes)) == BATCH


def _review(timing: Timing, reader: Reader) -> list[Change]:
    now, changes = reader.now(), []
    cutoff = now - timing.archive_ms
    for case in reader.cases(reader.quiet_reservations(cutoff, BATCH)).values():
        reservation, quiet_since = case.reservation, _quiet_since(case, now)
        if quiet_since > cutoff:
            reservation.quiet_since = quiet_since
            changes.append(case.change())
            continue
        document = msgspec.to_builtins(describe.reservation(case, now, timing))
        change = Change(deletes=[reservation])
        change.inserts.append(
            ArchiveRecord(id=reservation.id, project=reservation.project, at=now, document=document)
        )
        if reservation.kind == "boot":
            change.deletes += [*case.instances.values(), *case.all_claims()]
        changes.append(change)
    return changes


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

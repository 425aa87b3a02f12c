"""Guests that hosts report and the ledger does not know."""

from collections.abc import Iterable

from reserver.ledger.reader import Reader
from reserver.model.messages.orders import Guest
from reserver.model.rules import quarantine
from reserver.model.storage.records import HostRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet


def note(reader: Reader, seen: Iterable[tuple[HostRecord, tuple[Guest, ...]]]) -> WriteSet:
    """Store each host's list, and quarantine every instance of which one of them is a copy.

    It is one write, because only the stored list says whose quarantine to end later.
    """
    lists = list(seen)
    before = {id for host, _ in lists for id in quarantine.duplicates(host.unknown_guests)}
    active = {
        id: (h.id, g) for h, guests in lists for id, g in quarantine.duplicates(guests).items()
    }
    copied = {
        g.instance
        for h, guests in lists
        if h.unreported or h.unknown_guests != guests
        for g in guests
    }
    unit = reader.unit_of(sorted(before | active.keys() | copied))
    for id, instance in unit.instances.items():
        if id in copied:  # even a stopped copy has a disk
            for claim in unit.claims[id]:
                claim.keep_disk |= bool(claim.quarantine)
        is_restarting = instance.eviction and instance.eviction.restart
        if id in active and (instance.live or is_restarting):
            quarantine.note_duplicate(unit.claims[id], *active[id])
        elif id in before and id not in active:
            quarantine.forget_duplicate(unit.claims[id])
    writes = unit.write_set()
    for host, guests in lists:
        if host.unreported or host.unknown_guests != guests:
            host.unreported, host.unknown_guests = False, guests
            writes.edit(host)
    return writes


def disregard(reader: Reader, host: HostRecord, instance_ids: set[str]) -> UnitOfWork:
    """These instances, with those that had a duplicate on the host, which is now forgotten."""
    duplicated = quarantine.duplicates(host.unknown_guests)
    unit = reader.unit_of(instance_ids | duplicated.keys())
    for id in duplicated:
        quarantine.forget_duplicate(unit.claims.get(id, []))
    return unit

"""Counts the guests that an agent finds and that Reserver did not make, as external instances."""

import itertools

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.messages.guests import ForeignGuest, GuestDetails
from reserver.model.rules import claims, instances, power
from reserver.model.specs.host import totals
from reserver.model.specs.request import FOREIGN_PROJECT, Request
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.worker.guests.footprint import Footprints


def follow(
    reader: Reader, host: HostRecord, found: tuple[ForeignGuest, ...], there: list[ClaimRecord]
) -> WriteSet:
    """`there` are the host's claims. If they agree with what was found, nothing more is read."""
    by_uuid = {each.details.uuid: each for each in found}
    changed: list[tuple[ClaimRecord, GuestDetails | None]] = []
    # An adoption or an import may count a guest already, and so comes first.
    for claim in sorted((c for c in there if c.state != "dropped"), key=lambda c: c.is_foreign):
        guest = by_uuid.pop((claim.guest and claim.guest.uuid) or claim.instance_id, None)
        details = guest.details if guest else None
        if details and not claim.is_foreign:
            details = replace(details, uuid=None)
        if claim.external and details != claim.guest:
            changed.append((claim, details))
    if not (changed or by_uuid):
        return WriteSet()
    new = {_free_id(reader, host.id, uuid or ""): each for uuid, each in by_uuid.items()}
    unit = reader.unit_of([*(claim.instance_id for claim, _ in changed), *new])
    footprints, now = Footprints(reader, host), reader.now()
    for stored, details in changed:
        instance = unit.instances[stored.instance_id]
        claim = next(each for each in unit.claims[instance.id] if each.id == stored.id)
        if not claim.is_foreign:
            claim.guest = details  # An import says what it takes, and when it has gone.
        elif details is None:
            instances.release(unit, instance, now)
        else:
            _count(unit, instance, host.id, details, footprints, now)
    for id, guest in new.items():
        how = host.id, "found: its host has this guest, which Reserver did not make"
        spec = Request(project=FOREIGN_PROJECT)
        instance = instances.record_existing(unit, id, guest.name, spec, now, *how)
        instances.transition(instance, "import")
        _count(unit, instance, host.id, guest.details, footprints, now)
    unit.extra_writes.check_version(HostRecord, host.id, host.version)
    writes = unit.write_set()
    writes.unguarded = ("",)  # it records what is, even past a ceiling
    return writes


def forget(unit: UnitOfWork, hosts: set[str], now: int) -> None:
    """Stop counting these hosts' foreign guests. A host that reports again brings them back."""
    for claim in list(unit.all_claims()):
        if claim.is_foreign and claim.host in hosts and claim.state not in GIVEN_UP:
            instances.release(unit, unit.instances[claim.instance_id], now)


def _free_id(reader: Reader, host: str, uuid: str) -> str:
    """Its UUID if that is free. It is never random, so two workers cannot both add the guest."""
    derived = (ids.derived(host, uuid, number) for number in itertools.count())
    for id in itertools.chain([uuid], derived):
        taken = reader.records(InstanceRecord, [id]).get(id)
        if taken is None or (taken.project, taken.state) == (FOREIGN_PROJECT, "released"):
            break
    return id


def _count(
    unit: UnitOfWork,
    instance: InstanceRecord,
    host: str,
    guest: GuestDetails,
    footprints: Footprints,
    now: int,
) -> None:
    own = unit.claims[instance.id]
    if not (
        own and own[-1].state == "running" and own[-1].guest and own[-1].guest.size == guest.size
    ):
        for claim in own:
            claims.drop(claim, now, erase=False)
        allocations = footprints.place(guest.size)
        claims.record_external(unit, instance.id, instance.reservation_id, host, allocations, now)
        instance.spec = replace(instance.spec, resources=totals(allocations))
    own[-1].guest = guest
    power.show(instance, guest)

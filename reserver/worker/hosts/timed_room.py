"""What an import does to the room that no guest has: kept disks, and bookings' slots."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model.specs.host import Host
from reserver.model.storage import charges, timeline
from reserver.model.storage.charges import DISK
from reserver.model.storage.records import BookingRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.scheduler.state.pools import Pools, pool_by_class

_ALL = 2**31 - 1


def evicted_from(reader: Reader, hosts: Collection[str]) -> set[str]:
    """The evicted instances that have had a claim on any of these hosts."""
    evicted = reader.live_instance_ids(None, _ALL, None, None, "evicted") if hosts else []
    return {each.instance_id for each in reader.claims_of(evicted) if each.host in hosts}


def carry_kept_disks(unit: UnitOfWork, hosts: Mapping[str, Host], pools: Pools) -> None:
    """Each is counted wherever its host now has its disks."""
    for instance in unit.instances.values():
        kept = instance.eviction.kept if instance.eviction else None
        if kept is None or (claim := unit.claims[instance.id][kept]).host not in hosts:
            continue
        host, disk = hosts[claim.host], charges.disk_of(claim.allocations)
        pool = pool_by_class(pools.shared_with(host)).get(DISK)
        places = [pool] if pool else [p for p, each in host.capacity().items() if DISK in each]
        if disk.keys() <= set(places):
            continue
        if not places:
            raise Refused(
                f"the evicted instance {instance.name!r} ({instance.id}) keeps a disk on "
                f"{host.name!r}, which would have no {DISK}: release it first"
            )
        # Its claim is dropped, so nothing else that it had is counted.
        claim.allocations = {places[0]: {DISK: sum(each[DISK] for each in disk.values())}}
        claim.mappings = {}


def review_bookings(reader: Reader, writes: WriteSet, hosts: Collection[str]) -> None:
    """Their slots on these hosts or pools may no longer fit."""
    rows = reader.intervals((charges.HOST + each for each in hosts), only_promised=True)
    owners = {i.owner for each in rows.values() for i in each if i.kind == timeline.SLOT}
    for booking in reader.records(BookingRecord, owners).values():
        writes.edit(replace(booking, due_at=reader.now()))

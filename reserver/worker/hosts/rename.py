"""Gives a host another name, together with everything in the ledger that names it."""

import functools

from msgspec.structs import replace

from reserver.errors import BadInput, Refused
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.backends import EXTERNAL
from reserver.model.rules import external_hosts, identity
from reserver.model.specs.host import renamed_path, root_of
from reserver.model.specs.host_names import SimilarNames
from reserver.model.specs.request import Request
from reserver.model.storage import charges, intervals
from reserver.model.storage.records import (
    BookingRecord,
    ClaimRecord,
    HostRecord,
    InstanceRecord,
    MaintenanceRecord,
    ReservationRecord,
    Slot,
)
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import host_command
from reserver.worker.hosts import sharing
from reserver.worker.queries.lookup import host_record


def rename(reader: Reader, old: str, new: str) -> tuple[WriteSet, None]:
    """A decision for `Ledger.decide`."""
    if old == new:
        raise BadInput(f"new_name: the host is already named {new!r}")
    if "/" in new:
        raise BadInput("new_name: must not hold '/', which separates the names in a path")
    found = reader.records(HostRecord, [old, new])
    if old not in found and new in found and found[new].former_name == old:
        return WriteSet(), None  # a repeat of the call
    record = host_record(reader, old)
    external_hosts.refuse([record], "rename")
    if new in found and found[new].backend == EXTERNAL:
        raise Refused(f"an external host is already named {new!r}: choose another name")
    if new in found:
        raise Refused(
            f"a host is already named {new!r}: choose another name, or remove that host with "
            f"`{host_command('delete', new)}`"
        )
    if similar := SimilarNames(reader.host_revs().keys() - {old}).find(new):
        raise Refused(f"{new!r} would be taken for the host {similar[0]!r}: choose another name")
    sharing_it = reader.claims_on_pool(old) if record.is_pool else []
    if record.is_pool:
        sharing.refuse_other_order(reader, record, new)
    concerned = {*reader.instances_ever_on(old), *(c.instance_id for c in sharing_it)}
    unit = reader.unit_of(concerned.union(each.id for each in reader.evicted_from(old)))
    for instance in unit.instances.values():
        _carry_instance(instance, unit.claims[instance.id], old, new)
    writes = unit.write_set()
    writes.unguarded = ("",)  # what is over a ceiling stays so
    for each in reader.unended_reservations():
        is_earmarked = each.earmark and charges.HOST + old in each.earmark.charges
        if each.spec.host == old or is_earmarked:
            writes.updates.append(_carry_reservation(writes, each, old, new))
    _carry_windows(reader, writes, old, new)
    _carry_counters(reader, writes, old, new)
    writes.version_checks.pop((HostRecord, old), None)
    writes.version_checks.pop((HostRecord, new), None)
    writes.deletes.append(record)  # This fails if the host has been given a claim since.
    writes.inserts.append(_renamed(record, new))
    return writes, None


def refuse_former_names(reader: Reader, added: list[str], listed: set[str]) -> None:
    """A file that was not updated after a rename would add the machine a second time."""
    for old, new in sorted(reader.current_names(added).items()):
        if new not in listed:
            raise Refused(
                f"the host {old!r} has been renamed to {new!r}, and would be counted twice: use "
                f"the new name; if {old!r} is now another machine, import one file that lists both"
            )


def _renamed(record: HostRecord, name: str) -> HostRecord:
    """It is silent until an agent registers it under the new name."""
    return replace(
        record,
        id=name,
        version=ids.number(),
        rev=ids.number(),
        epoch=ids.new(),
        agent=None,
        # An identity keeps out agents of release 0.1.0, which cannot give guests the new name.
        identity=record.identity or (record.agent and identity.digest(ids.new())),
        former_name=record.former_name if identity.awaits_new_name(record) else record.id,
        conflict=None,
        conflict_until=0,
    )


def _carry_instance(
    instance: InstanceRecord, claims: list[ClaimRecord], old: str, new: str
) -> None:
    def carried(spec: Request) -> Request:
        return replace(spec, host=new) if spec.host == old else spec

    moved = functools.partial(_carried_path, old, new)
    instance.spec, group = carried(instance.spec), instance.spec.group
    if move := instance.move:
        hosts = tuple(new if each == old else each for each in move.throttled_hosts)
        instance.move = replace(move, spec=move.spec and carried(move.spec), throttled_hosts=hosts)
    for claim in claims:
        claim.allocations = {moved(path): each for path, each in claim.allocations.items()}
        claim.mappings = {part: tuple(map(moved, paths)) for part, paths in claim.mappings.items()}
        if claim.host != old:
            continue
        claim.host = new
        if group and group.domain == "host" and claim.domain is not None:
            claim.domain = new


def _carried_path(old: str, new: str, path: str) -> str:
    return renamed_path(path, new) if root_of(path) == old else path


def _carry_reservation(
    writes: WriteSet, was: ReservationRecord, old: str, new: str
) -> ReservationRecord:
    """`request` stays as it was sent, so that a repeat of it is still recognised."""
    carried = replace(was, rev=was.rev + 1)
    if was.spec.host == old:
        carried.flavored = replace(was.spec, host=new)
    if mark := was.earmark:
        scopes = {charges.HOST + old: charges.HOST + new}
        amounts = {scopes.get(scope, scope): each for scope, each in mark.charges.items()}
        hosts = tuple(new if each == old else each for each in mark.hosts)
        carried.earmark = replace(mark, charges=amounts, hosts=hosts)
    intervals.write(writes, intervals.of_reservation(was), intervals.of_reservation(carried))
    return carried


def _carry_windows(reader: Reader, writes: WriteSet, old: str, new: str) -> None:
    def carried(slot: Slot, by_host: bool) -> Slot:
        paths = {_carried_path(old, new, path): each for path, each in slot.allocations.items()}
        host = new if slot.host == old else slot.host
        return Slot(host, paths, host if by_host else slot.domain)

    owners = {each.owner for each in reader.intervals([charges.HOST + old])[charges.HOST + old]}
    for booking in reader.records(BookingRecord, owners).values():
        spec, by_host = (
            booking.spec,
            bool(booking.spec.group and booking.spec.group.domain == "host"),
        )
        slots = tuple(carried(each, by_host) for each in booking.slots)
        spec = replace(spec, host=new) if spec.host == old else spec
        intervals.write_window(writes, booking, replace(booking, slots=slots, spec=spec))
    for window in reader.records(MaintenanceRecord, owners).values():
        hosts = tuple(sorted(new if each == old else each for each in window.hosts))
        intervals.write_window(writes, window, replace(window, hosts=hosts))


def _carry_counters(reader: Reader, writes: WriteSet, old: str, new: str) -> None:
    """The instances' charges have carried what is used. This carries the ceilings."""
    groups = {scope for scope in writes.scopes() if scope.startswith(charges.GROUP)}
    counters = reader.counters([charges.HOST + old, charges.MOVES + old, *groups])
    carried = {(scope, old): (scope, new) for scope in groups if old in counters[scope]}
    for kind in (charges.HOST, charges.MOVES):
        carried |= {(kind + old, name): (kind + new, name) for name in counters[kind + old]}
    for (scope, name), to in carried.items():
        writes.ceilings[to] = counters[scope][name].ceiling
    writes.unused_counters += carried

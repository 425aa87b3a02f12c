"""Changes to the fleet. Each function is a decision for `Ledger.decide`."""

import collections
from collections.abc import Iterator

from msgspec.structs import replace

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.backends import EXTERNAL
from reserver.model.messages import results
from reserver.model.rules import claims as claim_rules
from reserver.model.rules import external_hosts, identity
from reserver.model.specs import devices, host_names, losses
from reserver.model.specs.external_instances import ExternalInstance
from reserver.model.specs.host import NOVA_DISABLED, Host, own_and_pooled
from reserver.model.specs.request import Request
from reserver.model.states import GIVEN_UP
from reserver.model.storage import charges
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names
from reserver.scheduler.state.pools import Pools, Shared, carried_over
from reserver.worker.guests import foreign
from reserver.worker.hosts import (
    external_instances,
    provider_uuids,
    restore,
    timed_room,
    unknown_guests,
)
from reserver.worker.hosts.rename import refuse_former_names
from reserver.worker.hosts.sharing import SharingChange
from reserver.worker.queries import lookup, newer_names, stranded
from reserver.worker.queries.lookup import host_record
from reserver.worker.runtime.timeouts import Timeouts

_NOVA_DISABLED_REASON = "it is disabled in Nova"
_MOST_NAMED = 20


def add(writes: WriteSet, host: Host) -> HostRecord:
    record = HostRecord(
        id=host.name,
        version=ids.number(),
        rev=ids.number(),
        epoch=ids.new(),
        tree=host.tree,
        cell=host.cell,
        zone=host.zone,
        rack=host.rack,
        aggregates=host.aggregates,
        uuid=host.uuid or None,
        child_uuids=host.child_uuids or None,
    )
    _follow_nova(record, (), host.tree.traits)
    writes.inserts.append(record)
    _set_ceilings(writes, host)
    return record


def import_fleet(
    reader: Reader, hosts: list[Host], imported: list[ExternalInstance] | None, dry_run: bool
) -> tuple[WriteSet, results.Imported]:
    records = reader.records(HostRecord, (each.name for each in hosts))
    _refuse_external(reader, hosts, records)
    hosts, replaced = provider_uuids.identify(reader, hosts, records)
    hosts = [_with_devices(each, records.get(each.name)) for each in hosts]
    added = [each for each in hosts if each.name not in records]
    changed = [each for each in hosts if each.name in records and records[each.name].spec() != each]
    refuse_former_names(reader, [h.name for h in added], {h.name for h in hosts})
    warnings = host_names.check_new([h.name for h in hosts], reader.host_revs()) if added else []
    # Only these depend on what the host holds, and so have to wait for a moment with no claim.
    restructured = {h.name: h for h in changed if affects_claims(records[h.name].spec(), h)}
    sharing = SharingChange(reader, added + changed, records)
    restructured |= sharing.affected | {h.name: h for h in changed if sharing.changes_reach(h)}
    concerned = {claim.instance_id for claim in reader.live_claims(restructured)}
    concerned |= timed_room.evicted_from(reader, restructured)
    if imported is not None:
        concerned |= {c.instance_id for c in reader.live_claims(records) if c.external}
    unit, touched = reader.unit_of(concerned | {each.id for each in imported or ()}), 0
    foreign.forget(unit, set(restructured), reader.now())
    live = [each for each in unit.instances.values() if each.live]
    if imported is not None:
        touched = external_instances.follow(
            unit, imported, {each.name for each in hosts}, reader.now()
        )
    _carry_claims(unit, restructured, sharing.after, reader.now())
    timed_room.carry_kept_disks(unit, restructured, sharing.after)
    writes = unit.write_set()
    for (_, name), check in writes.version_checks.items():
        if name in records:
            check.version = records[name].version  # or it may have been deleted since
    sharing.guard(writes)
    writes.unguarded = ("",)  # an import records what is, even past a ceiling
    writes.inserts += newer_names.to_record(reader, added + changed)
    warnings += replaced
    pairs = [(records[each.name].spec(), each) for each in changed]
    warnings += losses.of_hosts(pairs)
    warnings += _side_effects(records, changed, [each for each in live if not each.live])
    warnings += stranded.warnings(reader, pairs, added)
    warnings += sharing.warnings()
    filled = {each.name: each for each in (*changed, *sharing.concerned())}
    warnings += _first_few(list(_overfull(reader, list(filled.values()), writes)))
    timed_room.review_bookings(reader, writes, filled)
    for host in added:
        add(writes, host)
    for host in changed:
        update(writes, records[host.name], host, alone=host.name in restructured)
    new, edited = (tuple(each.name for each in some) for some in (added, changed))
    unchanged = len(hosts) - len(added) - len(changed)
    pools = tuple(each.name for each in added + changed if each.is_pool)
    result = results.Imported(new, edited, unchanged, dry_run, tuple(warnings), touched, pools)
    return WriteSet() if dry_run else writes, result


def set_fenced(reader: Reader, name: str, fenced: bool) -> tuple[WriteSet, None]:
    record = host_record(reader, name)
    external_hosts.refuse([record], "fence" if fenced else "unfence")
    if fenced:
        lookup.refuse_pool(record, "fenced")
    writes = restore.host_is_off(reader, record) if fenced else WriteSet()
    if record.fenced != fenced or (fenced and record.unreported):
        record.fenced, record.epoch = fenced, ids.new()
        record.unreported &= not fenced
        if fenced:
            record.identity = identity.ANY  # another machine may now take its place
        writes.edit(record)
    return writes, None


def delete(reader: Reader, name: str, timeouts: Timeouts) -> tuple[WriteSet, results.Host]:
    """The result is the host as it last was."""
    record = host_record(reader, name)
    external_hosts.refuse([record], "delete")
    if record.unreported:
        raise Refused(f"host {name!r} has not reported since the restore: if it is off, fence it")
    if record.is_pool and (users := {c.instance_id for c in reader.claims_on_pool(name)}):
        found = reader.records(InstanceRecord, users).values()
        instances = list_names(sorted(f"{each.name!r} ({each.id})" for each in found), 10)
        raise Refused(
            f"the pool {name!r} still holds {instances}: release them, or first take their hosts "
            "out of its aggregates"
        )
    unit = unknown_guests.disregard(
        reader, record, {c.instance_id for c in reader.live_claims([name])}
    )
    foreign.forget(unit, {name}, reader.now())
    there = [each for each in unit.all_claims() if each.host == name]
    if held := [unit.instances[c.instance_id] for c in there if c.state not in GIVEN_UP]:
        instances = list_names([f"{each.name!r} ({each.id})" for each in held], 10)
        raise Refused(f"host {name!r} still holds {instances}: evacuate it first")
    if evicted := reader.evicted_from(name):
        instances = list_names([f"{each.name!r} ({each.id})" for each in evicted], 10)
        raise Refused(
            f"host {name!r} has the disks of the evicted {instances}: start or release them"
        )
    if any(each.state == "dropping" for each in there):
        raise Refused(f"host {name!r} has not answered some drops: if it is off, fence it first")
    for claim in there:
        claim.drop_undelivered, claim.due_at = False, None  # there is nobody left to tell
    writes = unit.write_set()
    writes.version_checks.pop((HostRecord, name), None)
    writes.deletes.append(record)
    counters = reader.counters([charges.HOST + name, charges.MOVES + name])
    writes.unused_counters += [
        (scope, counter) for scope, each in counters.items() for counter in each
    ]
    return writes, lookup.host(reader, name, timeouts)


def _with_devices(host: Host, record: HostRecord | None) -> Host:
    """An import leaves the devices that the host's agent has found."""
    tree = devices.added(host.tree, record.tree) if record and record.agent else host.tree
    return host if tree is host.tree else replace(host, tree=tree)


def _refuse_external(reader: Reader, hosts: list[Host], records: dict[str, HostRecord]) -> None:
    same = reader.records(HostRecord, provider_uuids.external_owners(reader, hosts))
    external_hosts.refuse([*records.values(), *same.values()], "import over")


def _side_effects(
    records: dict[str, HostRecord], changed: list[Host], released: list[InstanceRecord]
) -> Iterator[str]:
    by_nova = (h for h in changed if records[h.name].disabled_reason == _NOVA_DISABLED_REASON)
    if enabled := [each.name for each in by_nova if NOVA_DISABLED not in each.tree.traits]:
        hosts = list_names(enabled)
        yield f"without the trait {NOVA_DISABLED}, these hosts are enabled again: {hosts}"
    if released:
        names = [i.id if i.name == i.id else f"{i.name} ({i.id})" for i in released]
        lead = "these external instances are not in the source, and so are released"
        yield f"{lead}: {list_names(sorted(names), _MOST_NAMED)}"


def _first_few(overfull: list[str]) -> list[str]:
    if (more := len(overfull) - _MOST_NAMED) <= 0:
        return overfull
    rest = f"{more:,} more are above their new capacity, and `reserver audit` will list them all"
    return [*overfull[:_MOST_NAMED], rest]


def _follow_nova(record: HostRecord, old: tuple[str, ...], new: tuple[str, ...]) -> None:
    """Only when the trait comes or goes, so that an operator's own choice stands."""
    if NOVA_DISABLED in new and NOVA_DISABLED not in old and not record.disabled:
        record.disabled, record.disabled_reason = True, _NOVA_DISABLED_REASON
    elif NOVA_DISABLED not in new and record.disabled_reason == _NOVA_DISABLED_REASON:
        record.disabled, record.disabled_reason = False, None


def _counters(host: Host) -> dict[str, int]:
    return charges.host_counters(host.name, host.capacity())


def _overfull(reader: Reader, hosts: list[Host], writes: WriteSet) -> Iterator[str]:
    counters = reader.counters(charges.HOST + each.name for each in hosts)
    for host in hosts:
        scope = charges.HOST + host.name
        for name, ceiling in _counters(host).items():
            counter = counters[scope].get(name)
            used = (counter.used if counter else 0) + writes.deltas.get((scope, name), 0)
            if used > ceiling:
                yield (
                    f"{charges.label(scope, name)}: {used} are in use, above the new capacity of "
                    f"{ceiling}; nothing is stopped, and nothing more is placed there"
                )


def _set_ceilings(writes: WriteSet, host: Host) -> None:
    for name, ceiling in _counters(host).items():
        writes.ceilings[charges.HOST + host.name, name] = ceiling


def affects_claims(old: Host, new: Host) -> bool:
    moved = (old.cell, old.zone, old.rack) != (new.cell, new.zone, new.rack)
    other_machine = old.uuid not in (None, new.uuid)
    return moved or other_machine or not _counters(old).keys() <= _counters(new).keys()


def update(writes: WriteSet, record: HostRecord, host: Host, alone: bool) -> None:
    gone = _counters(record.spec()).keys() - _counters(host).keys()
    writes.unused_counters += [(charges.HOST + host.name, name) for name in sorted(gone)]
    _set_ceilings(writes, host)
    _follow_nova(record, record.tree.traits, host.tree.traits)
    if host.is_pool and not record.is_pool:
        record.agent = record.location = record.identity = None
        record.unreported = False
    record.tree, record.aggregates = host.tree, host.aggregates
    record.cell, record.zone, record.rack = host.cell, host.zone, host.rack
    record.uuid, record.child_uuids = host.uuid, host.child_uuids or None
    record.refusals = 0  # they were about the old figures
    writes.edit(record, alone=alone)
    # The edit raises the host's rev, and renews the version that a check would compare.
    writes.version_checks.pop((HostRecord, host.name), None)


def make_external(writes: WriteSet, record: HostRecord, host: Host) -> None:
    """From now on only its traits say whether it takes work, and no agent may register it."""
    record.backend, record.epoch = EXTERNAL, ids.new()
    record.agent = record.identity = record.location = record.conflict = None
    record.fenced = record.unreported = record.disabled = False
    record.disabled_reason, record.unknown_guests, record.conflict_until = None, (), 0
    _follow_nova(record, (), host.tree.traits)
    update(writes, record, host, alone=True)


def _carry_claims(unit: UnitOfWork, hosts: dict[str, Host], pools: Pools, now: int) -> None:
    by_host = collections.defaultdict(list)
    for claim in unit.all_claims():
        if claim.host in hosts and claim.state != "dropped":
            by_host[claim.host].append(claim)
    for name, claims in by_host.items():
        _reshape(unit, hosts[name], pools.shared_with(hosts[name]), claims, now)
        for claim in claims:
            spec = unit.instances[claim.instance_id].spec
            if spec.group and claim.domain is not None:
                claim.domain = hosts[name].domain(spec.group.domain)
                counter = (charges.GROUP + charges.group_id(spec), claim.domain)
                unit.extra_writes.ceilings[counter] = spec.group.ceiling or charges.UNLIMITED


def _spec(unit: UnitOfWork, claim: ClaimRecord) -> Request:
    instance = unit.instances[claim.instance_id]
    if instance.move and instance.move.spec and instance.move.reservation == claim.reservation_id:
        return instance.move.spec
    return instance.spec


def _reshape(
    unit: UnitOfWork, host: Host, shared: Shared, claims: list[ClaimRecord], now: int
) -> None:
    from reserver.scheduler.reshape import Misfit, refit
    from reserver.scheduler.search.claim_pieces import LiveClaim

    by_id = {each.id: each for each in claims if each.allocations}
    were_in = {id: own_and_pooled(host.name, c.allocations)[1] for id, c in by_id.items()}
    for claim in (each for each in by_id.values() if not each.external):
        claim.allocations, claim.mappings = carried_over(
            host.name, shared, _spec(unit, claim), claim.allocations, claim.mappings
        )
    live = [LiveClaim(id, _spec(unit, c), c.allocations, c.mappings) for id, c in by_id.items()]
    moved = refit(host, live, shared)
    if isinstance(moved, Misfit):
        instance = unit.instances[by_id[moved.id].instance_id]
        left = "".join(f" without the pool {p!r}" for p in were_in[moved.id] if p not in shared)
        raise Refused(
            f"instance {instance.name!r} ({instance.id}) would not fit in the new tree of "
            f"{host.name!r}{left}: {moved.reason}"
        )
    for id, (allocations, mappings) in moved.items():
        claim = by_id[id]
        claim.allocations, claim.mappings = allocations, mappings
        # A newer order, so that the agent's own count follows too.
        claim.version += 1
        if claim.state in ("prepared", "running"):
            claim_rules.schedule(claim, now)

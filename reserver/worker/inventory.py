"""Changes to the fleet. Each function is a decision for `Ledger.decide`."""

import collections
from collections.abc import Iterator

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model import charges, ids, views
from reserver.model.case import Case
from reserver.model.change import Change
from reserver.model.host import Host
from reserver.model.records import ClaimRecord, HostRecord
from reserver.model.request import Request
from reserver.model.reservations import some
from reserver.model.states import GIVEN_UP
from reserver.model.tenants import Tenant
from reserver.worker import restore, strangers, tenants
from reserver.worker.queries import host_record

_OFF_TRAIT, _OFF_REASON = "COMPUTE_STATUS_DISABLED", "it is disabled in Nova"


def add(change: Change, host: Host) -> HostRecord:
    record = HostRecord(
        id=host.name,
        shape=ids.number(),
        rev=ids.number(),
        epoch=ids.new(),
        tree=host.tree,
        cell=host.cell,
        zone=host.zone,
        rack=host.rack,
        aggregates=host.aggregates,
    )
    _follow_nova(record, (), host.tree.traits)
    change.inserts.append(record)
    _set_ceilings(change, host)
    return record


def import_fleet(
    reader: Reader, hosts: list[Host], imported: list[Tenant] | None, dry_run: bool
) -> tuple[Change, views.Imported]:
    records = reader.records(HostRecord, (each.name for each in hosts))
    added = [each for each in hosts if each.name not in records]
    changed = [each for each in hosts if each.name in records and records[each.name].spec() != each]
    # Only these depend on what the host holds, and so have to wait for a moment with no claim.
    upheaved = {h.name: h for h in changed if _upheaves(records[h.name].spec(), h)}
    concerned = {claim.instance_id for claim in reader.live_claims(upheaved)}
    if imported is not None:
        concerned |= {c.instance_id for c in reader.live_claims(records) if c.imported}
    case, touched = reader.case_of(concerned | {each.id for each in imported or ()}), 0
    if imported is not None:
        touched = tenants.follow(case, imported, {each.name for each in hosts}, reader.now())
    _carry_claims(case, upheaved, reader.now())
    change = case.change()
    for (_, name), passage in change.passages.items():
        if name in records:
            passage.shape = records[name].shape  # or it may have been deleted since
    change.unguarded = ("",)  # an import records what is, even past a ceiling
    warnings = tuple(_overfull(reader, changed, change))
    for host in added:
        add(change, host)
    for host in changed:
        _update(change, records[host.name], host, alone=host.name in upheaved)
    names = [tuple(each.name for each in some) for some in (added, changed)]
    result = views.Imported(
        names[0], names[1], len(hosts) - len(added) - len(changed), dry_run, warnings, touched
    )
    return Change() if dry_run else change, result


def set_disabled(
    reader: Reader, name: str, disabled: bool, reason: str | None
) -> tuple[Change, None]:
    record, change = host_record(reader, name), Change()
    record.disabled, record.disabled_reason = disabled, reason
    if not disabled:
        record.refusals = 0  # the operator's word that it is well again
    change.edit(record)
    return change, None


def disable_for_evacuation(reader: Reader, names: list[str]) -> tuple[Change, None]:
    change = Change()
    for record in reader.records(HostRecord, names).values():
        if not record.disabled:
            record.disabled, record.disabled_reason = True, "it was evacuated"
            change.edit(record)
    return change, None


def set_fenced(reader: Reader, name: str, fenced: bool) -> tuple[Change, None]:
    record = host_record(reader, name)
    change = restore.host_is_off(reader, record) if fenced else Change()
    if record.fenced != fenced or (fenced and record.unreported):
        record.fenced, record.epoch = fenced, ids.new()
        record.unreported &= not fenced
        change.edit(record)
    return change, None


def delete(reader: Reader, name: str) -> tuple[Change, None]:
    record = host_record(reader, name)
    if record.unreported:
        raise Refused(f"host {name!r} has not reported since the restore: if it is off, fence it")
    case = strangers.disregard(reader, record, {c.instance_id for c in reader.live_claims([name])})
    there = [each for each in case.all_claims() if each.host == name]
    if held := [case.instances[c.instance_id] for c in there if c.state not in GIVEN_UP]:
        instances = some([f"{each.name!r} ({each.id})" for each in held], 10)
        raise Refused(f"host {name!r} still holds {instances}: evacuate it first")
    if any(each.state == "dropping" for each in there):
        raise Refused(f"host {name!r} has not answered some drops: if it is off, fence it first")
    for claim in there:
        claim.unheard, claim.due_at = False, None  # there is nobody left to tell
    change = case.change()
    change.deletes.append(record)
    counters = reader.counters([charges.HOST + name, charges.MOVES + name])
    change.spent += [(scope, counter) for scope, each in counters.items() for counter in each]
    return change, None


def _follow_nova(record: HostRecord, old: tuple[str, ...], new: tuple[str, ...]) -> None:
    """Only when the trait comes or goes, so that an operator's own word stands."""
    if _OFF_TRAIT in new and _OFF_TRAIT not in old and not record.disabled:
        record.disabled, record.disabled_reason = True, _OFF_REASON
    elif _OFF_TRAIT not in new and record.disabled_reason == _OFF_REASON:
        record.disabled, record.disabled_reason = False, None


def _counters(host: Host) -> dict[str, int]:
    return charges.host_counters(host.name, host.capacity())


def _overfull(reader: Reader, hosts: list[Host], change: Change) -> Iterator[str]:
    counters = reader.counters(charges.HOST + each.name for each in hosts)
    for host in hosts:
        scope = charges.HOST + host.name
        for name, ceiling in _counters(host).items():
            counter = counters[scope].get(name)
            used = (counter.used if counter else 0) + change.deltas.get((scope, name), 0)
            if used > ceiling:
                yield (
                    f"{charges.label(scope, name)}: {used} are in use, above the new capacity of "
                    f"{ceiling}; nothing is stopped, and nothing more is placed there"
                )


def _set_ceilings(change: Change, host: Host) -> None:
    for name, ceiling in _counters(host).items():
        change.ceilings[charges.HOST + host.name, name] = ceiling


def _upheaves(old: Host, new: Host) -> bool:
    moved = (old.cell, old.zone, old.rack) != (new.cell, new.zone, new.rack)
    return moved or not _counters(old).keys() <= _counters(new).keys()


def _update(change: Change, record: HostRecord, host: Host, alone: bool) -> None:
    gone = _counters(record.spec()).keys() - _counters(host).keys()
    change.spent += [(charges.HOST + host.name, name) for name in sorted(gone)]
    _set_ceilings(change, host)
    _follow_nova(record, record.tree.traits, host.tree.traits)
    record.tree, record.aggregates = host.tree, host.aggregates
    record.cell, record.zone, record.rack = host.cell, host.zone, host.rack
    record.refusals = 0  # they were about the old figures
    change.edit(record, alone=alone)
    # The edit raises the host's rev, and renews the shape that a passage would check.
    change.passages.pop((HostRecord, host.name), None)


def _carry_claims(case: Case, hosts: dict[str, Host], now: int) -> None:
    by_host = collections.defaultdict(list)
    for claim in case.all_claims():
        if claim.host in hosts and claim.state != "dropped":
            by_host[claim.host].append(claim)
    for name, claims in by_host.items():
        _reshape(case, hosts[name], claims, now)
        for claim in claims:
            spec = case.instances[claim.instance_id].spec
            if spec.group and claim.domain is not None:
                claim.domain = hosts[name].domain(spec.group.domain)
                counter = (charges.GROUP + charges.group_id(spec), claim.domain)
                case.extra.ceilings[counter] = spec.group.ceiling or charges.UNLIMITED


def _spec(case: Case, claim: ClaimRecord) -> Request:
    instance = case.instances[claim.instance_id]
    if instance.move and instance.move.spec and instance.move.reservation == claim.reservation_id:
        return instance.move.spec
    return instance.spec


def _reshape(case: Case, host: Host, claims: list[ClaimRecord], now: int) -> None:
    from reserver.scheduler.reshape import Misfit, Tenant, refit

    by_id = {each.id: each for each in claims if each.allocations}
    tenants = [Tenant(id, _spec(case, c), c.allocations, c.mappings) for id, c in by_id.items()]
    moved = refit(host, tenants)
    if isinstance(moved, Misfit):
        instance = case.instances[by_id[moved.id].instance_id]
        raise Refused(
            f"instance {instance.name!r} ({instance.id}) would not fit in the new tree of "
            f"{host.name!r}: {moved.reason}"
        )
    for id, (allocations, mappings) in moved.items():
        claim = by_id[id]
        claim.allocations, claim.mappings = allocations, mappings
        # A newer order, so that the agent's books follow too.
        claim.version += 1
        if claim.state in ("prepared", "running") and not (claim.imported or claim.doubt):
            claim.due_at = now

"""Checks the ledger against itself and against the hosts' last reports.

It reads one snapshot, and every write leaves the ledger consistent, so work in progress is never
reported as a finding. With [nova] set, it then compares the ledger with Nova.
"""

import collections
import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from reserver.conf import Settings
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.messages import results
from reserver.model.messages.results import Finding
from reserver.model.rules import quarantine
from reserver.model.specs.request import FOREIGN_PROJECT
from reserver.model.states import GIVEN_UP
from reserver.model.storage import charges
from reserver.model.storage.records import (
    ClaimRecord,
    Counter,
    Counters,
    GroupRecord,
    HostRecord,
    InstanceRecord,
    RepairRecord,
)
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import host_command
from reserver.worker.housekeeping.external_rows import ExternalRows
from reserver.worker.housekeeping.interval_drift import IntervalDrift
from reserver.worker.housekeeping.pool_drift import PoolDrift
from reserver.worker.queries import stranded

# A finding, and the write set that repairs it if a repair is safe.
Found = tuple[Finding, WriteSet | None]

_FIX_ROUNDS = 3
_REPAIRS = "audit"
_NO_COUNTER = Counter(0, charges.UNLIMITED)


def audit(ledger: Ledger, fix: bool, settings: Settings | None = None) -> results.Audit:
    if settings is None or not settings.has_nova:
        return results.Audit(_of_ledger(ledger, fix))
    # keystoneauth is slow to import.
    from reserver.worker.housekeeping.nova import audit as against_nova
    from reserver.worker.housekeeping.nova.settings import client

    if (nova := client(settings.files)) is None:
        return results.Audit(_of_ledger(ledger, fix))
    with contextlib.closing(nova):
        own = _of_ledger(ledger, fix)
        # A consumer cannot be read or freed while rows that it needs may be missing.
        whole = not any(each.kind in ("orphan", "provider-drift") for each in own)
        novas = tuple(against_nova.findings(ledger, nova, fix and whole))
    if any(each.fixed for each in novas):  # That may have ended an over-ceiling, for example.
        own = (*(each for each in own if each.fixed), *_of_ledger(ledger, False))
    return results.Audit((*own, *novas))


def _of_ledger(ledger: Ledger, fix: bool) -> tuple[Finding, ...]:
    fixed = []
    # A repair may lose a race or uncover another fault, so there are several rounds.
    for _ in range(_FIX_ROUNDS if fix else 0):
        found, rev = ledger.read(lambda reader: (_findings(reader), _repairs_so_far(reader)))
        repairs = [(finding, writes) for finding, writes in found if writes]
        if not repairs:
            break
        for finding, writes in repairs:
            # Ordinary work changes a counter and its charges equally, so only another repair can
            # change the difference. This row makes one of two concurrent repairs fail.
            (writes.updates if rev else writes.inserts).append(
                RepairRecord(id=_REPAIRS, rev=rev + 1)
            )
            if ledger.write([writes])[0]:
                fixed.append(replace(finding, fixed=True, help=None))
                rev += 1
    else:
        found = ledger.read(_findings)
    return (*fixed, *(finding for finding, _ in found))


def _repairs_so_far(reader: Reader) -> int:
    return sum(each.rev for each in reader.records(RepairRecord, [_REPAIRS]).values())


def _findings(reader: Reader) -> list[Found]:
    counters, sums, not_moving, overdue = reader.counters(), WriteSet(), WriteSet(), WriteSet()
    projects = (s.removeprefix(charges.PROJECT) for s in counters if s.startswith(charges.PROJECT))
    counters |= reader.quotas([each for each in projects if each != FOREIGN_PROJECT])
    hosts: dict[str, bool] = {}  # For each host, whether it has yet to report after a restore.
    external, intervals = ExternalRows(), IntervalDrift(reader)
    found = list(_hosts(reader, counters, hosts, external))
    found += _instances(reader, hosts, sums, not_moving, overdue, external, intervals)
    found += intervals.of_the_rest(counters)
    found += ((each, None) for each in external.findings(reader))
    orphans = reader.orphaned_claims()
    found += (
        (Finding("orphan", claim.id, f"the instance of this claim on {claim.host} is gone"), None)
        for claim in orphans
    )
    found += (*_counters(counters, sums, overdue, orphans), *_groups(reader, not_moving))
    return [
        (replace(f, help="reserver audit --fix") if repair else f, repair) for f, repair in found
    ]


def _hosts(
    reader: Reader, counters: Counters, names: dict[str, bool], external: ExternalRows
) -> Iterator[Found]:
    now = reader.now()
    for page in reader.scan(HostRecord):
        for host in page:
            names[host.id] = host.unreported
            external.add_host(host)
            if host.conflict_until > now:
                show = host_command("show", host.id)
                yield Finding("agent-conflict", host.id, str(host.conflict), help=show), None
            if host.unreported:
                detail = (
                    "it has not reported since the restore, so any instance may be running on it"
                )
                yield (
                    Finding("unreported", host.id, detail, help=host_command("show", host.id)),
                    None,
                )
            for guest in host.unknown_guests:
                detail = (
                    f"it has a {guest.state} guest that the ledger does not know: "
                    f"claim {guest.claim} of instance {guest.instance}"
                )
                adopt = f"reserver instance adopt {guest.claim}"
                yield Finding("unknown-guest", host.id, detail, help=adopt), None
            scope = charges.HOST + host.id
            for name, capacity in charges.host_counters(host.id, host.spec().capacity()).items():
                counter = counters[scope].get(name)
                if counter is None or counter.ceiling != capacity:
                    repair = WriteSet(ceilings={(scope, name): capacity})
                    repair.check_version(HostRecord, host.id, host.version)
                    stored = f"has a limit of {counter.ceiling}" if counter else "is missing"
                    detail = f"its counter {stored}, but the inventory's capacity is {capacity}"
                    yield Finding("ceiling-drift", charges.label(scope, name), detail), repair


def _instances(
    reader: Reader,
    hosts: dict[str, bool],
    sums: WriteSet,
    not_moving: WriteSet,
    overdue: WriteSet,
    external: ExternalRows,
    intervals: IntervalDrift,
) -> Iterator[Found]:
    fleet, pool_drift, now = stranded.Fleet(reader), PoolDrift(reader), reader.now()
    for page in reader.scan(InstanceRecord):
        by_instance = collections.defaultdict(list)
        for claim in reader.claims_of(each.id for each in page):
            by_instance[claim.instance_id].append(claim)
        for instance in page:
            claims, subject = by_instance[instance.id], f"{instance.name} ({instance.id})"
            sums.charge(instance.charges, +1)
            external.add_instance(instance, claims)
            if instance.spec.group and not _is_moving(instance, claims):
                not_moving.charge(instance.charges, +1)
            if instance.live and instance.lifetime and instance.lifetime.ends_at <= now:
                overdue.charge(instance.charges, +1)
            if instance.charges != charges.charges_of(instance, claims):
                # If the claim's row is gone its guest may still run, so its room is not freed.
                lost = _has_lost_its_claim(instance, claims)
                repair = None if lost else UnitOfWork(None, [instance], claims).recount()
                detail = "the resources charged to it do not match its claims"
                yield Finding("charge-drift", subject, detail), repair
            for kind, detail in dict.fromkeys(_against_hosts(instance, claims, hosts)):
                reservation = (
                    instance.move.reservation if instance.move else instance.reservation_id
                )
                yield Finding(kind, subject, detail, help=f"reserver show {reservation}"), None
            if finding := stranded.finding(fleet, instance, claims):
                yield finding, None
            if drift := pool_drift.of(instance, claims):
                yield drift
            yield from intervals.of_instance(instance, claims)


def _is_moving(instance: InstanceRecord, claims: list[ClaimRecord]) -> bool:
    """Meanwhile a group's member counts at both its source and its destination."""
    if instance.consumer is None:
        return instance.move is not None
    domains = [c.domain for c in claims if c.domain is not None and c.state not in GIVEN_UP]
    return bool(instance.consumer.server or instance.consumer.migrations) or len(domains) > 1


def _has_lost_its_claim(instance: InstanceRecord, claims: list[ClaimRecord]) -> bool:
    between_tries = instance.state == "held" and bool(claims)
    return instance.live and not between_tries and all(c.state in GIVEN_UP for c in claims)


def _against_hosts(
    instance: InstanceRecord, claims: list[ClaimRecord], hosts: dict[str, bool]
) -> Iterator[tuple[str, str]]:
    if _has_lost_its_claim(instance, claims):
        yield "orphan", f"it is {instance.state}, but has no claim"
    for claim in claims:
        if claim.state != "dropped" and claim.host not in hosts:
            yield "orphan", f"it has a claim on {claim.host}, which is not in the fleet"
        elif claim.quarantine == quarantine.UNREPORTED:
            # Skip it if the finding about an unreported host already explains the wait.
            missing = claim.reported_state == "missing"
            if not (any(hosts.values()) if missing else hosts[claim.host]):
                yield "unreported", f"it waits for {claim.host} to report or to be fenced"
        elif claim.quarantine == quarantine.DISPUTED:
            yield "disputed", f"on {claim.host}, {claim.error}"
        elif claim.quarantine == quarantine.DUPLICATED:
            yield "disputed", str(claim.error)
        elif claim.state in ("prepared", "running") and claim.due_at and claim.error:
            yield "guest-differs", f"{claim.host}: {claim.error}; the order is being repeated"


def _counters(
    counters: Counters, sums: WriteSet, overdue: WriteSet, orphans: list[ClaimRecord]
) -> Iterator[Found]:
    # An orphaned claim's guest may still run, so a counter that may include it is not lowered.
    hosts, domains = {charges.HOST + c.host for c in orphans}, {c.domain for c in orphans}
    for key in sorted({(s, n) for s in counters for n in counters[s]} | sums.deltas.keys()):
        scope, name = key
        counter, charged = counters[scope].get(name, _NO_COUNTER), sums.deltas.get(key, 0)
        if counter.used != charged:
            repair = WriteSet(deltas={key: charged - counter.used}, unguarded=("",))
            if scope.startswith(charges.HOST):
                repair.check_version(HostRecord, scope.removeprefix(charges.HOST))
                if name not in counters[scope]:
                    repair = WriteSet()  # The repair of the ceiling creates the row, if one is due.
            if charged < counter.used and (
                scope in hosts or (scope.startswith(charges.GROUP) and name in domains)
            ):
                repair = WriteSet()
            detail = f"the counter says {counter.used}, but instances are charged {charged} in all"
            yield Finding("counter-drift", charges.label(*key), detail), repair
        # A booking may already use the quota of an instance whose end no daemon has yet stored.
        lent = overdue.deltas.get(key, 0) if scope.startswith(charges.PROJECT) else 0
        if charged - lent > counter.ceiling and scope.startswith((charges.HOST, charges.PROJECT)):
            detail = f"{charged} are in use, but the limit is {counter.ceiling}"
            yield Finding("over-ceiling", charges.label(*key), detail), None


def _groups(reader: Reader, sums: WriteSet) -> Iterator[Found]:
    members: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for (scope, domain), count in sums.deltas.items():
        if scope.startswith(charges.GROUP):
            members[scope.removeprefix(charges.GROUP)][domain] = count
    groups = reader.records(GroupRecord, members)
    for id in sorted(members.keys() - groups):
        yield Finding("orphan", f"group {id}", "it has members, but its record is gone"), None
    for id, group in sorted(groups.items()):
        rule, subject = group.rule, f"group {group.rule.name} of {group.project or 'Nova'}"
        if rule.policy == "affinity" and len(members[id]) > 1:
            detail = f"its members are in more than one {rule.domain}: {sorted(members[id])}"
            yield Finding("group-policy", subject, detail), None
        for domain, count in sorted(members[id].items()):
            if rule.ceiling and count > rule.ceiling:
                detail = (
                    f"{count} members share the {rule.domain} {domain!r}, "
                    f"but its policy allows {rule.ceiling}"
                )
                yield Finding("group-policy", subject, detail), None

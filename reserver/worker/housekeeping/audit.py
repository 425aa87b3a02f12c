"""Checks the ledger against itself and against the hosts' last reports.

It reads at one moment, and every write keeps the ledger whole, so work in flight is no finding.
"""

import collections
from collections.abc import Iterator

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.messages import results
from reserver.model.messages.results import Finding
from reserver.model.rules import quarantine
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

# A finding, and the change that mends it where one is safe.
Found = tuple[Finding, WriteSet | None]

_FIX_ROUNDS = 3
_REPAIRS = "audit"
_NO_COUNTER = Counter(0, charges.UNLIMITED)


def audit(ledger: Ledger, fix: bool) -> results.Audit:
    fixed = []
    # A mend that loses a race, or brings another fault to light, is followed by another round.
    for _ in range(_FIX_ROUNDS if fix else 0):
        found, rev = ledger.read(lambda reader: (_findings(reader), _repairs_so_far(reader)))
        repairs = [(finding, writes) for finding, writes in found if writes]
        if not repairs:
            break
        for finding, writes in repairs:
            # Work moves a counter and its charges alike. Only another mend can alter the drift.
            (writes.updates if rev else writes.inserts).append(
                RepairRecord(id=_REPAIRS, rev=rev + 1)
            )
            if ledger.write([writes])[0]:
                fixed.append(replace(finding, fixed=True, help=None))
                rev += 1
    else:
        found = ledger.read(_findings)
    return results.Audit((*fixed, *(finding for finding, _ in found)))


def _repairs_so_far(reader: Reader) -> int:
    return sum(each.rev for each in reader.records(RepairRecord, [_REPAIRS]).values())


def _findings(reader: Reader) -> list[Found]:
    counters, sums, at_rest = reader.counters(), WriteSet(), WriteSet()
    hosts: dict[str, bool] = {}  # whether each is unreported
    found = list(_hosts(reader, counters, hosts))
    found += _instances(reader, hosts, sums, at_rest)
    orphans = reader.orphaned_claims()
    found += (
        (Finding("orphan", claim.id, f"this claim on {claim.host} has no instance"), None)
        for claim in orphans
    )
    found += (*_counters(counters, sums, orphans), *_groups(reader, at_rest))
    return [
        (replace(f, help="reserver audit --fix") if repair else f, repair) for f, repair in found
    ]


def _hosts(reader: Reader, counters: Counters, names: dict[str, bool]) -> Iterator[Found]:
    for page in reader.scan(HostRecord):
        for host in page:
            names[host.id] = host.unreported
            if host.unreported:
                detail = "has not reported since the restore, and may have guests of any instance"
                yield (
                    Finding("unreported", host.id, detail, help=host_command("show", host.id)),
                    None,
                )
            for guest in host.unknown_guests:
                detail = (
                    f"has a {guest.state} guest that the ledger does not know: "
                    f"claim {guest.claim} of instance {guest.instance}"
                )
                yield Finding("unknown-guest", host.id, detail), None
            scope = charges.HOST + host.id
            for name, capacity in charges.host_counters(host.id, host.spec().capacity()).items():
                counter = counters[scope].get(name)
                if counter is None or counter.ceiling != capacity:
                    repair = WriteSet(ceilings={(scope, name): capacity})
                    repair.check_version(HostRecord, host.id).version = host.version
                    detail = (
                        f"its ceiling is {counter.ceiling}" if counter else "its counter is missing"
                    )
                    detail += f", and the inventory's capacity is {capacity}"
                    yield Finding("ceiling-drift", charges.label(scope, name), detail), repair


def _instances(
    reader: Reader, hosts: dict[str, bool], sums: WriteSet, at_rest: WriteSet
) -> Iterator[Found]:
    for page in reader.scan(InstanceRecord):
        by_instance = collections.defaultdict(list)
        for claim in reader.claims_of(each.id for each in page):
            by_instance[claim.instance_id].append(claim)
        for instance in page:
            claims, subject = by_instance[instance.id], f"{instance.name} ({instance.id})"
            sums.charge(instance.charges, +1)
            if instance.spec.group and not instance.move:  # a moving group holds two pins
                at_rest.charge(instance.charges, +1)
            if instance.charges != charges.charges_of(instance, claims):
                # The guest of a lost claim still takes its room.
                lost = _has_lost_its_claim(instance, claims)
                repair = None if lost else UnitOfWork(None, [instance], claims).recount()
                yield (
                    Finding("charge-drift", subject, "its charges do not match its claims"),
                    repair,
                )
            for kind, detail in dict.fromkeys(_against_hosts(instance, claims, hosts)):
                look = instance.move.reservation if instance.move else instance.reservation_id
                yield Finding(kind, subject, detail, help=f"reserver show {look}"), None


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
            # Or else an unreported host's own finding says it.
            if not (
                any(hosts.values()) if claim.reported_state == "missing" else hosts[claim.host]
            ):
                yield "unreported", f"it waits for a report of {claim.host}, or for its fence"
        elif claim.quarantine == quarantine.DISPUTED:
            yield "disputed", f"on {claim.host}, {claim.error}"
        elif claim.quarantine == quarantine.DUPLICATED:
            yield "disputed", str(claim.error)
        elif claim.state in ("prepared", "running") and claim.due_at and claim.error:
            yield "guest-differs", f"{claim.host}: {claim.error}; its order is sent again"


def _counters(counters: Counters, sums: WriteSet, orphans: list[ClaimRecord]) -> Iterator[Found]:
    # Their guests may still run, so a counter that may count them is not lowered.
    hosts, domains = {charges.HOST + c.host for c in orphans}, {c.domain for c in orphans}
    for key in sorted({(s, n) for s in counters for n in counters[s]} | sums.deltas.keys()):
        scope, name = key
        counter, charged = counters[scope].get(name, _NO_COUNTER), sums.deltas.get(key, 0)
        if counter.used != charged:
            repair = WriteSet(deltas={key: charged - counter.used}, unguarded=("",))
            if scope.startswith(charges.HOST):
                repair.check_version(HostRecord, scope.removeprefix(charges.HOST))
                if name not in counters[scope]:
                    repair = WriteSet()  # the mend of its ceiling makes the row, if the host has it
            if charged < counter.used and (
                scope in hosts or (scope.startswith(charges.GROUP) and name in domains)
            ):
                repair = WriteSet()
            detail = f"counted {counter.used}, where its charges sum to {charged}"
            yield Finding("counter-drift", charges.label(*key), detail), repair
        if charged > counter.ceiling and scope.startswith((charges.HOST, charges.PROJECT)):
            detail = f"{charged} are in use, and the ceiling is {counter.ceiling}"
            yield Finding("over-ceiling", charges.label(*key), detail), None


def _groups(reader: Reader, sums: WriteSet) -> Iterator[Found]:
    members: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for (scope, domain), count in sums.deltas.items():
        if scope.startswith(charges.GROUP):
            members[scope.removeprefix(charges.GROUP)][domain] = count
    groups = reader.records(GroupRecord, members)
    for id in sorted(members.keys() - groups):
        yield Finding("orphan", f"group {id}", "it has members, but no row of its own"), None
    for id, group in sorted(groups.items()):
        rule, subject = group.rule, f"group {group.rule.name} of {group.project}"
        if rule.policy == "affinity" and len(members[id]) > 1:
            detail = f"its members are in more than one {rule.domain}: {sorted(members[id])}"
            yield Finding("group-policy", subject, detail), None
        for domain, count in sorted(members[id].items()):
            if rule.ceiling and count > rule.ceiling:
                detail = f"{count} members share the {rule.domain} {domain!r}; {rule.ceiling} may"
                yield Finding("group-policy", subject, detail), None

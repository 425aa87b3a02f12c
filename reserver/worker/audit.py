"""Checks the ledger against itself and against the hosts' last reports.

It reads at one moment, and every write keeps the ledger whole, so work in flight is no finding.
"""

import collections
from collections.abc import Iterator

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import charges, doubt, views
from reserver.model.case import Case
from reserver.model.change import Change
from reserver.model.records import (
    ClaimRecord,
    Counter,
    Counters,
    GroupRecord,
    HostRecord,
    InstanceRecord,
    MendRecord,
)
from reserver.model.states import GIVEN_UP
from reserver.model.views import Finding
from reserver.worker.waiting import on_host

# A finding, and the change that mends it where one is safe.
Found = tuple[Finding, Change | None]

_FIX_ROUNDS = 3
_MENDS = "audit"
_NO_COUNTER = Counter(0, charges.UNLIMITED)


def audit(ledger: Ledger, fix: bool) -> views.Audit:
    fixed = []
    # A mend that loses a race, or brings another fault to light, is followed by another round.
    for _ in range(_FIX_ROUNDS if fix else 0):
        found, rev = ledger.read(lambda reader: (_findings(reader), _mends_so_far(reader)))
        mends = [(finding, change) for finding, change in found if change]
        if not mends:
            break
        for finding, change in mends:
            # Work moves a counter and its charges alike. Only another mend can alter the drift.
            (change.updates if rev else change.inserts).append(MendRecord(id=_MENDS, rev=rev + 1))
            if ledger.write([change])[0]:
                fixed.append(replace(finding, fixed=True, help=None))
                rev += 1
    else:
        found = ledger.read(_findings)
    return views.Audit((*fixed, *(finding for finding, _ in found)))


def _mends_so_far(reader: Reader) -> int:
    return sum(each.rev for each in reader.records(MendRecord, [_MENDS]).values())


def _findings(reader: Reader) -> list[Found]:
    counters, sums, at_rest = reader.counters(), Change(), Change()
    hosts: dict[str, bool] = {}  # whether each is unreported
    found = list(_hosts(reader, counters, hosts))
    found += _instances(reader, hosts, sums, at_rest)
    orphans = reader.orphaned_claims()
    found += (
        (Finding("orphan", claim.id, f"this claim on {claim.host} has no instance"), None)
        for claim in orphans
    )
    found += (*_counters(counters, sums, orphans), *_groups(reader, at_rest))
    return [(replace(f, help="reserver audit --fix") if mend else f, mend) for f, mend in found]


def _hosts(reader: Reader, counters: Counters, names: dict[str, bool]) -> Iterator[Found]:
    for page in reader.scan(HostRecord):
        for host in page:
            names[host.id] = host.unreported
            if host.unreported:
                detail = "has not reported since the restore, and may have guests of any instance"
                yield Finding("unreported", host.id, detail, help=on_host("show", host.id)), None
            for guest in host.strangers:
                detail = (
                    f"has a {guest.state} guest that the ledger does not know: "
                    f"claim {guest.claim} of instance {guest.instance}"
                )
                yield Finding("unknown-guest", host.id, detail), None
            scope = charges.HOST + host.id
            for name, capacity in charges.host_counters(host.id, host.spec().capacity()).items():
                counter = counters[scope].get(name)
                if counter is None or counter.ceiling != capacity:
                    mend = Change(ceilings={(scope, name): capacity})
                    mend.passage(HostRecord, host.id).shape = host.shape
                    detail = (
                        f"its ceiling is {counter.ceiling}" if counter else "its counter is missing"
                    )
                    detail += f", and the inventory's capacity is {capacity}"
                    yield Finding("ceiling-drift", charges.label(scope, name), detail), mend


def _instances(
    reader: Reader, hosts: dict[str, bool], sums: Change, at_rest: Change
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
                mend = None if lost else Case(None, [instance], claims).recount()
                yield Finding("charge-drift", subject, "its charges do not match its claims"), mend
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
        elif claim.doubt == doubt.UNREPORTED:
            # Or else an unreported host's own finding says it.
            if not (any(hosts.values()) if claim.found == "missing" else hosts[claim.host]):
                yield "unreported", f"it waits for a report of {claim.host}, or for its fence"
        elif claim.doubt == doubt.DISPUTED:
            yield "disputed", f"on {claim.host}, {claim.error}"
        elif claim.doubt == doubt.RIVALLED:
            yield "disputed", str(claim.error)
        elif claim.state in ("prepared", "running") and claim.due_at and claim.error:
            yield "guest-differs", f"{claim.host}: {claim.error}; its order is sent again"


def _counters(counters: Counters, sums: Change, orphans: list[ClaimRecord]) -> Iterator[Found]:
    # Their guests may still run, so a counter that may count them is not lowered.
    hosts, domains = {charges.HOST + c.host for c in orphans}, {c.domain for c in orphans}
    for key in sorted({(s, n) for s in counters for n in counters[s]} | sums.deltas.keys()):
        scope, name = key
        counter, charged = counters[scope].get(name, _NO_COUNTER), sums.deltas.get(key, 0)
        if counter.used != charged:
            mend = Change(deltas={key: charged - counter.used}, unguarded=("",))
            if scope.startswith(charges.HOST):
                mend.passage(HostRecord, scope.removeprefix(charges.HOST))
                if name not in counters[scope]:
                    mend = Change()  # the mend of its ceiling makes the row, if the host has it
            if charged < counter.used and (
                scope in hosts or (scope.startswith(charges.GROUP) and name in domains)
            ):
                mend = Change()
            detail = f"counted {counter.used}, where its charges sum to {charged}"
            yield Finding("counter-drift", charges.label(*key), detail), mend
        if charged > counter.ceiling and scope.startswith((charges.HOST, charges.PROJECT)):
            detail = f"{charged} are in use, and the ceiling is {counter.ceiling}"
            yield Finding("over-ceiling", charges.label(*key), detail), None


def _groups(reader: Reader, sums: Change) -> Iterator[Found]:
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

"""Checks the ledger against itself and against the hosts' last reports, all at one moment."""

import collections
from collections.abc import Iterator

from reserver.ledger.reader import Reader
from reserver.model import charges
from reserver.model.change import Change
from reserver.model.records import Counter, GroupRecord, HostRecord, InstanceRecord
from reserver.model.views import Finding


def findings(reader: Reader) -> list[Finding]:
    counters, sums, at_rest = reader.counters(), Change(), Change()
    found = list(_instances(reader, sums, at_rest))
    for scope, name in sorted({(s, n) for s in counters for n in counters[s]} | sums.deltas.keys()):
        counter = counters[scope].get(name, Counter(0, charges.UNLIMITED))
        charged, subject = sums.deltas.get((scope, name), 0), charges.label(scope, name)
        if counter.used != charged:
            detail = f"counts {counter.used}, but its charges sum to {charged}"
            found.append(Finding("counter-drift", subject, detail))
        if charged > counter.ceiling and scope.startswith((charges.HOST, charges.PROJECT)):
            detail = f"{charged} are in use, and the ceiling is {counter.ceiling}"
            found.append(Finding("over-ceiling", subject, detail))
    return [*found, *_groups(reader, at_rest), *_strangers(reader)]


def _instances(reader: Reader, sums: Change, at_rest: Change) -> Iterator[Finding]:
    for page in reader.scan(InstanceRecord):
        claims = collections.defaultdict(list)
        for claim in reader.claims_of(each.id for each in page):
            claims[claim.instance_id].append(claim)
        for instance in page:
            sums.charge(instance.charges, +1)
            if instance.spec.group and not instance.move:  # a moving group holds two pins
                at_rest.charge(instance.charges, +1)
            if instance.charges != charges.charges_of(instance, claims[instance.id]):
                yield Finding("charge-drift", instance.id, "its charges do not match its claims")


def _groups(reader: Reader, sums: Change) -> Iterator[Finding]:
    members: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for (scope, domain), count in sums.deltas.items():
        if scope.startswith(charges.GROUP):
            members[scope.removeprefix(charges.GROUP)][domain] = count
    for id, group in sorted(reader.records(GroupRecord, members).items()):
        rule, subject = group.rule, f"group {group.rule.name} of {group.project}"
        if rule.policy == "affinity" and len(members[id]) > 1:
            detail = f"its members are in more than one {rule.domain}: {sorted(members[id])}"
            yield Finding("group-policy", subject, detail)
        for domain, count in sorted(members[id].items()):
            if rule.ceiling and count > rule.ceiling:
                detail = f"{count} members share the {rule.domain} {domain!r}; {rule.ceiling} may"
                yield Finding("group-policy", subject, detail)


def _strangers(reader: Reader) -> Iterator[Finding]:
    for page in reader.scan(HostRecord):
        for host in page:
            for guest in host.strangers:
                detail = f"has a {guest.state} guest that the ledger does not know: {guest.claim}"
                yield Finding("unknown-guest", host.id, detail)

"""A server group as one batch of selections sees it, and the guards for joining it."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.specs.request import Domain, Group, Request
from reserver.model.specs.term import Term
from reserver.model.storage import charges, timeline
from reserver.model.storage.records import GroupRecord
from reserver.model.storage.write_set import WriteSet

if TYPE_CHECKING:
    from reserver.scheduler.state.snapshot import Snapshot  # NumPy is slow to import

_LARGE, _MOST_SCOPES = 32, 100

_Counts = dict[str, dict[str, int]]  # members, by the counters' scope and then by domain


class _Known(NamedTuple):
    version: int  # of the group
    read_at: int  # the version of the snapshot
    members: dict[str, int]


class ServerGroup:
    """Anti-affinity is a ceiling on each domain's counter. Affinity goes by the group's version:
    members join a domain together, but the first in a domain edits the group, and must be alone.
    So must any that joins while the group is in two domains, since it may be leaving either.
    """

    def __init__(self, id: str, record: GroupRecord | None, counts: _Counts) -> None:
        self._id, self._record = id, record
        self.members = counts.get(charges.GROUP + id, {})
        self.by_host = counts.get(charges.APART + id, {})  # only a preference, so it has no guard
        self.intervals: timeline.Intervals = ()
        # Its row is about to be written, and the next member must see the result first.
        self.changing = False

    def conflict(self, rule: Group) -> str | None:
        """A group keeps the rule of its first member for as long as it has any."""
        if (
            self._record is None
            or not (self.members or self.intervals)
            or self._record.rule == rule
        ):
            return None
        has = self._record.rule
        most = f", at most {has.max_per_domain} in each" if has.max_per_domain else ""
        return f"group {rule.name!r} already has the policy {has.policy} by {has.domain}{most}"

    def members_during(self, term: Term, now: int, others: timeline.Intervals) -> dict[str, int]:
        """With the booked ones. An affinity group has one domain for all time."""
        if self._record and self._record.rule.policy == "affinity":
            slots = (each for each in others if each.kind == timeline.SLOT)
            return {domain: 1 for each in slots for domain in each.amounts} | self.members
        more = timeline.added_use(others, term.firm(), now)
        counts = {d: self.members.get(d, 0) + more.get(d, 0) for d in {*self.members, *more}}
        return {domain: count for domain, count in counts.items() if count > 0}

    def closed(self, rule: Group, members: Mapping[str, int]) -> str | None:
        """Why it takes no new member, wherever that would go."""
        if rule.policy == "affinity" and len(members) > 1:
            return (
                f"The affinity group {rule.name!r} is in more than one {rule.domain}: it is being "
                "moved, or must be moved together, before it can grow."
            )
        return self.conflict(rule)

    def join(self, request: Request, domains: list[str], writes: WriteSet) -> None:
        rule, record = request.group, self._record
        assert rule is not None
        in_one_domain = len(self.members) <= 1 and self.members.keys() >= set(domains)
        if record is None:
            new = {"version": ids.number(), "rev": ids.number()}
            writes.inserts.append(
                GroupRecord(id=self._id, project=request.project, rule=rule, **new)
            )
            self.changing = True
        elif (rule.policy == "affinity" and not in_one_domain) or record.rule != rule:
            record.rule = rule
            writes.edit(record, alone=True)
            self.changing = True
        else:
            writes.check_version(GroupRecord, self._id, record.version)
        for domain in domains:
            self.members[domain] = self.members.get(domain, 0) + 1
            writes.ceilings[charges.GROUP + self._id, domain] = rule.ceiling or charges.UNLIMITED

    def join_hosts(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            self.by_host[host] = self.by_host.get(host, 0) + 1


def read(reader: Reader, requests: list[Request]) -> dict[str, ServerGroup]:
    """The groups of these requests, by `charges.group_id`."""
    wanted = {charges.group_id(each) for each in requests if each.group}
    return _with_members(reader, wanted, reader.records(GroupRecord, wanted))


def with_other_rules(reader: Reader, requests: list[Request]) -> dict[str, ServerGroup]:
    """As `read`, but only the groups whose rule differs from that of some request."""
    rules = [(charges.group_id(each), each.group) for each in requests if each.group]
    records = reader.records(GroupRecord, {id for id, _ in rules})
    differing = {id for id, rule in rules if id in records and records[id].rule != rule}
    return with_intervals(reader, _with_members(reader, differing, records))


def with_intervals(
    reader: Reader, groups: dict[str, ServerGroup], only_promised: bool = True
) -> dict[str, ServerGroup]:
    scopes = (charges.GROUP + id for id in groups)
    for scope, intervals in reader.intervals(scopes, only_promised).items():
        groups[scope.removeprefix(charges.GROUP)].intervals = intervals
    return groups


class GroupCache:
    """Keeps the members of large groups, and reads again only where hosts have changed.

    They may then be out of date. That costs a lost race at worst, since a rejection needs an exact
    reading, and an affinity group or a change of rule always gets one.
    """

    def __init__(self, snapshot: "Snapshot") -> None:
        self._snapshot = snapshot
        self._known: OrderedDict[str, _Known] = OrderedDict()

    def read(self, reader: Reader, requests: list[Request], exact: bool) -> dict[str, ServerGroup]:
        rules = [(charges.group_id(each), each.group) for each in requests if each.group]
        records = reader.records(GroupRecord, wanted := {id for id, _ in rules})
        other = {id for id, rule in rules if id not in records or records[id].rule != rule}
        scopes, counts = _scopes(records.values()), _Counts()
        for scope, (record, kind) in () if exact else scopes.items():
            usable = record.id not in other and scope in self._known
            if usable and (members := self._caught_up(reader, scope, record, kind)) is not None:
                counts[scope] = members
        counts |= _count(reader, scopes.keys() - counts.keys())
        for scope, (record, _) in scopes.items():
            self._known.pop(scope, None)
            if len(counts[scope]) > _LARGE and record.rule.policy != "affinity":
                self._known[scope] = _Known(record.version, self._snapshot.version, counts[scope])
        while len(self._known) > _MOST_SCOPES:
            self._known.popitem(last=False)
        return {id: ServerGroup(id, records.get(id), counts) for id in wanted}

    def _caught_up(
        self, reader: Reader, scope: str, record: GroupRecord, kind: Domain
    ) -> dict[str, int] | None:
        snapshot, (version, read_at, members) = self._snapshot, self._known[scope]
        rows = set(snapshot.changed_since(read_at).tolist())
        if version != record.version or len(rows) > len(members):
            return None
        domains = {snapshot.hosts[row].domain(kind) for row in rows}
        used = reader.used_counters(scope, domains)
        for domain in domains:
            members.pop(domain, None)
        members.update(used)
        return members


def _with_members(
    reader: Reader, ids: set[str], records: dict[str, GroupRecord]
) -> dict[str, ServerGroup]:
    counts = _count(reader, _scopes(records[id] for id in ids if id in records).keys())
    return {id: ServerGroup(id, records.get(id), counts) for id in ids}


def _scopes(records: Iterable[GroupRecord]) -> dict[str, tuple[GroupRecord, Domain]]:
    """The scopes of the groups' counters, each with the kind of domain that it counts by."""
    found: dict[str, tuple[GroupRecord, Domain]] = {}
    for each in records:
        found[charges.GROUP + each.id] = each, each.rule.domain
        if each.rule.spreads_by_host_too:
            found[charges.APART + each.id] = each, "host"
    return found


def _count(reader: Reader, scopes: Collection[str]) -> _Counts:
    counters = reader.counters(scopes, only_used=True)
    return {scope: {name: c.used for name, c in counters[scope].items()} for scope in scopes}

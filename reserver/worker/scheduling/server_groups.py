"""A server group as one batch of selections sees it, and the guards for joining it."""

from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.specs.request import Group, Request
from reserver.model.storage import charges
from reserver.model.storage.records import GroupRecord
from reserver.model.storage.write_set import WriteSet


class ServerGroup:
    """Anti-affinity is a ceiling on each domain's counter. Affinity goes by the group's version:
    members join a domain together, but the first in a domain edits the group, and must be alone.
    """

    def __init__(self, id: str, record: GroupRecord | None, members: dict[str, int]) -> None:
        self._id, self._record = id, record
        self.members = members
        # Its row is about to be written, and the next member must see the result first.
        self.changing = False

    def conflict(self, rule: Group) -> str | None:
        """A group keeps the rule of its first member for as long as it has any."""
        if self._record is None or not self.members or self._record.rule == rule:
            return None
        has = self._record.rule
        most = f", at most {has.max_per_domain} in each" if has.max_per_domain else ""
        return f"group {rule.name!r} already has the policy {has.policy} by {has.domain}{most}"

    def closed(self, rule: Group) -> str | None:
        """Why it takes no new member, wherever that would go."""
        if rule.policy == "affinity" and len(self.members) > 1:
            return (
                f"The affinity group {rule.name!r} is in more than one {rule.domain}: it is being "
                "moved, or must be moved together, before it can grow."
            )
        return self.conflict(rule)

    def join(self, request: Request, domains: list[str], writes: WriteSet) -> None:
        rule, record = request.group, self._record
        assert rule is not None
        opens_domain = rule.policy == "affinity" and not self.members.keys() >= set(domains)
        if record is None:
            new = {"version": ids.number(), "rev": ids.number()}
            writes.inserts.append(
                GroupRecord(id=self._id, project=request.project, rule=rule, **new)
            )
            self.changing = True
        elif opens_domain or record.rule != rule:
            record.rule = rule
            writes.edit(record, alone=True)
            self.changing = True
        else:
            writes.check_version(GroupRecord, self._id, record.version)
        for domain in domains:
            self.members[domain] = self.members.get(domain, 0) + 1
            writes.ceilings[charges.GROUP + self._id, domain] = rule.ceiling or charges.UNLIMITED


def read(reader: Reader, requests: list[Request]) -> dict[str, ServerGroup]:
    """The groups of these requests, by `charges.group_id`."""
    wanted = {charges.group_id(each) for each in requests if each.group}
    records = reader.records(GroupRecord, wanted)
    counters = reader.counters(charges.GROUP + id for id in records)
    return {
        id: ServerGroup(
            id,
            records.get(id),
            {name: each.used for name, each in counters[charges.GROUP + id].items() if each.used},
        )
        for id in wanted
    }

"""Nova's server groups: the stamp by which a claim names its group, and the guard on joining it."""

import collections
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reserver.errors import BadInput, Refused
from reserver.ledger.reader import Reader
from reserver.model.specs.request import Group, Request
from reserver.model.storage import charges
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names
from reserver.worker.scheduling import server_groups

# `reserver.nova.GroupFilter` writes these keys into a candidate's mappings.
_STAMP = re.compile(r"_group_(affinity|anti-affinity)_([1-9][0-9]{0,8})")
_MEMBERS = "_group_members"


class Stamp(NamedTuple):
    """What Nova's scheduler says of a server's group. No group is an answer too."""

    group: Group | None
    members: Sequence[str] = ()


class Member(NamedTuple):
    """A server together with its migrations."""

    spec: Request
    was_on: set[str]  # the hosts on which the group counted it before this write
    now_on: set[str]
    stamped: bool


def read_stamp(mappings: Mapping[str, Sequence[str]]) -> Stamp:
    found = [match for key in mappings if (match := _STAMP.fullmatch(key))]
    if not found:
        return Stamp(None)
    (key, policy, most), *others = ((each[0], each[1], int(each[2])) for each in found)
    if others or len(mappings[key]) > 1:
        raise BadInput("mappings: a claim may name only one server group")
    limit = most if policy == "anti-affinity" and most > 1 else None
    name, *members = (str(uuid.UUID(id)) for id in (*mappings[key], *mappings.get(_MEMBERS, ())))
    return Stamp(Group(name, policy, max_per_domain=limit), members)  # type: ignore[arg-type]


def join(reader: Reader, members: list[Member], writes: WriteSet) -> None:
    """Guard what the write adds to each group, and refuse it if that breaks the group's policy."""
    joining = collections.defaultdict(list)
    for member in members:
        id = charges.group_id(member.spec)
        if any(_growth(writes, id, host) > 0 for host in member.now_on):
            joining[id].append(member)
    for id, group in server_groups.read(
        reader, [each[0].spec for each in joining.values()]
    ).items():
        spec, hosts = joining[id][0].spec, {host for each in joining[id] for host in each.now_on}
        grown = {host: n for host in sorted(hosts) if (n := _growth(writes, id, host)) > 0}
        assert spec.group is not None
        if not writes.unguarded:
            _check_apart(spec.group, group.members, grown)
            _check_together(spec.group, group.members, joining[id])
        group.join(spec, list(grown), writes)


def _growth(writes: WriteSet, group_id: str, host: str) -> int:
    return writes.deltas.get((charges.GROUP + group_id, host), 0)


def _check_apart(rule: Group, counts: Mapping[str, int], grown: Mapping[str, int]) -> None:
    for host, more in grown.items():
        if rule.ceiling and counts.get(host, 0) + more > rule.ceiling:
            raise Refused(
                f"The anti-affinity group {rule.name} allows {rule.ceiling} on each host, and this "
                f"would make {counts.get(host, 0) + more} on {host}."
            )


def _check_together(rule: Group, counts: Mapping[str, int], members: list[Member]) -> None:
    """Only a stamped claim is checked, since a remembered group may have been deleted.

    It would then tie a server to the dead host that it is being evacuated from.
    """
    others = collections.Counter(counts)
    for member in members if rule.policy == "affinity" else ():
        others -= collections.Counter(member.was_on)
        if member.stamped and others and not member.now_on - member.was_on <= others.keys():
            raise Refused(f"The affinity group {rule.name} is on {list_names(sorted(others))}.")
        others.update(member.now_on)

"""`openstack aggregate list --long`, which gives known hosts their aggregates and zones."""

import collections
import re
from typing import NamedTuple

from msgspec.structs import replace

from reserver.errors import BadInput
from reserver.importers.formats import openstack_values
from reserver.importers.formats.tables import Table
from reserver.importers.merge import Known
from reserver.model import validation
from reserver.model.specs.host import Host
from reserver.model.text import list_names


class Aggregate(NamedTuple):
    where: str
    name: str
    zone: str | None
    hosts: list[str]


class Names:
    """Finds hosts by a name that may have more or less of the domain than theirs."""

    def __init__(self, known: Known) -> None:
        self._known = known
        self._by_short = collections.defaultdict(list)
        self._by_whole = collections.defaultdict(list)
        for name in known:
            self._by_short[_short(name)].append(name)
            self._by_whole[name.lower()].append(name)

    def like(self, name: str) -> list[str]:
        if name in self._known:
            return [name]
        if same := self._by_whole.get(name.lower()):
            return same
        # Two names with different domains are different hosts.
        index = self._by_whole if "." in name else self._by_short
        return index.get(_short(name), [])


def _short(name: str) -> str:
    return name if re.fullmatch(r"[0-9.]+", name) else name.lower().partition(".")[0]


def is_list(keys: set[str]) -> bool:
    sized = not keys.isdisjoint({"vcpu", "vcpus"})
    return {"name", "availabilityzone"} <= keys and not sized and bool({"id", "hosts"} & keys)


def read(table: Table) -> list[Aggregate]:
    name, zone = table.needed("Name"), table.needed("Availability Zone")
    hosts, properties = table.column("hosts"), table.column("properties")
    if hosts is None:
        raise BadInput(
            "this aggregate list has no column 'Hosts'; it needs --long, and a newer openstack "
            "client if that does not add it"
        )
    found, ignored = [], set[str]()
    for each, row in table.named(name):
        named = table.text(row, zone)
        members = openstack_values.items(table, row, hosts)
        where = table.where(row, hosts)
        found.append(Aggregate(where, each, None if named in ("", "None") else named, members))
        ignored.update(openstack_values.properties(table, row, properties))
    if ignored := ignored - {"availability_zone"}:
        table.notes.append(f"Ignored properties: {', '.join(sorted(ignored))}.")
    return found


def apply(found: list[Aggregate], known: Known, notes: list[str]) -> list[Host]:
    """The listed aggregates get exactly these members. Other aggregates are left alone."""
    joined = _members(found, known, notes)
    listed = {each.name: each for each in found}
    hosts = []
    for name, host in known.items():
        own = joined.get(name, [])
        were = [listed[each] for each in host.aggregates if each in listed]
        if not own and not were:
            continue
        zones = sorted({each.zone for each in own if each.zone})
        if len(zones) > 1:
            first, second = map(validation.quoted, zones[:2])
            raise BadInput(f"{own[-1].where}: {name!r} is in two zones, {first} and {second}")
        kept = None if any(each.zone == host.zone for each in were) else host.zone
        names = {each for each in host.aggregates if each not in listed} | {e.name for e in own}
        hosts.append(
            replace(host, zone=zones[0] if zones else kept, aggregates=tuple(sorted(names)))
        )
    return hosts


def _members(found: list[Aggregate], known: Known, notes: list[str]) -> dict[str, list[Aggregate]]:
    names, joined = Names(known), collections.defaultdict(list)
    spelled: dict[str, str] = {}
    unknown: dict[str, None] = {}
    for aggregate in found:
        for member in aggregate.hosts:
            like = names.like(member)
            if len(like) > 1:
                either = " or ".join(map(validation.quoted, like[:2]))
                raise BadInput(f"{aggregate.where}: {member!r} may be {either}; write it in full")
            if not like:
                unknown[member] = None
                continue
            if "." in member and spelled.setdefault(like[0], member).lower() != member.lower():
                raise BadInput(
                    f"{aggregate.where}: the host {like[0]!r} may be {spelled[like[0]]!r} or "
                    f"{member!r}; write the one that it is as {like[0]!r}, and remove the other"
                )
            joined[like[0]].append(aggregate)
    if unknown and not joined:
        raise BadInput(
            f"none of its hosts ({list_names(list(unknown), 3)}) is known; import the hosts first"
        )
    if unknown:
        notes.append(f"Ignored hosts that are not known: {list_names(list(unknown), 20)}.")
    return joined

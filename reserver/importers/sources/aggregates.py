"""Reads `openstack aggregate list --long`, which gives known hosts their aggregates and zones."""

import collections
from typing import NamedTuple

from msgspec.structs import replace

from reserver.errors import BadInput
from reserver.importers.formats import openstack_values
from reserver.importers.formats.tables import Table
from reserver.importers.merge import KnownHosts
from reserver.model.specs.host import Host
from reserver.model.specs.host_names import SimilarNames
from reserver.model.text import list_names
from reserver.model.validation import quoted


class Aggregate(NamedTuple):
    where: str
    zone: str | None
    hosts: list[str]


def is_list(keys: set[str]) -> bool:
    has_cpus = not keys.isdisjoint({"vcpu", "vcpus"})
    return {"name", "availabilityzone"} <= keys and not has_cpus and bool({"id", "hosts"} & keys)


def read(table: Table) -> dict[str, Aggregate]:
    name, zone = table.required("Name"), table.required("Availability Zone")
    hosts, properties = table.column("hosts"), table.column("properties")
    if hosts is None:
        raise BadInput(
            "this aggregate list has no column 'Hosts'; it needs --long, and a newer openstack "
            "client if that does not add it"
        )
    ignored = {key for row in table.rows for key in openstack_values.properties(row, properties)}
    if ignored := ignored - {"availability_zone"}:
        table.notes.append(f"Ignored properties: {', '.join(sorted(ignored))}.")
    listed = {}
    for each, row in table.rows_by_name(name).items():
        own_zone = None if row.name(zone) in ("", "None") else row.name(zone)
        listed[each] = Aggregate(row.where(hosts), own_zone, openstack_values.names(row, hosts))
    if empty := [each for each, aggregate in listed.items() if not aggregate.hosts]:
        table.notes.append(f"These aggregates have no hosts, so are not kept: {list_names(empty)}.")
    return listed


def apply(listed: dict[str, Aggregate], known: KnownHosts, notes: list[str]) -> list[Host]:
    """Give the listed aggregates exactly these members, and leave other aggregates alone."""
    known = {name: host for name, host in known.items() if not host.is_pool}  # Nova lists none.
    memberships, hosts = _memberships(listed, known, notes), []
    for name, host in known.items():
        old, new = listed.keys() & host.aggregates, memberships.get(name, [])
        if not old and not new:
            continue
        zones = sorted({zone for each in new if (zone := listed[each].zone)})
        if len(zones) > 1:
            both = " and ".join(map(quoted, zones[:2]))
            raise BadInput(f"{listed[new[-1]].where}: {name!r} is in two zones, {both}")
        kept_zone = None if any(listed[each].zone == host.zone for each in old) else host.zone
        aggregates = tuple(sorted(set(host.aggregates) - old | set(new)))
        hosts.append(replace(host, zone=zones[0] if zones else kept_zone, aggregates=aggregates))
    return hosts


def _memberships(
    listed: dict[str, Aggregate], known: KnownHosts, notes: list[str]
) -> dict[str, list[str]]:
    """Return the names of the listed aggregates that each known host belongs to."""
    similar, memberships = SimilarNames(known), collections.defaultdict(list)
    spellings: dict[str, str] = {}
    unknown: dict[str, None] = {}
    for name, (where, _, members) in listed.items():
        for member in members:
            if not (found := similar.find(member)):
                unknown[member] = None
            elif len(found) > 1:
                either = " or ".join(map(quoted, found[:2]))
                raise BadInput(f"{where}: {member!r} may be {either}; write it in full")
            elif "." in member and spellings.setdefault(found[0], member).lower() != member.lower():
                raise BadInput(
                    f"{where}: the host {found[0]!r} may be {spellings[found[0]]!r} or "
                    f"{member!r}; write the right one as {found[0]!r}, and remove the other"
                )
            else:
                memberships[found[0]].append(name)
    if unknown and not memberships:
        names = list_names(list(unknown), 3)
        raise BadInput(f"none of its hosts ({names}) is known; import the hosts first")
    if unknown:
        notes.append(f"Ignored hosts that are not known: {list_names(list(unknown), 20)}.")
    return memberships

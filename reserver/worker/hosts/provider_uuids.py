"""Tells from the UUIDs of Placement's providers whether an imported host is a known machine."""

from msgspec.structs import replace

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model.specs.host import FORGET_UUID, Host
from reserver.model.storage.records import HostRecord, ProviderRecord
from reserver.model.text import host_command, list_names


def identify(
    reader: Reader, hosts: list[Host], records: dict[str, HostRecord]
) -> tuple[list[Host], list[str]]:
    """Return the hosts with the known UUIDs that they do not state, and warnings.

    Refuse to count one machine twice, or to take two machines for one.
    """
    stated = {host.uuid: host.name for host in hosts if host.uuid}
    for uuid, name in sorted(reader.hosts_by_uuid(stated).items()):
        if name != stated[uuid]:
            raise Refused(
                f"host {stated[uuid]!r} has the UUID {uuid}, so it is the machine that is known as "
                f"{name!r}: run `{host_command('rename', name, stated[uuid])}`, and import it again"
            )
    others = {h.name: h for h in hosts if h.uuid and _known(records, h) not in (None, h.uuid)}
    if busy := sorted({c.host for c in reader.live_claims(others) if c.state != "dropped"}):
        name = busy[0]
        raise Refused(
            f"host {name!r} has the UUID {others[name].uuid}, but the {name!r} that is known has "
            f"{records[name].uuid}, and holds instances. If they are two machines, run "
            f"`{host_command('rename', name, 'NEW')}` or empty the old one. If Placement has "
            'only given it a new UUID, first import it from a fleet file with uuid: ""'
        )
    warnings = []
    if others:
        warnings.append(
            f"{list_names(sorted(others))}: another machine, with another UUID, replaces the empty "
            "host of the same name"
        )
    return [_completed(each, records.get(each.name)) for each in hosts], warnings


def external_owners(reader: Reader, hosts: list[Host]) -> list[str]:
    """The external hosts that have a provider with any UUID of these."""
    uuids = (uuid for each in hosts for uuid in (each.uuid, *dict(each.child_uuids).values()))
    return sorted({p.host for p in reader.records(ProviderRecord, filter(None, uuids)).values()})


def _known(records: dict[str, HostRecord], host: Host) -> str | None:
    return records[host.name].uuid if host.name in records else None


def _completed(host: Host, record: HostRecord | None) -> Host:
    if host.uuid == FORGET_UUID:
        return replace(host, uuid=None, child_uuids=())
    if record is None or host.uuid not in (None, record.uuid):
        return host
    if not record.uuid and not record.child_uuids:
        return host
    paths, taken = dict(host.tree.walk("")), {uuid for _, uuid in host.child_uuids}
    kept = {path: id for path, id in record.child_uuids or () if path in paths and id not in taken}
    children = tuple(sorted((kept | dict(host.child_uuids)).items()))
    return replace(host, uuid=record.uuid, child_uuids=children)

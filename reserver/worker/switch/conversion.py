"""Finds the hosts that a plain import made of Placement's providers. They become external."""

from collections.abc import Collection, Iterator

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model.messages.orders import EMBEDDED
from reserver.model.specs.host_names import SimilarNames
from reserver.model.specs.placement_state import PlacementState
from reserver.model.storage.records import ClaimRecord, HostRecord
from reserver.model.text import host_command, list_names


def hosts_to_convert(
    reader: Reader, ours: PlacementState, theirs: PlacementState
) -> dict[str, HostRecord]:
    """By the UUID of the provider that each one is. Release 0.1.0 stored only its name."""
    if not (own := _own_hosts(reader)):
        return {}
    names = {id: name for id, name in reader.hosts_by_uuid(theirs.providers).items() if name in own}
    unmatched = own.difference(names.values())
    roots = [p for p in theirs.providers.values() if p.parent_provider_uuid is None]
    # Two roots whose names differed only by a slash: the one with the slash was given its UUID.
    for root in sorted(roots, key=lambda each: "/" in each.name):
        plain = root.name.replace("/", "_")
        for name in (f"{plain[:160]}_{root.uuid}", plain):
            if name in unmatched and root.uuid not in names:
                unmatched.remove(names.setdefault(root.uuid, name))
    similar = SimilarNames(sorted(unmatched))
    for root in roots:
        known = ours.providers.get(root.uuid)
        is_new = root.uuid not in names and not (known and known.name == root.name)
        if is_new and (found := similar.find(plain := root.name.replace("/", "_"))):
            raise Refused(
                f"The provider {root.name!r} looks like the host {found[0]!r}, which would then be "
                f"counted twice. Run `{host_command('rename', found[0], plain)}` if they are one "
                "machine, or else give that host a name unlike the provider's."
            )
    records = reader.records(HostRecord, names.values())
    _refuse_those_in_use(reader, records)
    return {id: records[name] for id, name in names.items()}


def claims_on(reader: Reader, hosts: Collection[HostRecord]) -> Iterator[tuple[str, ClaimRecord]]:
    """Each with the name of the host or pool whose room it takes."""
    claims = reader.live_claims([each.id for each in hosts])
    # A fenced host never hears of a drop, and its room is free all the same.
    yield from ((claim.host, claim) for claim in claims if claim.state != "dropped")
    for pool in (each.id for each in hosts if each.is_pool):
        yield from ((pool, claim) for claim in reader.claims_on_pool(pool))


def left_behind(reader: Reader, converted: dict[str, HostRecord]) -> list[str]:
    """The other hosts that a plain import made of a Placement's providers."""
    rest = _own_hosts(reader).difference(each.id for each in converted.values())
    names = {claim.host for claim in reader.live_claims(rest) if claim.external}
    return sorted(names.union(h.id for h in reader.records(HostRecord, rest).values() if h.uuid))


def _own_hosts(reader: Reader) -> set[str]:
    return reader.host_revs().keys() - set(reader.external_hosts())


def _refuse_those_in_use(reader: Reader, hosts: dict[str, HostRecord]) -> None:
    lead = "Only one system may place guests on a host, but"
    served = (name for name, h in hosts.items() if h.agent not in (None, EMBEDDED) and not h.fenced)
    if names := sorted(map(repr, served)):
        raise Refused(
            f"{lead} Reserver's agents serve these hosts of Placement: {list_names(names, 10)}. "
            "Stop those agents and fence the hosts, or delete their providers in Placement."
        )
    own = {name for name, claim in claims_on(reader, hosts.values()) if not claim.external}
    if names := sorted(map(repr, own)):
        raise Refused(
            f"{lead} these hosts of Placement hold Reserver's own guests: {list_names(names, 10)}. "
            "Evacuate them first, or release the guests."
        )

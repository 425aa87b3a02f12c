"""What the ledger says of its consumers, in a form that is small enough to keep for all of them."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reserver.ledger.reader import Reader
from reserver.model.backends import EXTERNAL
from reserver.model.specs.host import SHARES
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord

# Nova 34 sets no type. These two are the usual names for its consumers.
_NOVAS_TYPES = (None, "INSTANCE", "MIGRATION")
_OF_A_SERVER = frozenset({"VCPU", "PCPU", "MEMORY_MB"})

# A consumer's generation, its number of claims, and whether it is live. The generation alone would
# not do, since it starts again when a consumer is deleted and written anew.
Version = tuple[int, int, bool]


class Entry(NamedTuple):
    """A consumer that holds something."""

    id: str
    project: str
    hosts: dict[str, str]  # names by the UUID of the root provider, without those that only share
    holds: tuple[str, ...]  # the names of all its hosts
    since: int
    server: str | None  # the one whose allocation was handed to it
    migrations: tuple[str, ...]
    group: str | None
    like_a_server: bool  # it holds CPUs or memory
    marked: bool  # its type, a stamp or a hand-over shows that Nova wrote it


class Snapshot(NamedTuple):
    now: int
    entries: dict[str, Entry]  # without those whose type says that they are another service's
    versions: dict[str, Version]  # of all consumers, live or not
    hosts: set[str]  # the UUIDs of the external hosts


def take(reader: Reader) -> Snapshot:
    hosts = [h for page in reader.scan(HostRecord) for h in page if h.backend == EXTERNAL]
    uuids = {each.id: str(each.uuid) for each in hosts}
    sharing = {path for h in hosts for path, each in h.tree.walk(h.id) if SHARES in each.traits}
    found = Snapshot(reader.now(), {}, {}, set(uuids.values()))
    for page in reader.scan(InstanceRecord):
        for instance, claims in _with_claims(reader, page):
            details, group = instance.consumer, instance.spec.group
            assert details is not None
            found.versions[instance.id] = _version(instance, claims)
            live = [each for each in claims if each.state not in GIVEN_UP]
            if not live or details.type not in _NOVAS_TYPES:
                continue
            found.entries[instance.id] = Entry(
                instance.id,
                details.project,
                {uuids.get(c.host, ""): c.host for c in live if c.allocations.keys() - sharing},
                tuple(sorted(each.host for each in live)),
                max(each.since for each in live),
                details.server,
                details.migrations,
                group.name if group else None,
                not _OF_A_SERVER.isdisjoint(instance.spec.resources),
                bool(details.type or group or details.server or details.migrations),
            )
    return found


def versions(reader: Reader, ids: Iterable[str]) -> dict[str, Version]:
    instances = reader.records(InstanceRecord, ids).values()
    return {each.id: _version(each, claims) for each, claims in _with_claims(reader, instances)}


def _with_claims(
    reader: Reader, instances: Iterable[InstanceRecord]
) -> Iterator[tuple[InstanceRecord, list[ClaimRecord]]]:
    consumers, claims = [i for i in instances if i.consumer], collections.defaultdict(list)
    for claim in reader.claims_of(each.id for each in consumers):
        claims[claim.instance_id].append(claim)
    return ((each, claims[each.id]) for each in consumers)


def _version(instance: InstanceRecord, claims: list[ClaimRecord]) -> Version:
    assert instance.consumer is not None
    return instance.consumer.generation, len(claims), instance.live

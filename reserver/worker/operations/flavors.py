"""Imports and shows flavors."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import msgspec

from reserver.errors import NotFound
from reserver.ledger.reader import Reader
from reserver.model.messages import results
from reserver.model.query import PlacementQuery
from reserver.model.specs import losses
from reserver.model.specs.request import Request, check_names
from reserver.model.storage.records import FlavorRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.queries import newer_names, offers

if TYPE_CHECKING:
    from reserver.scheduler.search.attempt import Attempt

_HOSTS_EXAMINED = 8


def import_flavors(
    reader: Reader, flavors: dict[str, Request], declared: Collection[str], dry_run: bool
) -> tuple[WriteSet, results.Imported]:
    """`declared` has the newer classes and traits that the file itself vouches for."""
    names = {name for size in flavors.values() for name in size.names()}
    newer = {*declared, *newer_names.among(reader, names)}
    for index, size in enumerate(flavors.values()):
        check_names(size, f"flavors[{index}]", newer)
    writes, known = WriteSet(), reader.records(FlavorRecord, flavors)
    for name, size in flavors.items():
        if name not in known:
            writes.inserts.append(FlavorRecord(id=name, size=size, rev=1))
        elif known[name].size != size:
            writes.updates.append(FlavorRecord(id=name, size=size, rev=known[name].rev + 1))
    added, changed = (tuple(each.id for each in rows) for rows in (writes.inserts, writes.updates))
    warnings = losses.of_flavors({name: (known[name].size, flavors[name]) for name in changed})
    warnings += _misfits(reader, flavors)
    unchanged = len(flavors) - len(added) - len(changed)
    result = results.Imported(added, changed, unchanged, dry_run, tuple(warnings))
    return WriteSet() if dry_run else writes, result


def _misfits(reader: Reader, flavors: dict[str, Request]) -> Iterator[str]:
    """Name each flavor that would fit no host even if all of them were empty and up."""
    # These are slow to import, and most calls need neither.
    from reserver.scheduler.scheduler import Scheduler
    from reserver.scheduler.state.snapshot import Snapshot

    snapshot = Snapshot()
    for host in offers.distinct_hosts(reader):
        if host.is_pool:
            snapshot.pools.update(host, {}, closed=False)
        else:
            snapshot.put(host, {})
    scheduler = Scheduler(snapshot)
    for name, size in flavors.items() if snapshot else ():
        attempt = scheduler.attempt(PlacementQuery(size))
        if not attempt.take_back() and not attempt.undecided:
            yield f"the flavor {name!r} fits no host, even an empty one: {_why(attempt)}"


def _why(attempt: "Attempt") -> str:
    from reserver.scheduler.diagnosis.nearest_host import diagnose

    found = diagnose(attempt, _HOSTS_EXAMINED)
    if found.unknown:
        return f"no host has {found.unknown}"
    return f"on the nearest host, {found.nearest}, {found.reason}"


def flavors(reader: Reader) -> list[results.Flavor]:
    return [_flavor(each) for page in reader.scan(FlavorRecord) for each in page]


def flavor(reader: Reader, name: str) -> results.Flavor:
    if record := reader.records(FlavorRecord, [name]).get(name):
        return _flavor(record)
    raise NotFound(f"no flavor is named {name!r}")


def _flavor(record: FlavorRecord) -> results.Flavor:
    return results.Flavor(record.id, msgspec.json.decode(msgspec.json.encode(record.size)))

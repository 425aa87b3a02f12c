"""Imports and shows flavors."""

import msgspec

from reserver.errors import NotFound
from reserver.ledger.reader import Reader
from reserver.model.messages import results
from reserver.model.specs.request import Request
from reserver.model.storage.records import FlavorRecord
from reserver.model.storage.write_set import WriteSet


def import_flavors(
    reader: Reader, flavors: dict[str, Request], dry_run: bool
) -> tuple[WriteSet, results.Imported]:
    writes, known = WriteSet(), reader.records(FlavorRecord, flavors)
    for name, size in flavors.items():
        if name not in known:
            writes.inserts.append(FlavorRecord(id=name, size=size, rev=1))
        elif known[name].size != size:
            writes.updates.append(FlavorRecord(id=name, size=size, rev=known[name].rev + 1))
    added, changed = (tuple(each.id for each in rows) for rows in (writes.inserts, writes.updates))
    result = results.Imported(added, changed, len(flavors) - len(added) - len(changed), dry_run)
    return WriteSet() if dry_run else writes, result


def flavors(reader: Reader) -> list[results.Flavor]:
    return [_flavor(each) for page in reader.scan(FlavorRecord) for each in page]


def flavor(reader: Reader, name: str) -> results.Flavor:
    if record := reader.records(FlavorRecord, [name]).get(name):
        return _flavor(record)
    raise NotFound(f"no flavor is named {name!r}")


def _flavor(record: FlavorRecord) -> results.Flavor:
    return results.Flavor(record.id, msgspec.json.decode(msgspec.json.encode(record.size)))

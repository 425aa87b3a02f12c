"""Quotas and flavors: what operators set beside the fleet."""

import msgspec

from reserver.errors import NotFound
from reserver.ledger.reader import Reader
from reserver.model import limits, validation
from reserver.model.messages import results
from reserver.model.specs.request import Request
from reserver.model.storage import charges
from reserver.model.storage.records import FlavorRecord
from reserver.model.storage.write_set import WriteSet


def quota_change(project: str, raw: object) -> WriteSet:
    writes = WriteSet()
    for name, limit in validation.mapping(raw, "limits", limits.CLASSES).items():
        if name != charges.INSTANCES:
            validation.resource_class(name, "limits")
        if limit is not None:
            validation.whole(limit, f"limits.{name}", least=-1, most=charges.UNLIMITED - 1)
        ceiling = charges.UNLIMITED if limit in (None, -1) else limit
        writes.ceilings[charges.PROJECT + project, name] = ceiling
    return writes


def quota(reader: Reader, project: str) -> results.Quota:
    scope = charges.PROJECT + project
    counters = sorted(reader.counters([scope])[scope].items())
    ceilings = {name: each.ceiling for name, each in counters if each.ceiling < charges.UNLIMITED}
    used = {name: each.used for name, each in counters if each.used or name in ceilings}
    return results.Quota(project, ceilings, used)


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

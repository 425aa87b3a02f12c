"""Quotas and flavors: what operators set beside the fleet."""

import msgspec

from reserver.errors import NotFound
from reserver.ledger.reader import Reader
from reserver.model import charges, checks, limits, views
from reserver.model.change import Change
from reserver.model.records import FlavorRecord
from reserver.model.request import Request


def quota_change(project: str, raw: object) -> Change:
    change = Change()
    for name, limit in checks.mapping(raw, "limits", limits.CLASSES).items():
        if name != charges.INSTANCES:
            checks.resource_class(name, "limits")
        if limit is not None:
            checks.whole(limit, f"limits.{name}", least=-1, most=charges.UNLIMITED - 1)
        ceiling = charges.UNLIMITED if limit in (None, -1) else limit
        change.ceilings[charges.PROJECT + project, name] = ceiling
    return change


def quota(reader: Reader, project: str) -> views.Quota:
    scope = charges.PROJECT + project
    counters = sorted(reader.counters([scope])[scope].items())
    ceilings = {name: each.ceiling for name, each in counters if each.ceiling < charges.UNLIMITED}
    used = {name: each.used for name, each in counters if each.used or name in ceilings}
    return views.Quota(project, ceilings, used)


def import_flavors(
    reader: Reader, flavors: dict[str, Request], dry_run: bool
) -> tuple[Change, views.Imported]:
    change, known = Change(), reader.records(FlavorRecord, flavors)
    for name, size in flavors.items():
        if name not in known:
            change.inserts.append(FlavorRecord(id=name, size=size, rev=1))
        elif known[name].size != size:
            change.updates.append(FlavorRecord(id=name, size=size, rev=known[name].rev + 1))
    added, changed = (tuple(each.id for each in rows) for rows in (change.inserts, change.updates))
    result = views.Imported(added, changed, len(flavors) - len(added) - len(changed), dry_run)
    return Change() if dry_run else change, result


def flavors(reader: Reader) -> list[views.Flavor]:
    return [_flavor(each) for page in reader.scan(FlavorRecord) for each in page]


def flavor(reader: Reader, name: str) -> views.Flavor:
    if record := reader.records(FlavorRecord, [name]).get(name):
        return _flavor(record)
    raise NotFound(f"no flavor is named {name!r}")


def _flavor(record: FlavorRecord) -> views.Flavor:
    return views.Flavor(record.id, msgspec.json.decode(msgspec.json.encode(record.size)))

"""Sets and shows a project's quota, which is the ceilings of its counters."""

from reserver.ledger.reader import Reader
from reserver.model import limits, validation
from reserver.model.messages import results
from reserver.model.storage import charges
from reserver.model.storage.write_set import WriteSet
from reserver.worker.queries import newer_names, offers


def set_limits(reader: Reader, project: str, raw: object) -> tuple[WriteSet, tuple[str, ...]]:
    """The result is the warnings."""
    writes, given = WriteSet(), validation.mapping(raw, "limits", limits.CLASSES)
    newer = newer_names.among(reader, given)
    for name, limit in given.items():
        if name != charges.INSTANCES:
            validation.resource_class(name, "limits", newer)
        if limit is not None:
            validation.whole(limit, f"limits.{name}", least=-1, most=charges.UNLIMITED - 1)
        ceiling = charges.UNLIMITED if limit in (None, -1) else limit
        writes.ceilings[charges.PROJECT + project, name] = ceiling
    limited = {name for name, limit in given.items() if limit not in (None, -1)}
    warnings = _limiting_nothing(reader, limited - {charges.INSTANCES})
    if limited and reader.has_consumers(project):
        warnings += (
            "this quota does not count Nova's servers: for those, use `openstack quota set`",
        )
    return writes, warnings


def _limiting_nothing(reader: Reader, classes: set[str]) -> tuple[str, ...]:
    """Warn of each class that no host has, unless there are no hosts yet."""
    traits: set[str] = set()
    host = None
    for host in offers.distinct_hosts(reader) if classes else ():
        for _, provider in host.providers():
            classes = classes - provider.inventory.keys()
            traits |= classes.intersection(provider.traits)
        if not classes:
            break
    return tuple(
        f"no host has the resource class {name}, so its limit has no effect"
        + (f"; {name} is a trait, and a quota counts only resource classes" * (name in traits))
        for name in sorted(classes if host else ())
    )


def quota(reader: Reader, project: str) -> results.Quota:
    scope = charges.PROJECT + project
    counters = sorted(reader.counters([scope])[scope].items())
    ceilings = {name: each.ceiling for name, each in counters if each.ceiling < charges.UNLIMITED}
    used = {name: each.used for name, each in counters if each.used or name in ceilings}
    return results.Quota(project, ceilings, used)

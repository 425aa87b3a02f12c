"""Sets and shows a project's quota, which is the ceilings of its counters."""

from reserver.ledger.reader import Reader
from reserver.model import limits, validation
from reserver.model.messages import results
from reserver.model.specs.request import FOREIGN_PROJECT, Resources
from reserver.model.storage import charges
from reserver.model.storage.records import Counter
from reserver.model.storage.write_set import WriteSet
from reserver.worker.queries import newer_names, offers

DEFAULT_NAME = "(default)"  # what results call the default quota


def set_limits(
    reader: Reader, project: str | None, raw: object
) -> tuple[WriteSet, tuple[str, ...]]:
    """With no project, they are the default. The result is the warnings."""
    writes, given = WriteSet(), validation.mapping(raw, "limits", limits.CLASSES)
    newer = newer_names.among(reader, given)
    for name, limit in given.items():
        if name != charges.INSTANCES:
            validation.resource_class(name, "limits", newer)
        if limit is not None:
            validation.whole(limit, f"limits.{name}", least=-1, most=charges.UNLIMITED - 1)
        ceiling = charges.UNLIMITED if limit in (None, -1) else limit
        writes.ceilings[charges.PROJECT + project if project else charges.DEFAULT_QUOTA, name] = (
            ceiling
        )
    limited = {name for name, limit in given.items() if limit not in (None, -1)}
    warnings = _limiting_nothing(reader, limited - {charges.INSTANCES})
    if limited and project and reader.has_consumers(project):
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


def quota(reader: Reader, project: str | None) -> results.Quota:
    """With no project, it is the default."""
    if project:
        return _describe(reader, [project])[0]
    limits = _limits(reader.counters([charges.DEFAULT_QUOTA])[charges.DEFAULT_QUOTA])
    return results.Quota(DEFAULT_NAME, limits, {})


def quotas(reader: Reader) -> list[results.Quota]:
    """The default, if any, and each project that uses anything or has a limit of its own."""
    found = _describe(reader, [p for p in reader.projects_with_counters() if p != FOREIGN_PROJECT])
    listed = [q for q in found if any(q.used.values()) or q.limits.keys() - set(q.by_default)]
    return [default, *listed] if (default := quota(reader, None)).limits else listed


def _describe(reader: Reader, projects: list[str]) -> list[results.Quota]:
    binding, found = reader.quotas(projects), []
    own = reader.counters(charges.PROJECT + each for each in projects)
    for project in projects:
        counters = binding[scope := charges.PROJECT + project]
        ceilings = _limits(counters)
        used = {n: each.used for n, each in sorted(counters.items()) if each.used or n in ceilings}
        by_default = tuple(sorted(ceilings.keys() - _limits(own[scope])))
        found.append(results.Quota(project, ceilings, used, by_default=by_default))
    return found


def _limits(counters: dict[str, Counter]) -> Resources:
    return {
        n: each.ceiling for n, each in sorted(counters.items()) if each.ceiling < charges.UNLIMITED
    }

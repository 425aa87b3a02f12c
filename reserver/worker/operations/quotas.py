"""Sets and shows a project's quota, which is the ceilings of its counters."""

from reserver.ledger.reader import Reader
from reserver.model import limits, validation
from reserver.model.messages import results
from reserver.model.storage import charges
from reserver.model.storage.write_set import WriteSet


def set_limits(project: str, raw: object) -> WriteSet:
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

"""Finds claims that are not counted where their hosts now take a class from.

An import carries claims into and out of pools. It misses those that release 0.1.0 placed beside a
sharing provider, and those of a host that was added while the import was being decided.
"""

from reserver.ledger.reader import Reader
from reserver.model.messages.results import Finding
from reserver.model.specs.host import root_of
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.scheduler.state.pools import NOTHING_SHARED, carried_over, pool_by_class
from reserver.worker.queries import pools


class PoolDrift:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._records = reader, pools.records(reader)
        known = pools.of(self._records.values())
        reach = {aggregate for each in self._records.values() for aggregate in each.aggregates}
        self._shared = {h.id: pools.shared_with(known, h) for h in pools.hosts_in(reader, reach)}

    def of(
        self, instance: InstanceRecord, claims: list[ClaimRecord]
    ) -> tuple[Finding, WriteSet | None] | None:
        wrong = {c.id: text for c in claims if not c.external and (text := self._misplaced(c))}
        if not wrong:
            return None
        finding = Finding("pool-drift", f"{instance.name} ({instance.id})", min(wrong.values()))
        unit = UnitOfWork(None, [instance.__copy__()], [each.__copy__() for each in claims])
        drifted = [each for each in unit.all_claims() if each.id in wrong]
        hosts = self._reader.records(HostRecord, {each.host for each in drifted})
        for claim in drifted:
            if (host := hosts.get(claim.host)) is None:
                return None  # it is reported as an orphan
            shared = self._shared.get(host.id, NOTHING_SHARED)
            claim.allocations, claim.mappings = carried_over(
                host.id, shared, instance.spec, claim.allocations, claim.mappings
            )
            if not claim.allocations.get(host.id, {}).keys() <= host.tree.inventory.keys():
                return finding, None
            for record in (host, *(self._records[name] for name in shared)):
                unit.extra_writes.check_version(HostRecord, record.id, record.version)
        repair = unit.write_set()
        repair.unguarded = ("",)  # the disk is there already
        return finding, repair

    def _misplaced(self, claim: ClaimRecord) -> str | None:
        if claim.state == "dropped":
            return None
        sources = pool_by_class(self._shared.get(claim.host, NOTHING_SHARED))
        for path, resources in claim.allocations.items():
            for resource in resources:
                if root_of(path) != sources.get(resource, claim.host):
                    where = f"the pool {sources[resource]!r}" if resource in sources else "no pool"
                    but = f"but {claim.host} takes it from {where}"
                    return f"its {resource} is counted on {path}, {but}"
        return None

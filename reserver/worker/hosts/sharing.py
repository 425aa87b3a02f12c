"""What an import or a rename changes in the way that hosts share pools."""

import collections
from collections.abc import Iterator

from msgspec.structs import replace

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model.backends import AGENT
from reserver.model.specs.host import Host
from reserver.model.storage.records import HostRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import host_command, list_names
from reserver.scheduler.state.pools import Pools, pool_by_class, shared_classes
from reserver.worker.queries import pools

_MOST_WARNINGS = 10


class SharingChange:
    """The pools before and after an import of these new or changed hosts."""

    def __init__(self, reader: Reader, imported: list[Host], known: dict[str, HostRecord]) -> None:
        own = {h.name: h for h in imported if h.name not in known or known[h.name].backend == AGENT}
        self._reader, self._imported, self._known = reader, own, known
        self._pools = pools.records(reader) if own else {}
        self._before = pools.of(self._pools.values())
        kept = (pool for name, pool in self._before.by_name.items() if name not in own)
        self.after = Pools([*kept, *(each for each in own.values() if each.is_pool)])
        # The hosts that the import does not name, in the aggregates of the pools that it does.
        versions = (each.by_name.get(name) for name in own for each in (self._before, self.after))
        reach = {aggregate for pool in versions if pool for aggregate in pool.aggregates}
        self._others = {h.id: h for h in pools.hosts_in(reader, reach) if h.id not in own}
        self._hosts = own | {name: each.spec() for name, each in self._others.items()}
        # The known hosts that are to take some class from another place, or to become pools.
        self.affected = {
            name: host
            for name, host in (self._hosts.items() if self._before or self.after else ())
            if (record := known.get(name) or self._others.get(name))
            if self._old_sources(host) != self._sources(host) or record.is_pool != host.is_pool
        }
        self._refuse_busy_pools()

    def concerned(self) -> list[Host]:
        """The hosts and pools whose use the import may raise, although it may not name them."""
        used = {name for host in self.affected.values() for name in self.after.shared_with(host)}
        return [*self.affected.values(), *(self.after.by_name[name] for name in sorted(used))]

    def changes_reach(self, pool: Host) -> bool:
        """Whether other hosts may now share it. If so, none may join it while that is decided."""
        old = self._before.by_name.get(pool.name)
        if old is None:
            return False
        return old.aggregates != pool.aggregates or shared_classes(old) != shared_classes(pool)

    def guard(self, writes: WriteSet) -> None:
        """Make the write depend on the pools, and fail any claim chosen under the old sharing."""
        for name in self.affected.keys() & self._others.keys():
            writes.edit(self._others[name], alone=True)
            writes.version_checks.pop((HostRecord, name), None)
        used = {name for host in self._hosts.values() for name in self.after.shared_with(host)}
        for name in used - self._imported.keys():
            writes.check_version(HostRecord, name, self._pools[name].version)

    def warnings(self) -> list[str]:
        if not (self._before or self.after):
            return []
        hosts = collections.defaultdict(list)
        for name, host in sorted(self._hosts.items()):
            for text in self._notes(host):
                hosts[text].append(name)
        lines = [f"on {list_names(names)}, {text}" for text, names in hosts.items()]
        used = {name for host in self._hosts.values() for name in self.after.shared_with(host)}
        if idle := [name for name, h in self._imported.items() if h.is_pool and name not in used]:
            lines.insert(0, f"no host takes anything from these pools yet: {list_names(idle)}")
        if more := len(lines[_MOST_WARNINGS:]):
            lines[_MOST_WARNINGS:] = [f"{more:,} more warnings about pools are left out"]
        return lines

    def _notes(self, host: Host) -> Iterator[str]:
        old, new = self._old_sources(host), self._sources(host)
        if host.is_pool and host.name in self.affected and self._known[host.name].agent:
            yield "no guest can run any more, because it becomes a pool"
        own = {resource for _, each in host.providers() for resource in each.inventory}
        for resource in sorted(old.keys() | new.keys()):
            was, now = old.get(resource), new.get(resource)
            if was and was != now:
                where = f"the pool {now!r}" if now else "the host itself"
                yield (
                    f"{resource} is now counted on {where} and not on the pool {was!r}; "
                    "no data is copied"
                )
            elif now != was and resource in own:
                yield f"the pool {now!r} replaces the host's own {resource}, which is not counted"
        for pool in () if host.is_pool else self.after.in_aggregates(host.aggregates):
            for resource in shared_classes(pool):
                involved = {host.name, pool.name, new[resource]}
                if new[resource] != pool.name and not involved.isdisjoint(self._imported):
                    yield (
                        f"the pools {new[resource]!r} and {pool.name!r} both offer {resource}, "
                        "and only the first is used"
                    )

    def _sources(self, host: Host) -> dict[str, str]:
        return pool_by_class(self.after.shared_with(host))

    def _old_sources(self, host: Host) -> dict[str, str]:
        record = self._known.get(host.name) or self._others.get(host.name)
        return pool_by_class(pools.shared_with(self._before, record)) if record else {}

    def _refuse_busy_pools(self) -> None:
        new_pools = [name for name, host in self.affected.items() if host.is_pool]
        for claim in self._reader.live_claims(new_pools):
            if not claim.external:
                raise Refused(
                    f"{claim.host!r} is a host that holds instances, so it cannot become a pool: "
                    "give the pool another name, or evacuate the host first"
                )


def refuse_other_order(reader: Reader, pool: HostRecord, new_name: str) -> None:
    """A host uses the first by name of its pools, so a rename must not change which that is."""
    before, after = pools.stored(reader), pools.stored(reader)
    after.remove(pool.id)
    after.put(replace(pool.spec(), name=new_name))
    for host in pools.hosts_in(reader, set(pool.aggregates)) if pool.backend == AGENT else ():
        old, new = (pool_by_class(each.shared_in(host.aggregates)) for each in (before, after))
        for resource, name in old.items():
            if new[resource] != (new_name if name == pool.id else name):
                raise Refused(
                    f"{host.id!r} would then take {resource} from {new[resource]!r} and not from "
                    f"{name!r}, because it uses the first by name: choose another name, or see "
                    f"its aggregates with `{host_command('show', host.id)}`"
                )

"""Reads the pools that our own hosts share. Placement's API serves those of the external hosts."""

from collections.abc import Iterable, Iterator

from reserver.ledger.reader import Reader
from reserver.model.backends import AGENT
from reserver.model.storage.records import HostRecord
from reserver.scheduler.state.pools import NOTHING_SHARED, Pools, Shared


def records(reader: Reader) -> dict[str, HostRecord]:
    return {each.id: each for each in reader.pools() if each.backend == AGENT}


def of(pools: Iterable[HostRecord]) -> Pools:
    return Pools(each.spec() for each in pools if each.backend == AGENT)


def stored(reader: Reader) -> Pools:
    return of(reader.pools())


def shared_with(pools: Pools, host: HostRecord) -> Shared:
    own = host.backend == AGENT and not host.is_pool
    return pools.shared_in(host.aggregates) if own else NOTHING_SHARED


def hosts_in(reader: Reader, aggregates: set[str], backend: str = AGENT) -> Iterator[HostRecord]:
    """The hosts, but not the pools, that are in any of these aggregates."""
    for page in reader.scan(HostRecord) if aggregates else ():
        own = (each for each in page if each.backend == backend and not each.is_pool)
        yield from (each for each in own if not aggregates.isdisjoint(each.aggregates))


def sharers(reader: Reader, pool: HostRecord) -> tuple[str, ...]:
    """The names of the hosts that take something from the pool."""
    pools, hosts = stored(reader), hosts_in(reader, set(pool.aggregates), pool.backend)
    if pool.backend != AGENT:
        return tuple(each.id for each in hosts)
    return tuple(each.id for each in hosts if pool.id in shared_with(pools, each))

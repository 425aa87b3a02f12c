"""Keeps the scheduler's snapshot in step with the ledger."""

import collections
import heapq
from collections.abc import Iterable

from reserver.ledger.reader import Reader
from reserver.model.backends import AGENT, BACKENDS, EXTERNAL
from reserver.model.rules import host_status
from reserver.model.specs.host import Allocations, Host
from reserver.model.storage import charges
from reserver.model.storage.records import AgentRecord, HostRecord, Route
from reserver.scheduler.state.snapshot import Snapshot
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling.timelines import Timelines

_CHUNK = 2000
# A transaction is stamped before it commits. Most commit within this; the checksum finds the rest.
_LATE_MS = 500
_CHECK_EVERY_MS = 2000
# After a large import or gang, only a refresh that must be exact reads more than so many hosts.
_HOSTS_AT_A_TIME = 300
_UNKNOWN = 0


class HostCache:
    """Every write that affects a host raises its `rev`. So if the sum of the revs here equals the
    ledger's, no write has been missed, in whatever order they committed.
    """

    def __init__(
        self, timeouts: Timeouts | None, backend: str = AGENT, with_pools: bool = False
    ) -> None:
        """The snapshot has only the backend's hosts. Without `timeouts`, none is ever silent."""
        self._backend = backend
        self.snapshot = Snapshot()
        self.timelines = Timelines(self.snapshot)
        self.routes: dict[str, Route] = {}
        self.old_agents: set[str] = set()  # the hosts whose agents are of release 0.1.0
        self._down_ms = timeouts.down_ms if timeouts else None
        self._late_ms = timeouts.late_ms if timeouts else 0
        self._revs: dict[str, int] = {}
        self._rev_sum = 0
        self._invalid: set[str] = set()
        self._behind: set[str] = set()  # hosts that are known to have changed, and are not yet read
        self._outdated: set[str] = set()  # hosts that were put before a change to their pools
        self._edited = False  # whether a host or pool has come, gone or been edited in this refresh
        # Placement's candidates take a sharing provider from the snapshot's rows, like any other.
        self._has_pools = with_pools or BACKENDS[backend].takes_orders
        self._read_at: int | None = None
        self._checked_at = 0
        self._closed: dict[str, str] = {}  # the status of those that are fenced or disabled
        self._avoided: dict[str, int] = {}
        self._conflicts: dict[str, int] = {}  # hosts that two agents ask for, and until when
        self._served: dict[str | None, set[str]] = collections.defaultdict(set)
        self._agents: dict[str | None, tuple[bool, bool, float | None]] = {}  # silent, late, load
        self._suspected: dict[str | None, int] = {}  # cells, and since when

    @property
    def has_invalid_hosts(self) -> bool:
        return bool(self._invalid or self._outdated) or self._read_at is None

    def invalidate(self, hosts: Iterable[str]) -> None:
        """Read these again before the next selection, because the snapshot may be wrong there."""
        for host in hosts:
            self._invalid.add(host)
            self._set_rev(host, _UNKNOWN)

    def note_stored(self, hosts: Iterable[str]) -> None:
        """The snapshot's charges on these are now stored too, so they need not be read back."""
        for host in hosts:
            if self._revs.get(host):
                self._set_rev(host, self._revs[host] + 1)

    def suspect(self, cell: str, now: int) -> None:
        """Rank the cell's hosts last, until one of its agents reports."""
        if cell not in self._suspected:
            self._suspected[cell] = now
            self._update_cell(cell)

    def refresh(self, reader: Reader, exact: bool, now: int | None = None) -> bool:
        """Catch up, and say whether the snapshot is now known to be exact."""
        now, first = now or reader.now(), self._read_at is None
        self.timelines.catch_up(now)
        checked = exact or first or now - self._checked_at > _CHECK_EVERY_MS
        if checked and BACKENDS[self._backend].reports:
            self._follow_agents(reader.agents(), now)
        since = None if self._read_at is None else self._read_at - _LATE_MS
        revs, total = (
            reader.host_revs_and_sum(since) if checked else (reader.host_revs(since), None)
        )
        self._behind |= self._differing(revs)
        most = len(self._behind) if exact or first else _HOSTS_AT_A_TIME
        self._load(reader, self._invalid | self._next_part(reader, most), now)
        # A host's edit may have come with a pool's, and neither must be used without the other.
        if total is None and self._edited and self._has_pools:
            total = reader.host_rev_sum()
        if not self._behind and total not in (None, self._rev_sum):
            revs = reader.host_revs()
            self._behind = self._differing(revs)
            most = len(self._behind) if exact else _HOSTS_AT_A_TIME
            self._load(reader, self._next_part(reader, most) | (self._revs.keys() - revs), now)
        self._load(reader, self._outdated, now)
        self._edited = False
        for passing in (self._avoided, self._conflicts):
            for host in [host for host, until in passing.items() if until <= now]:
                del passing[host]
                self._update_status(host)
        self._invalid.clear()
        self._read_at = now
        if checked:
            self._checked_at = now
        return checked and not self._behind

    def _next_part(self, reader: Reader, most: int) -> set[str]:
        """Some of the hosts that have changed. A part has every pool, for the hosts' sake."""
        if len(self._behind) <= most:
            part, self._behind = self._behind, set()
            return part
        part = set(heapq.nsmallest(most, self._behind))
        self._behind -= part
        return part.union((each.id for each in reader.pools()), self.snapshot.pools.by_name)

    def _differing(self, revs: dict[str, int]) -> set[str]:
        known = self._revs
        return {host for host, rev in revs.items() if known.get(host) != rev}

    def _set_rev(self, host: str, rev: int) -> None:
        self._rev_sum += rev - self._revs.get(host, 0)
        self._revs[host] = rev

    def _load(self, reader: Reader, hosts: set[str], now: int) -> None:
        names = sorted(hosts)
        for start in range(0, len(names), _CHUNK):
            chunk = names[start : start + _CHUNK]
            records = reader.records(HostRecord, chunk)
            counters = reader.counters(charges.HOST + name for name in records)
            timed = records if BACKENDS[self._backend].takes_orders else ()
            intervals = reader.intervals(charges.HOST + name for name in timed)
            if any(each.agent not in self._agents for each in records.values() if each.agent):
                self._follow_agents(reader.agents(), now)
            pools = {name for name, each in records.items() if self._has_pools and each.is_pool}
            for name in sorted(chunk, key=lambda name: name not in pools) if pools else chunk:
                if name not in records or records[name].backend != self._backend:
                    self._remove(name)
                    if name in records:
                        self._set_rev(name, records[name].rev)  # for the sum
                        if records[name].backend == EXTERNAL:
                            self.snapshot.external.add(name)
                    continue
                record, used = records[name], charges.host_use(name, counters[charges.HOST + name])
                same = name in self.routes and self.routes[name].version == record.version
                self._edited |= not same
                if name in pools:
                    self._put_pool(record, used)
                else:
                    if same and name not in self._outdated:
                        self.snapshot.set_used(name, used)
                    else:
                        self._put_host(record.spec(), used)
                    self._note(record, now)
                self.timelines.put(name, intervals.get(charges.HOST + name, ()))

    def _put_host(self, host: Host, used: Allocations) -> None:
        self._outdated |= self.snapshot.names_in(self.snapshot.pools.forget(host.name))
        self._outdated.discard(host.name)
        # Only Placement's API needs the UUIDs, which take much of a host's memory.
        self.snapshot.put(host.without_uuids() if self._backend == AGENT else host, used)

    def _put_pool(self, record: HostRecord, used: Allocations) -> None:
        name, closed = record.id, record.disabled or record.fenced
        if name in self.snapshot:
            self._remove(name)  # it was a host
        aggregates = self.snapshot.pools.update(record.spec(), used.get(name, {}), closed)
        self._outdated |= self.snapshot.names_in(aggregates)
        self.routes[name] = record.route()
        self._set_rev(name, record.rev)

    def _note(self, record: HostRecord, now: int) -> None:
        name = record.id
        self._forget(name)
        self.snapshot.external.discard(name)
        self.routes[name] = record.route()
        self._served[record.agent].add(name)
        if self.routes[name].has_old_agent:
            self.old_agents.add(name)
        if record.fenced or record.disabled:
            self._closed[name] = host_status.status(record.fenced, record.disabled, False)
        if (until := host_status.avoided_until(record)) > now:
            self._avoided[name] = until
        if record.conflict_until > now:
            self._conflicts[name] = record.conflict_until
        self._set_rev(name, record.rev)
        self._update_status(name)

    def _forget(self, name: str) -> None:
        if route := self.routes.pop(name, None):
            self._served[route.agent].discard(name)
        self.old_agents.discard(name)
        self._closed.pop(name, None)
        self._avoided.pop(name, None)
        self._conflicts.pop(name, None)

    def _remove(self, name: str) -> None:
        self.snapshot.external.discard(name)
        self.timelines.forget(name)
        if name in self.snapshot:
            self.snapshot.remove(name)
        self._edited |= name in self.routes
        self._outdated |= self.snapshot.names_in(self.snapshot.pools.forget(name))
        self._outdated.discard(name)
        self._forget(name)
        self._rev_sum -= self._revs.pop(name, 0)

    def _follow_agents(self, agents: dict[str, AgentRecord], now: int) -> None:
        for name, agent in agents.items():
            late = self._down_ms is not None and now - agent.seen_at > self._late_ms
            state = (host_status.silent(AGENT, agent, now, self._down_ms), late, agent.load)
            if self._agents.get(name) != state:
                self._agents[name] = state
                for host in self._served[name]:
                    self._update_status(host)
            if self._suspected and agent.seen_at > min(self._suspected.values()):
                for cell in {self.routes[host].cell for host in self._served[name]}:
                    if cell in self._suspected and agent.seen_at > self._suspected[cell]:
                        del self._suspected[cell]
                        self._update_cell(cell)

    def _update_cell(self, cell: str | None) -> None:
        for host, route in self.routes.items():
            if route.cell == cell and host in self.snapshot:
                self._update_status(host)

    def _update_status(self, host: str) -> None:
        route, unregistered = self.routes[host], (self._down_ms is not None, False, None)
        silent, late, load = self._agents.get(route.agent, unregistered)
        status = self._closed.get(host) or host_status.status(
            False, False, silent, host in self._conflicts
        )
        avoided = late or host in self._avoided or route.cell in self._suspected
        self.snapshot.set_condition(host, status, avoided, load)

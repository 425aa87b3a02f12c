"""One batch of selections, in which capacity, quota and group policy are decided together."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from reserver.ledger.store import Ledger
from reserver.model.query import Placement, PlacementQuery, Rejection, Selection
from reserver.model.specs.host import Allocations, own_and_pooled
from reserver.model.specs.request import Request
from reserver.model.specs.term import FOREVER, Term
from reserver.model.storage import charges, timeline
from reserver.model.storage.records import Counters, HostRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import timestamp
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling import server_groups
from reserver.worker.scheduling.host_cache import HostCache
from reserver.worker.scheduling.server_groups import ServerGroup

# With more hosts to adjust than this, first see whether the query fits as they stand.
_FEW_HOSTS = 200


class SelectionBatch:
    """Each selection sees those made before it in the batch, although none is stored yet."""

    def __init__(
        self,
        scheduler: Scheduler,
        cache: HostCache,
        ledger: Ledger,
        timeouts: Timeouts,
        groups: dict[str, ServerGroup],
        quotas: Counters,
        quota_intervals: Mapping[str, timeline.Intervals],
    ) -> None:
        self.scheduler, self.read, self.timeouts = scheduler, ledger.read, timeouts
        self.old_agents, self.timelines = cache.old_agents, cache.timelines
        self.snapshot, self.now = cache.snapshot, cache.timelines.now
        self.bookings: dict[Any, Any] = {}  # see `slots`
        self.moved_into_slots: set[str] = set()
        self._routes, self._groups, self._quotas = cache.routes, groups, quotas
        self._quota_intervals = quota_intervals
        self._charged: list[tuple[str, Allocations, int]] = []

    def group(self, request: Request) -> ServerGroup | None:
        return self._groups[charges.group_id(request)] if request.group else None

    def read_groups(self, requests: Iterable[Request]) -> None:
        """Those that the batch does not know yet, with the ends of their instances."""
        if new := [r for r in requests if r.group and charges.group_id(r) not in self._groups]:
            self._groups |= self.read(
                lambda reader: server_groups.with_intervals(
                    reader, server_groups.read(reader, new), only_promised=False
                )
            )

    def term(self, query: PlacementQuery) -> Term:
        return query.term_at(self.now + self.timeouts.hold_ms(query.request.ttl))

    def members(self, query: PlacementQuery) -> dict[str, int]:
        """Those of its group, by domain."""
        group = self.group(query.request)
        if group and group.intervals:
            return group.members_during(self.term(query), self.now, query.others(group.intervals))
        return group.members if group else {}

    def shared_intervals(self, query: PlacementQuery) -> timeline.Intervals:
        """Those of its group, and of its project if that has a quota."""
        group = self.group(query.request)
        of_quota = self._quota_intervals.get(charges.PROJECT + query.request.project, ())
        return query.others([*of_quota, *(group.intervals if group else ())])

    def restrict(self, query: PlacementQuery) -> PlacementQuery | Rejection:
        """The query within the project's quota and with its group's members, if they allow any."""
        request, group = query.request, self.group(query.request)
        allowed, why = self.quota_room(query)
        if allowed < query.least:
            return Rejection("quota", why)
        members = self.members(query)
        if group and request.group and (closed := group.closed(request.group, members)):
            return Rejection("no-capacity", closed)
        if query.has_seed:
            query = self.without_old_agents(query, "pass on ssh_keys or user_data")
        return self._with_hosts(replace(query, count=min(query.count, allowed), members=members))

    def without_old_agents(self, query: PlacementQuery, what: str) -> PlacementQuery:
        why = f"has an agent of release 0.1.0, which cannot {what}"
        return replace(query, exclude={**dict.fromkeys(self.old_agents, why), **query.exclude})

    def select(self, query: PlacementQuery) -> Selection | Rejection:
        allowed = self.restrict(query)
        placed = allowed if isinstance(allowed, Rejection) else self.place(allowed)
        return placed if isinstance(placed, Rejection) else self.claim(query, placed)

    def place(self, query: PlacementQuery) -> list[Placement] | Rejection:
        if not (hosts := self._to_adjust(query)):
            return self._place(self.around_maintenance(query))
        if len(hosts) > _FEW_HOSTS and (placed := self._fit_as_they_stand(query)):
            return placed
        with self.during(query) as query:
            return self._place(query)

    @contextlib.contextmanager
    def during(self, query: PlacementQuery) -> Iterator[PlacementQuery]:
        """Make the snapshot show the room that the query has for its term."""
        term, hosts = self.term(query), self._to_adjust(query)
        with self.timelines.adjusted() as withhold:
            for host in hosts:
                others = query.others(self.timelines.of(host))
                withhold(host, timeline.added_use(others, term, self.now))
            yield self.around_maintenance(query)

    def around_maintenance(self, query: PlacementQuery) -> PlacementQuery:
        """Work that would outlast a window's start comes last there, and in the end is kept out."""
        if not self.timelines.maintained:
            return query
        term, closed, avoid = self.term(query), {}, []
        for host in sorted(self.timelines.maintained):
            for window in timeline.maintenance(self.timelines.of(host), term.from_time(self.now)):
                if query.is_booking or window.opens_at <= max(self.now, term.start):
                    closed[host] = f"has maintenance from {timestamp(window.term.start)}"
                avoid.append(host)
        return replace(query, exclude={**closed, **query.exclude}, avoid=avoid)

    def fit(self, query: PlacementQuery) -> list[Placement]:
        found = self.fit_or_shortfall(query)
        return [] if isinstance(found, int) else found

    def fit_or_shortfall(self, query: PlacementQuery) -> list[Placement] | int:
        if not (hosts := self._to_adjust(query)):
            return self._fit(self.around_maintenance(query))
        if len(hosts) > _FEW_HOSTS and (placed := self._fit_as_they_stand(query)):
            return placed
        with self.during(query) as query:
            return self._fit(query)

    def charge(self, host: str, allocations: Allocations, sign: int) -> None:
        self.scheduler.snapshot.charge(host, allocations, sign)
        self._charged.append((host, allocations, sign))

    def quota_room(self, query: PlacementQuery) -> tuple[int, str]:
        """How many instances the project's quota still allows, and a sentence on its limit."""
        project, allowed, why = query.request.project, charges.UNLIMITED, ""
        counters = self._quotas.get(charges.PROJECT + project, {})
        more: timeline.Amounts = {}
        if intervals := self._quota_intervals.get(charges.PROJECT + project):
            more = timeline.added_use(query.others(intervals), self.term(query).firm(), self.now)
        for name, amount in query.quota.items():
            counter = counters.get(name)
            if counter is None or counter.ceiling >= charges.UNLIMITED:
                continue
            used = counter.used + more.get(name, 0)
            included = "holds and bookings" if used > counter.used else "holds"
            left = max(0, counter.ceiling - used)
            if left // amount < allowed:
                allowed = left // amount
                why = (
                    f"Project {project!r} uses {used} of its quota of {counter.ceiling} "
                    f"{name}, {included} included: {amount * query.least} more are needed, and the "
                    f"quota has {left} left."
                )
        return allowed, why

    def exceeds_quota(self, query: PlacementQuery) -> bool:
        """Even if its project had nothing else."""
        counters = self._quotas.get(charges.PROJECT + query.request.project, {})
        limited = query.quota.keys() & counters.keys()
        return any(query.quota[name] * query.least > counters[name].ceiling for name in limited)

    def version_of(self, host: str) -> int:
        return self._routes[host].version

    def mark(self) -> int:
        return len(self._charged)

    def undo(self, mark: int = 0) -> None:
        """Take back from the snapshot all that was charged since the mark."""
        while len(self._charged) > mark:
            host, allocations, sign = self._charged.pop()
            self.scheduler.snapshot.charge(host, allocations, -sign)

    def claim(self, query: PlacementQuery, placed: list[Placement]) -> Selection:
        """Count the placements against quota and group, and gather the guards for their write."""
        request, guards = query.request, WriteSet()
        counters = self._quotas.get(charges.PROJECT + request.project, {})
        for name in query.quota.keys() & counters.keys():
            counters[name].used += query.quota[name] * len(placed)
        routes = {each.host: self._routes[each.host] for each in placed}
        for host, route in routes.items():
            guards.check_version(HostRecord, host, route.version)
        pools = self._pools_of(placed)
        for pool in pools:
            guards.check_version(HostRecord, pool, self._routes[pool].version)
        group = self.group(request)
        if group is None or request.group is None:
            return Selection(placed, [None] * len(placed), routes, guards, pools)
        snapshot, kind = self.scheduler.snapshot, request.group.domain
        domains = [snapshot.host(each.host).domain(kind) for each in placed]
        # A move takes a group slot only where it enters another domain.
        entered = [
            d for d, m in itertools.zip_longest(domains, query.moving) if not m or m.domain != d
        ]
        group.join(request, entered, guards)
        if request.group.spreads_by_host_too:
            pairs = itertools.zip_longest(placed, query.moving)
            group.join_hosts(each.host for each, m in pairs if not m or m.host != each.host)
        return Selection(placed, list(domains), routes, guards, pools)

    def _with_hosts(self, query: PlacementQuery) -> PlacementQuery:
        """With its group's members by host. A move's query does not pass through `restrict`."""
        group = self.group(query.request)
        return replace(query, members_by_host=group.by_host) if group and group.by_host else query

    def _to_adjust(self, query: PlacementQuery) -> Collection[str]:
        """The hosts on which the query may have more room than the snapshot shows."""
        timelines = self.timelines
        if not timelines.by_host or timelines.is_adjusted:
            return ()
        term = self.term(query)
        if term.start:
            return timelines.by_host
        is_permanent = term.end == FOREVER and term.keeps_disk and not term.preemptible
        return timelines.earmarked if is_permanent else timelines.promised

    def _fit_as_they_stand(self, query: PlacementQuery) -> list[Placement]:
        found = self._fit(replace(self.around_maintenance(query), least=query.count))
        return [] if isinstance(found, int) else found

    def _fit(self, query: PlacementQuery) -> list[Placement] | int:
        if isinstance(found := self.scheduler.fit_or_shortfall(self._with_hosts(query)), list):
            self._charged += ((each.host, each.allocations, 1) for each in found)
        return found

    def _place(self, query: PlacementQuery) -> list[Placement] | Rejection:
        placed = self.scheduler.place(self._with_hosts(query))
        if not isinstance(placed, list):
            reason = placed.reason[:8000]  # MariaDB's TEXT holds 64 KiB
            return Rejection(placed.cause, reason + self.note_on_withheld(query))
        self._charged += ((each.host, each.allocations, 1) for each in placed)
        return placed

    def note_on_withheld(self, query: PlacementQuery) -> str:
        if (host := self.timelines.keeping_back(query.request.size())) is None:
            return ""
        note = f" Room that is booked or earmarked, as on {host}, does not count as free"
        if self.term(query).start or query.moving or query.request.preemptible:
            return f"{note}."
        return f"{note}; work that is pre-emptible, or ends before it is needed, may use it."

    def _pools_of(self, placed: list[Placement]) -> tuple[str, ...]:
        if not self.scheduler.snapshot.pools:
            return ()
        return tuple(
            {p: 1 for each in placed for p in own_and_pooled(each.host, each.allocations)[1]}
        )

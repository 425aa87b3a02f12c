"""One batch of selections, in which capacity, quota and group policy are decided together."""

import itertools
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from reserver.model.query import Placement, PlacementQuery, Rejection, Selection
from reserver.model.specs.host import Allocations, own_and_pooled
from reserver.model.specs.request import Request
from reserver.model.storage import charges
from reserver.model.storage.records import Counters, HostRecord, Route
from reserver.model.storage.write_set import WriteSet
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.scheduling.server_groups import ServerGroup


class SelectionBatch:
    """Each selection sees those made before it in the batch, although none is stored yet."""

    def __init__(
        self,
        scheduler: Scheduler,
        routes: Mapping[str, Route],
        groups: dict[str, ServerGroup],
        quotas: Counters,
        old_agents: Collection[str] = (),
    ) -> None:
        self.scheduler, self.old_agents = scheduler, old_agents
        self._routes, self._groups, self._quotas = routes, groups, quotas
        self._charged: list[tuple[str, Allocations, int]] = []

    def group(self, request: Request) -> ServerGroup | None:
        return self._groups[charges.group_id(request)] if request.group else None

    def restrict(self, query: PlacementQuery) -> PlacementQuery | Rejection:
        """The query within the project's quota and with its group's members, if they allow any."""
        request, group = query.request, self.group(query.request)
        allowed, why = self.quota_room(query)
        if allowed < query.least:
            return Rejection("quota", why)
        if group and request.group and (closed := group.closed(request.group)):
            return Rejection("no-capacity", closed)
        members = group.members if group else {}
        if query.has_seed:
            query = self.without_old_agents(query, "pass on ssh_keys or user_data")
        return replace(query, count=min(query.count, allowed), members=members)

    def without_old_agents(self, query: PlacementQuery, what: str) -> PlacementQuery:
        why = f"has an agent of release 0.1.0, which cannot {what}"
        return replace(query, exclude={**dict.fromkeys(self.old_agents, why), **query.exclude})

    def select(self, query: PlacementQuery) -> Selection | Rejection:
        allowed = self.restrict(query)
        placed = allowed if isinstance(allowed, Rejection) else self.place(allowed)
        return placed if isinstance(placed, Rejection) else self.claim(query, placed)

    def place(self, query: PlacementQuery) -> list[Placement] | Rejection:
        placed = self.scheduler.place(query)
        if not isinstance(placed, list):
            return Rejection(placed.cause, placed.reason[:8000])  # MariaDB's TEXT holds 64 KiB
        self._charged += ((each.host, each.allocations, 1) for each in placed)
        return placed

    def fit(self, query: PlacementQuery) -> list[Placement]:
        found = self.fit_or_shortfall(query)
        return [] if isinstance(found, int) else found

    def fit_or_shortfall(self, query: PlacementQuery) -> list[Placement] | int:
        if isinstance(found := self.scheduler.fit_or_shortfall(query), list):
            self._charged += ((each.host, each.allocations, 1) for each in found)
        return found

    def charge(self, host: str, allocations: Allocations, sign: int) -> None:
        self.scheduler.snapshot.charge(host, allocations, sign)
        self._charged.append((host, allocations, sign))

    def quota_room(self, query: PlacementQuery) -> tuple[int, str]:
        """How many instances the project's quota still allows, and a sentence on its limit."""
        project, allowed, why = query.request.project, charges.UNLIMITED, ""
        counters = self._quotas.get(charges.PROJECT + project, {})
        for name, amount in query.quota.items():
            counter = counters.get(name)
            if counter is None or counter.ceiling >= charges.UNLIMITED:
                continue
            left = max(0, counter.ceiling - counter.used)
            if left // amount < allowed:
                allowed = left // amount
                why = (
                    f"Project {project!r} uses {counter.used} of its quota of {counter.ceiling} "
                    f"{name}, holds included: {amount * query.least} more are needed, and the "
                    f"quota has {left} left."
                )
        return allowed, why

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
        return Selection(placed, list(domains), routes, guards, pools)

    def _pools_of(self, placed: list[Placement]) -> tuple[str, ...]:
        if not self.scheduler.snapshot.pools:
            return ()
        return tuple(
            {p: 1 for each in placed for p in own_and_pooled(each.host, each.allocations)[1]}
        )

"""One round of choices: capacity, quota and group policy are decided together."""

import itertools
from collections.abc import Mapping

import msgspec

from reserver.model.query import Placement, PlacementQuery
from reserver.model.specs.host import Allocations
from reserver.model.specs.request import Request, Resources
from reserver.model.storage import charges
from reserver.model.storage.records import Counters, HostRecord, Route
from reserver.model.storage.write_set import WriteSet
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.scheduling.server_groups import ServerGroup


class Mover(msgspec.Struct, frozen=True):
    """An instance that is to move, and where it is now."""

    instance: str
    spec: Request
    host: str
    allocations: Allocations
    domain: str | None
    planned: str | None = None  # the host to try first


class Wish(msgspec.Struct):
    request: Request
    count: int
    least: int
    exclude: Mapping[str, str] = {}
    quota: Resources = {}  # what each instance adds to its project's use
    exact: bool = False  # choose from a snapshot that is known to be up to date
    again: bool = False  # its last choice lost a race
    # For a move: who moves together, and the cell, zone, aggregate or host to move into.
    movers: list[Mover] = []
    within: Request | None = None
    resize: bool = False


class Selection(msgspec.Struct):
    """Already charged to the snapshot. Write it with `guards` at once, and tell the placer."""

    placements: list[Placement]
    domains: list[str | None]
    routes: dict[str, Route]
    guards: WriteSet


class No(msgspec.Struct, frozen=True):
    cause: str
    reason: str


def first_wish(request: Request, exact: bool = False) -> Wish:
    return Wish(request, request.count, request.least, {}, charges.quota_share(request), exact)


class SelectionBatch:
    """Each choice sees those made before it in the round, although none is stored yet."""

    def __init__(
        self,
        scheduler: Scheduler,
        routes: Mapping[str, Route],
        groups: dict[str, ServerGroup],
        quotas: Counters,
    ) -> None:
        self.scheduler = scheduler
        self._routes, self._groups, self._quotas = routes, groups, quotas
        self._charged: list[tuple[str, Allocations, int]] = []

    def group(self, request: Request) -> ServerGroup | None:
        return self._groups[charges.group_id(request)] if request.group else None

    def ask(self, wish: Wish) -> PlacementQuery | No:
        """The question for the scheduler, unless the quota or the group already says no."""
        request, group = wish.request, self.group(wish.request)
        allowed, why = self.quota_room(wish)
        if allowed < wish.least:
            return No("quota", why)
        if group and request.group and (closed := group.closed(request.group)):
            return No("no-capacity", closed)
        members = group.members if group else {}
        return PlacementQuery(request, min(wish.count, allowed), wish.least, members, wish.exclude)

    def choose(self, wish: Wish) -> Selection | No:
        ask = self.ask(wish)
        if isinstance(ask, No):
            return ask
        placed = self.place(ask)
        return placed if isinstance(placed, No) else self.take(wish, placed)

    def place(self, ask: PlacementQuery) -> list[Placement] | No:
        placed = self.scheduler.place(ask)
        if not isinstance(placed, list):
            return No(placed.cause, placed.reason[:8000])  # MariaDB's TEXT holds 64 KiB
        self._charged += ((each.host, each.allocations, 1) for each in placed)
        return placed

    def fit(self, ask: PlacementQuery) -> list[Placement]:
        placed = self.scheduler.fit(ask) or []
        self._charged += ((each.host, each.allocations, 1) for each in placed)
        return placed

    def charge(self, host: str, allocations: Allocations, sign: int) -> None:
        self.scheduler.snapshot.charge(host, allocations, sign)
        self._charged.append((host, allocations, sign))

    def quota_room(self, wish: Wish) -> tuple[int, str]:
        """How many instances the project's quota still allows, and the words for its limit."""
        project, allowed, why = wish.request.project, charges.UNLIMITED, ""
        counters = self._quotas.get(charges.PROJECT + project, {})
        for name, amount in wish.quota.items():
            counter = counters.get(name)
            if counter is None or counter.ceiling >= charges.UNLIMITED:
                continue
            left = max(0, counter.ceiling - counter.used)
            if left // amount < allowed:
                allowed = left // amount
                why = (
                    f"Project {project!r} uses {counter.used} of its quota of {counter.ceiling} "
                    f"{name}, holds included: {amount * wish.least} more are needed, and the "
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

    def take(self, wish: Wish, placed: list[Placement]) -> Selection:
        """Count the placements against quota and group, and gather the guards for their write."""
        request, guards = wish.request, WriteSet()
        counters = self._quotas.get(charges.PROJECT + request.project, {})
        for name in wish.quota.keys() & counters.keys():
            counters[name].used += wish.quota[name] * len(placed)
        routes = {each.host: self._routes[each.host] for each in placed}
        for host, route in routes.items():
            guards.check_version(HostRecord, host).version = route.version
        group = self.group(request)
        if group is None or request.group is None:
            return Selection(placed, [None] * len(placed), routes, guards)
        snapshot, kind = self.scheduler.snapshot, request.group.domain
        domains = [snapshot.host(each.host).domain(kind) for each in placed]
        # A move takes a group slot only where it enters another domain.
        entered = [
            d for d, m in itertools.zip_longest(domains, wish.movers) if not m or m.domain != d
        ]
        group.join(request, entered, guards)
        return Selection(placed, list(domains), routes, guards)

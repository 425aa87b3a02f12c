"""What a query requires besides its shape: where it may go, and its group's policy."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from reserver.model.query import PlacementQuery
from reserver.model.specs.request import Domain, Resources
from reserver.scheduler.state.snapshot import STATUSES, Column, Snapshot

_NAMED_DOMAINS: tuple[Domain, ...] = ("host", "cell", "zone")


class Constraint(NamedTuple):
    reason: str  # the words that follow "3 hosts" in a rejection when it removes three
    passes: Column
    names_host: bool = False  # so a rejection never suggests a host that this removes


def present(snapshot: Snapshot) -> Column:
    """The rows that hold a host."""
    return snapshot.status[: len(snapshot.hosts)] != STATUSES.index("vacant")


def scope(snapshot: Snapshot, query: PlacementQuery) -> list[Constraint]:
    """The host, cell, zone, aggregate and pools that the query names."""
    found = []
    for request in filter(None, (query.request, query.within)):
        for kind in _NAMED_DOMAINS:
            if (name := getattr(request, kind)) is not None:
                reason = f"not named {name!r}" if kind == "host" else f"outside {kind} {name!r}"
                found.append(Constraint(reason, snapshot.in_domain(kind, name), kind == "host"))
        if (name := request.aggregate) is not None:
            found.append(Constraint(f"outside aggregate {name!r}", snapshot.in_aggregate(name)))
    if query.among is not None:
        among = snapshot.by_domain("host", dict.fromkeys(query.among, 1)) > 0
        found.append(Constraint("outside the room that is kept for it", among, True))
    for resource, pool in query.pools.items():
        reason = f"not sharing the pool {pool!r}, which has the instance's {resource}"
        found.append(Constraint(reason, _sharing(snapshot, pool, [resource])))
    return found


def exclusions(snapshot: Snapshot, query: PlacementQuery) -> list[Constraint]:
    """One constraint for each distinct reason that hosts, or their pools, are excluded for."""
    by_reason: dict[str, dict[str, int]] = {}
    pools = dict.fromkeys(sorted(snapshot.pools.closed - {*query.pools.values()}), "is disabled")
    for name, why in query.exclude.items():
        if name in snapshot.pools.by_name:
            pools[name] = why
        else:
            by_reason.setdefault(why, {})[name] = 1
    return [
        Constraint(
            f"sharing the pool {name!r}, which {why}",
            ~_sharing(snapshot, name, query.request.size()),
        )
        for name, why in pools.items()
    ] + [
        Constraint(
            f"excluded ({'each' if len(names) > 1 else min(names)} {why})",
            snapshot.by_domain("host", names) == 0,
        )
        for why, names in by_reason.items()
    ]


def pool_room(snapshot: Snapshot, size: Resources) -> list[Constraint]:
    """One constraint for each class of which some pool has too little left for one instance."""
    found, pools = [], snapshot.pools
    for resource, amount in size.items():
        if resource not in pools.slots:
            continue
        enough = pools.times(amount) > 0
        if short := [name for name, slot in pools.slots[resource].items() if not enough[slot]]:
            kind = "disabled pool" if pools.closed.issuperset(short) else "pool"
            where = f"the {kind} {short[0]!r}" if len(short) == 1 else f"a {kind}"
            reason = f"with no room for {resource}={amount} in {where}"
            found.append(Constraint(reason, enough[snapshot.pool_slots(resource)]))
    return found


def _sharing(snapshot: Snapshot, pool: str, classes: Iterable[str]) -> Column:
    """The rows whose hosts take any of these classes from the pool."""
    found = np.zeros(len(snapshot.hosts), np.bool_)
    for resource in classes:
        if slot := snapshot.pools.slots.get(resource, {}).get(pool):
            found |= snapshot.pool_slots(resource) == slot
    return found


class Members:
    """Where a group's members are, with those placed so far for this query."""

    def __init__(self, snapshot: Snapshot, query: PlacementQuery) -> None:
        assert query.request.group is not None
        self.group = query.request.group
        self._snapshot = snapshot
        self._before = {name: count for name, count in query.members.items() if count > 0}
        self._counts = snapshot.by_domain(self.group.domain, self._before)
        self._placed: Counter[str] = Counter()
        self._on_host: Column | None = None
        if self.group.spreads_by_host_too:
            self._on_host = snapshot.by_domain("host", query.members_by_host)

    def add(self, host: str, count: int) -> None:
        """Count members placed on a host, or with a negative count, taken back."""
        kind = self.group.domain
        domain = self._snapshot.host(host).domain(kind)
        self._placed[domain] += count
        if not self._placed[domain]:
            del self._placed[domain]
        if self._on_host is not None:
            self._on_host[self._snapshot.rows[host]] += count
        if kind == "host":
            self._counts[self._snapshot.rows[host]] += count
        else:
            self._counts[self._snapshot.in_domain(kind, domain)] += count

    def is_full(self, row: int) -> bool:
        return self.group.ceiling is not None and self._counts.item(row) >= self.group.ceiling

    def constraints(self) -> list[Constraint]:
        group = self.group
        reason = f"ruled out by the {group.policy} group {group.name!r}"
        if group.ceiling is not None:
            reason += f" (at most {group.ceiling} to a {group.domain})"
            return [Constraint(reason, self._counts < group.ceiling)]
        if group.policy != "affinity" or not (self._placed or self._before):
            return []
        reason += f" (all in one {group.domain})"
        if self._placed:
            # A group that is being moved spans two domains, but one query goes to only one.
            (domain,) = self._placed
            return [Constraint(reason, self._snapshot.in_domain(group.domain, domain))]
        return [Constraint(reason, self._counts > 0)]

    def preference(self) -> Column | None:
        """A whole number from 0 up for each row, where higher is better, or None for no choice."""
        if self.group.policy == "soft-affinity":
            return self._counts
        crowding = self._on_host
        if self.group.policy == "soft-anti-affinity":
            if crowding is None:
                crowding = self._counts
            else:  # One more member in the domain outweighs any number on the host.
                crowding = self._counts.astype(np.int64) * (crowding.max() + 1) + crowding
        return None if crowding is None else np.subtract(crowding.max(), crowding)

"""Counts the instances of a request that would fit, booted one after another."""

import copy
from collections.abc import Hashable, Iterator
from typing import Literal

import numpy as np

from reserver.model.messages.results import Capacity
from reserver.model.query import Placement, PlacementQuery
from reserver.model.text import list_names
from reserver.scheduler.capacity_bounds import MAX_COUNT, CapacityBounds
from reserver.scheduler.diagnosis.rejection import no_hosts
from reserver.scheduler.ranking.scores import OUT
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.search.attempt import Attempt
from reserver.scheduler.search.constraints import present
from reserver.scheduler.state.snapshot import Column, Snapshot

# Where arithmetic cannot settle a host's count, boots are simulated, at most this many in all.
SIMULATED_BOOTS = 5000
# Plug-in filters run again after each boot, on about this many hosts and in this many calls.
_FILTERED_HOSTS = 5_000_000
_FILTER_CALLS = 2000


def capacity(
    scheduler: Scheduler, query: PlacementQuery, by: Literal["cell", "zone", "rack"] | None = None
) -> Capacity:
    """Ignores the query's count, and leaves the snapshot as it was."""
    snapshot = scheduler.snapshot
    if not snapshot:
        return Capacity(0, True, by, reason=no_hosts(snapshot).reason)
    attempt = scheduler.begin(query)
    scores = attempt.scores().values.copy()
    rows = np.flatnonzero(scores > OUT)
    room, exact = _room(attempt, rows)
    # Sort the best host first, because a new affinity group starts in its domain.
    rows = rows[(room[rows] > 0) | ~exact[rows]]
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    if attempt.ranking.shape.spans and _first_boot_decides(query):
        rows = _whole_first(scheduler.begin(query, may_span=False), rows, room, exact)

    limits, one_bin = _pool_limits(attempt, rows), np.zeros_like(rows)
    allowed = _under_group(attempt, rows, room[rows], one_bin)
    taken = _under_pools(limits, allowed, one_bin)
    pools_bind = bool(taken.sum() < allowed.sum())
    domains = {}
    if by is not None:
        numbers = snapshot.domains(by)
        counts, bins = np.zeros(numbers.max() + 1, np.int64), numbers[rows]
        in_bins = _under_pools(limits, _under_group(attempt, rows, room[rows], bins), bins)
        np.add.at(counts, bins, in_bins)
        names = _domain_numbers(attempt, by)
        domains = {name: counts.item(names[name]) for name in sorted(names)}
    reasons = (
        _group_limit(attempt, rows, allowed.sum() < room.sum()),
        _pool_limit(attempt, limits, taken, pools_bind),
    )
    is_exact = bool(exact.all()) and not (pools_bind and _order_matters(attempt, limits))
    return Capacity(
        int(taken.sum()), is_exact, by, domains, " ".join(filter(None, reasons)) or None
    )


def _whole_first(whole: Attempt, rows: Column, room: Column, exact: Column) -> Column:
    """Put first the hosts where a boot need not span. Promise nothing where that is unknown."""
    scores = whole.scores().values.copy()
    surely, settled = _room(whole, np.flatnonzero(scores > OUT))
    unknown = (surely == 0) & ~settled
    room[unknown], exact[unknown] = 0, False
    scores[(surely == 0) & settled] = OUT
    return rows[np.lexsort((np.where(scores[rows] > OUT, rows, 0), -scores[rows]))]


def _room(attempt: Attempt, rows: Column) -> tuple[Column, Column]:
    """For every row, return how many instances surely fit, and whether that number is exact."""
    snapshot = attempt.snapshot
    least, most = np.zeros((2, len(snapshot.hosts)), np.int64)
    filtered = bool(attempt.ranking.strategy.filters)
    for alike in _by_topology(snapshot, rows):
        topology = snapshot.topology_of(alike.item(0))
        bounds = CapacityBounds(attempt.ranking.shape.on(topology), topology)
        slots = np.arange(len(topology.units))[:, None] + snapshot.start[alike]
        free = np.maximum(snapshot.capacity[slots] - snapshot.used[slots], 0)
        least[alike], most[alike] = bounds.of(free)
        roomiest = alike.item(most[alike].argmax())
        if bounds.forced and not attempt.solve(roomiest, 1):
            least[alike] = 0
            most[alike] *= roomiest in attempt.undecided
        elif filtered and bounds.forced:
            rounds = min(_FILTERED_HOSTS // len(rows), _FILTER_CALLS * len(alike) // len(rows))
            least[alike], most[alike] = _under_filters(attempt, bounds, alike, most[alike], rounds)
        elif filtered:
            least[alike] = np.minimum(least[alike], 1)
    group = attempt.query.request.group
    # There is no need to count beyond what the group allows.
    enough = (group and group.ceiling) or MAX_COUNT
    if group and group.ceiling:
        most = np.where(least >= enough, least, most)
    _simulate_boots(attempt, least, most, enough)
    return least, least == most


def _by_topology(snapshot: Snapshot, rows: Column) -> Iterator[Column]:
    if len(rows):
        rows = rows[np.argsort(snapshot.topology[rows], kind="stable")]
        yield from np.split(rows, np.flatnonzero(np.diff(snapshot.topology[rows])) + 1)


def _under_filters(
    attempt: Attempt, bounds: CapacityBounds, rows: Column, most: Column, rounds: int
) -> tuple[Column, Column]:
    """A plug-in may reject a host as it fills, so fill copies of all the hosts in lockstep."""
    scratch = copy.copy(attempt.snapshot)
    scratch.used = scratch.used.copy()
    least, most = np.minimum(most, 1), most.copy()
    filling = np.flatnonzero(least < most)
    for _ in range(rounds):
        for slot, amount in bounds.fixed.items():
            scratch.used[scratch.start[rows[filling]] + slot] += amount
        passes = _passes_plugins(attempt, scratch, rows[filling])
        most[filling[~passes]] = least[filling[~passes]]
        least[filling[passes]] += 1
        if not len(filling := filling[least[filling] < most[filling]]):
            break
    return least, most


def _passes_plugins(attempt: Attempt, snapshot: Snapshot, rows: Column) -> Column:
    passes = np.ones(len(rows), np.bool_)
    for plugin in attempt.ranking.strategy.filters:
        if passes.any():
            passes[passes] = plugin.passes(snapshot, attempt.ranking.shape, rows[passes])
    return passes


def _simulate_boots(attempt: Attempt, least: Column, most: Column, enough: int) -> None:
    """Narrow the bounds by placing instances one by one, once for each distinct host state."""
    snapshot, left = attempt.snapshot, SIMULATED_BOOTS
    known: dict[Hashable, tuple[int, bool]] = {}
    for row in np.flatnonzero(least < most).tolist():
        state: Hashable = row  # a plug-in can tell any two hosts apart
        if not attempt.ranking.strategy.filters:
            state = (snapshot.topology.item(row), *snapshot.capacities(row), *snapshot.free(row))
        if state not in known:
            # A search that reached its work limit was costly, and the next would be too.
            if left <= 0 or attempt.undecided:
                continue
            wanted = min(most.item(row), enough)
            count = _fill(attempt, row, min(wanted, left))
            stopped = count == left or row in attempt.undecided
            known[state] = count, count == wanted < MAX_COUNT or not stopped
            left -= count + 1
        count, final = known[state]
        least[row] = max(least.item(row), count)
        if final:
            most[row] = least[row]


def _fill(attempt: Attempt, row: int, wanted: int) -> int:
    snapshot = attempt.snapshot
    placed: list[Placement] = []
    try:
        while len(placed) < wanted and (found := attempt.solve(row, 1)):
            if not _passes_plugins(attempt, snapshot, np.array([row])).item():
                break
            placed += found
            snapshot.charge(found[0].host, found[0].allocations)
    finally:
        for each in placed:
            snapshot.charge(each.host, each.allocations, -1)
    return len(placed)


def _under_group(attempt: Attempt, rows: Column, room: Column, bins: Column) -> Column:
    """What each row takes under the group's policy, if all go to its bin. The best come first."""
    group = attempt.query.request.group
    if not group or not len(rows):
        return room
    domains = attempt.snapshot.domains(group.domain)[rows]
    if group.ceiling:
        members = attempt.snapshot.by_domain(group.domain, attempt.query.members)[rows]
        return _capped(room, bins * (domains.max() + 1) + domains, group.ceiling - members)
    if not _first_boot_decides(attempt.query):
        return room
    _, first, places = np.unique(bins, return_index=True, return_inverse=True)
    # If the best host may not fit at all, the domain is unknown and nothing can be promised.
    return room * ((domains == domains[first][places]) & (room[first] > 0)[places])


def _pool_limits(attempt: Attempt, rows: Column) -> list[tuple[Column, Column]]:
    """For each class that pools have: each row's slot there, and the instances that it allows."""
    snapshot, found = attempt.snapshot, []
    for resource, amount in attempt.ranking.shape.size.items():
        if (
            resource in snapshot.pools.slots
            and (slots := snapshot.pool_slots(resource)[rows]).any()
        ):
            found.append((slots, snapshot.pools.times(amount)[slots]))
    return found


def _under_pools(limits: list[tuple[Column, Column]], room: Column, bins: Column) -> Column:
    for slots, allowed in limits:
        room = _capped(room, bins * (slots.max() + 1) + slots, allowed)
    return room


def _capped(room: Column, keys: Column, limits: Column) -> Column:
    """Rows with the same key share one limit, and take from it in their order."""
    order = np.argsort(keys, kind="stable")
    before = np.cumsum(room[order]) - room[order]
    before -= before[np.searchsorted(keys[order], keys[order])]
    capped = np.empty_like(room)
    capped[order] = np.clip(limits[order] - before, 0, room[order])
    return capped


def _order_matters(attempt: Attempt, limits: list[tuple[Column, Column]]) -> bool:
    """Whether a boot in one pool could use up what only another pool's hosts were left with."""
    group = attempt.query.request.group
    by_domain = bool(group and group.ceiling and group.domain != "host")
    several = any(slots.min() < slots.max() for slots, _ in limits)
    return several and len(limits) + by_domain > 1


def _pool_limit(
    attempt: Attempt, limits: list[tuple[Column, Column]], taken: Column, binds: bool
) -> str | None:
    """Name the pools that would be full while their hosts still had room."""
    pools, full = attempt.snapshot.pools, set()
    for slots, allowed in limits if binds else ():
        sums = np.zeros(len(pools.names), np.int64)
        np.add.at(sums, slots, taken)
        full.update(slots[sums[slots] >= allowed].tolist())
    able = _in_scope(attempt)
    for resource in pools.slots.keys() & (size := attempt.ranking.shape.size):
        slots = attempt.snapshot.pool_slots(resource)[able]
        full.update(slots[pools.times(size[resource])[slots] == 0].tolist())
    if not (names := sorted({repr(pools.names[slot]) for slot in full})):
        return None
    lead = f"The pools {list_names(names)} allow" if names[1:] else f"The pool {names[0]} allows"
    return f"{lead} no more."


def _in_scope(attempt: Attempt) -> Column:
    """The rows that have room, and are where the request wants them."""
    able = attempt.ranking.scores.values > OUT
    for each in attempt.scope:
        able &= each.passes
    return able


def _first_boot_decides(query: PlacementQuery) -> bool:
    """Whether the first boot would choose the domain for all that follow."""
    group = query.request.group
    return bool(group and group.policy == "affinity" and not any(query.members.values()))


def _domain_numbers(attempt: Attempt, by: Literal["cell", "zone", "rack"]) -> dict[str, int]:
    """The number of each domain that has a host within the request's scope."""
    snapshot = attempt.snapshot
    inside = np.logical_and.reduce([present(snapshot), *(each.passes for each in attempt.scope)])
    rows = np.flatnonzero(inside)
    numbers, first = np.unique(snapshot.domains(by)[rows], return_index=True)
    names = (snapshot.hosts[row].domain(by) for row in rows[first].tolist())
    return dict(zip(names, numbers.tolist(), strict=True))


def _group_limit(attempt: Attempt, rows: Column, binds: bool) -> str | None:
    group = attempt.query.request.group
    if not group or not attempt.members:
        return None
    able = _in_scope(attempt)
    if not binds and not any((able & ~each.passes).any() for each in attempt.members.constraints()):
        return None
    lead = f"The {group.policy} group {group.name!r}"
    if group.ceiling:
        return f"{lead} allows at most {group.ceiling} to a {group.domain}."
    if not _first_boot_decides(attempt.query):
        return f"{lead} must stay in the {group.domain} that it is in."
    chosen = attempt.snapshot.hosts[rows.item(0)].domain(group.domain)
    return (
        f"{lead} would stay in the {group.domain} of its first boot, {chosen!r}. "
        "A request for several instances at once may find one with more room."
    )

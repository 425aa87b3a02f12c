"""Counts the instances of a request that would fit, booted one after another."""

import copy
from collections.abc import Hashable, Iterator
from typing import Literal

import numpy as np
from msgspec.structs import replace

from reserver.model.messages.results import Capacity
from reserver.model.query import Placement, PlacementQuery
from reserver.scheduler.candidates import Candidates
from reserver.scheduler.capacity_bounds import MOST, Bounds
from reserver.scheduler.diagnosis.rejection import EMPTY_FLEET
from reserver.scheduler.ranking.scores import OUT
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.search.attempt import Attempt
from reserver.scheduler.search.constraints import present
from reserver.scheduler.state.snapshot import Column, Snapshot

# Where arithmetic leaves a host's count open, the boots are rehearsed: at most this many in all.
REHEARSALS = 5000
# A plug-in filter is asked again after each boot: about this many hosts, and this many times.
_FILTERED_HOSTS = 5_000_000
_FILTER_CALLS = 2000


def capacity(
    scheduler: Scheduler, query: PlacementQuery, by: Literal["cell", "zone", "rack"] | None = None
) -> Capacity:
    """Ignores the ask's count, and leaves the snapshot as it was."""
    snapshot = scheduler.snapshot
    if not snapshot:
        return Capacity(0, True, by, reason=EMPTY_FLEET.reason)
    attempt = scheduler.attempt(replace(query, count=0))
    scores = attempt.scores().values.copy()
    rows = np.flatnonzero(scores > OUT)
    room, exact = _room(attempt, rows)
    # Best first: a new affinity group settles where the best host that fits is.
    rows = rows[(room[rows] > 0) | ~exact[rows]]
    rows = rows[np.argsort(-scores[rows], kind="stable")]

    count = _totals(attempt, rows, room[rows], np.zeros_like(rows), 1).item()
    domains = {}
    if by is not None:
        numbers = snapshot.domains(by)
        counts = _totals(attempt, rows, room[rows], numbers[rows], numbers.max() + 1)
        names = _names(attempt, by)
        domains = {name: counts.item(names[name]) for name in sorted(names)}
    reason = _group_limit(attempt, rows, count < room.sum())
    return Capacity(count, bool(exact.all()), by, domains, reason)


def _room(attempt: Attempt, rows: Column) -> tuple[Column, Column]:
    """For every row, a number of instances that it will take, and whether it takes no more."""
    snapshot = attempt.snapshot
    least, most = np.zeros((2, len(snapshot.hosts)), np.int64)
    filtered = bool(attempt.ranking.strategy.filters)
    for like in _by_layout(snapshot, rows):
        layout = snapshot.layout_of(like.item(0))
        bounds = Bounds(attempt.ranking.shape, layout)
        slots = np.arange(len(layout.units))[:, None] + snapshot.start[like]
        free = np.maximum(snapshot.capacity[slots] - snapshot.used[slots], 0)
        least[like], most[like] = bounds.of(free)
        roomiest = like.item(most[like].argmax())
        if bounds.forced and not attempt.solve(roomiest, 1):
            least[like] = 0
            most[like] *= roomiest in attempt.undecided
        elif filtered and bounds.forced:
            rounds = min(_FILTERED_HOSTS // len(rows), _FILTER_CALLS * len(like) // len(rows))
            least[like], most[like] = _under_filters(attempt, bounds, like, most[like], rounds)
        elif filtered:
            least[like] = np.minimum(least[like], 1)
    group = attempt.query.request.group
    # More than the group allows need not be known.
    enough = (group and group.ceiling) or MOST
    if group and group.ceiling:
        most = np.where(least >= enough, least, most)
    _rehearse(attempt, least, most, enough)
    return least, least == most


def _by_layout(snapshot: Snapshot, rows: Column) -> Iterator[Column]:
    if len(rows):
        rows = rows[np.argsort(snapshot.layout[rows], kind="stable")]
        yield from np.split(rows, np.flatnonzero(np.diff(snapshot.layout[rows])) + 1)


def _under_filters(
    attempt: Attempt, bounds: Bounds, rows: Column, most: Column, rounds: int
) -> tuple[Column, Column]:
    """A plug-in may turn against a host as it fills: fill a copy of all of them in step."""
    scratch = copy.copy(attempt.snapshot)
    scratch.used = scratch.used.copy()
    least, most = np.minimum(most, 1), most.copy()
    going = np.flatnonzero(least < most)
    for _ in range(rounds):
        for slot, amount in bounds.fixed.items():
            scratch.used[scratch.start[rows[going]] + slot] += amount
        passes = _passes(attempt, scratch, rows[going])
        most[going[~passes]] = least[going[~passes]]
        least[going[passes]] += 1
        if not len(going := going[least[going] < most[going]]):
            break
    return least, most


def _passes(attempt: Attempt, snapshot: Snapshot, rows: Column) -> Column:
    passes = np.ones(len(rows), np.bool_)
    for plugin in attempt.ranking.strategy.filters:
        if passes.any():
            passes[passes] = plugin.passes(
                Candidates(snapshot, attempt.ranking.shape, rows[passes])
            )
    return passes


def _rehearse(attempt: Attempt, least: Column, most: Column, enough: int) -> None:
    """Narrow the bounds by placing instances as boots would. Like hosts in a like state go once."""
    snapshot, left = attempt.snapshot, REHEARSALS
    known: dict[Hashable, tuple[int, bool]] = {}
    for row in np.flatnonzero(least < most).tolist():
        state: Hashable = row  # a plug-in can tell any two hosts apart
        if not attempt.ranking.strategy.filters:
            state = (snapshot.layout.item(row), *snapshot.capacities(row), *snapshot.free(row))
        if state not in known:
            # A search that met its bound is costly, and so would the next be.
            if left <= 0 or attempt.undecided:
                continue
            wanted = min(most.item(row), enough)
            count = _fill(attempt, row, min(wanted, left))
            stopped = count == left or row in attempt.undecided
            known[state] = count, count == wanted < MOST or not stopped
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
            if not _passes(attempt, snapshot, np.array([row])).item():
                break
            placed += found
            snapshot.charge(found[0].host, found[0].allocations)
    finally:
        for each in placed:
            snapshot.charge(each.host, each.allocations, -1)
    return len(placed)


def _totals(attempt: Attempt, rows: Column, room: Column, bins: Column, size: int) -> Column:
    """What each bin of rows would take under the group's policy. The rows come best first."""
    totals, group = np.zeros(size, np.int64), attempt.query.request.group
    if group and group.ceiling and len(rows):
        domains = attempt.snapshot.domains(group.domain)[rows]
        members = attempt.snapshot.by_domain(group.domain, attempt.query.members)[rows]
        _, first, pairs = np.unique(
            bins * (domains.max() + 1) + domains, return_index=True, return_inverse=True
        )
        shared = np.zeros(len(first), np.int64)
        np.add.at(shared, pairs, room)
        np.add.at(totals, bins[first], np.minimum(shared, group.ceiling - members[first]))
        return totals
    if group and _settles(attempt.query):
        domains = attempt.snapshot.domains(group.domain)[rows]
        _, first, places = np.unique(bins, return_index=True, return_inverse=True)
        # If the best host may not fit at all, the domain is unknown and nothing can be promised.
        room = room * ((domains == domains[first][places]) & (room[first] > 0)[places])
    np.add.at(totals, bins, room)
    return totals


def _settles(query: PlacementQuery) -> bool:
    """Whether the first boot would choose the domain for all that follow."""
    group = query.request.group
    return bool(group and group.policy == "affinity" and not any(query.members.values()))


def _names(attempt: Attempt, by: Literal["cell", "zone", "rack"]) -> dict[str, int]:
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
    able = attempt.ranking.scores.values > OUT
    for each in attempt.scope:
        able &= each.passes
    if not binds and not any((able & ~each.passes).any() for each in attempt.members.constraints()):
        return None
    lead = f"The {group.policy} group {group.name!r}"
    if group.ceiling:
        return f"{lead} allows at most {group.ceiling} to a {group.domain}."
    if not _settles(attempt.query):
        return f"{lead} keeps to the {group.domain} that it is in."
    chosen = attempt.snapshot.hosts[rows.item(0)].domain(group.domain)
    return (
        f"{lead} would keep to the {group.domain} of its first boot, {chosen!r}. "
        "A gang may find one with more room."
    )

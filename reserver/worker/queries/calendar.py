"""Bookings, maintenance windows and the room that is free, over a span of time."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping

from reserver.ledger.reader import Reader
from reserver.model.backends import AGENT
from reserver.model.messages.time_results import Calendar, FreeRoom
from reserver.model.rules import host_status
from reserver.model.specs.term import Term
from reserver.model.storage import charges, timeline
from reserver.model.storage.records import BookingRecord, Counter, HostRecord, MaintenanceRecord
from reserver.model.text import timestamp
from reserver.scheduler.state.pools import pool_by_class
from reserver.worker.queries import pools, windows
from reserver.worker.runtime.timeouts import Timeouts

STEPS = 56  # so that each day of a week has eight

_Sums = collections.Counter[str]


def calendar(
    reader: Reader, start: int, end: int, project: str | None, timeouts: Timeouts
) -> Calendar:
    """`project` narrows only the bookings that are listed. The room is what all of them leave."""
    now = reader.now()
    edges = sorted({start + (end - start) * step // STEPS for step in range(STEPS + 1)})
    capacity, changes = _Sums(), [_Sums() for _ in edges]
    for counters, intervals in _hosts(reader, timeouts):
        for name, counter in counters.items():
            capacity[name.rpartition(":")[2]] += counter.ceiling
        before = _Sums()
        for step in _steps_that_differ(intervals, edges):
            free = _free(counters, intervals, Term(max(edges[step], now), edges[step + 1], False))
            changes[step].update(free)
            changes[step].subtract(before)
            before = free
    steps, level = [], _Sums()
    for (first, last), change in zip(itertools.pairwise(edges), changes, strict=False):
        level.update(change)
        if last > now:  # The ledger does not know what was free in the past.
            room = {resource: level[resource] for resource in sorted(capacity)}
            steps.append(FreeRoom(timestamp(first), timestamp(last), room))

    def is_shown(each: BookingRecord | MaintenanceRecord) -> bool:
        return (
            each.state not in ("refused", "cancelled")
            and each.starts_at < end
            and start < each.ends_at
        )

    booked = list(filter(is_shown, reader.windows(BookingRecord, project)))
    maintained = filter(is_shown, reader.windows(MaintenanceRecord))
    return Calendar(
        timestamp(start),
        timestamp(end),
        tuple(windows.bookings(reader, booked)),
        tuple(windows.maintenance(each, now) for each in maintained),
        dict(sorted(capacity.items())),
        tuple(steps),
    )


def _hosts(
    reader: Reader, timeouts: Timeouts
) -> Iterator[tuple[dict[str, Counter], timeline.Intervals]]:
    """The counters and intervals of each host or pool that could be booked."""
    agents, now, known = reader.agents(), reader.now(), pools.stored(reader)

    def is_up(host: HostRecord) -> bool:
        silent = host_status.silent(
            host.backend, agents.get(host.agent or ""), now, timeouts.down_ms
        )
        return not (host.fenced or host.disabled or (silent and not host.is_pool))

    for page in reader.scan(HostRecord):
        own = {
            charges.HOST + each.id: each for each in page if each.backend == AGENT and is_up(each)
        }
        counters, intervals = reader.counters(own), reader.intervals(own)
        for scope, host in own.items():
            pooled = tuple(f":{each}" for each in pool_by_class(pools.shared_with(known, host)))
            counted = {n: each for n, each in counters[scope].items() if not n.endswith(pooled)}
            yield counted, intervals[scope]


def _steps_that_differ(intervals: timeline.Intervals, edges: list[int]) -> list[int]:
    """The first, those in which an interval starts or ends, and those that follow them."""
    times = (at for each in intervals for at in (each.term.start, each.term.end))
    found = {bisect.bisect_right(edges, at) - 1 + later for at in times for later in (0, 1)}
    return [0, *sorted(step for step in found if 0 < step < len(edges) - 1)]


def _free(counters: Mapping[str, Counter], intervals: timeline.Intervals, term: Term) -> _Sums:
    free, more = _Sums(), timeline.promised(intervals, term)
    for name, each in () if timeline.maintenance(intervals, term) else counters.items():
        free[name.rpartition(":")[2]] += max(0, each.ceiling - each.used - more.get(name, 0))
    return free

"""Finds the first time from which a query has its room, given all that is known to end."""

import bisect
import collections
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from reserver.model.query import Placement, PlacementQuery, Rejection
from reserver.model.specs.term import Term
from reserver.model.storage import timeline
from reserver.worker.scheduling.selection_batch import SelectionBatch


class Found(NamedTuple):
    query: PlacementQuery  # with the term that fits
    placements: list[Placement]  # They are left charged.


def earliest(
    query: PlacementQuery,
    batch: SelectionBatch,
    term_from: Callable[[int], Term],
    first: int,
    last: int,
) -> Found | None:
    """Room appears only where an interval ends, so only those moments are tried.

    As the term slides, only the hosts with an interval at its edges are looked at again, and the
    scheduler is asked only when they could make up for what was missing.
    """
    timelines, snapshot = batch.timelines, batch.snapshot
    size = query.request.resources if query.request.allow_flat else query.request.size()
    ends, starts = _edges(query, batch)
    shared_ends = {each.term.end for each in batch.shared_intervals(query)}
    moments = sorted(at for at in {*ends, *shared_ends} if first < at <= last)
    changed, passed, missing, gained = set(timelines.by_host), 0, 0, dict[str, int]()
    in_sum, is_limited = 0, False  # by its quota or its group
    with timelines.adjusted() as withhold:
        for start in (first, *moments):
            term = term_from(start)
            reached = bisect.bisect_left(starts, (term.end, ""))
            changed.update(ends.get(start, ()), (host for _, host in starts[passed:reached]))
            for host in changed:
                withhold(host, timeline.promised(query.others(timelines.of(host)), term))
                if missing and host not in snapshot:
                    missing = 0  # It is a pool, which any host may have been short of.
                elif missing:
                    free = snapshot.free_by_class(snapshot.rows[host])
                    most = min((free.get(r, 0) // n for r, n in size.items()), default=missing)
                    in_sum, gained[host] = in_sum + most - gained.get(host, 0), most
            changed, passed = set(), reached
            if start in shared_ends and (is_limited or query.request.group):
                is_limited, missing = False, 0
            if is_limited or in_sum < missing:
                continue
            allowed = batch.restrict(replace(query, term=term))
            is_limited, missing, gained, in_sum = isinstance(allowed, Rejection), 0, {}, 0
            if isinstance(allowed, Rejection):
                continue
            if not isinstance(found := batch.fit_or_shortfall(allowed), int):
                return Found(allowed, found)
            missing = found
    return None


def _edges(
    query: PlacementQuery, batch: SelectionBatch
) -> tuple[dict[int, list[str]], list[tuple[int, str]]]:
    """The hosts by the ends of their intervals, and the sorted starts with their hosts."""
    ends, starts = collections.defaultdict(list), []
    for host, intervals in batch.timelines.by_host.items():
        for each in query.others(intervals):
            ends[each.term.end].append(host)
            if each.term.start:
                starts.append((each.term.start, host))
    return ends, sorted(starts)

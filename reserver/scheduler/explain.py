"""Says whether an ask would fit now and, if not, why and what would."""

from typing import Any

import msgspec
from msgspec.structs import replace

from reserver.model.messages.results import Explanation
from reserver.model.query import PlacementQuery
from reserver.model.specs.request import Request
from reserver.scheduler.diagnosis.nearest_host import advise
from reserver.scheduler.diagnosis.rejection import EMPTY_FLEET, all_removed, in_words, removed
from reserver.scheduler.scheduler import Scheduler

_HOSTS_STUDIED = 32
_HOSTS_NAMED = 3


def explain(scheduler: Scheduler, query: PlacementQuery) -> Explanation:
    """Leaves the snapshot as it was."""
    if not scheduler.snapshot:
        return Explanation(False, EMPTY_FLEET.reason, EMPTY_FLEET.cause)
    # With `least` at 1, an affinity group finds the domain that holds the most, however few.
    attempt = scheduler.attempt(replace(query, least=1))
    attempt.query = query
    hosts = tuple(each.host for each in attempt.placed)
    if len(hosts) >= query.least:
        attempt.take_back()
        return Explanation(True, _fitting(query, hosts), None, hosts, tuple(removed(attempt)))
    try:
        counts, advice = all_removed(attempt), advise(attempt, _HOSTS_STUDIED)
        refusal = in_words(attempt, counts, advice)
    finally:
        attempt.take_back()
    would_fit = None
    if hosts:
        would_fit = _proven(scheduler, replace(query, count=len(hosts)))
    elif advice.smaller:
        less = advice.smaller.request
        request = replace(
            query.request,
            resources=less.resources,
            parts=less.parts,
            same_subtree=less.same_subtree,
        )
        would_fit = _proven(scheduler, replace(query, request=request))
    nearest = advice.nearest or (advice.barred[0] if advice.barred else None)
    return Explanation(False, refusal.reason, refusal.cause, (), tuple(counts), nearest, would_fit)


def _fitting(query: PlacementQuery, hosts: tuple[str, ...]) -> str:
    distinct = list(dict.fromkeys(hosts))
    where = ", ".join(distinct[:_HOSTS_NAMED])
    if more := distinct[_HOSTS_NAMED:]:
        where += f" and {len(more):,} more"
    if query.count == 1:
        return f"It would fit on {where}."
    some = "All" if len(hosts) == query.count else f"{len(hosts):,} of the"
    return f"{some} {query.count:,} instances would fit, on {where}."


def _proven(scheduler: Scheduler, query: PlacementQuery) -> dict[str, Any] | None:
    """The request, for as many instances as the scheduler really places."""
    count = len(scheduler.attempt(replace(query, least=1)).take_back())
    return _plain(replace(query.request, count=count, min_count=None)) if count else None


def _plain(request: Request) -> dict[str, Any]:
    # The flavor's fields are already in the request, and it would bring back a dropped part.
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(replace(request, flavor=None)))
    return plain

"""Says whether a query would fit now and, if not, why not and what would fit instead."""

from typing import Any

import msgspec
from msgspec.structs import replace

from reserver.model.messages.results import Explanation
from reserver.model.query import PlacementQuery
from reserver.scheduler.diagnosis.nearest_host import diagnose
from reserver.scheduler.diagnosis.rejection import all_removed, describe, no_hosts, removed
from reserver.scheduler.scheduler import Scheduler

HOSTS_EXAMINED = 32
_HOSTS_NAMED = 3


def explain(scheduler: Scheduler, query: PlacementQuery) -> Explanation:
    """Leaves the snapshot as it was."""
    if not scheduler.snapshot:
        rejection = no_hosts(scheduler.snapshot)
        return Explanation(False, rejection.reason, rejection.cause)
    # With `least` at 1, an affinity group finds the domain that holds the most, however few.
    attempt = scheduler.attempt(replace(query, least=1))
    attempt.query = query
    hosts = tuple(each.host for each in attempt.placed)
    if len(hosts) >= query.least:
        attempt.take_back()
        return Explanation(True, _describe_fit(query, hosts), None, hosts, removed(attempt))
    try:
        counts, diagnosis = all_removed(attempt), diagnose(attempt, HOSTS_EXAMINED)
        rejection = describe(attempt, counts, diagnosis)
    finally:
        attempt.take_back()
    would_fit = None
    if hosts:
        would_fit = _verified(scheduler, replace(query, count=len(hosts)))
    elif diagnosis.smaller:
        less = diagnosis.smaller.request
        request = replace(
            query.request,
            resources=less.resources,
            parts=less.parts,
            same_subtree=less.same_subtree,
        )
        would_fit = _verified(scheduler, replace(query, request=request))
    nearest = diagnosis.nearest or (diagnosis.ruled_out[0] if diagnosis.ruled_out else None)
    return Explanation(False, rejection.reason, rejection.cause, (), counts, nearest, would_fit)


def _describe_fit(query: PlacementQuery, hosts: tuple[str, ...]) -> str:
    distinct = list(dict.fromkeys(hosts))
    where = ", ".join(distinct[:_HOSTS_NAMED])
    if more := distinct[_HOSTS_NAMED:]:
        where += f" and {len(more):,} more"
    if query.count == 1:
        return f"It would fit on {where}."
    some = "All" if len(hosts) == query.count else f"{len(hosts):,} of the"
    return f"{some} {query.count:,} instances would fit, on {where}."


def _verified(scheduler: Scheduler, query: PlacementQuery) -> dict[str, Any] | None:
    """Return the request as JSON data, with the count that the scheduler can really place."""
    count = len(scheduler.attempt(replace(query, least=1)).take_back())
    # The flavor's fields are already in the request, and it would bring back a dropped part.
    request = replace(query.request, count=count, min_count=None, flavor=None)
    return msgspec.json.decode(msgspec.json.encode(request)) if count else None

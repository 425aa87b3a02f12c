"""Questions about a request that change nothing: would it fit, and how many would."""

import functools
from typing import Any

import msgspec
from msgspec.structs import replace

from reserver.model.messages import results
from reserver.model.query import PlacementQuery, Rejection
from reserver.model.specs.request import Request
from reserver.scheduler.capacity import capacity
from reserver.scheduler.explain import explain
from reserver.worker.runtime.loop import Loop, on_loop
from reserver.worker.scheduling.host_selector import HostSelector
from reserver.worker.scheduling.selection_batch import SelectionBatch


class Explainer:
    def __init__(self, selector: HostSelector, loop: Loop) -> None:
        self._selector, self.loop = selector, loop

    @on_loop
    def explain(self, spec: Request) -> results.Explanation:
        query = PlacementQuery.for_boot(spec)
        return self._selector.rehearse([query], functools.partial(_explain, query))

    @on_loop
    def capacity(self, spec: Request, by: str | None) -> results.Capacity:
        query = PlacementQuery.for_boot(spec)
        return self._selector.rehearse([query], functools.partial(_capacity, query, by))


def _explain(query: PlacementQuery, batch: SelectionBatch) -> results.Explanation:
    allowed = batch.restrict(query)
    if isinstance(allowed, Rejection):
        fewer = _fewer(query, batch)
        return results.Explanation(False, allowed.reason, allowed.cause, would_fit=fewer)
    found = explain(batch.scheduler, allowed)
    if allowed.count == query.count:
        return found
    quota = f"The quota allows {allowed.count} of the {query.count}."
    return replace(found, reason=f"{quota} {found.reason}")


def _fewer(query: PlacementQuery, batch: SelectionBatch) -> dict[str, Any] | None:
    """The request with as many instances as the quota and the hosts both allow."""
    allowed = batch.restrict(replace(query, least=1))
    count = 0 if isinstance(allowed, Rejection) else len(batch.fit(allowed))
    fewer = replace(query.request, count=count, min_count=None)
    return msgspec.json.decode(msgspec.json.encode(fewer)) if count else None


def _capacity(query: PlacementQuery, by: str | None, batch: SelectionBatch) -> results.Capacity:
    single = batch.restrict(replace(query, count=1, least=1, quota={}))
    if isinstance(single, Rejection):
        return results.Capacity(0, True, by, reason=single.reason)
    room = capacity(batch.scheduler, single, by)  # type: ignore[arg-type]
    allowed, _ = batch.quota_room(query)
    room = replace(room, domains={name: min(n, allowed) for name, n in room.domains.items()})
    if allowed > room.count:
        return room
    reason = f"the quota of project {query.request.project!r} allows no more than that"
    return replace(room, count=allowed, exact=room.exact or not by, reason=reason)

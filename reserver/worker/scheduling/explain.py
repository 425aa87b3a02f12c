"""Questions about a request that change nothing: would it fit, and how many would."""

from typing import Any

import msgspec
from msgspec.structs import replace

from reserver.model.messages import results
from reserver.model.query import PlacementQuery
from reserver.scheduler.capacity import capacity as count_room
from reserver.scheduler.explain import explain as explain_ask
from reserver.worker.scheduling.selection_batch import No, SelectionBatch, Wish


def explain(wish: Wish, round: SelectionBatch) -> results.Explanation:
    ask = round.ask(wish)
    if isinstance(ask, No):
        return results.Explanation(False, ask.reason, ask.cause, would_fit=_fewer(wish, round))
    told = explain_ask(round.scheduler, ask)
    if ask.count == wish.count:
        return told
    return replace(told, reason=f"The quota allows {ask.count} of the {wish.count}. {told.reason}")


def _fewer(wish: Wish, round: SelectionBatch) -> dict[str, Any] | None:
    """The request with as many instances as the quota and the hosts both allow."""
    ask = round.ask(replace(wish, least=1))
    count = 0 if isinstance(ask, No) else len(round.fit(ask))
    fewer = replace(wish.request, count=count, min_count=None)
    return msgspec.json.decode(msgspec.json.encode(fewer)) if count else None


def capacity(wish: Wish, by: str | None, round: SelectionBatch) -> results.Capacity:
    single = replace(wish, count=1, least=1, quota={})
    ask = round.ask(single)
    if not isinstance(ask, PlacementQuery):
        return results.Capacity(0, True, by, reason=ask.reason)
    room = count_room(round.scheduler, ask, by)  # type: ignore[arg-type]
    allowed, _ = round.quota_room(wish)
    room = replace(room, domains={name: min(n, allowed) for name, n in room.domains.items()})
    if allowed > room.count:
        return room
    reason = f"the quota of project {wish.request.project!r} allows no more than that"
    return replace(room, count=allowed, exact=room.exact or not by, reason=reason)

"""Says in one sentence why an ask was refused."""

import numpy as np

from reserver.scheduler.ask import Refusal
from reserver.scheduler.attempt import Attempt
from reserver.scheduler.constraints import Constraint
from reserver.scheduler.ranking import OUT
from reserver.scheduler.snapshot import STATUSES, Column

EMPTY_FLEET = Refusal("no-capacity", "The fleet has no hosts: run `reserver fleet import`.")


def refuse(attempt: Attempt) -> Refusal:
    """Call it while the members that did fit are still charged."""
    ask, group, placed = attempt.ask, attempt.ask.request.group, len(attempt.placed)
    if attempt.undecided:
        return Refusal(
            "search-limit",
            f"The search met its bound on work on {_hosts(len(attempt.undecided))}, and no other "
            "host had enough room: ask for fewer parts or instances at once.",
        )
    if ask.request.host is not None and ask.request.host not in attempt.snapshot:
        return Refusal("no-capacity", f"No host is named {ask.request.host!r}.")
    if placed and group and group.policy == "affinity":
        return Refusal(
            "no-capacity",
            f"No {group.domain} that the affinity group {group.name!r} may use has room for "
            f"{ask.least} instances together.",
        )
    lead = "No host fits"
    if placed:
        lead = f"There is room for only {placed} of the {ask.least} instances needed, which leaves"
    causes = ", ".join(f"{_hosts(count)} {reason}" for count, reason in _removed(attempt) if count)
    return Refusal("no-capacity", f"{lead}{'' if placed else ':'} {causes}.")


def _removed(attempt: Attempt) -> list[tuple[int, str]]:
    """Count each host once. The group comes last: it is blamed only for hosts with room."""
    ranking, snapshot, constraints = attempt.ranking, attempt.snapshot, attempt.constraints()
    ranking.refresh()
    if not attempt.scope and not constraints:
        return ranking.removed(None)
    left = snapshot.status[: len(snapshot.hosts)] != STATUSES.index("vacant")
    removed = _narrow(left, attempt.scope) + ranking.removed(left)
    return removed + _narrow(left & (ranking.scores.values > OUT), constraints)


def _narrow(left: Column, constraints: list[Constraint]) -> list[tuple[int, str]]:
    """Clear in `left` the hosts that each constraint removes, and count them."""
    removed = []
    for reason, passes in constraints:
        removed.append((int(np.count_nonzero(left & ~passes)), reason))
        left &= passes
    return removed


def _hosts(count: int) -> str:
    return "1 host" if count == 1 else f"{count:,} hosts"

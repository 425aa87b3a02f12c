"""Says on one line why an ask was refused, and what would fit."""

import numpy as np

from reserver.model.messages.results import Removed
from reserver.model.query import Rejection
from reserver.scheduler.diagnosis.nearest_host import Advice, advise
from reserver.scheduler.diagnosis.smaller_request import Smaller
from reserver.scheduler.ranking.scores import OUT
from reserver.scheduler.search.attempt import Attempt
from reserver.scheduler.search.constraints import Constraint, present
from reserver.scheduler.state.snapshot import Column

EMPTY_FLEET = Rejection("no-capacity", "The fleet has no hosts: run `reserver fleet import`.")

# How many hosts a refusal may look at closely. `explain` can afford more.
_HOSTS_STUDIED = 3


def refuse(attempt: Attempt) -> Rejection:
    """Call it while the members that did fit are still charged."""
    return in_words(attempt, all_removed(attempt), advise(attempt, _HOSTS_STUDIED))


def in_words(attempt: Attempt, counts: list[Removed], advice: Advice) -> Rejection:
    query, group, placed = attempt.query, attempt.query.request.group, len(attempt.placed)
    if attempt.undecided:
        return Rejection(
            "search-limit",
            f"The search met its bound on work on {_hosts(len(attempt.undecided))}, and no other "
            "host had enough room: ask for fewer parts or instances at once.",
        )
    if query.request.host is not None and query.request.host not in attempt.snapshot:
        return Rejection("no-capacity", f"No host is named {query.request.host!r}.")
    for kind in ("cell", "zone"):
        name = getattr(query.request, kind) or (query.within and getattr(query.within, kind))
        if name and not attempt.snapshot.in_domain(kind, name).any():
            return Rejection("no-capacity", f"No host is in the {kind} {name!r}.")
    lead = "No host fits:"
    if placed and group and group.policy == "affinity":
        lead = (
            f"No {group.domain} that the affinity group {group.name!r} may use has room for "
            f"{query.least} instances together. Placing {placed} leaves"
        )
    elif placed:
        lead = (
            f"There is room for only {placed} of the {query.least} instances needed, which leaves"
        )
    causes = ", ".join(f"{_hosts(each.hosts)} {each.constraint}" for each in counts)
    return Rejection("no-capacity", " ".join([f"{lead} {causes}.", *_hints(attempt, advice)]))


def removed(attempt: Attempt) -> list[Removed]:
    """Count each host once. The group comes last: it is blamed only for hosts with room."""
    ranking, constraints = attempt.ranking, attempt.constraints()
    ranking.refresh()
    if attempt.scope or constraints:
        left = present(attempt.snapshot)
        counts = _narrow(left, attempt.scope) + ranking.removed(left)
        counts += _narrow(left & (ranking.scores.values > OUT), constraints)
    else:
        counts = ranking.removed(None)
    return [Removed(reason, count) for count, reason in counts if count]


def all_removed(attempt: Attempt) -> list[Removed]:
    """For an attempt that fell short. A ranking forgets a failed search when its host changes."""
    counts = removed(attempt)
    if rest := len(attempt.snapshot) - sum(each.hosts for each in counts):
        why = "left undecided by the search" if attempt.undecided else "with no room for one more"
        counts.append(Removed(why, rest))
    return counts


def _narrow(left: Column, constraints: list[Constraint]) -> list[tuple[int, str]]:
    """Clear in `left` the hosts that each constraint removes, and count them."""
    counts = []
    for reason, passes in constraints:
        counts.append((int(np.count_nonzero(left & ~passes)), reason))
        left &= passes
    return counts


def _hints(attempt: Attempt, advice: Advice) -> list[str]:
    if advice.unknown:
        return [f"No host has {advice.unknown}."]
    hints, placed = [], len(attempt.placed)
    if placed:
        if advice.nearest:
            hints.append(f"Nearest to taking one more is {advice.nearest}: {advice.obstacle}.")
        hints.append(f"A count of {placed} would fit.")
    elif advice.smaller:
        less = _less(advice.smaller, advice.obstacle or "")
        one = "one instance with " if attempt.query.count > 1 else ""
        hints.append(
            f"On the nearest host, {advice.obstacle}; {one}{less} would fit on {advice.nearest}."
        )
    elif advice.nearest:
        hints.append(f"On the nearest host, {advice.nearest}, {advice.obstacle}.")
    if advice.barred:
        hints.append("Host {} has room, but is {}.".format(*advice.barred))
    return hints


def _less(smaller: Smaller, obstacle: str) -> str:
    """The numbers that were lowered."""
    words = []
    for need, what, number in smaller.changes:
        if what == "parts":
            words.append(f"{number} of the parts like {need.part!r}")
        elif what == "count":
            words.append(f"a count of {number} for part {need.part!r}")
        elif len(smaller.changes) == 1 and obstacle.endswith(
            f" has {dict(need.resources)[what]} {what} free"
        ):
            words.append(str(number))
        else:
            words.append(f"{number} {what}" + (f" in part {need.part!r}" if need.part else ""))
    return " and ".join(words)


def _hosts(count: int) -> str:
    return "1 host" if count == 1 else f"{count:,} hosts"

"""Says in one line why a query was rejected, and what would fit."""

import numpy as np

from reserver.model.messages.results import Removed
from reserver.model.query import Rejection
from reserver.model.specs.host_names import did_you_mean
from reserver.scheduler.diagnosis.nearest_host import Diagnosis, diagnose
from reserver.scheduler.diagnosis.smaller_request import SmallerRequest
from reserver.scheduler.ranking.scores import OUT
from reserver.scheduler.search.attempt import Attempt
from reserver.scheduler.search.constraints import Constraint, present
from reserver.scheduler.state.snapshot import Column, Snapshot

_ASK_ABOUT_EXTERNAL = "To ask about external hosts, give --external to `explain` or `capacity`."

# How many hosts are examined closely for a rejection. `explain` can afford more.
_HOSTS_EXAMINED = 3


def no_hosts(snapshot: Snapshot) -> Rejection:
    if not snapshot.external:
        return Rejection("no-capacity", "The fleet has no hosts: run `reserver fleet import`.")
    reason = "The fleet has only external hosts, on which only Nova places guests."
    return Rejection("no-capacity", f"{reason} {_ASK_ABOUT_EXTERNAL}")


def build_rejection(attempt: Attempt) -> Rejection:
    """Call this while the instances that did fit are still charged."""
    return describe(attempt, all_removed(attempt), diagnose(attempt, _HOSTS_EXAMINED))


def describe(attempt: Attempt, counts: tuple[Removed, ...], diagnosis: Diagnosis) -> Rejection:
    query, group, placed = attempt.query, attempt.query.request.group, len(attempt.placed)
    if attempt.undecided:
        return Rejection(
            "search-limit",
            f"The search reached its work limit on {_hosts(len(attempt.undecided))}, and no other "
            "host had enough room. Ask for fewer parts or instances at once.",
        )
    if query.request.host in attempt.snapshot.pools.by_name:
        return Rejection("no-capacity", f"{query.request.host!r} is a pool, which runs no guests.")
    for name in (query.request.host, query.within and query.within.host):
        if name in attempt.snapshot.external:
            reason = f"{name!r} is an external host, on which only Nova places guests."
            return Rejection("no-capacity", f"{reason} {_ASK_ABOUT_EXTERNAL}")
    if query.request.host is not None and query.request.host not in attempt.snapshot:
        hint = did_you_mean(query.request.host, attempt.snapshot.rows)
        return Rejection("no-capacity", f"No host is named {query.request.host!r}{hint or '.'}")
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
    sentences = [f"{lead} {causes(counts)}.", *_hints(attempt, diagnosis)]
    return Rejection("no-capacity", " ".join(sentences))


def causes(counts: tuple[Removed, ...]) -> str:
    return ", ".join(f"{_hosts(each.hosts)} {each.constraint}" for each in counts)


def removed(attempt: Attempt) -> tuple[Removed, ...]:
    """Count each host once. The group comes last, so it is blamed only for hosts with room."""
    ranking, constraints = attempt.ranking, attempt.pool_room() + attempt.constraints()
    ranking.refresh()
    if attempt.scope or constraints:
        left = present(attempt.snapshot)
        counts = narrow(left, attempt.scope) + ranking.removed(left)
        counts += narrow(left & (ranking.scores.values > OUT), constraints)
    else:
        counts = ranking.removed(None)
    return tuple(Removed(reason, count) for count, reason in counts if count)


def all_removed(attempt: Attempt) -> tuple[Removed, ...]:
    """Also count the hosts whose failed search the ranking forgot when they changed."""
    counts = removed(attempt)
    if rest := len(attempt.snapshot) - sum(each.hosts for each in counts):
        why = "left undecided by the search" if attempt.undecided else "with no room for one more"
        counts += (Removed(why, rest),)
    return counts


def narrow(left: Column, constraints: list[Constraint]) -> list[tuple[int, str]]:
    """Clear in `left` the hosts that each constraint removes, and count them."""
    counts = []
    for each in constraints:
        counts.append((int(np.count_nonzero(left & ~each.passes)), each.reason))
        left &= each.passes
    return counts


def _hints(attempt: Attempt, diagnosis: Diagnosis) -> list[str]:
    if diagnosis.unknown:
        return [f"No host has {diagnosis.unknown}."]
    hints, placed, host, why = [], len(attempt.placed), diagnosis.nearest, diagnosis.reason
    if diagnosis.smaller and not placed:
        less = _describe_changes(diagnosis.smaller, why or "")
        one = "one instance with " if attempt.query.count > 1 else ""
        hints.append(f"On the nearest host, {why}; {one}{less} would fit on {host}.")
    elif host:
        lead = "On the host nearest to taking one more" if placed else "On the nearest host"
        hints.append(f"{lead}, {host}, {why}.")
    if placed:
        hints.append(f"A count of {placed} would fit.")
    if diagnosis.ruled_out:
        hints.append("Host {} has room, but is {}.".format(*diagnosis.ruled_out))
    return hints


def _describe_changes(smaller: SmallerRequest, reason: str) -> str:
    """Describe the numbers that were lowered."""
    words = []
    for need, what, number in smaller.changes:
        if what == "parts":
            words.append(f"{number} of the parts like {need.part!r}")
        elif what == "count":
            words.append(f"a count of {number} for part {need.part!r}")
        elif len(smaller.changes) == 1 and reason.endswith(
            f" has {dict(need.resources)[what]} {what} free"
        ):
            words.append(str(number))
        else:
            words.append(f"{number} {what}" + (f" in part {need.part!r}" if need.part else ""))
    return " and ".join(words)


def _hosts(count: int) -> str:
    return "1 host" if count == 1 else f"{count:,} hosts"

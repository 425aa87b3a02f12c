"""Whether a host may be chosen, and whether it should be avoided."""

from reserver.model.backends import BACKENDS
from reserver.model.storage.records import AgentRecord, HostRecord, Route

STATUSES = ("up", "silent", "disabled", "fenced")

# A host that refused this often, each time within the window of the last, ranks below all others
# until the window has passed.
AVOID_AFTER = 3
AVOID_WINDOW_MS = 10 * 60 * 1000


def status(fenced: bool, disabled: bool, silent: bool, in_conflict: bool = False) -> str:
    """A host that two agents ask for counts as disabled, unless its own is silent."""
    disabled |= in_conflict and not silent
    return "fenced" if fenced else "disabled" if disabled else "silent" if silent else "up"


def silent(backend: str, agent: AgentRecord | None, now: int, down_ms: int | None) -> bool:
    """`down_ms` is None where the hosts are simulated in this process, and so never silent."""
    if down_ms is None or not BACKENDS[backend].reports:
        return False
    return agent is None or now - agent.seen_at > down_ms


def silent_for(route: Route, now: int, ms: int | None) -> bool:
    """As `silent`, for a host that was read with its claims."""
    if ms is None or route.seen_at is None or not BACKENDS[route.backend].reports:
        return False
    if route.agent is None and route.tree.shares:
        return False  # an imported instance may have a claim on a pool itself
    return now - route.seen_at > ms


def of_route(route: Route, now: int, down_ms: int | None) -> str:
    is_silent = silent_for(route, now, down_ms)
    return status(route.fenced, route.disabled, is_silent, route.conflict_until > now)


def avoided_until(host: HostRecord) -> int:
    return (host.refused_at or 0) + AVOID_WINDOW_MS if host.refusals >= AVOID_AFTER else 0

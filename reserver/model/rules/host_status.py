"""Whether a host may be chosen, and how gladly."""

from reserver.model.storage.records import AgentRecord, HostRecord

# A host that refused this often, each time within the window of the last, ranks below all others
# until the window has passed.
AVOID_AFTER = 3
AVOID_WINDOW_MS = 10 * 60 * 1000


def barred(host: HostRecord) -> str | None:
    """The status that an operator gave it, if any."""
    return status(host.fenced, host.disabled, False) if host.fenced or host.disabled else None


def status(fenced: bool, disabled: bool, unheard: bool) -> str:
    return "fenced" if fenced else "disabled" if disabled else "silent" if unheard else "up"


def silent(agent: AgentRecord | None, now: int, down_ms: int | None) -> bool:
    """`down_ms` is None where the hosts are simulated in this process, and so never silent."""
    return down_ms is not None and (agent is None or now - agent.seen_at > down_ms)


def avoided_until(host: HostRecord) -> int:
    return (host.refused_at or 0) + AVOID_WINDOW_MS if host.refusals >= AVOID_AFTER else 0

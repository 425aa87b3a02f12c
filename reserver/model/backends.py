"""Who runs the guests of a host or a claim: Reserver's own agent, or some other system."""

from typing import NamedTuple


class Backend(NamedTuple):
    # Reserver places guests there and sends orders about them. Otherwise it only counts them.
    takes_orders: bool
    # It reports its guests, so it can fall silent, and can confirm a claim after a restore.
    reports: bool


AGENT, EXTERNAL = "agent", "external"
BACKENDS = {
    AGENT: Backend(takes_orders=True, reports=True),
    EXTERNAL: Backend(takes_orders=False, reports=False),
}

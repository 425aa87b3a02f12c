"""The kinds of reservation. A new kind is a row here, and a module in `flows` if none fits it."""

from typing import NamedTuple


class Kind(NamedTuple):
    # The module in `flows` whose function `flow` lists its tasks, unless it ends in one write.
    flow: str | None
    steps: tuple[str, ...]  # in the words of the plans that callers see
    done: str  # as in "the instance was moved"
    creates_instances: bool = False  # and so takes them along when it is archived
    may_queue: bool = False
    changes_size: bool = False


_BOOT_STEPS = ("reserve", "confirm", "commit", "start")
_MOVE_STEPS = ("reserve", "check", "stop", "confirm", "commit", "start", "drop")
_LIVE_STEPS = ("reserve", "check", "confirm", "commit", "migrate", "drop")

KINDS = {
    "boot": Kind("boot", _BOOT_STEPS, "booted", creates_instances=True, may_queue=True),
    "move": Kind("move", _MOVE_STEPS, "moved"),
    "live-move": Kind("move", _LIVE_STEPS, "moved"),
    "resize": Kind("move", _MOVE_STEPS, "resized", changes_size=True),
    "restart": Kind("restart", _BOOT_STEPS, "started"),  # of an evicted instance, on its disk
    # A write of a consumer's allocations through Placement's API: its first, and any later one.
    "allocation": Kind(None, ("allocate",), "allocated", creates_instances=True),
    "reallocation": Kind(None, ("allocate",), "allocated"),
}

# The kinds that hand a guest over to another claim.
MOVING = frozenset(name for name, kind in KINDS.items() if "drop" in kind.steps)

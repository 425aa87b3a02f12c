"""The kinds of reservation. A new kind is a row here, and a module in `flows` if none fits it."""

from typing import NamedTuple


class Kind(NamedTuple):
    flow: str  # the module in `flows` whose function `flow` lists its tasks
    steps: tuple[str, ...]  # in the words of the plans that callers see
    done: str  # as in "the instance was moved"
    creates_instances: bool = False  # and so takes them along when it is archived
    may_queue: bool = False
    changes_size: bool = False


_BOOT_STEPS = ("reserve", "confirm", "commit", "start")
_MOVE_STEPS = ("reserve", "check", "stop", "confirm", "commit", "start", "drop")

KINDS = {
    "boot": Kind("boot", _BOOT_STEPS, "booted", creates_instances=True, may_queue=True),
    "move": Kind("move", _MOVE_STEPS, "moved"),
    "resize": Kind("move", _MOVE_STEPS, "resized", changes_size=True),
}

# The kinds that stop a guest and start it under another claim.
MOVING = frozenset(name for name, kind in KINDS.items() if "stop" in kind.steps)

"""How names, times and commands are written in messages and results."""

import shlex
import time
from collections.abc import Sequence


def list_names(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def span(seconds: float) -> str:
    """A length of time, in the largest unit that gives a whole number."""
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, size = next((each for each in units if seconds and not seconds % each[1]), ("second", 1))
    return f"{seconds / size:.10g} {unit}{'' if seconds == size else 's'}"


def timestamp(ms: int) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(ms // 1000))}.{ms % 1000:03}Z"


def host_command(verb: str, *hosts: str) -> str:
    """A `reserver host` command that an operator can paste into a shell."""
    like_option = any(each.startswith("-") for each in hosts)
    return f"reserver host {verb} {'-- ' * like_option}{shlex.join(hosts)}"

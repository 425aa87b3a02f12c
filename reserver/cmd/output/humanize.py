"""Times, amounts and counts, written for people to read."""

from collections.abc import Mapping
from datetime import UTC, datetime


def relative_time(timestamp: str, origin: str | None = None) -> str:
    """Return text such as "3m ago" or "in 40s", measured from `origin` or from now."""
    now = datetime.fromisoformat(origin) if origin else datetime.now(UTC)
    ahead = (datetime.fromisoformat(timestamp) - now).total_seconds()
    seconds = round(abs(ahead))
    span = f"{seconds}s"
    for size, unit in ((60, "m"), (3600, "h"), (86400, "d")):
        if seconds >= 2 * size:
            span = f"{seconds // size}{unit}"
    return f"in {span}" if ahead > 0 and seconds else f"{span} ago"


def duration(seconds: float) -> str:
    """Return text such as "12ms", "3.4s" or "2m05s"."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def date_and_time(timestamp: str | None) -> str | None:
    return timestamp and f"{timestamp[:10]} {timestamp[11:19]} UTC ({relative_time(timestamp)})"


def to_the_minute(timestamp: str) -> str:
    """For a table whose column says that it is in UTC."""
    return f"{timestamp[:10]} {timestamp[11:16]}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def amounts(resources: Mapping[str, int]) -> str:
    return " ".join(f"{resource}={amount}" for resource, amount in sorted(resources.items()))


def usage(used: Mapping[str, int], capacity: Mapping[str, int]) -> str:
    return " ".join(
        f"{resource}={used.get(resource, 0)}/{capacity.get(resource, 0)}"
        for resource in sorted({*used, *capacity})
    )

"""Times, amounts and counts, as a person would say them."""

import datetime
from collections.abc import Iterable, Mapping


def relative(stamp: str, to: str | None = None) -> str:
    """As in "3m ago" or "in 40s": from now, or from the time `to`."""
    now = datetime.datetime.fromisoformat(to) if to else datetime.datetime.now(datetime.UTC)
    ahead = (datetime.datetime.fromisoformat(stamp) - now).total_seconds()
    seconds = round(abs(ahead))
    span = f"{seconds}s"
    for size, unit in ((60, "m"), (3600, "h"), (86400, "d")):
        if seconds >= 2 * size:
            span = f"{seconds // size}{unit}"
    return f"in {span}" if ahead > 0 and seconds else f"{span} ago"


def span(seconds: float) -> str:
    """As in "12ms", "3.4s" or "2m05s"."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def moment(stamp: str | None) -> str | None:
    return stamp and f"{stamp[:10]} {stamp[11:19]} UTC ({relative(stamp)})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[str | None], most: int) -> str:
    """The first few different names, and how many more there are."""
    different = list(dict.fromkeys(name for name in names if name))
    more = len(different) - most
    return ", ".join(different[:most]) + (f" and {more:,} more" if more > 0 else "")


def amounts(resources: Mapping[str, int]) -> str:
    return " ".join(f"{resource}={amount}" for resource, amount in sorted(resources.items()))


def use(used: Mapping[str, int], capacity: Mapping[str, int]) -> str:
    return " ".join(
        f"{resource}={used.get(resource, 0)}/{capacity.get(resource, 0)}"
        for resource in sorted({*used, *capacity})
    )

"""Times, amounts and counts, as a person would say them."""

import datetime
from collections.abc import Iterable, Mapping


def relative(stamp: str) -> str:
    """As in "3m ago" or "in 40s"."""
    now = datetime.datetime.now(datetime.UTC)
    ahead = (datetime.datetime.fromisoformat(stamp) - now).total_seconds()
    seconds = round(abs(ahead))
    span = f"{seconds}s"
    for size, unit in ((60, "m"), (3600, "h"), (86400, "d")):
        if seconds >= 2 * size:
            span = f"{seconds // size}{unit}"
    return f"in {span}" if ahead > 0 and seconds else f"{span} ago"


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

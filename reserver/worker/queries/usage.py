"""Adds up who has used what."""

import collections

from reserver.ledger.reader import Reader
from reserver.model.messages.time_results import Usage

_HOUR_MS = 3600_000


def usage(reader: Reader, start: int, end: int, project: str | None) -> list[Usage]:
    """The sums are of whole milliseconds, and are divided only at the end."""
    end = min(end, reader.now())
    sums: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for owner, periods in reader.usage(start, project):
        for period, until in zip(periods, [*(each.at for each in periods[1:]), end], strict=True):
            if (ms := min(until, end) - max(period.at, start)) > 0:
                for resource, amount in period.size.items():
                    sums[owner][resource] += amount * ms
    return [
        Usage(owner, {resource: total / _HOUR_MS for resource, total in sorted(own.items())})
        for owner, own in sorted(sums.items())
    ]

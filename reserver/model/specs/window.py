"""Points in time as callers write them, and the windows between two of them."""

import datetime
import re
from typing import NamedTuple

from reserver.errors import BadInput
from reserver.model import limits, validation
from reserver.model.text import span, timestamp

EARLIEST = "earliest"
_DURATION = re.compile(r"([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)([smhd]?)")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
# A start that has passed by less than this means now: clocks differ, and calls take time.
_JUST_PASSED_MS = 60_000


class Window(NamedTuple):
    """With no start, it is the earliest that fits. That has either a length or an end."""

    start: int | None
    end: int | None
    length: int | None = None

    def end_from(self, start: int) -> int:
        return self.end or start + (self.length or 0)


def duration(text: str) -> float | None:
    """The seconds in 90, 90s, 5m, 2h or 1d, or None if the text is no such duration."""
    match = _DURATION.fullmatch(text)
    return float(match[1]) * _UNITS[match[2]] if match else None


def with_offset(text: str, where: str) -> str:
    """A local time gets this machine's offset, so that it means the same on a worker."""
    if text in ("now", EARLIEST) or text.startswith("+"):
        return text
    return _absolute(text, where).isoformat()


def when(text: str, where: str, now: int) -> int:
    if text == "now":
        return now
    if text.startswith("+") and (seconds := duration(text[1:])) is not None:
        return now + round(validation.seconds(seconds, where, True, limits.HORIZON) * 1000)
    return round(_absolute(text, where).timestamp() * 1000)


def future(text: str, where: str, now: int) -> int:
    at = when(text, where, now)
    if at < now - _JUST_PASSED_MS:
        raise BadInput(f"{where}: {timestamp(at)} is in the past; it is now {timestamp(now)}")
    return within_horizon(max(at, now), where, now)


def within_horizon(at: int, where: str, now: int) -> int:
    if at > horizon(now):
        raise BadInput(
            f"{where}: {timestamp(at)} is past the horizon, which is {span(limits.HORIZON)} ahead"
        )
    return at


def horizon(now: int) -> int:
    return now + limits.HORIZON * 1000


def parse_window(start: str, end: str | None, seconds: object, now: int) -> Window:
    if (end is None) == (seconds is None):
        raise BadInput("end: give either an end or a duration")
    first = None if start == EARLIEST else future(start, "start", now)
    if end is None:
        length = max(1, round(validation.seconds(seconds, "duration", most=limits.HORIZON) * 1000))
        within_horizon((first or now) + length, "duration", now)
        return Window(first, None, length)
    last = future(end, "end", now)
    if last <= (first or now):
        given = timestamp(when(end, "end", now))
        raise BadInput(f"end: {given} is not after the start, {timestamp(first or now)}")
    return Window(first, last)


def _absolute(text: str, where: str) -> datetime.datetime:
    try:
        given = datetime.datetime.fromisoformat(text)
        if not 1971 <= given.year <= 9998:
            raise ValueError(given.year)
    except ValueError:
        raise BadInput(
            f"{where}: expected a time such as 2027-01-04T09:00, now or +2h, "
            f"got {validation.quoted(text)}"
        ) from None
    if given.tzinfo:
        return given
    first, second = (given.replace(fold=fold).astimezone() for fold in (0, 1))
    if first.replace(tzinfo=None) != given:
        raise BadInput(f"{where}: {text} does not exist here, because the clocks go forward then")
    if first != second:
        raise BadInput(
            f"{where}: {text} is ambiguous here, because the clocks go back then; "
            f"write {first.isoformat()} or {second.isoformat()}"
        )
    return first

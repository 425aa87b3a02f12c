"""Draws `reserver calendar`: rows of marks over one axis of time. No mark relies on colour."""

import bisect
import itertools
import time
from collections.abc import Sequence
from datetime import datetime
from typing import TypeVar

from reserver.cmd.output import humanize, windows
from reserver.cmd.output.terminal import TextOutput, printed_width
from reserver.model.messages.time_results import Booking, Calendar, FreeRoom, Maintenance

W = TypeVar("W", Booking, Maintenance)

_MOST_ROWS = 12  # of bookings, and of maintenance windows; the others share one row
_COLUMNS = (112, 56, 28, 14)  # Each of these lines up with the worker's 56 steps.
_MARGINS, _LEAST_LABEL, _MOST_LABEL = 4, 12, 40
_IN_TROUBLE = ("degraded", "stuck")
_MINUTE, _HOUR, _DAY = 60_000, 3600_000, 86400_000
_TICKS = (1000, 5000, 15_000, _MINUTE, 5 * _MINUTE, 15 * _MINUTE, _HOUR, 3 * _HOUR, 6 * _HOUR)
_TICK_COLUMNS = 8  # the room that a tick and its label need


def draw(out: TextOutput, calendar: Calendar) -> None:
    bookings, maintenance = _by_urgency(calendar.bookings), _by_urgency(calendar.maintenance)
    names = [each.name for group in (bookings, maintenance) for each in group[:_MOST_ROWS]]
    chart = _Chart(out, calendar, [*names, *calendar.capacity])
    first, last = (humanize.to_the_minute(each) for each in (calendar.start, calendar.end))
    out.paragraph(f"From {first} to {last} UTC. Each column is {chart.column_length}.")
    chart.draw_windows("Bookings", bookings)
    chart.draw_windows("Maintenance", maintenance)
    chart.draw_free_room(calendar)
    if not (bookings or maintenance):
        out.heading("Nothing is booked, and no maintenance is planned")
    for noun, group in (("booking", bookings), ("maintenance", maintenance)):
        if group[_MOST_ROWS:]:
            out.heading(f"To see all {len(group):,}, run: reserver {noun} list")
    windows.list_bookings(out, bookings[:_MOST_ROWS], "Bookings in detail")
    windows.list_maintenance(out, maintenance[:_MOST_ROWS], "Maintenance in detail")


class _Chart:
    def __init__(self, out: TextOutput, calendar: Calendar, labels: Sequence[str]) -> None:
        self._out = out
        room, longest = (out.width or 80) - _MARGINS, max(map(printed_width, labels), default=0)
        wanted = max(min(longest, 20), _LEAST_LABEL)
        self._columns = next((n for n in _COLUMNS if n + wanted <= room), _COLUMNS[-1])
        # In a pipe nothing is shortened.
        most = min(room - self._columns, _MOST_LABEL) if out.width else longest
        self._label_width = max(min(longest, most), _LEAST_LABEL)
        start, end = _ms(calendar.start), _ms(calendar.end)
        self._edges = [start + (end - start) * n // self._columns for n in range(self._columns + 1)]
        self._column_ms = (end - start) / self._columns
        self.column_length = humanize.duration(self._column_ms / 1000)
        self._full, self._empty = ("#", ".") if out.ascii_only else ("■", "·")
        # The first is for nothing and the last for all, so that rounding makes nothing look so.
        self._levels = "0123456789*" if out.ascii_only else "0▁▂▃▄▅▆▇█"

    def draw_windows(self, title: str, found: Sequence[Booking] | Sequence[Maintenance]) -> None:
        if not found:
            return
        self._begin(title)
        for each in found[:_MOST_ROWS]:
            mark, style = ("!", "red") if each.state in _IN_TROUBLE else (self._full, "cyan")
            covered = self._covered(each)
            marks = (mark if n in covered else self._empty for n in range(self._columns))
            self._row(each.name, "".join(marks), style)
        if others := found[_MOST_ROWS:]:
            changes = [0] * (self._columns + 1)
            for covered in map(self._covered, others):
                changes[covered.start] += 1
                changes[covered.stop] -= 1
            counts = list(itertools.accumulate(changes[:-1]))
            peak = max(counts)
            marks = (self._level(count, peak) if count else self._empty for count in counts)
            self._row(f"{len(others):,} more", "".join(marks), "cyan")
            self._key(f"In the last row, {self._levels[-1]} is {peak:,} in one column.")
        if trouble := next((each.state for each in found if each.state in _IN_TROUBLE), None):
            self._key(f"A row of ! is {trouble}.")

    def draw_free_room(self, calendar: Calendar) -> None:
        if not (calendar.steps and calendar.capacity):
            why = (
                "the ledger does not keep it for the past" if calendar.capacity else "no host is up"
            )
            self._out.heading(f"Free room is not shown, because {why}")
            return
        self._begin("Free room")
        by_column: list[list[FreeRoom]] = [[] for _ in range(self._columns)]
        for step in calendar.steps:
            for column in self._covered(step):
                by_column[column].append(step)
        rows = []
        for resource, capacity in calendar.capacity.items():
            least = (min((s.free[resource] for s in steps), default=None) for steps in by_column)
            marks = (" " if free is None else self._level(free, capacity) for free in least)
            self._row(resource, "".join(marks), "green")
            fullest = min(calendar.steps, key=lambda step: step.free[resource])
            rows.append(
                {
                    "class": resource,
                    "capacity": str(capacity),
                    "most free": str(max(step.free[resource] for step in calendar.steps)),
                    "least free": str(fullest.free[resource]),
                    "least from (UTC)": humanize.to_the_minute(fullest.start),
                }
            )
        between = "a digit counts tenths" if self._out.ascii_only else "a bar shows the share"
        self._key(f"{self._levels[-1]} is all of the capacity, 0 is none, and {between}.")
        self._out.table(rows, "Free room in detail", optional=["most free", "least from (UTC)"])

    def _begin(self, title: str) -> None:
        self._out.heading(title)
        self._row("", self._axis(), "dim")

    def _row(self, label: str, marks: str, style: str) -> None:
        self._out.chart_row(label, self._label_width, marks, style)

    def _key(self, text: str) -> None:
        self._out.paragraph(text, indent=2, style="dim")

    def _covered(self, span: Booking | Maintenance | FreeRoom) -> range:
        """The columns that it overlaps, however briefly."""
        first = bisect.bisect_right(self._edges, _ms(span.start)) - 1
        stop = bisect.bisect_left(self._edges, _ms(span.end))
        return range(max(first, 0), min(stop, self._columns))

    def _level(self, amount: int, whole: int) -> str:
        top = len(self._levels) - 1
        if not 0 < amount < whole:
            return self._levels[top if amount else 0]
        return self._levels[min(max(round(top * amount / whole), 1), top - 1)]

    def _axis(self) -> str:
        """Ticks at round times, as close together as their labels allow."""
        ticks = itertools.chain(_TICKS, (_DAY * 2**power // 2 for power in itertools.count()))
        every = next(each for each in ticks if each >= _TICK_COLUMNS * self._column_ms)
        start, axis = self._edges[0], ""
        for at in range(start + -start % every, self._edges[-1], every):
            column, label = bisect.bisect_right(self._edges, at) - 1, _tick_label(at, every)
            if len(axis) <= column:
                axis = axis.ljust(column) + (label if column + len(label) <= self._columns else "|")
        return axis


def _tick_label(at: int, every: int) -> str:
    if at % _DAY:
        form = "%H:%M" if every >= _MINUTE else ":%M:%S"
    else:
        form = "%a %d" if every <= 2 * _DAY else "%b %d" if every <= 64 * _DAY else "%Y-%m"
    return "|" + time.strftime(form, time.gmtime(at // 1000))


def _by_urgency(found: Sequence[W]) -> list[W]:
    """Those in trouble come first, so that they are never among those that share a row."""
    return sorted(found, key=lambda each: (each.state not in _IN_TROUBLE, each.state == "ended"))


def _ms(timestamp: str) -> int:
    return round(datetime.fromisoformat(timestamp).timestamp() * 1000)

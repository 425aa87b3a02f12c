import itertools
import sys

import pytest
from rich.cells import cell_len

from reserver.cmd.output import calendar
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages.time_results import Booking, Calendar, FreeRoom
from reserver.model.text import timestamp

MONDAY, HOUR = 1799020800_000, 3600_000  # 2027-01-04, at midnight
WEEK = 168 * HOUR


def booking(name, first_hour, last_hour, state="upcoming"):
    start, end = (timestamp(MONDAY + hour * HOUR) for hour in (first_hour, last_hour))
    return Booking(name, "vision", state, start, end, 2, 0, None, (), {"resources": {"VGPU": 1}})


def week(bookings=(), free=(1000,) * 56, length=WEEK):
    """The amounts in `free` are those of the last steps."""
    edges = [timestamp(MONDAY + length * step // 56) for step in range(56 - len(free), 57)]
    spans = zip(itertools.pairwise(edges), free, strict=True)
    steps = tuple(FreeRoom(*span, {"VGPU": amount}) for span, amount in spans)
    start, end = timestamp(MONDAY), timestamp(MONDAY + length)
    return Calendar(start, end, tuple(bookings), (), {"VGPU": 1000}, steps)


@pytest.fixture
def draw(monkeypatch, capsys):
    def on_terminal(view, columns=80):
        for name, value in {"COLUMNS": str(columns), "NO_COLOR": "1", "TERM": "xterm"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        out = TextOutput(sys.stdout)
        calendar.draw(out, view)
        return out.text().splitlines()

    return on_terminal


def row(lines, label):
    return next(line for line in lines if line.startswith(f"  {label} "))


def test_marks_line_up_with_the_days_and_a_brief_booking_is_seen(draw):
    lines = draw(week([booking("tuesday", 24, 48), booking("brief", 49, 50)]))
    axis, tuesday = next(line for line in lines if "|" in line), row(lines, "tuesday")
    assert tuesday.index("■") == axis.index("|Tue 05")
    assert tuesday.rindex("■") + 1 == axis.index("|Wed 06") == row(lines, "brief").index("■")
    assert row(lines, "brief").count("■") == 1


def test_rounding_never_shows_room_as_all_or_none_and_the_past_is_blank(draw):
    view = week(free=[1000, 999, 500, 1, 0, 1000])
    assert row(draw(view), "VGPU").endswith(" " * 50 + "█▇▄▁0█")
    # A column of two steps has only what is free in both.
    assert row(draw(view, columns=50), "VGPU").endswith(" " * 25 + "▇▁0")
    assert "Free room is not shown" in "".join(draw(week(free=[])))


@pytest.mark.parametrize("columns", [80, 160])
def test_thousands_of_bookings_fit_on_a_page_with_the_degraded_one_first(draw, columns):
    many = [booking(f"job-{n}", n % 3 * 24, 72) for n in range(3012)]
    lines = draw(week([*many, booking("予約" * 7, 96, 120, "degraded")]), columns)
    assert len(lines) < 50
    assert max(map(cell_len, lines)) <= columns
    first = lines[lines.index("Bookings") + 2]
    assert "!" in first
    assert cell_len(first) == cell_len(row(lines, "job-0"))
    levels = row(lines, "3,001 more").split()[-1]
    assert [level for level, _ in itertools.groupby(levels)] == ["▃", "▅", "█", "·"]


@pytest.mark.parametrize(
    ("length", "label"),
    [
        (10, "|"),
        (60_000, "|:00:15"),
        (12 * HOUR, "|03:00"),
        (9 * WEEK, "|Jan "),
        (520 * WEEK, "|20"),
    ],
)
def test_the_axis_suits_the_span(draw, length, label):
    lines = draw(week(length=length))
    assert label in lines[lines.index("Free room") + 1]

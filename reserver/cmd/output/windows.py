"""Lays out bookings and maintenance windows."""

from collections.abc import Mapping, Sequence

import msgspec

from reserver.cmd.output import humanize
from reserver.cmd.output.terminal import Row, TextOutput
from reserver.model.messages.results import NotMoved
from reserver.model.messages.time_results import Booking, Maintenance
from reserver.model.specs.request import Request
from reserver.model.text import list_names

_MOST_HOSTS = 20


def show_booking(out: TextOutput, booking: Booking) -> None:
    out.heading(f"Booking {booking.name}")
    out.fields(
        {
            "state": booking.state,
            "reason": booking.reason,
            "project": booking.project,
            "start": humanize.date_and_time(booking.start),
            "end": humanize.date_and_time(booking.end),
            "slots": f"{booking.slots:,}, with {booking.used:,} in use",
            "each slot": _slot_size(booking),
            "hosts": list_names(booking.hosts, _MOST_HOSTS),
        }
    )


def list_bookings(out: TextOutput, bookings: Sequence[Booking], title: str = "") -> None:
    rows = [
        {
            "name": each.name,
            "state": each.state,
            **_times(each),
            "used": f"{each.used}/{each.slots}",
            "project": each.project,
            "each slot": _slot_size(each),
            "reason": each.reason,
        }
        for each in bookings
    ]
    out.table(
        rows, title, optional=["end (UTC)", "project", "each slot", "reason"], wrap=["reason"]
    )


def show_maintenance(out: TextOutput, window: Maintenance) -> None:
    out.heading(f"Maintenance {window.name}")
    out.fields(
        {
            "state": window.state,
            "empties from": humanize.date_and_time(window.empties_from),
            "start": humanize.date_and_time(window.start),
            "end": humanize.date_and_time(window.end),
            "hosts": list_names(window.hosts, _MOST_HOSTS),
        }
    )


def list_maintenance(out: TextOutput, windows: Sequence[Maintenance], title: str = "") -> None:
    rows = [
        {"name": each.name, "state": each.state, **_times(each), "hosts": list_names(each.hosts, 3)}
        for each in windows
    ]
    out.table(rows, title, optional=["end (UTC)"], wrap=["hosts"])


def list_left_running(
    out: TextOutput, stuck: Sequence[tuple[str, NotMoved]], names: Mapping[str, str]
) -> None:
    """Each instance comes with its window's name. `names` maps the instances' ids to theirs."""
    rows = [
        {"window": window, "id": e.instance, "name": names.get(e.instance), "reason": e.reason}
        for window, e in stuck
    ]
    out.table(rows, "Still on their hosts", optional=["name"], wrap=["reason"])


def _times(window: Booking | Maintenance) -> Row:
    return {
        "start (UTC)": humanize.to_the_minute(window.start),
        "end (UTC)": humanize.to_the_minute(window.end),
    }


def _slot_size(booking: Booking) -> str:
    # Only these fields are read, since a newer worker may send some that are not known here.
    sized = {name: each for name, each in booking.request.items() if name in ("resources", "parts")}
    return humanize.amounts(msgspec.convert(sized, Request).size())

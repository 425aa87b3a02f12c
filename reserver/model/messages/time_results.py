"""What callers get back about bookings, maintenance windows, the calendar and usage."""

from typing import Any

from reserver.model.messages.results import NotMoved, View
from reserver.model.specs.request import Resources


class Booking(View, frozen=True):
    name: str
    project: str
    state: str  # upcoming, active, degraded, ended, cancelled or refused
    start: str
    end: str
    slots: int
    used: int
    reason: str | None
    hosts: tuple[str, ...] = ()  # where its slots are now
    request: dict[str, Any] = {}


class Maintenance(View, frozen=True):
    name: str
    state: str  # upcoming, emptying, active, stuck, ended or cancelled
    start: str
    end: str
    hosts: tuple[str, ...]
    empties_from: str
    stuck: tuple[NotMoved, ...]  # They are left running.


class FreeRoom(View, frozen=True):
    """What could be booked for all of one step of the calendar, summed over the hosts."""

    start: str
    end: str
    free: Resources


class Calendar(View, frozen=True):
    start: str
    end: str
    bookings: tuple[Booking, ...]
    maintenance: tuple[Maintenance, ...]
    capacity: Resources  # of the agents' hosts and pools that are up now
    steps: tuple[FreeRoom, ...]


class Usage(View, frozen=True):
    project: str
    hours: dict[str, float]  # each class's amount times hours

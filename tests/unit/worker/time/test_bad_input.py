"""Times and windows that are refused by name."""

import time

import pytest

from reserver.errors import BadInput
from tests.world import World, flat, vcpu


@pytest.fixture
def berlin(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ({"start": "+2h", "end": "+1h"}, "end: .* is not after the start"),
        ({"start": "2020-01-01T00:00Z", "end": "+1h"}, "start: .* is in the past"),
        ({"start": "2027-10-31T02:30", "duration": 60}, r"start: .* ambiguous.*02:30:00\+02:00 or"),
        ({"start": "+1h", "end": "2027-03-28T02:30"}, "end: .* does not exist"),
        ({"start": "2031-01-01", "duration": 60}, "start: .* horizon, which is 730 days"),
        ({"start": "+700d", "duration": 40 * 86400}, "duration: .* horizon"),
        ({"start": "monday", "duration": 60}, "start: expected a time such as"),
        ({"start": "+", "duration": 60}, "start: expected a time such as"),
        ({"start": "0001-01-01", "duration": 60}, "start: expected a time such as"),
        ({"start": "now"}, "end: give either"),
        ({"start": "now", "end": "+1h", "duration": 60}, "end: give either"),
        ({"start": "now", "duration": 0}, "duration: expected a time above 0"),
    ],
)
def test_a_bad_window_is_refused(berlin, times, message):
    with World(flat(1)) as world:
        with pytest.raises(BadInput, match=message):
            world.client.booking_create("job", vcpu(), **times)
        with pytest.raises(BadInput, match=message):
            world.client.maintenance_create("work", "a", **times)
        assert world.client.booking_list() == world.client.maintenance_list() == []


def test_a_local_time_is_shown_in_utc(berlin):
    with World(flat(1)) as world:
        booking = world.client.booking_create(
            "job", vcpu(), start="2027-07-05T09:00", end="2027-12-01"
        )
        assert (booking.start, booking.end) == (
            "2027-07-05T07:00:00.000Z",
            "2027-11-30T23:00:00.000Z",
        )


@pytest.mark.parametrize(
    "fields",
    [
        {"lifetime": 0},
        {"lifetime": 10**9},
        {"at_end": "burn"},
        {"priority": 1.5},
        {"priority": 10**7},
        {"booking": "nothing"},
        {"preemptible": True, "booking": "job"},
    ],
)
def test_a_bad_field_is_named(fields):
    with World(flat(1)) as world, pytest.raises(BadInput, match=next(iter(fields))):
        world.client.boot(vcpu(**fields))

"""Usage, the default quota and the calendar."""

import pytest

from reserver.client import Client
from reserver.worker.housekeeping import archive
from tests.unit.worker.time.clock import HOUR, at
from tests.world import World, flat, vcpu, vm


def test_usage_follows_resizes_and_evictions_and_outlives_the_archive():
    host = {"name": "a", "inventory": {"VCPU": 8, "DISK_GB": 100}}
    with World([host], archive_after=60) as world:
        client = world.client
        client.reserve(vcpu(project="only-held"))
        client.boot(vm(10, name="job", project="p", lifetime=2 * HOUR))
        world.skip(HOUR)
        middle = at(world, 0)
        client.instance_resize("job", {"VCPU": 3}, project="p")
        world.skip(2 * HOUR)
        client.instance_release("job", project="p")
        world.skip(HOUR)
        (before,) = client.usage()
        assert before.hours == pytest.approx({"VCPU": 1 + 3 * 59 / 60, "DISK_GB": 30}, abs=0.02)
        archive.archive_some(world.ledger, world.timeouts)
        assert not world.admin.list()
        assert client.usage() == [before]
        halves = client.usage(end=middle) + client.usage(start=middle, project="p")
        assert [round(each.hours["DISK_GB"]) for each in halves] == [10, 20]
        assert sum(each.hours["VCPU"] for each in halves) == pytest.approx(before.hours["VCPU"])
        assert Client(world.workers[0], {"project_id": "q", "roles": ["member"]}).usage() == []


def test_the_default_quota_binds_every_project_with_no_limit_of_its_own():
    with World(flat(20), workers=2) as world:
        world.admin.quota_set("big", {"VCPU": 5})
        world.admin.quota_set(limits={"VCPU": 2}, default=True)
        world.at_once([vcpu(project=each) for each in ["new"] * 6 + ["big"] * 6])
        assert [
            (q.project, q.limits, q.used.get("VCPU"), q.by_default)
            for q in world.admin.quota_list()
        ] == [
            ("(default)", {"VCPU": 2}, None, ()),
            ("big", {"VCPU": 5}, 5, ()),
            ("new", {"VCPU": 2}, 2, ("VCPU",)),
        ]
        booking = world.client.booking_create("b", vcpu(3, project="x"), start="+1h", duration=60)
        assert "quota of 2" in booking.reason
        world.admin.quota_set(limits={"VCPU": None}, default=True)
        assert world.client.boot(vcpu(project="new")).state == "committed"


def test_the_calendar_shows_what_could_still_be_booked():
    with World(flat(4, 4)) as world:
        client, start, end = world.client, at(world, 0), at(world, 56 * HOUR)
        client.boot(vcpu(host="a", lifetime=1.5 * HOUR))
        client.boot(vcpu(host="a", preemptible=True))
        client.booking_create("job", vcpu(2, host="a"), start="+3.5h", duration=HOUR)
        client.maintenance_create("work", "b", start="+6.5h", duration=600)
        shown = client.calendar(start=start, end=end)
        assert [each.free["VCPU"] for each in shown.steps[:9]] == [7, 7, 8, 6, 6, 8, 4, 8, 8]
        assert [each.name for each in (*shown.bookings, *shown.maintenance)] == ["job", "work"]
        assert not Client(world.workers[0], {"project_id": "q", "roles": []}).calendar().bookings

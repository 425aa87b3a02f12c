"""Maintenance windows."""

import pytest

from reserver.client import Client
from reserver.errors import Refused
from tests.unit.worker.time.clock import HOUR
from tests.world import World, flat, vcpu


def hosts_of(world):
    return {each.name: each.host for each in world.admin.instance_list()}


def test_a_window_empties_its_hosts_in_time_and_returns_them():
    hosts = [*flat(4, rack="r7"), {"name": "b", "inventory": {"VCPU": 2}}]
    with World(hosts, maintenance_lead=600) as world:
        world.client.boot(vcpu(name="stays", host="a"))
        world.client.maintenance_create("friday", rack="r7", start="+1h", duration=HOUR)
        world.client.boot(vcpu(name="long"))
        world.client.boot(vcpu(name="short", lifetime=3200))
        assert hosts_of(world) == {"stays": "a", "long": "b", "short": "a"}
        world.skip(3010)
        assert hosts_of(world) == {"stays": "b", "long": "b", "short": "a"}
        assert any(each.state == "migrated" for each in world.sent)
        assert "has maintenance from" in world.client.boot(vcpu()).reason
        world.skip(600)
        assert (world.guests("a"), world.admin.maintenance_list()[0].state) == ([], "active")
        world.skip(HOUR)
        assert world.admin.maintenance_list()[0].state == "ended"
        assert world.client.boot(vcpu()).instances[0].host == "a"


def test_what_cannot_move_is_left_running_and_shown_as_stuck():
    with World(flat(2)) as world:
        (guest,) = world.client.boot(vcpu(preemptible=True)).instances
        window = world.client.maintenance_create("now", "a", start="now", duration=HOUR)
        assert (window.state, [each.instance for each in window.stuck]) == ("stuck", [guest.id])
        assert world.guests("a") == ["running"]
        assert [each.kind for each in world.findings()] == ["maintenance-stuck"]
        member = Client(world.workers[0], {"project_id": "other", "roles": ["member"]})
        assert [each.stuck for each in member.calendar().maintenance] == [()]
        assert world.client.maintenance_cancel("now").state == "cancelled"
        assert world.client.boot(vcpu()).state == "committed"


def test_bookings_are_placed_again_or_the_window_is_refused():
    with World(flat(2, 2)) as world:
        client = world.client
        (host,) = client.booking_create("job", vcpu(2), start="+2h", duration=HOUR).hosts
        first = client.maintenance_create("first", host, start="+2h", duration=2 * HOUR)
        (other,) = client.booking_show("job").hosts
        assert other != host
        with pytest.raises(Refused, match="the booking 'job'"):
            client.maintenance_create("second", other, start="+2h", duration=HOUR)
        both = client.booking_create("both", vcpu(2, count=2), start="earliest", duration=3 * HOUR)
        assert both.start == first.end

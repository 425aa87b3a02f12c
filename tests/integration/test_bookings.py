"""Bookings and boots that race for the same room, through two workers on a real database."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration import cloud as clouds

HOSTS = [{"name": f"host-{n}", "inventory": {"VCPU": 5}} for n in range(10)]
ONE = {"resources": {"VCPU": 1}}
WINDOW = {"start": "+10h", "duration": 3600}


@pytest.mark.parametrize("database", ["postgresql", "mariadb"])
def test_two_hundred_parallel_bookings_for_fifty_slots_give_exactly_fifty(tmp_path, database):
    with clouds.running(tmp_path, {}, database=database) as cloud:
        daemons = [cloud.compute("simulator", HOSTS), cloud.worker("one"), cloud.worker("two")]
        for each in daemons:
            clouds.until(each.is_ready)
        client = cloud.client()

        def race(requests):
            """Each number is a booking, and each request a boot. Give how many of each fitted."""

            def send(each):
                if isinstance(each, dict):
                    return "boot", client.boot(each).state == "committed"
                return "booking", client.booking_create(
                    f"b{each}", ONE, **WINDOW
                ).state != "refused"

            random.Random(1).shuffle(requests)
            with ThreadPoolExecutor(len(requests)) as pool:
                outcomes = list(pool.map(send, requests))
            return outcomes.count(("booking", True)), outcomes.count(("boot", True))

        # These boots end before the window, so they share the counters and take none of its room.
        assert race([*range(200), *[ONE | {"lifetime": 3600}] * 30]) == (50, 30)
        assert client.boot(ONE).state == "reverted"
        booked = [each.name for each in client.booking_list() if each.state == "upcoming"]
        for name in booked[:20]:
            client.booking_cancel(name)
        client.instance_release(each.id for each in client.instance_list())
        # These have no end, so each takes the room of a slot.
        assert sum(race([*range(200, 230), *[ONE] * 30])) == 20
        assert not client.audit().findings

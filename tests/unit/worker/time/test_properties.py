"""Random bookings, lifetimes and extensions, against a timeline that is added up by brute force.

Windows lie on a grid, and everything else happens between its lines, so that no answer depends on
the milliseconds that a call takes.
"""

import collections
import datetime
import math
import random
from typing import NamedTuple

import pytest

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model.storage.records import BookingRecord
from reserver.model.text import timestamp
from tests.world import World

GRID, TTL = 1_000_000, 300_000
HOSTS = {"a": {"VCPU": 4, "DISK_GB": 12}, "b": {"VCPU": 6, "DISK_GB": 8}}
QUOTA = {"VCPU": 8, "DISK_GB": 100}


class Use(NamedTuple):
    owner: str
    host: str
    size: dict
    start: float
    end: float
    keeps_disk: bool
    is_firm: bool = True

    def has(self, resource, at):
        lasts = resource == "DISK_GB" and self.keeps_disk
        return self.size.get(resource, 0) * (self.start <= at and (lasts or at < self.end))


def ms(text):
    return round(datetime.datetime.fromisoformat(text).timestamp() * 1000) if text else math.inf


def overbooked(uses):
    for at in {each.start for each in uses}:
        for resource, limit in QUOTA.items():
            if sum(each.has(resource, at) for each in uses) > limit:
                return True
            for host, capacity in HOSTS.items():
                there = (each for each in uses if each.host == host and each.is_firm)
                if sum(each.has(resource, at) for each in there) > capacity[resource]:
                    return True
    return False


def fits(uses, new, count=1):
    """Whether there is any way to spread that many of the new one over the hosts."""
    spreads = (["a"] * on_a + ["b"] * (count - on_a) for on_a in range(count + 1))
    return any(not overbooked([*uses, *(new._replace(host=h) for h in each)]) for each in spreads)


class Run:
    def __init__(self, world, seed):
        self.world, self.client, self.rng = world, world.client, random.Random(seed)
        self.origin, self.line, self.named = world.ms, 0, 0
        self.requests, self.outcomes = {}, collections.Counter()
        self.client.quota_set("default", QUOTA)
        world.skip(200)

    def uses(self):
        """An instance in a slot is counted by that slot."""
        found, now = [], self.world.ms
        for each in self.bookings():
            term = max(now, each.starts_at), each.ends_at, each.spec.keeps_disk
            found += (Use(each.name, slot.host, each.spec.resources, *term) for slot in each.slots)
        booked = {each.owner for each in found}
        for each in self.client.instance_list():
            if each.booking not in booked:
                keeps = self.requests[each.name]["at_end"] == "keep"
                size = each.allocations.get(each.host, {})
                end = ms(each.ends_at)
                found.append(Use(each.name, each.host, size, now, end, keeps, not each.preemptible))
        return found

    def bookings(self):
        return [b for b in self.world.ledger.read(Reader.windows, BookingRecord) if b.live_name]

    def instances(self, *states):
        return [each for each in self.client.instance_list() if each.state in states]

    def request(self, **fields):
        self.named += 1
        size = {"VCPU": self.rng.randint(1, 4), "DISK_GB": self.rng.randint(1, 3)}
        at_end = self.rng.choice(["keep", "release", "release"])
        self.requests[name := f"n{self.named}"] = {"resources": size, "at_end": at_end} | fields
        return name, self.requests[name]

    def use(self, name, start, end):
        request = self.requests[name]
        return Use(name, "", request["resources"], start, end, request["at_end"] == "keep")

    def lifetime(self):
        return self.rng.randrange(4) * GRID + self.rng.choice([100_000, 600_000])

    def on_grid(self, lines):
        return self.origin + (self.line + lines) * GRID

    def expect(self, what, should, did):
        assert did == should, f"{what} should {'' if should else 'not '}have fitted"
        self.outcomes[what, did] += 1

    def boot(self):
        life, now = self.lifetime() if self.rng.random() < 0.9 else math.inf, self.world.ms
        name, request = self.request(lifetime=life / 1000 if life < math.inf else None)
        # It may have to wait for pre-emptible guests, which adds their grace to its hold.
        should = fits(self.uses(), self.use(name, now, now + TTL + life))
        holds = self.rng.random() < 0.2
        found = (self.client.reserve if holds else self.client.boot)(request | {"name": name})
        self.expect("a boot", should, found.state != "reverted")
        for each in found.instances:
            latest = ms(found.expires_at) if holds else self.world.ms
            assert ms(each.ends_at) == pytest.approx(latest + life, abs=1000)

    def boot_preemptible(self):
        name, request = self.request(preemptible=True, at_end="release", lifetime=1600)
        self.client.boot(request | {"name": name})

    def commit(self):
        for each in self.instances("held"):
            assert self.client.commit(each.reservation).state == "committed"

    def release(self):
        if found := self.instances("running", "evicted"):
            self.client.instance_release(self.rng.choice(found).id)

    def extend_instance(self):
        if found := [each for each in self.instances("running") if not each.booking]:
            name, life = self.rng.choice(found).name, self.lifetime()
            longer = (u._replace(end=u.start + life) if u.owner == name else u for u in self.uses())
            should = not overbooked(list(longer))
            self.expect(
                "an extension", should, succeeds(self.client.instance_extend, name, life / 1000)
            )

    def book(self):
        first, lines, count = (self.rng.randint(1, most) for most in (4, 2, 3))
        name, request = self.request(count=count)
        start, end = self.on_grid(first), self.on_grid(first + lines)
        should = fits(self.uses(), self.use(name, start, end), count)
        found = self.client.booking_create(
            name, request, start=timestamp(start), end=timestamp(end)
        )
        self.expect("a booking", should, found.state != "refused")

    def book_earliest(self):
        length, count = self.rng.randrange(3) * GRID + 250_000, self.rng.randint(1, 3)
        (name, request), uses, now = self.request(count=count), self.uses(), self.world.ms
        starts = sorted({now, *(each.end for each in uses if each.end < math.inf)})
        first = next((s for s in starts if fits(uses, self.use(name, s, s + length), count)), None)
        found = self.client.booking_create(name, request, start="earliest", duration=length / 1000)
        self.expect("an earliest booking", first is not None, found.state != "refused")
        if first is not None:
            assert ms(found.start) == pytest.approx(first, abs=1000 * (first == now))
            self.client.booking_cancel(name)  # It is off the grid.

    def extend_booking(self):
        if found := self.bookings():
            booking, uses = self.rng.choice(found), self.uses()
            name, end = booking.name, booking.ends_at + self.rng.randint(1, 4) * GRID
            should = not overbooked([u._replace(end=end) if u.owner == name else u for u in uses])
            if not self.client.booking_show(name).used:
                anew = self.use(name, max(self.world.ms, booking.starts_at), end)
                should = fits([u for u in uses if u.owner != name], anew, len(booking.slots))
            did = succeeds(self.client.booking_extend, name, end=timestamp(end))
            self.expect("a booking's extension", should, did)

    def boot_into_slot(self):
        if found := [each for each in self.client.booking_list() if each.state == "active"]:
            booking = self.rng.choice(found)
            name, _ = self.request(at_end=self.requests[booking.name]["at_end"])
            did = self.client.boot({"name": name, "booking": booking.name}).state == "committed"
            self.expect("a boot into a slot", booking.used < booking.slots, did)

    def cancel(self):
        if found := self.bookings():
            self.client.booking_cancel(self.rng.choice(found).name)

    def let_time_pass(self):
        self.line += 1
        self.world.skip((self.on_grid(0) + 200_000 - self.world.ms) / 1000)
        assert {each.state for each in self.client.booking_list()}.isdisjoint(["degraded"])


def succeeds(call, *arguments, **named):
    try:
        call(*arguments, **named)
    except Refused:
        return False
    return True


STEPS = {
    Run.boot: 5,
    Run.boot_preemptible: 2,
    Run.commit: 1,
    Run.release: 2,
    Run.extend_instance: 3,
    Run.book: 4,
    Run.book_earliest: 2,
    Run.extend_booking: 3,
    Run.boot_into_slot: 3,
    Run.cancel: 0.5,
    Run.let_time_pass: 3,
}


def play(seed, steps=40):
    with World([{"name": name, "inventory": each} for name, each in HOSTS.items()]) as world:
        run = Run(world, seed)
        for step in run.rng.choices(list(STEPS), list(STEPS.values()), k=steps):
            step(run)
            world.run()
            assert not overbooked(run.uses()), f"seed {seed}, after {step.__name__}"
        assert not world.findings()
    return run.outcomes


def test_nothing_is_overbooked_and_nothing_that_fits_is_refused():
    outcomes = sum(map(play, range(12)), collections.Counter())
    assert len(outcomes) == 12, f"each of the six should both fit and be refused: {outcomes}"

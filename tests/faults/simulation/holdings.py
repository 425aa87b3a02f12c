"""Who has how many VCPUs of what, and from when until when. Sums are taken instant by instant."""

import math
from typing import NamedTuple

from tests.faults.simulation.ledger_view import is_live, vcpus

QUOTA = "quota"  # in the place of a provider's path


class Holding(NamedTuple):
    kind: str  # instance, slot, earmark or head
    owner: object
    path: str
    amount: int
    start: int
    end: float
    rank: float  # A higher one may evict a lower, and firm work has the highest.
    slot: tuple | None = None  # that an instance is in

    @property
    def is_firm(self):
        return self.rank == math.inf

    def covers(self, at):
        return self.start <= at < self.end


def rank(spec):
    return spec.get("priority", 0) if spec.get("preemptible") else math.inf


def holdings(view):
    """By kind, owner and path. An instance that is being evicted or dropped has none."""
    found = {}
    for each in (*_of_instances(view), *_of_bookings(view), *_of_earmarks(view)):
        # Two claims of one instance on one provider are a resize in place.
        if each[:3] not in found or found[each[:3]].amount < each.amount:
            found[each[:3]] = each
    return found


def load(held, path, at):
    """What these holdings need at that instant. A slot and its instance count once."""
    there = [each for each in held if each.path == path and each.covers(at)]
    slots = {each.owner: each.amount for each in there if each.kind == "slot"}
    return sum(max(0, each.amount - slots.get(each.slot, 0)) for each in there)


def _of_instances(view):
    for claim in view.claims.values():
        instance = view.instances[claim.instance_id]
        if claim.state in ("dropping", "dropped") or (instance.eviction and is_live(instance)):
            continue
        if instance.project != "default":  # A foreign guest takes its room without asking.
            continue
        end = instance.lifetime["ends_at"] if instance.lifetime else math.inf
        slot = instance.slot and (instance.slot["booking"], instance.slot["number"])
        sizes = vcpus(claim.allocations)
        for path, amount in sizes.items():
            yield Holding("instance", instance.id, path, amount, 0, end, rank(instance.spec), slot)
        yield Holding("instance", instance.id, QUOTA, sum(sizes.values()), 0, end, math.inf, slot)


def _of_bookings(view):
    for booking in view.bookings.values():
        window = booking.starts_at, booking.ends_at, math.inf
        for number, (_, allocations, _) in enumerate(booking.slots if booking.live_name else ()):
            sizes = vcpus(allocations)
            for path, amount in (*sizes.items(), (QUOTA, sum(sizes.values()))):
                yield Holding("slot", (booking.id, number), path, amount, *window)


def _of_earmarks(view):
    for reservation in view.reservations.values():
        if mark := reservation.earmark:
            term = mark["term"]
            window = term.get("start", 0), term.get("end", math.inf), rank(term)
            for scope, amounts in mark["charges"].items():
                for name, amount in amounts.items():
                    if scope.startswith("host:") and name.endswith(":VCPU"):
                        path = scope.removeprefix("host:") + name.removesuffix(":VCPU")
                        yield Holding(mark["kind"], reservation.id, path, amount, *window)

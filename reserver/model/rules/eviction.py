"""How an instance ends by itself, or yields its room: it is marked, asked to stop, and dropped.

As with any claim, the room is free only once the host has answered the drop.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from reserver.model.kinds import MOVING
from reserver.model.query import Selection
from reserver.model.rules import claims, instances, power, quarantine
from reserver.model.specs.term import FOREVER, end_of_life
from reserver.model.storage.records import Eviction, InstanceRecord, Lifetime, ReservationRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import timestamp

# The notice comes this long before the guest is asked to stop, or halfway there if that is later.
NOTICE_MS = 600_000
_POLL_MS = 5000


def set_end(
    instance: InstanceRecord, own_end: int, latest: int | None, grace_ms: int, now: int
) -> None:
    """`latest` is the end of its booking or of its hold's interval, if it has one."""
    if (ends_at := min(own_end, latest or FOREVER)) >= FOREVER:
        instance.lifetime = None
        return
    instance.lifetime = Lifetime(ends_at, max(0, min(grace_ms, (ends_at - now) // 2)), own_end)
    stop_at = instance.lifetime.stop_at
    if instance.state in ("held", "evicted"):  # The commit sets the real end.
        instance.due_at = instance.due_at if instance.is_being_evicted else stop_at
    elif not instance.eviction:
        instance.due_at = max(stop_at - NOTICE_MS, (now + stop_at) // 2)


def start_lifetime(instance: InstanceRecord, grace_ms: int, now: int) -> None:
    """At the commit. It can only shorten what the hold had."""
    if instance.lifetime:
        set_end(instance, end_of_life(instance.spec, now), instance.lifetime.ends_at, grace_ms, now)


def hold_term(
    reservation: ReservationRecord,
    held: Sequence[InstanceRecord],
    found: Selection,
    grace_ms: int,
    now: int,
) -> None:
    """Give newly placed instances their slots, and the latest end that they can have."""
    end = end_of_life(reservation.spec, reservation.expires_at or now)
    for instance, slot in itertools.zip_longest(held[: len(found.placements)], found.slots):
        instance.slot = slot
        set_end(instance, end, found.booked_until, grace_ms, now)


def extend_hold(unit: UnitOfWork, grace_ms: int, now: int) -> None:
    """Its instances' lifetimes may begin as late as the reservation's new deadline."""
    reservation = unit.reservation
    if reservation.kind in MOVING or not reservation.spec.lifetime:
        return
    end = end_of_life(reservation.spec, reservation.expires_at or now)
    for each in unit.instances.values():
        if each.lifetime and each.state in ("held", "evicted"):
            set_end(each, end, each.lifetime.ends_at if each.slot else None, grace_ms, now)


def mark(
    unit: UnitOfWork,
    instance: InstanceRecord,
    cause: Literal["preempted", "lifetime", "cancelled"],
    reason: str,
    deadline: int,
    now: int,
    by: str,
) -> None:
    if instance.live and not instance.eviction:
        instance.eviction, instance.due_at = Eviction(cause, reason, deadline), deadline
        instance.reason = _being_evicted(instance.eviction)
        instances.note(instance, now, by, f"it is being evicted, because {reason}")
        unit.announce(instance, "evicting")


def take_due_step(unit: UnitOfWork, instance: InstanceRecord, now: int, by: str) -> None:
    """What its `due_at` was set for. `reconcile.settle` does the rest of an eviction."""
    if instance.due_at is None or instance.due_at > now:
        return
    life = instance.lifetime
    if instance.is_being_evicted:
        instance.due_at = now + _POLL_MS  # It stays due while it is held or in quarantine.
    elif life is None or not instance.live:
        instance.due_at = None
    elif now < life.stop_at:
        instance.due_at = life.stop_at
        instances.note(instance, now, by, f"its time is up at {timestamp(life.ends_at)}")
        unit.announce(instance, "ending")
    else:
        # Even if this comes late, the guest gets some time to shut down.
        deadline = max(life.ends_at, now + life.grace_ms // 2)
        reason = f"its time was up at {timestamp(life.ends_at)}"
        mark(unit, instance, "lifetime", reason, deadline, now, by)


def advance(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    own, eviction = unit.claims[instance.id], instance.eviction
    if not (eviction and instance.live) or instance.state == "held" or quarantine.any_in(own):
        return
    claim, route = claims.current(own), unit.routes.get(claims.current(own).host)
    is_off = instance.state == "stopped" and claim.state == "running" and not claim.purpose
    if now >= eviction.deadline or (not instance.move and (is_off or not route or route.fenced)):
        _end(unit, instance, eviction, now)
        return
    if not instance.move and claim.state in ("starting", "running") and claim.purpose != "stop":
        power.decide(instance, claim, "stop", now, "eviction")
    instance.reason = _being_evicted(eviction)


def _being_evicted(eviction: Eviction) -> str:
    return f"it is being evicted by {timestamp(eviction.deadline)}, because {eviction.reason}"


def _end(unit: UnitOfWork, instance: InstanceRecord, eviction: Eviction, now: int) -> None:
    own = unit.claims[instance.id]
    last = claims.current(own)
    if instance.spec.keeps_disk:
        for claim in own:
            claims.drop(claim, now, erase=False)
        instances.transition(instance, "evict")
        instances.meter(instance, now)
        instance.eviction, instance.due_at = replace(eviction, kept=last.number), None
    else:
        instances.release(unit, instance, now)
    disk = "its disk is kept" if instance.spec.keeps_disk else "it is released"
    instance.reason = f"it was evicted, because {eviction.reason}"
    instances.note(instance, now, last.host, f"{instance.reason}; {disk}")

"""Which orders are due, what they say, and what an answer means.

The claims are the outbox: one with a due time has an order that is sent until it is answered.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from reserver.model import validation
from reserver.model.messages.ceilings import ceilings_of
from reserver.model.messages.guests import MISSING, GuestDetails
from reserver.model.messages.orders import NEEDS_ROOM, Answer, Order, Purpose, Wanted
from reserver.model.rules import claims, instances, live_moves, power, quarantine, reconcile
from reserver.model.specs.host import own_and_pooled, totals
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork

# How a claim's error begins if its agent was not reached, as opposed to having refused.
NO_ANSWER = "no answer"

_WANTED: dict[str, Wanted] = {
    "held": "checked",
    "offered": "prepared",
    "prepared": "prepared",
    "stopping": "stopped",
    "stopped": "stopped",
    "sending": "migrated",
    "locating": "located",
    "dropping": "dropped",
    "dropped": "dropped",
}


def may_order(unit: UnitOfWork, claim: ClaimRecord) -> bool:
    """The one gate that every order passes: it holds back an instance that is in quarantine.

    A dropped claim passes, because its room is already free and its guest must go in any case.
    """
    instance, own = unit.instances[claim.instance_id], unit.claims[claim.instance_id]
    if claim.state == "dropped" or not claim.backend.takes_orders:
        return claim.backend.takes_orders
    return not (quarantine.any_in(own) or live_moves.awaits_source(instance, claim, own))


def issue(unit: UnitOfWork, to_order: Iterable[ClaimRecord]) -> list[Order]:
    """The orders of those claims that pass the gate. No other order changes anything."""
    return [_order(unit, claim) for claim in to_order if may_order(unit, claim)]


def take_due(unit: UnitOfWork, now: int, lease_ms: int) -> set[str]:
    """The ids of the claims to order now. Cleanup leaves them alone for the length of a lease."""
    reconcile.settle(unit, now)
    due = [each for each in unit.all_claims() if each.due_at is not None and each.due_at <= now]
    for claim in due:
        claim.due_at = now + lease_ms
    return {claim.id for claim in due if may_order(unit, claim)}


def question(host: str, epoch: str, claim: str, instance: str) -> Order:
    """The order that asks for a guest's description. The ledger need not have the claim."""
    return Order(claim, host, epoch, 0, "described", instance, instance, {}, claim)


def record_answer(unit: UnitOfWork, claim: ClaimRecord, answer: Answer, now: int) -> None:
    """Apply the answer to the claim's current order. The flow deals with a refused offer."""
    instance = unit.instances[claim.instance_id]
    if answer.outcome == "done":
        _record_done(instance, claim, answer, now)
        return
    claim.error = validation.storable(answer.reason or "no reason given")
    if claim.state == "prepared":
        claim.due_at = None  # the order to start will try again, and decide
    elif claim.state == "sending":
        live_moves.end_sending(instance, claim, f"{claim.host}: {claim.error}", now)
    elif claim.state != "starting" or claim.must_restart:
        return  # a guest that has run is never given up, so the order is repeated
    elif instance.move and instance.move.reservation == claim.reservation_id:
        claims.drop(claim, now, erase=False, error=f"could not start it: {claim.error}")
    elif claim.purpose not in ("stop", "reboot"):  # These may have found the guest running.
        instances.transition(instance, "fail")
        instances.meter(instance, now)
        instance.reason = f"{claim.host} could not start it: {claim.error}"
        # An earlier start may have worked and lost its answer, so the disk may hold data.
        claims.drop(claim, now, erase=False)


def note_progress(claim: ClaimRecord, progress: str | None) -> None:
    if progress or claim.guest:
        claim.guest = replace(claim.guest or GuestDetails(), progress=progress)


def _record_done(instance: InstanceRecord, claim: ClaimRecord, answer: Answer, now: int) -> None:
    if claim.state in ("offered", "starting", "stopping", "locating", "dropping"):
        claims.transition(claim, "answer", now)
    claim.due_at, claim.resends, claim.drop_undelivered = None, 0, False
    if claim.state not in GIVEN_UP:
        claim.error = None
    guest = answer.guest and power.with_hardware(claim, answer.guest)
    claim.guest = guest or claim.guest
    if claim.state == "running":
        claim.awaited_by, claim.must_restart = claim.reservation_id, False
        # An agent of release 0.1.0 does as it is told, and says no more.
        power.follow(instance, claim, guest or GuestDetails(instance.desired_power), now)
    elif claim.state == "stopped" and guest:
        power.follow_stop(instance, claim, guest, now)
    elif claim.state == "sending":
        live_moves.end_sending(instance, claim, None, now)
    elif answer.target and instance.move:
        instance.move = replace(instance.move, target=answer.target)


def wanted(instance: InstanceRecord, claim: ClaimRecord) -> Wanted:
    """The state that the claim's guest should be in."""
    return _WANTED.get(claim.state, instance.desired_power)


def _purpose(instance: InstanceRecord, claim: ClaimRecord) -> Purpose | None:
    if claim.state == "starting":
        return claim.purpose or ("start" if instance.desired_power == "running" else "stop")
    if claim.state == "running":
        return claim.purpose or "look"
    if claim.state == "stopping":
        # One that has yet to be started may be paused only because it was prepared.
        return None if claim.must_restart and not claim.purpose else "move"
    return claim.purpose if claim.purpose in ("receive", "sent") else None


def _order(unit: UnitOfWork, claim: ClaimRecord) -> Order:
    instance = unit.instances[claim.instance_id]
    route, state = unit.routes[claim.host], wanted(instance, claim)
    own, pooled = own_and_pooled(claim.host, claim.allocations)
    to_fit, from_pools = own if state in NEEDS_ROOM else {}, totals(pooled)
    inherit = claim.inherit or claim.state == "running"
    known = (c.guest for c in unit.claims[instance.id] if c.guest and c.guest.uuid)
    hardware = next(known, MISSING)
    return Order(
        claim=claim.id,
        host=claim.host,
        epoch=route.epoch,
        version=claim.version,
        state=state,
        instance=instance.id,
        name=instance.name,
        allocations=own | {claim.host: own.get(claim.host, {}) | from_pools} if pooled else own,
        disk=claim.disk,
        image=instance.spec.image,
        inherit=inherit,
        erase=claim.erase and not any(each.keep_disk for each in unit.claims[instance.id]),
        replaces=claim.replaces,
        ceilings=ceilings_of(claim.host, route.tree, to_fit),
        pooled=tuple(from_pools),
        purpose=_purpose(instance, claim),
        decision=f"{claim.version}@{claim.since}"
        if claim.state in ("starting", "running")
        else None,
        seed=instance.seed if state in NEEDS_ROOM and not inherit else None,
        uuid=hardware.uuid,
        mac=hardware.mac,
        target=instance.move.target if instance.move and state == "migrated" else None,
        may_power_off=not instance.is_being_evicted,
    )

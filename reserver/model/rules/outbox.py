"""Which orders are due, what they say, and what an answer means.

The claims are the outbox: one with a due time has an order that is sent until it is answered.
"""

from collections.abc import Iterable

from reserver.model import validation
from reserver.model.messages.ceilings import ceilings_of
from reserver.model.messages.orders import NEEDS_ROOM, Answer, Order, Wanted
from reserver.model.rules import claims, instances, quarantine, reconcile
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
    "dropping": "dropped",
    "dropped": "dropped",
}


def may_order(unit: UnitOfWork, claim: ClaimRecord) -> bool:
    """The one gate that every order passes: it holds back an instance that is in quarantine.

    A dropped claim passes, because its room is already free and its guest must go in any case.
    """
    return claim.backend.takes_orders and (
        claim.state == "dropped" or not quarantine.any_in(unit.claims[claim.instance_id])
    )


def issue(unit: UnitOfWork, to_order: Iterable[ClaimRecord]) -> list[Order]:
    """The orders of those claims that pass the gate. No order is made anywhere else."""
    return [_order(unit, claim) for claim in to_order if may_order(unit, claim)]


def take_due(unit: UnitOfWork, now: int, lease_ms: int) -> set[str]:
    """The ids of the claims to order now. Cleanup leaves them alone for the length of a lease."""
    reconcile.settle(unit, now)
    due = [each for each in unit.all_claims() if each.due_at is not None and each.due_at <= now]
    for claim in due:
        claim.due_at = now + lease_ms
    return {claim.id for claim in due if may_order(unit, claim)}


def record_answer(unit: UnitOfWork, claim: ClaimRecord, answer: Answer, now: int) -> None:
    """Apply the answer to the claim's current order. The flow deals with a refused offer."""
    instance = unit.instances[claim.instance_id]
    if answer.outcome == "done":
        if claim.state in ("offered", "starting", "stopping", "dropping"):
            claims.transition(claim, "answer", now)
        claim.due_at, claim.resends, claim.drop_undelivered = None, 0, False
        if claim.state not in GIVEN_UP:
            claim.error = None
        if claim.state == "running":
            if instance.state != "running":
                instances.transition(instance, "answer")
            claim.awaited_by, claim.must_restart = claim.reservation_id, False
        return
    claim.error = validation.storable(answer.reason or "no reason given")
    if claim.state == "prepared":
        claim.due_at = None  # the order to start will try again, and decide
    elif claim.state not in ("starting", "running") or claim.must_restart:
        return
    elif instance.move and instance.move.reservation == claim.reservation_id:
        claims.drop(claim, now, erase=False, error=f"could not start it: {claim.error}")
    else:
        instances.transition(instance, "fail")
        instance.reason = f"{claim.host} could not start it: {claim.error}"
        # An earlier start may have worked and lost its answer, so the disk may hold data.
        claims.drop(claim, now, erase=False)


def wanted(instance: InstanceRecord, claim: ClaimRecord) -> Wanted:
    """The state that the claim's guest should be in."""
    return _WANTED.get(claim.state, instance.desired_power)


def _order(unit: UnitOfWork, claim: ClaimRecord) -> Order:
    instance = unit.instances[claim.instance_id]
    route, state = unit.routes[claim.host], wanted(instance, claim)
    own, pooled = own_and_pooled(claim.host, claim.allocations)
    to_fit, from_pools = own if state in NEEDS_ROOM else {}, totals(pooled)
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
        inherit=claim.inherit or claim.state == "running",
        erase=claim.erase and not any(each.keep_disk for each in unit.claims[instance.id]),
        replaces=claim.replaces,
        ceilings=ceilings_of(claim.host, route.tree, to_fit),
        pooled=tuple(from_pools),
    )

"""How an operator's commit, cancel or retry ends the quarantine of a disputed claim."""

from msgspec.structs import replace

from reserver.model.rules import claims, live_moves, quarantine, reconcile, reservations
from reserver.model.states import MIGRATING
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork


def overrule(unit: UnitOfWork, now: int, by: str) -> None:
    """Let the ledger go on from what it has, in a way that never puts two guests on one disk."""
    for id, instance in unit.instances.items():
        reasons = {each.quarantine for each in unit.claims[id] if each.quarantine}
        if not reasons or quarantine.DUPLICATED in reasons:
            continue
        if instance.move:
            _catch_up(unit, instance, now, by)
        for claim in unit.claims[id]:
            new = not (claim.started or claim.inherit)
            if (claim.quarantine == quarantine.DISPUTED or new) and not contradicts_fence(
                unit, claim
            ):
                quarantine.lift_unconfirmed(claim, now)


def contradicts_fence(unit: UnitOfWork, claim: ClaimRecord) -> bool:
    """Its host is fenced, yet reports it active. Only `unfence`, or a new fence, settles that."""
    return (
        bool(claim.quarantine)
        and claim.reported_state in quarantine.ACTIVE
        and unit.routes[claim.host].fenced
    )


def would_restart(unit: UnitOfWork) -> bool:
    """Whether overruling would start a guest that has run before, and is not seen to run now."""
    return any(
        any(c.quarantine == quarantine.DISPUTED and c.started for c in own)
        and not any(c.quarantine and c.reported_state == "running" for c in own)
        for id, own in unit.claims.items()
        if unit.instances[id].live
    )


def would_boot(unit: UnitOfWork) -> bool:
    """Whether committing would start a guest that may have been committed, and moved, before."""
    return any(
        each.quarantine
        and quarantine.awaits_first_commit(each)
        and each.reported_state not in quarantine.ACTIVE
        for each in unit.all_claims()
    )


def cost_of_cancel(unit: UnitOfWork) -> str:
    """The end of a sentence that offers to cancel a hold, so as to keep a copy of one member."""
    held = sum(each.state == "held" for each in unit.instances.values())
    return ", which also removes the guests of the gang's other members" if held > 1 else ""


def undecided(unit: UnitOfWork) -> str | None:
    """The reservation that must be committed or cancelled: left alone, it would expire."""
    if reservations.undecided(unit.reservation):
        return unit.reservation.id
    for instance in unit.instances.values():
        committed = any(each.started for each in reconcile.destinations(unit, instance))
        if instance.move and not (instance.move.returning or committed):
            return instance.move.reservation
    return None


def vanished(unit: UnitOfWork, instance_id: str) -> bool:
    """Whether it once ran, and every host that should have its guest says that it has none."""
    left = [each for each in unit.claims[instance_id] if each.state != "dropped"]
    # With `keep_disk`, a copy has used its disk, and it may still be able to boot from that.
    return any(c.started for c in left) and all(
        c.reported_state == "missing" and not c.keep_disk for c in left
    )


def _catch_up(unit: UnitOfWork, instance: InstanceRecord, now: int, by: str) -> None:
    old = reconcile.source(unit, instance)
    new_claims = [
        each for each in reconcile.destinations(unit, instance) if each.state != "dropped"
    ]
    assert instance.move is not None
    if old.state in MIGRATING:
        live_moves.give_up(instance, "the ledger was restored")  # and ask where the guest is
    elif any(each.reported_state in quarantine.ACTIVE for each in new_claims):
        instance.move = replace(instance.move, live=False)
        for claim in new_claims:
            claim.purpose = None
            if claim.reported_state == "running":  # Any order to stop it is older than that.
                instance.desired_power = "running"
        # The move went on after the backup, so the source must wait for the destination.
        quarantine.lift_unconfirmed(old, now)
        reconcile.stop_source(unit, instance, now)
        # Another guest has its disk, so it has stopped. Asking a silent host would undo the move.
        if old.state == "stopping" and old.reported_state not in quarantine.ACTIVE:
            claims.transition(old, "answer", now)
    elif old.quarantine and (old.state, old.reported_state) == ("stopped", "running"):
        reason = f"the move was undone after the backup: the guest runs on {old.host}"
        reservations.give_up(unit.reservation, "cancelled", reason, now, by)
        reconcile.turn_back(unit, instance, now)

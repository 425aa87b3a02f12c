"""How an operator's word settles what a restore left in doubt."""

from reserver.model import claims, doubt, reservations, settling
from reserver.model.case import Case
from reserver.model.records import ClaimRecord, InstanceRecord


def overrule(case: Case, now: int, by: str) -> None:
    """The ledger goes on from here, in a way that never puts two guests on one disk."""
    for id, instance in case.instances.items():
        doubts = {each.doubt for each in case.claims[id] if each.doubt}
        if not doubts or doubt.RIVALLED in doubts:
            continue
        if instance.move:
            _catch_up(case, instance, now, by)
        for claim in case.claims[id]:
            new = not (claim.started or claim.inherit)
            if (claim.doubt == doubt.DISPUTED or new) and not belies_fence(case, claim):
                doubt.lift_unproven(claim, now)


def belies_fence(case: Case, claim: ClaimRecord) -> bool:
    """Only unfencing its host, or fencing it again, settles this."""
    return bool(claim.doubt) and claim.found in doubt.ACTIVE and case.routes[claim.host].fenced


def would_restart(case: Case) -> bool:
    """Whether overruling would start a guest that has run before, and is not seen to run now."""
    return any(
        any(c.doubt == doubt.DISPUTED and c.started for c in own)
        and not any(c.doubt and c.found == "running" for c in own)
        for id, own in case.claims.items()
        if case.instances[id].live
    )


def would_boot(case: Case) -> bool:
    """Whether committing would start a guest that may have been committed, and moved, before."""
    return any(
        each.doubt and doubt.is_new(each) and each.found not in doubt.ACTIVE
        for each in case.all_claims()
    )


def cost_of_cancel(case: Case) -> str:
    """The end of a sentence that offers to cancel a hold, so as to keep a copy of one member."""
    held = sum(each.state == "held" for each in case.instances.values())
    return ", which removes the guests of the gang's others" if held > 1 else ""


def undecided(case: Case) -> str | None:
    """The reservation that must be committed or cancelled: left alone, it would expire."""
    if reservations.undecided(case.reservation):
        return case.reservation.id
    for instance in case.instances.values():
        committed = any(each.started for each in settling.destinations(case, instance))
        if instance.move and not (instance.move.returning or committed):
            return instance.move.reservation
    return None


def vanished(case: Case, instance_id: str) -> bool:
    """Whether it once ran, and every host that should have its guest says that it has none."""
    left = [each for each in case.claims[instance_id] if each.state != "dropped"]
    # With `keep`, a copy had its disk, which it may well boot from again.
    return any(c.started for c in left) and all(c.found == "missing" and not c.keep for c in left)


def _catch_up(case: Case, instance: InstanceRecord, now: int, by: str) -> None:
    home = settling.source(case, instance)
    tries = [each for each in settling.destinations(case, instance) if each.state != "dropped"]
    if any(each.found in doubt.ACTIVE for each in tries):
        # The move went on after the backup, so the source must wait for the destination.
        doubt.lift_unproven(home, now)
        settling.stop_source(case, instance, now)
        # Another guest has its disk, so it has stopped. Asking a silent host would undo the move.
        if home.state == "stopping" and home.found not in doubt.ACTIVE:
            claims.move(home, "answer", now)
    elif home.doubt and (home.state, home.found) == ("stopped", "running"):
        reason = f"the move was undone after the backup: the guest runs on {home.host}"
        reservations.give_up(case.reservation, "cancelled", reason, now, by)
        settling.turn_back(case, instance, now)

"""How an operator's word settles what a restore left in doubt."""

from reserver.model import doubt, reservations, settling
from reserver.model.case import Case
from reserver.model.records import InstanceRecord


def overrule(case: Case, now: int, by: str) -> None:
    """The ledger goes on from here, in a way that never puts two guests on one disk."""
    for id, instance in case.instances.items():
        if instance.move and settling.source(case, instance).doubt not in (None, doubt.RIVALLED):
            _catch_up(case, instance, now, by)
        for claim in case.claims[id]:
            new = not (claim.started or claim.inherit)
            if claim.doubt == doubt.DISPUTED or (new and claim.doubt == doubt.UNREPORTED):
                doubt.lift_unproven(claim, now)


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
    return any(c.started for c in left) and all(c.found == "missing" for c in left)


def _catch_up(case: Case, instance: InstanceRecord, now: int, by: str) -> None:
    home = settling.source(case, instance)
    if any(each.found in doubt.ACTIVE for each in settling.destinations(case, instance)):
        # The move went on after the backup, so the source must wait for the destination.
        doubt.lift_unproven(home, now)
        settling.stop_source(case, instance, now)
    elif (home.state, home.found) == ("stopped", "running"):
        reason = f"the move was undone after the backup: the guest runs on {home.host}"
        reservations.give_up(case.reservation, "cancelled", reason, now, by)
        settling.turn_back(case, instance, now)

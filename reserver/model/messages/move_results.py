"""The three-part answer of a move or an evacuation: as planned, and as it ended."""

from reserver.model.kinds import KINDS
from reserver.model.messages.results import Moved, Moves, NotMoved, Reservation, Step
from reserver.model.states import GIVEN_UP, MIGRATING

# Of a destination's claim, from the commit until its host says that it has the guest.
ARRIVING = ("starting", *MIGRATING)


def job(kind: str, moves: list[Moved]) -> tuple[Step, ...]:
    """The steps of one reservation, whose instances take each step together."""
    return tuple(
        Step(op, each.instance, each.from_ if op in ("stop", "migrate", "drop") else each.to)
        for op in KINDS[kind].steps
        for each in moves
    )


def as_ended(begun: Moves, reservations: list[Reservation]) -> Moves:
    """A flow may have had to try another host, or to give up."""
    plans = {each.instance: each for each in (*begun.moved, *begun.shuffled)}
    others = {each.instance for each in begun.shuffled}
    moved, failed, jobs, ids = [], list(begun.failed), [], []
    for planned, reservation in zip(begun.jobs, reservations, strict=True):
        last = {claim.instance: claim for claim in reservation.claims}
        live = {i.id for i in reservation.instances if i.state not in ("failed", "released")}
        arrived = []
        for id in dict.fromkeys(step.instance for step in planned):
            claim = last.get(id)
            # A later move or resize may already have replaced the claim.
            left = claim and claim.state in GIVEN_UP and not claim.turned_back and id in live
            replaced = left and reservation.state == "committed"
            if claim and (replaced or claim.state not in (*GIVEN_UP, *ARRIVING)):
                arrived.append(Moved(id, plans[id].from_, claim.host))
            elif reservation.state == "pending":  # It is held, and follows other moves.
                arrived.append(plans[id])
            elif reservation.state != "committed" or claim is None:
                failed.append(NotMoved(id, reservation.reason or "it was released meanwhile"))
            elif claim.state in ARRIVING:
                stuck = f"{claim.host} has not yet answered: see reserver show {reservation.id}"
                failed.append(NotMoved(id, stuck))
            else:
                failed.append(NotMoved(id, f"{claim.host} {claim.error or 'no longer has it'}"))
        if arrived:
            moved += arrived
            jobs.append(job(reservation.kind, arrived))
            ids.append(reservation.id)
    return Moves(
        moved=tuple(each for each in moved if each.instance not in others),
        failed=tuple(each for each in failed if each.instance not in others),
        jobs=tuple(jobs),
        reservations=tuple(ids),
        shuffled=tuple(each for each in moved if each.instance in others),
    )

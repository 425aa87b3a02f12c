"""What a reservation waits for, in words for an operator."""

from reserver.model.messages import results
from reserver.model.rules import disputes, quarantine, reservations
from reserver.model.storage.records import ClaimRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import host_command, list_names, timestamp
from reserver.worker.runtime.timeouts import Timeouts

# A caller waits this long for a drop's answer, so that the room is free when the call returns.
GRACE_MS = 2000

_ORDERS = {
    "starting": "start the guest",
    "dropping": "drop the claim; its share stays counted until then",
    "dropped": "hear of a drop that its fence answered",
    "running": "restore a guest that its report lacked",
    "prepared": "restore a guest that its report lacked",
}


def has_outcome(unit: UnitOfWork, now: int, timeouts: Timeouts) -> bool:
    """Whether a caller who waits has what it waited for, or all that it will get for now."""
    reservation = unit.reservation
    if reservation.due_at is None:
        duties = [each for each in unit.awaited_claims() if each.due_at is not None]
        moves = (each.move.reservation for each in unit.instances.values() if each.move)
        if reservation.id in moves or any(each.state == "starting" for each in duties):
            return now - reservation.since >= timeouts.confirm_ms
        return not any(c.state == "dropping" and now - c.since < GRACE_MS for c in duties)
    if any(
        each.quarantine in (quarantine.DISPUTED, quarantine.DUPLICATED)
        for each in unit.all_claims()
    ):
        return reservation.owner is None  # only an operator can take it further
    return reservation.state == reservation.goal and reservation.owner is None


def waits_for(unit: UnitOfWork, now: int, timeouts: Timeouts) -> results.Waiting | None:
    owed = [each for each in unit.awaited_claims() if each.due_at is not None]
    # One claim in doubt holds up all of its instance's.
    held_up = unit.instances if unit.reservation.due_at else {c.instance_id: 1 for c in owed}
    if doubted := [claim for id in held_up for claim in unit.claims[id] if claim.quarantine]:
        return _in_doubt(unit, doubted)
    for_hosts = _for_hosts(unit, owed, now, timeouts) if owed else None
    if unit.reservation.due_at is None:
        return for_hosts
    own = _undecided(unit, now, timeouts)
    return for_hosts if for_hosts and for_hosts.stuck and not own.stuck else own


def _undecided(unit: UnitOfWork, now: int, timeouts: Timeouts) -> results.Waiting:
    reservation = unit.reservation
    id, owner, since = reservation.id, reservation.owner, reservation.since
    deadline = timestamp(reservation.expires_at or now)
    offered = [each for each in unit.live_claims() if each.state == "offered"]
    stuck, command = False, None
    if (reservation.due_at or 0) <= now:
        since, stuck, command = reservation.due_at or since, True, f"reserver retry {id}"
        ends = reservations.overdue(reservation, now) or reservation.state == "reverting"
        what = f"a worker to take it over from {owner}, whose lease lapsed" if owner else "cleanup"
        then = f"any worker or reserver-cleanup will {'revert' if ends else 'resume'} it"
    elif reservations.queued(reservation):
        what, command = "room or quota, in the queue", f"reserver cancel {id}"
        then = (
            f"it starts when room appears, and is refused at {timestamp(reservation.due_at or 0)}"
        )
    elif offered and reservation.state == "confirming":
        since = min(each.since for each in offered)
        what = f"{_hosts(offered)} to prepare the guest"
        gives_up = min(since + timeouts.confirm_ms, reservation.expires_at or now)
        instead = "another host is tried" if reservation.request.host is None else "it is reverted"
        if gives_up == reservation.expires_at:
            instead = "it expires"
        then = f"the order is sent again until {timestamp(gives_up)}; then {instead}"
        stuck = now - since >= timeouts.order_seconds * 1000
        command = f"reserver cancel {id}" if stuck else None
    elif stopping := [each for each in unit.awaited_claims() if each.state == "stopping"]:
        since, what = min(each.since for each in stopping), f"{_hosts(stopping)} to stop the guest"
        then = f"the move is given up at {timestamp(since + timeouts.confirm_ms)}"
        stuck = now - since >= timeouts.order_seconds * 1000 and reservation.last_error is not None
        command = host_command("fence", stopping[0].host) if stuck else None
    elif owner and reservation.kind != "boot" and reservation.state == "reserved":
        down = any(each.state == "stopped" for each in unit.awaited_claims())
        what = "the last destination to let go of the disk" if down else "its turn on both hosts"
        if not down and any(
            each.move and each.move.throttled_hosts for each in unit.instances.values()
        ):
            what = f"{_hosts(unit.live_claims())} to say that it has room and reaches the disk"
        then = "the move goes on" if down else "the guest is then stopped and moved"
    elif owner is None:
        what, command = "its caller to commit or cancel it", f"reserver commit {id}"
        then = f"it expires at {deadline}, and what it holds is freed"
    else:
        what = f"{owner} to take the next step"
        then = (
            f"if that worker has died, another takes over at {timestamp(reservation.due_at or 0)}"
        )
    return results.Waiting(
        what, timestamp(since), owner, reservation.last_error, then, command, stuck
    )


def _for_hosts(
    unit: UnitOfWork, owed: list[ClaimRecord], now: int, timeouts: Timeouts
) -> results.Waiting:
    oldest = min(owed, key=lambda claim: claim.since)
    alike = [each for each in owed if each.state == oldest.state]
    due = min(each.due_at or now for each in owed)
    late = now - oldest.since >= timeouts.order_seconds * 1000 and oldest.state != "running"
    what, command = (
        f"{_hosts(alike)} to {_ORDERS[oldest.state]}",
        f"reserver retry {unit.reservation.id}",
    )
    if unit.instances[oldest.instance_id].state == "moving":
        what += ". The instance is down meanwhile"
        command = host_command("fence", oldest.host)
    return results.Waiting(
        waits_for=what,
        since=timestamp(oldest.since),
        owner=None,
        last_error=oldest.error and f"{oldest.host}: {oldest.error}",
        next=f"the order is sent again at {timestamp(due)}, until the host answers or is fenced",
        help=command,
        stuck=late or any(each.resends for each in owed),
    )


def _in_doubt(unit: UnitOfWork, doubted: list[ClaimRecord]) -> results.Waiting:
    disputed = [each for each in doubted if each.quarantine != quarantine.UNREPORTED]
    disputed.sort(key=lambda each: each.quarantine != quarantine.DUPLICATED)
    first, reservation = (disputed or doubted)[0], unit.reservation
    what, then = "an operator to settle what a restore left in dispute", "nothing"
    command = None
    if not disputed and all(each.reported_state == "missing" for each in doubted):
        what, then = "every host to report, after a restore", "it goes on if none has its guest"
        command = "reserver audit"
    elif not disputed:
        what, then = (
            f"{_hosts(doubted)} to report, after a restore",
            "it goes on if the report agrees",
        )
        if remedy := fence_again(unit, doubted):
            then += f"; or {remedy}"
        command = host_command("show", first.host)
    elif first.quarantine == quarantine.DUPLICATED:
        held = unit.instances[first.instance_id].state == "held"
        keep = f"cancel {reservation.id}" if held else f"instance release {first.instance_id}"
        then = (
            "nothing. Either remove that copy but not its disk, and look here again; or leave it "
            f"running, unmanaged, with `reserver {keep}`{disputes.cost_of_cancel(unit)}"
        )
    elif disputes.belies_fence(unit, first):
        command = host_command("unfence", first.host)
    elif disputes.vanished(unit, first.instance_id):
        then = (
            "nothing. Release it only if it was released since the backup. If it may have moved to "
            f"a host that is now off, `reserver retry {reservation.id}` starts it here"
        )
        command = f"reserver instance release {first.instance_id}"
    elif undecided := disputes.undecided(unit):
        command = f"reserver commit {undecided}"
    else:
        command = f"reserver retry {reservation.id}"
    return results.Waiting(what, timestamp(first.since), None, first.error, then, command, True)


def fence_again(unit: UnitOfWork, doubted: list[ClaimRecord]) -> str | None:
    """A fence ends no doubt if it is in the backup, or came while other hosts were unreported."""
    hosts = [
        c.host
        for c in doubted
        if c.quarantine == quarantine.UNREPORTED and unit.routes[c.host].fenced
    ]
    if not hosts:
        return None
    return f"if {hosts[0]} is still off, fence it again once no other host is unreported"


def _hosts(claims: list[ClaimRecord]) -> str:
    names = sorted({each.host for each in claims})
    return f"{'host' if len(names) == 1 else 'hosts'} {list_names(names)}"

"""What a reservation waits for, in words for an operator."""

import shlex
import time

from reserver.model import disputes, doubt, reservations, views
from reserver.model.case import Case
from reserver.model.records import ClaimRecord
from reserver.model.reservations import some
from reserver.worker.timing import Timing

# A caller waits this long for a drop's answer, so that the room is free when the call returns.
GRACE_MS = 2000

_ORDERS = {
    "starting": "start the guest",
    "dropping": "drop the claim; its share stays counted until then",
    "dropped": "hear of a drop that its fence answered",
    "running": "restore a guest that its report lacked",
    "prepared": "restore a guest that its report lacked",
}


def timestamp(ms: int) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(ms // 1000))}.{ms % 1000:03}Z"


def has_outcome(case: Case, now: int, timing: Timing) -> bool:
    """Whether a caller who waits has what it waited for, or all that it will get for now."""
    reservation = case.reservation
    if reservation.due_at is None:
        duties = [each for each in case.duties() if each.due_at is not None]
        moves = (each.move.reservation for each in case.instances.values() if each.move)
        if reservation.id in moves or any(each.state == "starting" for each in duties):
            return now - reservation.since >= timing.confirm_ms
        return not any(c.state == "dropping" and now - c.since < GRACE_MS for c in duties)
    if any(each.doubt in (doubt.DISPUTED, doubt.RIVALLED) for each in case.all_claims()):
        return reservation.owner is None  # only an operator can take it further
    return reservation.state == reservation.goal and reservation.owner is None


def waits_for(case: Case, now: int, timing: Timing) -> views.Waiting | None:
    owed = [each for each in case.duties() if each.due_at is not None]
    # One claim in doubt holds up all of its instance's.
    held_up = case.instances if case.reservation.due_at else {c.instance_id: 1 for c in owed}
    if doubted := [claim for id in held_up for claim in case.claims[id] if claim.doubt]:
        return _in_doubt(case, doubted)
    for_hosts = _for_hosts(case, owed, now, timing) if owed else None
    if case.reservation.due_at is None:
        return for_hosts
    own = _undecided(case, now, timing)
    return for_hosts if for_hosts and for_hosts.stuck and not own.stuck else own


def _undecided(case: Case, now: int, timing: Timing) -> views.Waiting:
    reservation = case.reservation
    id, owner, since = reservation.id, reservation.owner, reservation.since
    deadline = timestamp(reservation.expires_at or now)
    offered = [each for each in case.standing() if each.state == "offered"]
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
        gives_up = min(since + timing.confirm_ms, reservation.expires_at or now)
        instead = "another host is tried" if reservation.request.host is None else "it is reverted"
        if gives_up == reservation.expires_at:
            instead = "it expires"
        then = f"the order is sent again until {timestamp(gives_up)}; then {instead}"
        stuck = now - since >= timing.order_seconds * 1000
        command = f"reserver cancel {id}" if stuck else None
    elif stopping := [each for each in case.duties() if each.state == "stopping"]:
        since, what = min(each.since for each in stopping), f"{_hosts(stopping)} to stop the guest"
        then = f"the move is given up at {timestamp(since + timing.confirm_ms)}"
        stuck = now - since >= timing.order_seconds * 1000 and reservation.last_error is not None
        command = on_host("fence", stopping[0].host) if stuck else None
    elif owner and reservation.kind != "boot" and reservation.state == "reserved":
        down = any(each.state == "stopped" for each in case.duties())
        what = "the last destination to let go of the disk" if down else "its turn on both hosts"
        if not down and any(each.move and each.move.lanes for each in case.instances.values()):
            what = f"{_hosts(case.standing())} to say that it has room and reaches the disk"
        then = "the move goes on" if down else "the guest is then stopped and moved"
    elif owner is None:
        what, command = "its caller to commit or cancel it", f"reserver commit {id}"
        then = f"it expires at {deadline}, and what it holds is freed"
    else:
        what = f"{owner} to take the next step"
        then = (
            f"if that worker has died, another takes over at {timestamp(reservation.due_at or 0)}"
        )
    return views.Waiting(
        what, timestamp(since), owner, reservation.last_error, then, command, stuck
    )


def _for_hosts(case: Case, owed: list[ClaimRecord], now: int, timing: Timing) -> views.Waiting:
    oldest = min(owed, key=lambda claim: claim.since)
    alike = [each for each in owed if each.state == oldest.state]
    due = min(each.due_at or now for each in owed)
    late = now - oldest.since >= timing.order_seconds * 1000 and oldest.state != "running"
    what, command = (
        f"{_hosts(alike)} to {_ORDERS[oldest.state]}",
        f"reserver retry {case.reservation.id}",
    )
    if case.instances[oldest.instance_id].state == "moving":
        what += ". The instance is down meanwhile"
        command = on_host("fence", oldest.host)
    return views.Waiting(
        waits_for=what,
        since=timestamp(oldest.since),
        owner=None,
        last_error=oldest.error and f"{oldest.host}: {oldest.error}",
        next=f"the order is sent again at {timestamp(due)}, until the host answers or is fenced",
        help=command,
        stuck=late or any(each.resends for each in owed),
    )


def _in_doubt(case: Case, doubted: list[ClaimRecord]) -> views.Waiting:
    disputed = [each for each in doubted if each.doubt != doubt.UNREPORTED]
    disputed.sort(key=lambda each: each.doubt != doubt.RIVALLED)
    first, reservation = (disputed or doubted)[0], case.reservation
    what, then = "an operator to settle what a restore left in dispute", "nothing"
    command = None
    if not disputed and all(each.found == "missing" for each in doubted):
        what, then = "every host to report, after a restore", "it goes on if none has its guest"
        command = "reserver audit"
    elif not disputed:
        what, then = (
            f"{_hosts(doubted)} to report, after a restore",
            "it goes on if the report agrees",
        )
        if remedy := fence_again(case, doubted):
            then += f"; or {remedy}"
        command = on_host("show", first.host)
    elif first.doubt == doubt.RIVALLED:
        held = case.instances[first.instance_id].state == "held"
        keep = f"cancel {reservation.id}" if held else f"instance release {first.instance_id}"
        then = (
            "nothing. Either remove that copy but not its disk, and look here again; or leave it "
            f"running, unmanaged, with `reserver {keep}`{disputes.cost_of_cancel(case)}"
        )
    elif disputes.belies_fence(case, first):
        command = on_host("unfence", first.host)
    elif disputes.vanished(case, first.instance_id):
        then = (
            "nothing. Release it only if it was released since the backup. If it may have moved to "
            f"a host that is now off, `reserver retry {reservation.id}` starts it here"
        )
        command = f"reserver instance release {first.instance_id}"
    elif undecided := disputes.undecided(case):
        command = f"reserver commit {undecided}"
    else:
        command = f"reserver retry {reservation.id}"
    return views.Waiting(what, timestamp(first.since), None, first.error, then, command, True)


def fence_again(case: Case, doubted: list[ClaimRecord]) -> str | None:
    """A fence ends no doubt if it is in the backup, or came while other hosts were unreported."""
    hosts = [c.host for c in doubted if c.doubt == doubt.UNREPORTED and case.routes[c.host].fenced]
    if not hosts:
        return None
    return f"if {hosts[0]} is still off, fence it again once no other host is unreported"


def on_host(verb: str, host: str) -> str:
    return f"reserver host {verb} {'-- ' * host.startswith('-')}{shlex.quote(host)}"


def _hosts(claims: list[ClaimRecord]) -> str:
    names = sorted({each.host for each in claims})
    return f"{'host' if len(names) == 1 else 'hosts'} {some(names)}"

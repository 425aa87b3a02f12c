"""Tells an operator what a reservation waits for, what happens next, and which command helps."""

import re

from reserver.model.kinds import KINDS
from reserver.model.messages import results
from reserver.model.messages.orders import DECISIONS
from reserver.model.rules import disputes, host_status, outbox, quarantine, reservations
from reserver.model.storage.records import ClaimRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import host_command, list_names, timestamp
from reserver.worker.runtime.timeouts import Timeouts

# A call waits this long for a host to delete a guest, so that the room is free when it returns.
GRACE_MS = 2000

# What a host has been ordered to do, by the state of the claim.
_ORDERS = {
    "starting": "start the guest",
    "dropping": "delete the guest, whose resources stay in use until then",
    "dropped": "delete an old guest that was given up while the host was fenced",
    "running": "say what state the guest is in",
    "prepared": "bring back a guest that was missing from its last report",
    "sending": "send the running guest to its destination",
    "locating": "end the migration, and say whether it has the guest",
}
# The same by the order's purpose, for a claim that is starting or running.
_PURPOSES = {
    "start": "start the guest",
    "stop": "stop the guest",
    "reboot": "reboot the guest",
    "mend": "make sure that the guest runs, unless it was stopped on purpose",
    "resume": "make sure that the guest runs, unless it was stopped on purpose",
    "adopt": "take over the guest",
}

# Agents refuse in words alone. These two refusals do not end by being retried.
_DISK_IS_MISSING = re.compile(r"the instance's disk .+ is missing")
_NO_ROOM = re.compile(r"the agent on .+ found ")


def has_outcome(unit: UnitOfWork, now: int, timeouts: Timeouts) -> bool:
    """Whether a waiting call should return: the work is done, or more waiting would not help."""
    reservation = unit.reservation
    if reservation.due_at is None:
        unanswered = [each for each in unit.awaited_claims() if each.due_at is not None]
        moves = (each.move.reservation for each in unit.instances.values() if each.move)
        if reservation.id in moves or any(each.state == "starting" for each in unanswered):
            steps = (each.since for each in unanswered if reservation.kind == "live-move")
            is_late = now - max([reservation.since, *steps]) >= timeouts.confirm_ms
            return is_late and not any(_progress(each, now, timeouts) for each in unanswered)
        return not any(c.state == "dropping" and now - c.since < GRACE_MS for c in unanswered)
    if any(
        each.quarantine in (quarantine.DISPUTED, quarantine.DUPLICATED)
        for each in unit.all_claims()
    ):
        return reservation.owner is None  # Only an operator can resolve this.
    is_held_back = reservation.goal != "committed" and bool(reservations.earlier_moves(unit))
    return (reservation.state == reservation.goal or is_held_back) and reservation.owner is None


def is_under_way(unit: UnitOfWork, now: int, timeouts: Timeouts) -> bool:
    """Whether a move is worth waiting for. Its source is free only once the drop is answered."""
    dropping = (each for each in unit.all_claims() if each.state == "dropping")
    is_leaving = any(now - each.since < timeouts.confirm_ms for each in dropping)
    return is_leaving or not has_outcome(unit, now, timeouts)


def waits_for(unit: UnitOfWork, now: int, timeouts: Timeouts) -> results.Waiting | None:
    unanswered = [each for each in unit.awaited_claims() if each.due_at is not None]
    # One quarantined claim blocks all the claims of its instance.
    blocked = unit.instances if unit.reservation.due_at else {c.instance_id: 1 for c in unanswered}
    if quarantined := [claim for id in blocked for claim in unit.claims[id] if claim.quarantine]:
        return _waits_after_restore(unit, quarantined)
    for_hosts = _waits_for_hosts(unit, unanswered, now, timeouts) if unanswered else None
    if unit.reservation.due_at is None:
        return for_hosts
    own = _waits_for_decision(unit, now, timeouts)
    return for_hosts if for_hosts and for_hosts.stuck and not own.stuck else own


def waits_for_order(
    unit: UnitOfWork, claim: ClaimRecord, now: int, timeouts: Timeouts
) -> results.Waiting | None:
    """What an instance waits for, if its own claim has somebody's order that is unanswered."""
    if claim.purpose not in (*DECISIONS, "adopt") or claim.state not in ("starting", "running"):
        return None
    return _waits_for_hosts(unit, [claim], now, timeouts)


def _progress(claim: ClaimRecord, now: int, timeouts: Timeouts) -> str | None:
    """What its host last said of the order, unless nobody has asked for a while."""
    is_recent = claim.due_at and now - claim.due_at < timeouts.order_seconds * 1000
    return claim.guest.progress if claim.guest and is_recent else None


def _waits_for_decision(unit: UnitOfWork, now: int, timeouts: Timeouts) -> results.Waiting:
    reservation = unit.reservation
    id, owner, since = reservation.id, reservation.owner, reservation.since
    deadline = timestamp(reservation.expires_at or now)
    offered = [each for each in unit.live_claims() if each.state == "offered"]
    stuck, command = False, None
    if (reservation.due_at or 0) <= now:
        since, stuck, command = reservation.due_at or since, True, "reserver status"
        ends = reservations.overdue(reservation, now) or reservation.state == "reverting"
        what = "a worker or reserver-cleanup to pick it up"
        if owner:
            what = f"a worker to take it over from {owner}, whose lease has expired"
        then = f"any worker or reserver-cleanup will {'revert' if ends else 'resume'} it"
    elif reservations.queued(reservation):
        what, command = "room or quota to become free (it is queued)", f"reserver cancel {id}"
        then = (
            f"it starts when it fits, or else is rejected at {timestamp(reservation.due_at or 0)}"
        )
    elif reservation.goal == "committed" and (earlier := reservations.earlier_moves(unit)):
        what = f"the moves that make room for it to finish: {list_names(earlier)}"
        then, command = "the guest keeps running until then", f"reserver show {earlier[0]}"
    elif reservation.earmark and owner:
        what = f"guests to leave its room on {list_names(reservation.earmark.hosts)}"
        then = f"it starts when they have left, or else expires at {deadline}"
    elif offered and reservation.state == "confirming":
        since = min(each.since for each in offered)
        what = f"{_hosts(offered)} to prepare the guest"
        gives_up = min(since + timeouts.confirm_ms, reservation.expires_at or now)
        instead = "another host is tried" if reservation.request.host is None else "it is reverted"
        if gives_up == reservation.expires_at:
            instead = "it expires"
        then = f"the order is repeated until {timestamp(gives_up)}, and then {instead}"
        stuck = now - since >= timeouts.order_seconds * 1000
        if stuck:  # a refusal would have ended the try
            host = min(offered, key=lambda each: each.since).host
            then, command = f"{then}; {_about_the_agent(host)}", host_command("show", host)
    elif stopping := [each for each in unit.awaited_claims() if each.state == "stopping"]:
        since, what = min(each.since for each in stopping), f"{_hosts(stopping)} to stop the guest"
        then = (
            f"without an answer, the move is given up at {timestamp(since + timeouts.confirm_ms)}"
        )
        stuck = now - since >= timeouts.order_seconds * 1000 and reservation.last_error is not None
        command = host_command("fence", stopping[0].host) if stuck else None
    elif owner and "check" in KINDS[reservation.kind].steps and reservation.state == "reserved":
        down = any(each.state == "stopped" for each in unit.awaited_claims())
        what = "other moves on its source or destination host to finish"
        then = "the guest keeps running until then, and is then stopped and moved"
        if down:
            what = "the destination that was tried last to release the guest's disk"
            then = "the guest stays stopped until then, and the move then continues"
        elif any(each.move and each.move.throttled_hosts for each in unit.instances.values()):
            what = f"{_hosts(unit.live_claims())} to confirm that it has room and can use the disk"
    elif owner is None:
        what, command = "its caller to commit or cancel it", f"reserver commit {id}"
        then = f"it expires at {deadline}, and its resources are then freed"
        if earlier := reservations.earlier_moves(unit):
            then = (
                f"it expires at {deadline}. It holds no room and cannot be confirmed, because "
                f"these moves must go first, and its commit commits them: {list_names(earlier)}"
            )
    else:
        what, takeover = f"worker {owner} to take the next step", timestamp(reservation.due_at or 0)
        then = f"if that worker has died, another takes over at {takeover}"
    expected_at = timestamp(reservation.expected_at) if reservation.expected_at else None
    return results.Waiting(
        what,
        timestamp(since),
        owner,
        reservation.last_error,
        then,
        command,
        stuck,
        None,
        expected_at,
    )


def _waits_for_hosts(
    unit: UnitOfWork, unanswered: list[ClaimRecord], now: int, timeouts: Timeouts
) -> results.Waiting:
    oldest = min(unanswered, key=lambda claim: claim.since)
    same_order = [each for each in unanswered if each.state == oldest.state]
    due = min(each.due_at or now for each in unanswered)
    is_own = oldest.state in ("starting", "running")
    what = _PURPOSES.get(oldest.purpose or "") if is_own else None
    what = f"{_hosts(same_order)} to {what or _ORDERS[oldest.state]}"
    if progress := _progress(oldest, now, timeouts):
        return results.Waiting(
            f"{what}: {progress}",
            timestamp(oldest.since),
            None,
            None,
            _next(unit, oldest),
            None,
            False,
        )
    is_routine = oldest.state == "running" and oldest.purpose in (None, "look", "mend")
    late = now - oldest.since >= timeouts.order_seconds * 1000 and not is_routine
    then = f"the order is repeated from {timestamp(due)} until the host obeys it or is fenced"
    advice, command = _remedy(unit, oldest, now, timeouts)
    instance = unit.instances[oldest.instance_id]
    if instance.state == "moving":
        is_live = (instance.move and instance.move.live) or oldest.purpose in _PURPOSES
        what += "" if is_live else ". The instance is down until the host answers"
        if not _was_refused(oldest):
            command = host_command("fence", oldest.host)
    return results.Waiting(
        waits_for=what,
        since=timestamp(oldest.since),
        owner=None,
        last_error=oldest.error and f"{oldest.host}: {oldest.error}",
        next=f"{then}; {advice}" if advice else then,
        help=command,
        stuck=late or any(each.resends or each.due_at is None for each in unanswered),
    )


def _next(unit: UnitOfWork, claim: ClaimRecord) -> str:
    """What follows an order that its host is at work on."""
    if claim.state == "sending" and (move := unit.instances[claim.instance_id].move):
        cancel = f"`reserver cancel {move.reservation}`"
        return f"at {timestamp(move.deadline)}, or after {cancel}, the guest stays where it is"
    if eviction := unit.instances[claim.instance_id].eviction:
        return f"a guest that has not shut down by {timestamp(eviction.deadline)} is powered off"
    if claim.state in ("starting", "running"):
        return "a guest that does not shut down within [compute] shutdown_timeout is powered off"
    return "the host is asked again until it has finished"


def _remedy(
    unit: UnitOfWork, claim: ClaimRecord, now: int, timeouts: Timeouts
) -> tuple[str | None, str]:
    """Advice and a command for an order that has not been carried out."""
    route, error, refused = unit.routes.get(claim.host), claim.error or "", _was_refused(claim)
    # A call to a dead agent fails well before its host counts as silent.
    quiet_ms = timeouts.late_ms if refused else min(now - claim.since, timeouts.late_ms)
    if route and timeouts.down_ms and host_status.silent_for(route, now, quiet_ms - 1):
        return _about_the_agent(claim.host), host_command("show", claim.host)
    has_run = claim.must_restart or claim.state == "running"
    if has_run and _DISK_IS_MISSING.search(error):
        advice = "put the disk back, or release the instance if its disk is gone for good"
        return advice, f"reserver instance release {claim.instance_id}"
    if has_run and _NO_ROOM.search(error):
        advice = "make room on the host, or move the instance"
        return advice, f"reserver instance move {claim.instance_id}"
    retry = f"reserver retry {unit.reservation_id or claim.awaited_by}"
    return "fix what the last error names before you retry" if refused else None, retry


def _was_refused(claim: ClaimRecord) -> bool:
    # Until an order has been tried, the error is why the claim was given up.
    return bool(claim.resends and claim.error and not claim.error.startswith(outbox.NO_ANSWER))


def _about_the_agent(host: str) -> str:
    return (
        f"if the agent is down, start reserver-compute on {host}, or make sure that the host is "
        f"off and run `{host_command('fence', host)}`"
    )


def _waits_after_restore(unit: UnitOfWork, quarantined: list[ClaimRecord]) -> results.Waiting:
    disputed = [each for each in quarantined if each.quarantine != quarantine.UNREPORTED]
    disputed.sort(key=lambda each: each.quarantine != quarantine.DUPLICATED)
    first, reservation = (disputed or quarantined)[0], unit.reservation
    what = results.CONFLICT
    then, command = "nothing happens until an operator acts", None
    if not disputed and all(each.reported_state == "missing" for each in quarantined):
        what = "every host to report, because the ledger was restored from a backup"
        then, command = "it continues if no host turns out to have its guest", "reserver audit"
    elif not disputed:
        what = f"{_hosts(quarantined)} to report, because the ledger was restored from a backup"
        then = "it continues if the report agrees with the ledger"
        if remedy := fence_again(unit, quarantined):
            then += f"; {remedy}"
        command = host_command("show", first.host)
    elif first.quarantine == quarantine.DUPLICATED:
        command = f"reserver instance adopt {first.instance_id}"
        instance = unit.instances[first.instance_id]
        if (restart := instance.eviction and instance.eviction.restart) or instance.state == "held":
            then += (
                f". Cancel the hold{disputes.cost_of_cancel(unit)}, and then keep that copy with "
                f"`{command}`"
            )
            command = f"reserver cancel {restart or instance.reservation_id}"
    elif disputes.contradicts_fence(unit, first):
        command = host_command("unfence", first.host)
    elif disputes.vanished(unit, first.instance_id):
        then += (
            ". Release the instance only if it was released after the backup was taken. If it may "
            f"have moved to a host that is now off, `reserver retry {reservation.id}` starts it on "
            "the host that the ledger records"
        )
        command = f"reserver instance release {first.instance_id}"
    elif undecided := disputes.undecided(unit):
        command = f"reserver commit {undecided}"
    else:
        command = f"reserver retry {reservation.id}"
    return results.Waiting(what, timestamp(first.since), None, first.error, then, command, True)


def fence_again(unit: UnitOfWork, quarantined: list[ClaimRecord]) -> str | None:
    """A fence ends no quarantine if it is from the backup, or if others had yet to report."""
    for claim in quarantined:
        if claim.quarantine == quarantine.UNREPORTED and unit.routes[claim.host].fenced:
            return (
                f"if {claim.host} is still off, fence it again "
                "once every other host has reported or been fenced"
            )
    return None


def _hosts(claims: list[ClaimRecord]) -> str:
    names = sorted({each.host for each in claims})
    return f"{'host' if len(names) == 1 else 'hosts'} {list_names(names)}"

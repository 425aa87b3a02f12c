"""A live move, from its commit until the ledger knows where the guest is.

The hypervisor decides when the guest changes hosts, so no answer to the order to migrate counts: a
delayed copy of that order could still run. The source is therefore asked again under a newer
version, and answers only once its job has ended. Only then is the destination asked. Neither copy
is started until both have answered, or a fence has answered for them.
"""

from msgspec.structs import replace

from reserver.model.messages.guests import MIGRATION, MISSING, GuestDetails
from reserver.model.messages.orders import DECISIONS
from reserver.model.rules import claims, instances
from reserver.model.storage.records import ClaimRecord, InstanceRecord

# What a fence answers. Unlike a host's own "missing", it does not say that the guest never ran.
FENCED = replace(MISSING, cause="fenced")


def begin(
    instance: InstanceRecord, old: ClaimRecord, new: ClaimRecord, now: int, timeout_ms: int
) -> None:
    assert instance.move is not None
    claims.transition(old, "send", now)
    claims.transition(new, "receive", now)
    old.inherit, old.awaited_by = True, instance.move.reservation
    instances.transition(instance, "move")
    instance.move = replace(instance.move, deadline=now + timeout_ms)


def end_sending(instance: InstanceRecord, old: ClaimRecord, failure: str | None, now: int) -> None:
    """With a `failure` too, the guest may turn out to have moved."""
    assert instance.move is not None
    instance.move = replace(instance.move, failure=instance.move.failure or failure)
    claims.transition(old, "locate", now)


def give_up(instance: InstanceRecord, why: str) -> None:
    """Bring the deadline forward, so that the next look at the move ends it."""
    assert instance.move is not None
    instance.move = replace(instance.move, deadline=0, failure=instance.move.failure or why)


def advance(
    instance: InstanceRecord, old: ClaimRecord, new: ClaimRecord, new_is_fenced: bool, now: int
) -> None:
    assert instance.move is not None
    if old.state == "sending" and new_is_fenced:
        end_sending(instance, old, f"{new.host} was fenced", now)
    elif old.state == "sending" and now >= instance.move.deadline:
        last = old.guest and old.guest.progress
        late = "[moves] live_timeout passed" + (f" while {last}" if last else "")
        end_sending(instance, old, late, now)
    elif (old.state, new.state) == ("located", "receiving"):
        claims.transition(new, "locate", now)
        new.purpose = (
            "sent" if _guest(old).state == "missing" or _guest(old).cause == MIGRATION else None
        )
    elif old.state == new.state == "located":
        (_arrive if _has_moved(_guest(old), _guest(new)) else _stay)(instance, old, new, now)


def awaits_source(instance: InstanceRecord, claim: ClaimRecord, own: list[ClaimRecord]) -> bool:
    """Whether it is a destination that may not be dropped yet, as a guest could still arrive."""
    move = instance.move
    if not (move and move.live and claim.started and claim.reservation_id == move.reservation):
        return False
    return claim.state == own[move.source].state == "dropping"


def _guest(claim: ClaimRecord) -> GuestDetails:
    return claim.guest or MISSING


def _has_moved(at_source: GuestDetails, at_destination: GuestDetails) -> bool:
    if at_source.state == "running" or at_destination.state == "missing":
        return False
    return at_destination.is_alive or not at_source.is_alive


def _arrive(instance: InstanceRecord, old: ClaimRecord, new: ClaimRecord, now: int) -> None:
    claims.transition(new, "start", now)
    new.purpose, new.must_restart = old.purpose if old.purpose in DECISIONS else "mend", True
    if not (_guest(new).is_alive or _guest(new).on_purpose):
        instances.note(
            instance, now, new.host, "its guest failed as it arrived, and is started again"
        )
    instances.end_move(instance, old, new, now)


def _stay(instance: InstanceRecord, old: ClaimRecord, new: ClaimRecord, now: int) -> None:
    """Dropping the destination turns the move back, as it does a cold one."""
    assert instance.move is not None
    why = instance.move.failure or "the migration ended without it"
    claims.drop(new, now, erase=False, error=f"did not get the guest: {why}")
    # If a copy may have run at the destination, the paused one no longer matches its disk.
    never_ran = _guest(new).state == "missing" and _guest(new).cause is None
    if old.purpose not in DECISIONS:
        old.purpose = "resume" if never_ran else "mend"
    source = _guest(old)
    if not (source.is_alive or source.on_purpose or (never_ran and source.state == "prepared")):
        instances.note(
            instance, now, old.host, "its guest failed in a live move, and is started again"
        )

"""An instance's power state. What was done on purpose is recorded, and an accident is mended.

A report may be out of date, so it only makes the ledger ask (`look`). The answer to that order is
newer than all that the ledger has heard, and the instance follows it.
"""

from msgspec.structs import replace

from reserver.model.messages.guests import ON_PURPOSE, GuestDetails
from reserver.model.messages.orders import DECISIONS, Purpose
from reserver.model.rules import claims, instances
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.text import span

_ACCIDENT = "accident"  # as an event's state
# The first accident is mended at once. Each further one within the window doubles the pause.
_WINDOW_MS, _FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = 3600_000, 10_000, 300_000

_ASKED = {"start": "to start it", "stop": "to stop it", "reboot": "to reboot it"}


def decide(
    instance: InstanceRecord, claim: ClaimRecord, decision: Purpose, now: int, by: str
) -> None:
    """Somebody's start, stop or reboot. It replaces any that is still unanswered."""
    instance.desired_power = "stopped" if decision == "stop" else "running"
    claims.order(claim, decision, now, now)
    instances.note(instance, now, by, f"asked {claim.host} {_ASKED[decision]}")


def differs(claim: ClaimRecord, guest: GuestDetails) -> bool:
    return with_hardware(claim, guest) != (claim.guest or GuestDetails())


def with_hardware(claim: ClaimRecord, guest: GuestDetails) -> GuestDetails:
    """The UUID and MAC address outlast a guest that has gone missing."""
    if guest.state == "missing" and claim.guest:
        return replace(guest, uuid=claim.guest.uuid, mac=claim.guest.mac)
    return guest


def follow(instance: InstanceRecord, claim: ClaimRecord, guest: GuestDetails, now: int) -> None:
    """The host of the instance's own claim has answered, and this is how it left the guest."""
    purpose, before = claim.purpose, instance.state
    claim.purpose = None
    if guest.is_alive:
        instance.desired_power = "running"
    elif guest.on_purpose:
        instance.desired_power = "stopped"
    elif instance.desired_power == "running":
        _mend(instance, claim, guest, now)
        return
    show(instance, guest)
    how = instance.reason or f"its guest is {instance.state}"
    if instance.eviction and purpose == "stop":
        how = f"its guest is {instance.state}"  # Nobody ran `instance stop`.
    if purpose in (*DECISIONS, "mend"):
        if before != "moving" or instance.state != "running":
            instances.note(instance, now, claim.host, how)
    elif before != instance.state and before not in ("starting", "moving"):
        outside = "its guest was started or resumed on its host"
        instances.note(instance, now, claim.host, instance.reason or outside)


def show(instance: InstanceRecord, guest: GuestDetails) -> None:
    """Give the instance its guest's state."""
    event, state = "power off", "stopped"
    if guest.is_alive:
        event, state = ("pause", "paused") if guest.is_paused else ("answer", "running")
    if instance.state != state:
        instances.transition(instance, event)
    instance.reason = f"its guest {ON_PURPOSE[guest.cause or '']}" if guest.on_purpose else None


def follow_stop(
    instance: InstanceRecord, claim: ClaimRecord, guest: GuestDetails, now: int
) -> None:
    """The source of a move has stopped the guest, and says whether it was running until then."""
    if claim.purpose in DECISIONS:
        return
    if guest.cause == "move":
        instance.desired_power = "running"
    elif guest.on_purpose and instance.desired_power == "running":
        instance.desired_power = "stopped"
        instances.note(instance, now, claim.host, f"its guest {ON_PURPOSE[guest.cause or '']}")


def _mend(instance: InstanceRecord, claim: ClaimRecord, guest: GuestDetails, now: int) -> None:
    recent = (each for each in instance.history or () if now - each.at < _WINDOW_MS)
    earlier = sum(each.state == _ACCIDENT for each in recent)
    pause = min(_FIRST_PAUSE_MS << earlier - 1, _LONGEST_PAUSE_MS) if earlier else 0
    what = "was found stopped, as after a reboot of its host"
    if guest.state == "missing" or guest.cause == "crashed":
        what = "was missing from its host" if guest.state == "missing" else "crashed"
    if instance.state != "starting":
        instances.transition(instance, "return" if instance.state == "moving" else "crash")
    when = f"after {span(pause / 1000)}" if pause else "at once"
    instance.reason = f"its guest {what}, and is started again {when}"
    instances.note(instance, now, claim.host, instance.reason, _ACCIDENT)
    claims.order(claim, "mend", now + pause, now)
    claim.error = f"its guest is {guest.state}"

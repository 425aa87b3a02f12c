"""After a restore the ledger may be older than its hosts, so every claim goes into quarantine.

A claim leaves it when its host's report agrees with it, or when an operator decides (`disputes`).
Until then its reservation does not expire, and `outbox.may_order` holds back its instance's orders.
"""

from collections.abc import Iterable

from reserver.model import ids
from reserver.model.messages.guests import MIGRATION, GuestDetails
from reserver.model.messages.orders import Guest
from reserver.model.states import AWAITING, GIVEN_UP
from reserver.model.storage.records import ClaimRecord

# Why a claim is in quarantine. The values are stored in the ledger.
UNREPORTED = "unreported"  # it waits for a report
DISPUTED = "disputed"  # its host's report contradicts it
DUPLICATED = "rivalled"  # a guest that the ledger does not know is a copy of its instance

NEVER = 2**53  # a due time that never comes, but keeps the claim in lists of what is unsettled
ACTIVE = ("prepared", "running")  # the states in which a guest uses its disk

# What a host may report for a claim, if nothing has happened to it since the backup. A guest that
# was stopped or sent for a move never agrees, because the move may have ended anywhere.
_AGREES = {
    "held": ("missing", "prepared"),
    "offered": ("missing", "prepared"),
    "prepared": ("missing", "prepared"),
    "starting": ("prepared", "running"),
    "running": ("running",),
    "dropping": ("missing", "prepared", "stopped"),
}


def any_in(claims: Iterable[ClaimRecord]) -> bool:
    return any(each.quarantine for each in claims)


def awaits_first_commit(claim: ClaimRecord) -> bool:
    """It is a boot's or a restart's, and so no other claim has the instance's guest."""
    is_of_move = claim.inherit and claim.source is not None
    return not (claim.started or is_of_move or claim.state in GIVEN_UP)


def enter(claim: ClaimRecord) -> None:
    if claim.state != "dropped" and claim.backend.reports:
        claim.quarantine, claim.due_at, claim.error = UNREPORTED, NEVER, None
        claim.reported_state = "unknown"
        if claim.state == "running" and claim.purpose != "adopt":
            claim.purpose = None  # a later decision may have replaced it


def compare(
    claim: ClaimRecord, details: GuestDetails, now: int, fenced: bool, all_in: bool
) -> None:
    """Compare the claim with its host's report. `all_in` says that every host has reported."""
    if claim.quarantine == DUPLICATED:
        return
    is_own = claim.state in ("starting", "running")
    guest = "running" if is_own and details.is_paused else details.state
    claim.reported_state, claim.quarantine = guest, DISPUTED
    never_seen = guest == "missing" and awaits_first_commit(claim)
    switched_off = is_own and guest == "stopped" and details.on_purpose
    if details.cause == MIGRATION and guest == "running":
        claim.quarantine, claim.error = UNREPORTED, "its guest is being migrated"
    elif guest not in _AGREES.get(claim.state, ()) and not switched_off:
        claim.error = f"the restored ledger says the claim is {claim.state}, "
        claim.error += f"but the guest is {guest}"
    elif fenced and guest in ACTIVE and claim.state not in GIVEN_UP:
        claim.error = f"the restored ledger says the host is fenced, but the guest is {guest}"
    elif never_seen and claim.keep_disk:
        claim.error = "the guest is missing, but a copy of it has run and may have left it a disk"
    elif (never_seen or switched_off) and not all_in:
        claim.quarantine = UNREPORTED
        claim.error = "its guest may be on a host that has not reported"
    else:
        _lift(claim, now, guest_exists=guest != "missing")


def duplicates(unknown_guests: Iterable[Guest]) -> dict[str, Guest]:
    """The unknown guests that are using their disks, by the id of their instance."""
    return {each.instance: each for each in unknown_guests if each.state in ACTIVE}


def note_duplicate(claims: list[ClaimRecord], host: str, guest: Guest) -> None:
    for claim in claims:
        enter(claim)
        if claim.quarantine:
            claim.quarantine, claim.keep_disk = DUPLICATED, True
            claim.error = f"{host} has a {guest.state} copy of it that the ledger does not know"


def forget_duplicate(claims: list[ClaimRecord]) -> None:
    for claim in claims:
        if claim.quarantine == DUPLICATED:
            enter(claim)


def lift_unconfirmed(claim: ClaimRecord, now: int) -> None:
    """End the quarantine without the host's agreement. Another guest may then have the disk."""
    if claim.quarantine:
        claim.keep_disk = True
        # A move's destination is left out: if it cannot start, the guest goes back to its source.
        claim.must_restart |= claim.state == "running" or not claim.inherit
        _lift(claim, now, guest_exists=True)


def _lift(claim: ClaimRecord, now: int, *, guest_exists: bool) -> None:
    if not (guest_exists or claim.started or claim.inherit):
        # It may have been committed and moved since, so its old disk is not its own to erase.
        claim.disk = ids.new()
    claim.quarantine, claim.error = None, None
    claim.due_at = now if claim.state in (*AWAITING, "running") else None

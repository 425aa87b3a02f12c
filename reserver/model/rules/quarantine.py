"""After a restore the ledger may be older than its hosts, so it doubts every claim it knows.

No order is sent for an instance in doubt, and its reservation does not expire.
"""

from collections.abc import Iterable

from reserver.model import ids
from reserver.model.messages.orders import Guest, GuestState
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import ClaimRecord

UNREPORTED = "unreported"
DISPUTED = "disputed"  # its host's report contradicts it
DUPLICATED = "rivalled"  # a guest that the ledger does not know is a copy of its instance
NEVER = 2**53  # as a due time: not to be sent, but still to be found among the unsettled
ACTIVE = ("prepared", "running")  # a guest that is using its disk

# What a host may show for a claim, if nothing has happened to it since the backup. A guest that was
# stopped for a move never agrees: the move may have ended anywhere.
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


def is_new(claim: ClaimRecord) -> bool:
    """A boot's claim that still waits for its commit."""
    return not (claim.started or claim.inherit or claim.state in GIVEN_UP)


def cast(claim: ClaimRecord) -> None:
    if claim.state != "dropped" and not claim.imported:
        claim.quarantine, claim.due_at, claim.error = UNREPORTED, NEVER, None
        claim.reported_state = "unknown"


def hear(claim: ClaimRecord, guest: GuestState, now: int, *, fenced: bool, blind: bool) -> None:
    """`blind`: some host has not reported."""
    if claim.quarantine == DUPLICATED:
        return
    claim.reported_state = guest
    if guest not in _AGREES.get(claim.state, ()):
        claim.error = f"the restored ledger has it {claim.state}, but the guest is {guest}"
    elif fenced and guest in ACTIVE and claim.state not in GIVEN_UP:
        claim.error = f"the restored ledger has the host fenced, but the guest is {guest}"
    elif guest == "missing" and claim.keep_disk and is_new(claim):
        claim.error = "the guest is missing, but a copy of it has run and may have left it a disk"
    elif guest == "missing" and blind and is_new(claim):
        claim.quarantine, claim.error = (
            UNREPORTED,
            "its guest may be on a host that has not reported",
        )
        return
    else:
        lift(claim, now, there=guest != "missing")
        return
    claim.quarantine = DISPUTED


def rivals(unknown_guests: Iterable[Guest]) -> dict[str, Guest]:
    """The unknown guests that are using their disks, by instance."""
    return {each.instance: each for each in unknown_guests if each.state in ACTIVE}


def rival(claims: list[ClaimRecord], host: str, guest: Guest) -> None:
    for claim in claims:
        cast(claim)
        if claim.quarantine:
            claim.quarantine, claim.keep_disk = DUPLICATED, True
            claim.error = f"{host} has a {guest.state} copy of it that the ledger does not know"


def end_rivalry(claims: list[ClaimRecord]) -> None:
    for claim in claims:
        if claim.quarantine == DUPLICATED:
            cast(claim)


def lift(claim: ClaimRecord, now: int, *, there: bool) -> None:
    """`there`: the guest is taken to be on its host."""
    if not (there or claim.started or claim.inherit):
        # It may have been committed and moved since. Its old disk is not this claim's to erase.
        claim.disk = ids.new()
    claim.quarantine, claim.error = None, None
    claim.due_at = now if claim.state in ("starting", "running", "dropping") else None


def lift_unproven(claim: ClaimRecord, now: int) -> None:
    """On someone's word, and not its host's: so another guest may have its disk, or its room."""
    if claim.quarantine:
        claim.keep_disk = True
        # Not a move's destination: if that cannot start, the guest has its source to go back to.
        claim.must_restart |= claim.state == "running" or not claim.inherit
        lift(claim, now, there=True)

"""After a restore the ledger may be older than its hosts, so it doubts every claim it knows.

No order is sent for an instance in doubt, and its reservation does not expire.
"""

from reserver.model import ids
from reserver.model.case import Case
from reserver.model.orders import GuestState
from reserver.model.records import ClaimRecord

UNREPORTED, DISPUTED = "unreported", "disputed"
NEVER = 2**53  # as a due time: not to be sent, but still to be found among the unsettled

# What a host may show for a claim, if nothing has happened to it since the backup. A guest that was
# stopped for a move never agrees: the move may have ended anywhere.
_AGREES = {
    "held": ("missing", "prepared"),
    "offered": ("missing", "prepared"),
    "prepared": ("missing", "prepared"),
    "starting": ("prepared", "running"),
    "running": ("running",),
    "dropping": ("missing", "prepared", "stopped"),
    "dropped": ("missing", "prepared", "stopped"),
}


def any_in(claims: list[ClaimRecord]) -> bool:
    return any(each.doubt for each in claims)


def cast(claim: ClaimRecord) -> None:
    if (claim.state != "dropped" or claim.unheard) and not claim.imported:
        claim.doubt, claim.due_at = UNREPORTED, NEVER


def hear(claim: ClaimRecord, guest: GuestState, now: int) -> None:
    if guest in _AGREES.get(claim.state, ()):
        lift(claim, now, there=guest != "missing")
    else:
        claim.doubt = DISPUTED
        claim.error = f"the restored ledger has it {claim.state}, but the guest is {guest}"


def lift(claim: ClaimRecord, now: int, *, there: bool) -> None:
    """`there`: the guest is known to be on its host."""
    if claim.doubt is None:
        return
    if not (there or claim.started or claim.inherit):
        # It may have been committed and moved since. Its old disk is not this claim's to erase.
        claim.disk = ids.new()
    claim.doubt, claim.error = None, None
    again = claim.state in ("starting", "running", "dropping") or claim.unheard
    claim.due_at = now if again else None


def overrule(case: Case, now: int, *, keep_disks: bool) -> None:
    """An operator or the caller has said what should be, so the ledger goes on from here."""
    for claim in case.all_claims():
        if claim.doubt and keep_disks:
            claim.keep = True
        lift(claim, now, there=True)

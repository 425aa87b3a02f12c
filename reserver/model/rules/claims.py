"""The rules for a claim's state."""

from collections.abc import Sequence

from reserver.model import ids
from reserver.model.messages.orders import Purpose
from reserver.model.query import Selection
from reserver.model.specs.host import Allocations
from reserver.model.states import AWAITING, CLAIM, GIVEN_UP
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork


def hold(
    unit: UnitOfWork, instances: Sequence[InstanceRecord], selection: Selection, now: int
) -> list[ClaimRecord]:
    """Give a new claim to as many of the instances as the selection has placements."""
    unit.extra_writes = selection.guards
    unit.routes |= selection.routes
    held = []
    places = zip(instances, selection.placements, selection.domains, strict=False)
    for instance, placement, domain in places:
        id, own = ids.new(), unit.claims.setdefault(instance.id, [])
        claim = ClaimRecord(
            id=id,
            instance_id=instance.id,
            reservation_id=unit.reservation.id,
            awaited_by=unit.reservation.id,
            number=len(own),
            host=placement.host,
            allocations=placement.allocations,
            mappings=placement.mappings,
            domain=domain,
            disk=id,
            since=now,
        )
        own.append(claim)
        held.append(claim)
    return held


def record_external(
    unit: UnitOfWork, id: str, reservation_id: str, host: str, allocations: Allocations, now: int
) -> None:
    """Give the instance a claim for what another scheduler has already placed."""
    own = unit.claims.setdefault(id, [])
    own.append(
        ClaimRecord(
            id=ids.new(),
            instance_id=id,
            reservation_id=reservation_id,
            awaited_by=reservation_id,
            number=own[-1].number + 1 if own else 0,  # the archive may have taken some
            host=host,
            allocations=allocations,
            mappings={},
            domain=None,
            disk=id,
            state="running",
            started=True,
            external=True,
            since=now,
        )
    )


def transition(claim: ClaimRecord, event: str, now: int) -> None:
    """The one way that a claim changes state."""
    claim.state = CLAIM.after(claim.state, event)
    claim.since, claim.resends = now, 0
    schedule(claim, now if claim.state in AWAITING else None)
    claim.started = claim.started or event in ("start", "receive")
    if event != "answer":
        claim.version += 1


def order(claim: ClaimRecord, purpose: Purpose | None, due_at: int, now: int) -> None:
    """Give the claim a new order, although it keeps its state."""
    claim.purpose, claim.since, claim.resends, claim.error = purpose, now, 0, None
    claim.version += 1
    schedule(claim, due_at)


def current(own: Sequence[ClaimRecord]) -> ClaimRecord:
    """Of a live instance's claims, the one that has its guest. In a move, that is the source."""
    return next(each for each in own if each.state not in GIVEN_UP)


def schedule(claim: ClaimRecord, due_at: int | None) -> None:
    """Set when the claim's order is next sent. Quarantine sets that itself, when it ends."""
    if claim.backend.takes_orders and not claim.quarantine:
        claim.due_at = due_at


def drop(claim: ClaimRecord, now: int, *, erase: bool, error: str | None = None) -> None:
    if claim.state in GIVEN_UP:
        return
    if claim.state == "held" and claim.reported_state not in (None, "missing"):
        transition(claim, "offer", now)  # it may have been offered since the backup
    transition(claim, "drop", now)
    claim.erase, claim.error = erase, error or claim.error
    if not claim.backend.takes_orders:
        transition(claim, "answer", now)  # there is no answer to wait for

"""The rules for claims and their instances: what to order, and what an answer means."""

from reserver.model import checks, doubt, ids
from reserver.model.case import Case
from reserver.model.host import Allocations, Mappings
from reserver.model.orders import Answer, Order, Wanted
from reserver.model.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.states import CLAIM, GIVEN_UP

WANTED: dict[str, Wanted] = {
    "held": "checked",
    "offered": "prepared",
    "prepared": "prepared",
    "starting": "running",
    "running": "running",
    "stopping": "stopped",
    "stopped": "stopped",
    "dropping": "dropped",
    "dropped": "dropped",
}


def hold(
    case: Case,
    instance: InstanceRecord,
    host: str,
    allocations: Allocations,
    mappings: Mappings,
    domain: str | None,
    now: int,
) -> ClaimRecord:
    id, siblings = ids.new(), case.claims.setdefault(instance.id, [])
    claim = ClaimRecord(
        id=id,
        instance_id=instance.id,
        reservation_id=case.reservation.id,
        steward_id=case.reservation.id,
        number=len(siblings),
        host=host,
        allocations=allocations,
        mappings=mappings,
        domain=domain,
        disk=id,
        since=now,
    )
    siblings.append(claim)
    return claim


def move(claim: ClaimRecord, event: str, now: int) -> None:
    """The one way that a claim changes state."""
    claim.state = CLAIM.after(claim.state, event)
    claim.since, claim.resends = now, 0
    if not claim.doubt:
        claim.due_at = now if claim.state in ("starting", "dropping") else None
    claim.started = claim.started or event == "start"
    if event != "answer":
        claim.version += 1


def drop(claim: ClaimRecord, now: int, *, erase: bool, error: str | None = None) -> None:
    if claim.state not in GIVEN_UP:
        if claim.state == "held" and claim.found not in (None, "missing"):
            move(claim, "offer", now)  # it was, or may have been, since the backup
        move(claim, "drop", now)
        claim.erase, claim.error = erase, error or claim.error
        if claim.imported:
            move(claim, "answer", now)  # its own scheduler speaks to its host


def release(case: Case, instance: InstanceRecord, now: int) -> None:
    if instance.state == "released":
        return
    claims = case.claims[instance.id]
    for claim in claims:
        doubt.lift_unproven(claim, now)
        drop(claim, now, erase=True)
    homes = [each for each in claims if each.started]
    if instance.state == "failed" and not homes[-1].erase and homes[-1].host in case.routes:
        # The host must still be in the fleet when this is written.
        case.extra.passage(HostRecord, homes[-1].host).shape = case.routes[homes[-1].host].shape
        _erase_kept_disk(homes[-1], claims, now)
    instance.state = "released"


def _erase_kept_disk(last: ClaimRecord, claims: list[ClaimRecord], now: int) -> None:
    """A failed instance's disk outlives its claim. A claim on nothing carries the order."""
    eraser = ClaimRecord(
        id=ids.new(),
        instance_id=last.instance_id,
        reservation_id=claims[0].reservation_id,
        steward_id=claims[0].reservation_id,
        number=len(claims),
        host=last.host,
        allocations={},
        mappings={},
        domain=None,
        disk=last.disk,
        state="offered",
        since=now,
    )
    drop(eraser, now, erase=True)
    claims.append(eraser)


def order(case: Case, claim: ClaimRecord) -> Order:
    instance = case.instances[claim.instance_id]
    return Order(
        claim=claim.id,
        host=claim.host,
        epoch=case.routes[claim.host].epoch,
        version=claim.version,
        state=WANTED[claim.state],
        instance=instance.id,
        name=instance.name,
        allocations=claim.allocations,
        disk=claim.disk,
        image=instance.spec.image,
        inherit=claim.inherit or claim.state == "running",
        erase=claim.erase and not any(each.keep for each in case.claims[instance.id]),
        replaces=claim.replaces,
    )


def answered(case: Case, claim: ClaimRecord, answer: Answer, now: int) -> None:
    """Record a host's answer. The flow's owner deals with a refused offer."""
    if answer.version != claim.version or answer.outcome == "stale" or claim.doubt:
        return
    instance = case.instances[claim.instance_id]
    if answer.outcome == "done":
        if claim.state in ("offered", "starting", "stopping", "dropping"):
            move(claim, "answer", now)
        claim.due_at, claim.resends, claim.unheard = None, 0, False
        if claim.state not in GIVEN_UP:
            claim.error = None
        if claim.state == "running":
            instance.state = "running"
            claim.steward_id, claim.returned = claim.reservation_id, False
        return
    claim.error = checks.storable(answer.reason or "no reason given")
    if claim.state == "prepared":
        claim.due_at = None  # the start will try again, and decide
    elif claim.state not in ("starting", "running") or claim.returned:
        return
    elif instance.move and instance.move.reservation == claim.reservation_id:
        drop(claim, now, erase=False, error=f"could not start it: {claim.error}")
    else:
        instance.state = "failed"
        instance.reason = f"{claim.host} could not start it: {claim.error}"
        # Even a first start may have worked once, unheard, so the disk may hold data.
        drop(claim, now, erase=False)

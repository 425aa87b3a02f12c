"""The rules for claims and their instances: what to order, and what an answer means."""

from reserver.model import ids, validation
from reserver.model.messages.orders import Answer, Order, Wanted
from reserver.model.rules import quarantine
from reserver.model.specs.host import Allocations, Mappings
from reserver.model.states import CLAIM, GIVEN_UP
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork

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
    unit: UnitOfWork,
    instance: InstanceRecord,
    host: str,
    allocations: Allocations,
    mappings: Mappings,
    domain: str | None,
    now: int,
) -> ClaimRecord:
    id, siblings = ids.new(), unit.claims.setdefault(instance.id, [])
    claim = ClaimRecord(
        id=id,
        instance_id=instance.id,
        reservation_id=unit.reservation.id,
        awaited_by=unit.reservation.id,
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


def transition(claim: ClaimRecord, event: str, now: int) -> None:
    """The one way that a claim changes state."""
    claim.state = CLAIM.after(claim.state, event)
    claim.since, claim.resends = now, 0
    if not claim.quarantine:
        claim.due_at = now if claim.state in ("starting", "dropping") else None
    claim.started = claim.started or event == "start"
    if event != "answer":
        claim.version += 1


def drop(claim: ClaimRecord, now: int, *, erase: bool, error: str | None = None) -> None:
    if claim.state not in GIVEN_UP:
        if claim.state == "held" and claim.reported_state not in (None, "missing"):
            transition(claim, "offer", now)  # it was, or may have been, since the backup
        transition(claim, "drop", now)
        claim.erase, claim.error = erase, error or claim.error
        if claim.imported:
            transition(claim, "answer", now)  # its own scheduler speaks to its host


def release(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    if instance.state == "released":
        return
    claims = unit.claims[instance.id]
    for claim in claims:
        quarantine.lift_unproven(claim, now)
        drop(claim, now, erase=True)
    homes = [each for each in claims if each.started]
    if instance.state == "failed" and not homes[-1].erase and homes[-1].host in unit.routes:
        # The host must still be in the fleet when this is written.
        unit.extra_writes.check_version(HostRecord, homes[-1].host).version = unit.routes[
            homes[-1].host
        ].version
        _erase_kept_disk(homes[-1], claims, now)
    instance.state = "released"


def _erase_kept_disk(last: ClaimRecord, claims: list[ClaimRecord], now: int) -> None:
    """A failed instance's disk outlives its claim. A claim on nothing carries the order."""
    eraser = ClaimRecord(
        id=ids.new(),
        instance_id=last.instance_id,
        reservation_id=claims[0].reservation_id,
        awaited_by=claims[0].reservation_id,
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


def order(unit: UnitOfWork, claim: ClaimRecord) -> Order:
    instance = unit.instances[claim.instance_id]
    return Order(
        claim=claim.id,
        host=claim.host,
        epoch=unit.routes[claim.host].epoch,
        version=claim.version,
        state=WANTED[claim.state],
        instance=instance.id,
        name=instance.name,
        allocations=claim.allocations,
        disk=claim.disk,
        image=instance.spec.image,
        inherit=claim.inherit or claim.state == "running",
        erase=claim.erase and not any(each.keep_disk for each in unit.claims[instance.id]),
        replaces=claim.replaces,
    )


def answered(unit: UnitOfWork, claim: ClaimRecord, answer: Answer, now: int) -> None:
    """Record a host's answer. The flow's owner deals with a refused offer."""
    if answer.version != claim.version or answer.outcome == "stale" or claim.quarantine:
        return
    instance = unit.instances[claim.instance_id]
    if answer.outcome == "done":
        if claim.state in ("offered", "starting", "stopping", "dropping"):
            transition(claim, "answer", now)
        claim.due_at, claim.resends, claim.drop_undelivered = None, 0, False
        if claim.state not in GIVEN_UP:
            claim.error = None
        if claim.state == "running":
            instance.state = "running"
            claim.awaited_by, claim.must_restart = claim.reservation_id, False
        return
    claim.error = validation.storable(answer.reason or "no reason given")
    if claim.state == "prepared":
        claim.due_at = None  # the start will try again, and decide
    elif claim.state not in ("starting", "running") or claim.must_restart:
        return
    elif instance.move and instance.move.reservation == claim.reservation_id:
        drop(claim, now, erase=False, error=f"could not start it: {claim.error}")
    else:
        instance.state = "failed"
        instance.reason = f"{claim.host} could not start it: {claim.error}"
        # Even a first start may have worked once, unheard, so the disk may hold data.
        drop(claim, now, erase=False)

"""Why an instance cannot now be moved, or switched on or off. Each reason follows its name."""

from reserver.model.messages.orders import DECISIONS
from reserver.model.rules import claims, reconcile
from reserver.model.specs import devices
from reserver.model.specs.request import Request
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.queries import diagnosis


def to_move(
    unit: UnitOfWork, instance: InstanceRecord, blocked: dict[str, str], leaving: list[str]
) -> str | None:
    if reason := _to_any_order(unit, instance, "move", "migrate"):
        return reason
    claim = claims.current(unit.claims[instance.id])
    if instance.move and leaving and claim.host not in leaving:
        move = instance.move.reservation
        return f"it is on its way to the host being evacuated: cancel reservation {move}, or wait"
    if instance.move:
        return f"it can have one move at a time, and {instance.move.reservation} has not ended"
    if leaving and claim.host not in leaving:
        return f"it has meanwhile gone to {claim.host}"
    if claim.host in blocked:
        return blocked[claim.host]
    if claim.state != "running" and not (unit.routes[claim.host].fenced or claim.must_restart):
        return "it is still starting"
    if any(c.state == "dropping" and c.id == claim.replaces for c in unit.claims[instance.id]):
        return "its host has not yet answered the last step of its last resize"
    return None


def to_move_cold(unit: UnitOfWork, instance: InstanceRecord) -> str | None:
    host = claims.current(unit.claims[instance.id]).host
    if instance.state == "paused" and not unit.routes[host].fenced:
        return "it is paused, which a restart would undo: first start it or stop it"
    return None


def to_move_live(unit: UnitOfWork, instance: InstanceRecord) -> str | None:
    claim, cold = claims.current(unit.claims[instance.id]), "move it without --live"
    if instance.state == "stopped" and claim.purpose not in DECISIONS:
        return None  # there is nothing to keep running
    if unit.routes[claim.host].fenced:
        return f"host {claim.host} is fenced, so its guest is not running: {cold}"
    if reason := _old_agent(unit, claim, "move a guest live"):
        return f"{reason}, or {cold}"
    if names := devices.among(claim.allocations):
        return f"it has the device {names[0]}, which cannot move live: {cold}"
    if claim.state != "running" or claim.purpose in DECISIONS or instance.state == "starting":
        return "its guest is being started or stopped"
    return None


def to_resize(
    unit: UnitOfWork, instance: InstanceRecord, blocked: dict[str, str], spec: Request
) -> str | None:
    if reason := to_move(unit, instance, blocked, []) or to_move_cold(unit, instance):
        return reason
    was_foreign = any(each.external for each in unit.claims[instance.id])
    if was_foreign and spec.size().get("DISK_GB") != instance.spec.size().get("DISK_GB"):
        return "it was adopted with disks of its own, so its DISK_GB cannot change"
    return None


def to_switch(unit: UnitOfWork, instance: InstanceRecord, decision: str) -> str | None:
    if reason := _to_any_order(unit, instance, decision, decision):
        return reason
    claim = claims.current(unit.claims[instance.id])
    has_left = any(each.started for each in reconcile.destinations(unit, instance))
    if instance.move and (has_left or claim.state not in ("starting", "running")):
        return f"it is being moved or resized: wait for reservation {instance.move.reservation}"
    if unit.routes[claim.host].fenced and decision != "stop":
        return f"host {claim.host} is fenced: move it first"
    return _old_agent(unit, claim, f"{decision} a guest on request")


def to_extend(unit: UnitOfWork, instance: InstanceRecord) -> str | None:
    if instance.state == "evicted":
        return f"it is evicted: `reserver instance start {instance.id}` places it again"
    return _to_any_order(unit, instance, "manage", "set")


def to_read_log(unit: UnitOfWork, instance: InstanceRecord) -> str | None:
    if reason := _not_ours(unit, instance, "read", "console log show"):
        return reason
    claim = claims.current(unit.claims[instance.id])
    if unit.routes[claim.host].fenced:
        return f"host {claim.host} is fenced"
    return _old_agent(unit, claim, "read a console")


def _to_any_order(
    unit: UnitOfWork, instance: InstanceRecord, verb: str, in_nova: str
) -> str | None:
    if reason := _not_ours(unit, instance, verb, f"server {in_nova}"):
        return reason
    if instance.eviction:
        return f"it is being evicted, because {instance.eviction.reason}"
    if quarantined := [each for each in unit.claims[instance.id] if each.quarantine]:
        remedy = (
            diagnosis.fence_again(unit, quarantined) or "`reserver audit` says what it waits for"
        )
        return f"it is in quarantine, because the ledger was restored from a backup: {remedy}"
    if claims.current(unit.claims[instance.id]).purpose == "adopt":
        return "its host has not yet answered its adoption"
    return None


def _not_ours(unit: UnitOfWork, instance: InstanceRecord, verb: str, in_nova: str) -> str | None:
    if not instance.live:
        return f"it is {instance.state}"
    if instance.consumer:
        return f"it is Nova's: {verb} it with `openstack {in_nova}`"
    if instance.state == "held":
        return f"it is only held: commit reservation {instance.reservation_id} first"
    if (claim := claims.current(unit.claims[instance.id])).is_foreign:
        return f"Reserver did not make it: first run `reserver instance adopt {instance.id}`"
    if not claim.backend.takes_orders:
        return f"it was imported: {verb} it with the scheduler that placed it, and import again"
    return None


def _old_agent(unit: UnitOfWork, claim: ClaimRecord, what: str) -> str | None:
    if unit.routes[claim.host].has_old_agent:
        return f"the agent on {claim.host} is of release 0.1.0, and cannot {what}: upgrade it"
    return None

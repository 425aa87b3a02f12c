"""The rules for an instance's state."""

from reserver.model import ids
from reserver.model.rules import claims, quarantine
from reserver.model.states import INSTANCE
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork


def transition(instance: InstanceRecord, event: str) -> None:
    """The one way that an instance changes state."""
    instance.state = INSTANCE.after(instance.state, event)


def release(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    if instance.state == "released":
        return
    own = unit.claims[instance.id]
    for claim in own:
        quarantine.lift_unconfirmed(claim, now)
        claims.drop(claim, now, erase=True)
    if instance.state == "failed":
        last = [each for each in own if each.started][-1]
        if not last.erase and last.host in unit.routes:
            # The host must still be in the fleet when this is written.
            unit.extra_writes.check_version(HostRecord, last.host, unit.routes[last.host].version)
            _erase_kept_disk(last, own, now)
    transition(instance, "release")


def _erase_kept_disk(last: ClaimRecord, own: list[ClaimRecord], now: int) -> None:
    """A failed instance's disk outlives its claim, so an empty claim carries the order."""
    eraser = ClaimRecord(
        id=ids.new(),
        instance_id=last.instance_id,
        reservation_id=own[0].reservation_id,
        awaited_by=own[0].reservation_id,
        number=len(own),
        host=last.host,
        allocations={},
        mappings={},
        domain=None,
        disk=last.disk,
        state="offered",
        since=now,
    )
    claims.drop(eraser, now, erase=True)
    own.append(eraser)

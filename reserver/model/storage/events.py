"""A change of state, and the versioned notification that announces it."""

from typing import Any, NamedTuple

import msgspec

from reserver.model import ids
from reserver.model.messages import results
from reserver.model.storage.records import (
    ClaimRecord,
    InstanceRecord,
    NotificationRecord,
    ReservationRecord,
)
from reserver.model.text import timestamp

# A new field raises the minor number. The major one never changes.
VERSION = "1.2"


def consumer(instance: InstanceRecord) -> results.Consumer | None:
    """As callers and listeners see it."""
    if (own := instance.consumer) is None:
        return None
    group = instance.spec.group
    name, policy = (group.name, group.policy) if group else (None, None)
    details = own.user, own.type, own.generation
    return results.Consumer(*details, name, policy, own.server, own.migrations)


class StateChange(NamedTuple):
    record: ReservationRecord | InstanceRecord
    old_state: str | None
    claim: ClaimRecord | None = None  # an instance's current one
    event: str = "update"  # An instance's `ending` and `evicting` leave its state as it is.

    def notification(self, now: int) -> NotificationRecord:
        record = self.record
        data: dict[str, Any] = {
            "id": record.id,
            "project": record.project,
            "state": record.state,
            "old_state": self.old_state,
            "reason": record.reason,
            "revision": record.rev,
        }
        if isinstance(record, ReservationRecord):
            what = "reservation"
            data |= {"key": record.key, "kind": record.kind, "cause": record.cause}
            data |= {"instances": list(record.members), "request_id": record.request_id}
        else:
            what = "instance"
            data |= {"name": record.name, "reservation": record.reservation_id}
            data["host"] = self.claim and self.claim.host
            data["allocations"] = self.claim.allocations if self.claim else {}
            data["consumer"] = msgspec.to_builtins(consumer(record))
            data["ends_at"] = record.lifetime and timestamp(record.lifetime.ends_at)
            data["eviction"] = record.eviction and record.eviction.cause
        payload = {
            "reserver_object.namespace": "reserver",
            "reserver_object.name": f"{what.title()}Payload",
            "reserver_object.version": VERSION,
            "reserver_object.data": data,
        }
        event = f"{what}.{self.event}"
        return NotificationRecord(
            id=ids.new(), serial=ids.serial(now), event=event, payload=payload
        )

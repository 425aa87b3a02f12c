"""The rules for an instance's state."""

from reserver.model import ids
from reserver.model.rules import claims, quarantine, reservations
from reserver.model.specs.host import Allocations
from reserver.model.specs.request import Request
from reserver.model.states import INSTANCE
from reserver.model.storage import charges
from reserver.model.storage.records import ClaimRecord, Event, HostRecord, InstanceRecord, Period
from reserver.model.storage.unit_of_work import UnitOfWork

_MOST_EVENTS = 50


def transition(instance: InstanceRecord, event: str) -> None:
    """The one way that an instance changes state."""
    instance.state = INSTANCE.after(instance.state, event)
    if event in ("release", "fail"):
        instance.eviction = instance.due_at = None
    elif event == "import":
        instance.lifetime = instance.slot = None  # They were those of an earlier guest.


def meter(instance: InstanceRecord, now: int) -> None:
    """Note what it has from now on. Call this whenever it begins, ends or changes its size."""
    size, usage = instance.spec.size(), instance.usage or ()
    if not instance.live:
        size = {r: n for r, n in size.items() if (r, instance.state) == (charges.DISK, "evicted")}
    if size != (usage[-1].size if usage else {}):
        instance.usage = (*usage, Period(now, size))


def note(instance: InstanceRecord, now: int, by: str, detail: str, state: str = "") -> None:
    event = Event(now, state or instance.state, by, detail)
    instance.history = (*(instance.history or ()), event)[-_MOST_EVENTS:]


def end_move(instance: InstanceRecord, old: ClaimRecord, new: ClaimRecord, now: int) -> None:
    """The new claim has the guest, so the old one goes."""
    assert instance.move is not None
    by, spec = instance.move.reservation, instance.move.spec
    claims.drop(old, now, erase=False, error=f"replaced by {by}")
    what = "resized" if old.host == new.host else f"moved from {old.host} to {new.host}"
    note(instance, now, new.host, f"{what} by reservation {by}")
    instance.spec, instance.move = spec or instance.spec, None
    meter(instance, now)


def record_existing(
    unit: UnitOfWork, id: str, name: str, spec: Request, now: int, by: str, detail: str
) -> InstanceRecord:
    """An instance for a guest that no boot of ours made, with a reservation for its history."""
    reservation = reservations.new(ids.new(), "boot", spec, "committed", now, 0)
    reservation.state, reservation.expires_at, reservation.quiet_since = "committed", None, now
    reservation.members, reservation.key, reservation.rev = (id,), None, 1
    reservations.note(reservation, now, by, detail)
    unit.extra_writes.inserts.append(reservation)
    unit.claims.setdefault(id, [])
    new = InstanceRecord(
        id=id,
        name=name,
        project=spec.project,
        reservation_id=reservation.id,
        spec=spec,
        serial=ids.serial(now),
    )
    instance = unit.instances.setdefault(id, new)
    instance.reservation_id, instance.project, instance.spec = reservation.id, spec.project, spec
    return instance


def release(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    if instance.state == "released":
        return
    own = unit.claims[instance.id]
    for claim in own:
        quarantine.lift_unconfirmed(claim, now)
        claims.drop(claim, now, erase=True)
    if instance.state in ("failed", "evicted"):
        kept = instance.eviction.kept if instance.eviction else None
        last = [each for each in own if each.started][-1] if kept is None else own[kept]
        if not last.erase and last.host in unit.routes:
            # The host must still be in the fleet when this is written.
            unit.extra_writes.check_version(HostRecord, last.host, unit.routes[last.host].version)
            # An evicted instance's disk stays counted, unless a claim that is being dropped has it.
            alone = all(each.state == "dropped" for each in own)
            _erase_kept_disk(last, own, charges.kept_disk(instance, own) if alone else {}, now)
    if instance.is_being_evicted or instance.state in ("starting", "stopped", "paused", "moving"):
        instance.reason = None  # it was about its power
    transition(instance, "release")
    meter(instance, now)


def allow_erasing(own: list[ClaimRecord]) -> None:
    for claim in own:
        claim.keep_disk = False


def _erase_kept_disk(
    last: ClaimRecord, own: list[ClaimRecord], disk: Allocations, now: int
) -> None:
    """The disk has outlived its claim, so a claim with no guest carries the order."""
    eraser = ClaimRecord(
        id=ids.new(),
        instance_id=last.instance_id,
        reservation_id=own[0].reservation_id,
        awaited_by=own[0].reservation_id,
        number=len(own),
        host=last.host,
        allocations=disk,
        mappings={},
        domain=None,
        disk=last.disk,
        state="offered",
        since=now,
    )
    claims.drop(eraser, now, erase=True)
    own.append(eraser)

"""What follows by itself from answers and fences. It needs no lease: anyone may apply it."""

from msgspec.structs import replace

from reserver.model.rules import claims, quarantine
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork


def settle(unit: UnitOfWork, now: int) -> None:
    fenced = any(route.fenced for route in unit.routes.values())
    for instance in unit.instances.values():
        if fenced:
            _stand_in(unit, instance, now)
        if instance.move and not quarantine.any_in(unit.claims[instance.id]):
            _advance(unit, instance, now)
            if fenced:
                _stand_in(unit, instance, now)


def turn_back(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    """Give up the instance's move. Its source starts again once every destination is dropped."""
    assert instance.move is not None
    for claim in destinations(unit, instance):
        claims.drop(claim, now, erase=False)
    instance.move = replace(instance.move, returning=True, spec=None, throttled_hosts=())


def stop_source(unit: UnitOfWork, instance: InstanceRecord, now: int) -> bool:
    """Order the moving instance's guest stopped, unless that is already done."""
    assert instance.move is not None
    home = source(unit, instance)
    if home.state not in ("running", "starting"):
        return False
    claims.transition(home, "stop", now)
    home.inherit, home.awaited_by, instance.state = True, instance.move.reservation, "moving"
    return True


def source(unit: UnitOfWork, instance: InstanceRecord) -> ClaimRecord:
    assert instance.move is not None
    return unit.claims[instance.id][instance.move.source]


def destinations(unit: UnitOfWork, instance: InstanceRecord) -> list[ClaimRecord]:
    id = instance.move.reservation if instance.move else None
    return [each for each in unit.claims[instance.id] if each.reservation_id == id]


def _stand_in(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    """A fence is an operator's word that the host is off, and stands for its answers."""
    for claim in unit.claims[instance.id]:
        route = unit.routes.get(claim.host)
        waits = (claim.due_at or claim.state == "stopping") and not claim.quarantine
        if not (waits and route and route.fenced):
            continue
        # The word must still stand when this is written.
        unit.extra_writes.check_version(HostRecord, claim.host).version = route.version
        if claim.state == "starting" and claim in destinations(unit, instance):
            claims.drop(claim, now, erase=False, error="was fenced before it started the guest")
        if claim.state in ("stopping", "dropping"):
            claim.drop_undelivered = claim.state == "dropping"
            claims.transition(claim, "answer", now)
        claim.due_at = None


def _advance(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    assert instance.move is not None
    home, tries = source(unit, instance), destinations(unit, instance)
    if not instance.live:
        for claim in tries:
            claims.drop(claim, now, erase=False)
        instance.move = None
        return
    if any(each.state == "running" for each in tries):
        claims.drop(home, now, erase=False, error=f"replaced by {instance.move.reservation}")
        instance.spec, instance.move = instance.move.spec or instance.spec, None
        return
    if any(each.started and each.state in ("dropping", "dropped") for each in tries):
        turn_back(unit, instance, now)
    # A paused guest already locks its disk, so nothing less than every drop's answer will do.
    if instance.move.returning and all(each.state == "dropped" for each in tries):
        if home.state in ("stopping", "stopped"):
            claims.transition(home, "start", now)
            home.must_restart, instance.state = True, "starting"
        instance.move = None

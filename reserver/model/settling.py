"""What follows by itself from answers and fences. It needs no lease: anyone may apply it."""

from msgspec.structs import replace

from reserver.model import claims, doubt
from reserver.model.case import Case
from reserver.model.records import ClaimRecord, HostRecord, InstanceRecord


def settle(case: Case, now: int) -> None:
    fenced = any(route.fenced for route in case.routes.values())
    for instance in case.instances.values():
        if fenced:
            _stand_in(case, instance, now)
        if instance.move and not doubt.any_in(case.claims[instance.id]):
            _advance(case, instance, now)
            if fenced:
                _stand_in(case, instance, now)


def turn_back(case: Case, instance: InstanceRecord, now: int) -> None:
    """Give up the instance's move. Its source starts again once every destination is dropped."""
    assert instance.move is not None
    for claim in destinations(case, instance):
        claims.drop(claim, now, erase=False)
    instance.move = replace(instance.move, returning=True, spec=None, lanes=())


def stop_source(case: Case, instance: InstanceRecord, now: int) -> bool:
    """Order the moving instance's guest stopped, unless that is already done."""
    assert instance.move is not None
    home = source(case, instance)
    if home.state not in ("running", "starting"):
        return False
    claims.move(home, "stop", now)
    home.inherit, home.steward_id, instance.state = True, instance.move.reservation, "moving"
    return True


def source(case: Case, instance: InstanceRecord) -> ClaimRecord:
    assert instance.move is not None
    return case.claims[instance.id][instance.move.source]


def destinations(case: Case, instance: InstanceRecord) -> list[ClaimRecord]:
    id = instance.move.reservation if instance.move else None
    return [each for each in case.claims[instance.id] if each.reservation_id == id]


def _stand_in(case: Case, instance: InstanceRecord, now: int) -> None:
    """A fence is an operator's word that the host is off, and stands for its answers."""
    for claim in case.claims[instance.id]:
        route = case.routes.get(claim.host)
        waits = (claim.due_at or claim.state == "stopping") and not claim.doubt
        if not (waits and route and route.fenced):
            continue
        # The word must still stand when this is written.
        case.extra.passage(HostRecord, claim.host).shape = route.shape
        if claim.state == "starting" and claim in destinations(case, instance):
            claims.drop(claim, now, erase=False, error="was fenced before it started the guest")
        if claim.state in ("stopping", "dropping"):
            claim.unheard = claim.state == "dropping"
            claims.move(claim, "answer", now)
        claim.due_at = None


def _advance(case: Case, instance: InstanceRecord, now: int) -> None:
    assert instance.move is not None
    home, tries = source(case, instance), destinations(case, instance)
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
        turn_back(case, instance, now)
    # A paused guest already locks its disk, so nothing less than every drop's answer will do.
    if instance.move.returning and all(each.state == "dropped" for each in tries):
        if home.state in ("stopping", "stopped"):
            claims.move(home, "start", now)
            home.returned, instance.state = True, "starting"
        instance.move = None

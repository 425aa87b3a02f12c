"""What follows by itself from answers and fences. It needs no lease: anyone may apply it."""

from msgspec.structs import replace

from reserver.model.messages.orders import DECISIONS
from reserver.model.rules import claims, eviction, instances, live_moves, power, quarantine
from reserver.model.states import GIVEN_UP, MIGRATING
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork


def settle(unit: UnitOfWork, now: int) -> None:
    fenced = any(route.fenced for route in unit.routes.values())
    for instance in unit.instances.values():
        _settle(unit, instance, fenced, now)
        if instance.is_being_evicted:
            eviction.advance(unit, instance, now)
            _settle(unit, instance, fenced, now)


def _settle(unit: UnitOfWork, instance: InstanceRecord, fenced: bool, now: int) -> None:
    if fenced:
        _answer_for_fenced(unit, instance, now)
    while instance.move and not quarantine.any_in(unit.claims[instance.id]):
        _advance(unit, instance, now)
        if not (fenced and _answer_for_fenced(unit, instance, now)):
            break


def turn_back(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    """Give up the instance's move. Its source starts again once every destination is dropped."""
    assert instance.move is not None
    for claim in destinations(unit, instance):
        claims.drop(claim, now, erase=False)
    instance.move = replace(instance.move, returning=True, spec=None, throttled_hosts=())


def stop_source(unit: UnitOfWork, instance: InstanceRecord, now: int) -> bool:
    """Order the moving instance's guest stopped, unless that is already done."""
    assert instance.move is not None
    old = source(unit, instance)
    if old.state not in ("running", "starting"):
        return False
    claims.transition(old, "stop", now)
    old.inherit, old.awaited_by = True, instance.move.reservation
    if instance.state != "moving":  # as it is until the last step of a live move is answered
        instances.transition(instance, "move")
    return True


def source(unit: UnitOfWork, instance: InstanceRecord) -> ClaimRecord:
    assert instance.move is not None
    return unit.claims[instance.id][instance.move.source]


def destinations(unit: UnitOfWork, instance: InstanceRecord) -> list[ClaimRecord]:
    id = instance.move.reservation if instance.move else None
    return [each for each in unit.claims[instance.id] if each.reservation_id == id]


def turned_back(own: list[ClaimRecord]) -> set[str]:
    """Of one instance's claims, the ids of those on which a committed move could not start it.

    The others lead, by way of their sources, to the claim that the instance has or had last.
    """
    started = [each for each in own if each.started]
    failed = {each.id for each in started if each.source is not None and each.state in GIVEN_UP}
    if not failed:
        return failed
    # A release erases the last claim's disk, and a failure gives that claim up after the others.
    last = max(started, key=lambda c: (c.state not in GIVEN_UP, c.erase, c.since, c.number))
    by_number = {each.number: each for each in own}
    while last.source is not None and last.source in by_number:
        failed.discard(last.id)
        last = by_number[last.source]
    return failed


def _answer_for_fenced(unit: UnitOfWork, instance: InstanceRecord, now: int) -> bool:
    """A fenced host is off, so its guests count as stopped and its drops as answered."""
    answered = False
    for claim in unit.claims[instance.id]:
        route = unit.routes.get(claim.host)
        waits = (claim.due_at or claim.state == "stopping") and not claim.quarantine
        if not (waits and route and route.fenced):
            continue
        # The host must still be fenced when this is written.
        unit.extra_writes.check_version(HostRecord, claim.host, route.version)
        if claim.state == "starting" and claim in destinations(unit, instance):
            claims.drop(claim, now, erase=False, error="was fenced before it started the guest")
        if claim.state == "sending":
            live_moves.end_sending(instance, claim, f"{claim.host} was fenced", now)
        if claim.state == "locating":
            claim.guest = power.with_hardware(claim, live_moves.FENCED)
        if claim.state in ("stopping", "locating", "dropping"):
            claim.drop_undelivered = claim.state == "dropping"
            claims.transition(claim, "answer", now)
        claim.due_at, answered = None, True
    return answered


def _advance(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    assert instance.move is not None
    old, new_claims = source(unit, instance), destinations(unit, instance)
    if not instance.live:
        _end_with_instance(unit, instance, now)
        return
    if arriving := next((each for each in new_claims if each.state in MIGRATING), None):
        live_moves.advance(instance, old, arriving, unit.routes[arriving.host].fenced, now)
        if instance.move is None:
            return
    if new := next((each for each in new_claims if each.state == "running"), None):
        instances.end_move(instance, old, new, now)
        return
    if any(each.started and each.state in ("dropping", "dropped") for each in new_claims):
        turn_back(unit, instance, now)
    # A paused guest already locks its disk, so every destination must have answered its drop.
    if instance.move.returning and all(each.state == "dropped" for each in new_claims):
        if old.state in ("stopping", "stopped", "located"):
            # If the move stopped it, say so: an agent that has lost its journal no longer knows.
            was_running = old.state == "stopped" and old.guest and old.guest.cause == "move"
            if was_running and instance.desired_power == "running" and not old.purpose:
                old.purpose = "start"
            claims.transition(old, "start", now)
            instances.transition(instance, "return")
            old.must_restart = True
            old.purpose = old.purpose if old.purpose in (*DECISIONS, "resume") else "mend"
        instance.move = None


def _end_with_instance(unit: UnitOfWork, instance: InstanceRecord, now: int) -> None:
    assert instance.move is not None
    for claim in destinations(unit, instance):
        claims.drop(claim, now, erase=False)
        if live_moves.awaits_source(instance, claim, unit.claims[instance.id]):
            return
        if instance.move.live and claim.state == "dropping":
            claims.schedule(claim, now)  # it has been held back
    instance.move = None

"""Brings the external instances of some hosts in line with a fleet file."""

from reserver.errors import BadInput
from reserver.model import ids
from reserver.model.rules import claims, instances, reservations
from reserver.model.specs.external_instances import ExternalInstance
from reserver.model.specs.host import totals
from reserver.model.specs.request import Request
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork


def follow(unit: UnitOfWork, externals: list[ExternalInstance], hosts: set[str], now: int) -> int:
    """How many were added, changed or released. The unit has all that these hosts hold."""
    listed, touched = {each.id for each in externals}, 0
    for id, instance in unit.instances.items():
        live = [each for each in unit.claims[id] if each.state not in GIVEN_UP]
        if id not in listed and live and all(c.external and c.host in hosts for c in live):
            instances.release(unit, instance, now)
            touched += 1
    return touched + sum(_bring_in(unit, each, now) for each in externals)


def _bring_in(unit: UnitOfWork, external: ExternalInstance, now: int) -> bool:
    spec = Request(project=external.project, resources=totals(external.allocations))
    own = unit.claims.setdefault(external.id, [])
    if external.id in unit.instances and unit.instances[external.id].consumer:
        raise BadInput(f"instances: {external.id} is a consumer on external hosts, so leave it out")
    if external.id in unit.instances and not any(each.external for each in own):
        raise BadInput(f"instances: {external.id} is one of Reserver's own, so leave it out")
    instance = unit.instances.get(external.id) or _add(unit, external, spec, now)
    if instance.project != external.project:
        known = f"is already known, in project {instance.project!r}"
        raise BadInput(f"instances: {external.id} {known}, and its project cannot change")
    shares, name = external.by_host(), external.name or external.id
    held = {each.host: each.allocations for each in own if each.state not in GIVEN_UP}
    if (held, instance.name) == (shares, name):
        return False
    instance.name, instance.spec = name, spec
    if instance.state != "running":
        instances.transition(instance, "import")
    for claim in own:
        claims.drop(claim, now, erase=False)
    # The host with most of it comes first, and so is shown as its host.
    for host in sorted(shares, key=lambda host: -len(totals(shares[host]))):
        claims.record_external(unit, instance.id, instance.reservation_id, host, shares[host], now)
    return True


def _add(unit: UnitOfWork, external: ExternalInstance, spec: Request, now: int) -> InstanceRecord:
    reservation = reservations.new(ids.new(), "boot", spec, "committed", now, 0)
    reservation.state, reservation.expires_at, reservation.quiet_since = "committed", None, now
    reservation.members, reservation.rev = (external.id,), 1
    reservations.note(reservation, now, "fleet import", "imported: another scheduler placed it")
    unit.extra_writes.inserts.append(reservation)
    instance = unit.instances[external.id] = InstanceRecord(
        id=external.id,
        name=external.name or external.id,
        project=external.project,
        reservation_id=reservation.id,
        spec=spec,
        serial=ids.serial(now),
    )
    return instance

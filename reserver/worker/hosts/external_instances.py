"""Brings the external instances of some hosts in line with a fleet file."""

from reserver.errors import BadInput
from reserver.model.rules import claims, instances
from reserver.model.specs.external_instances import ExternalInstance
from reserver.model.specs.host import totals
from reserver.model.specs.request import FOREIGN_PROJECT, Request
from reserver.model.states import GIVEN_UP
from reserver.model.storage.unit_of_work import UnitOfWork


def follow(unit: UnitOfWork, externals: list[ExternalInstance], hosts: set[str], now: int) -> int:
    """How many were added, changed or released. The unit has all that these hosts hold."""
    listed, touched = {each.id for each in externals}, 0
    for id, instance in unit.instances.items():
        live = [each for each in unit.claims[id] if each.state not in GIVEN_UP]
        imported = (c.external and not c.is_foreign and c.host in hosts for c in live)
        if id not in listed and live and all(imported):
            instances.release(unit, instance, now)
            touched += 1
    return touched + sum(_bring_in(unit, each, now) for each in externals)


def _bring_in(unit: UnitOfWork, external: ExternalInstance, now: int) -> bool:
    spec = Request(project=external.project, resources=totals(external.allocations))
    own = unit.claims.setdefault(external.id, [])
    if external.id in unit.instances and unit.instances[external.id].consumer:
        raise BadInput(f"instances: {external.id} is a consumer on external hosts, so leave it out")
    if external.id in unit.instances and not all(each.external for each in own):
        raise BadInput(f"instances: {external.id} is one of Reserver's own, so leave it out")
    instance = unit.instances.get(external.id)
    if instance is None or instance.project == FOREIGN_PROJECT:
        how = "fleet import", "imported: another scheduler placed it"
        instance = instances.record_existing(unit, external.id, external.id, spec, now, *how)
    if instance.project != external.project:
        known = f"is already known, in project {instance.project!r}"
        raise BadInput(f"instances: {external.id} {known}, and its project cannot change")
    shares, name = external.by_host(), external.name or external.id
    held = {each.host: each.allocations for each in own if each.state not in GIVEN_UP}
    if (held, instance.name) == (shares, name) and not any(each.is_foreign for each in own[-1:]):
        return False
    instance.name, instance.spec = name, spec
    if instance.state != "running":
        instances.transition(
            instance, "import" if instance.state in ("held", "released") else "answer"
        )
    for claim in own:
        claims.drop(claim, now, erase=False)
    # The host with most of it comes first, and so is shown as its host.
    for host in sorted(shares, key=lambda host: -len(totals(shares[host]))):
        claims.record_external(unit, instance.id, instance.reservation_id, host, shares[host], now)
    return True

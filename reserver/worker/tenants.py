"""Brings the imported instances of some hosts in line with a fleet file."""

from reserver.errors import BadInput
from reserver.model import claims, ids, reservations
from reserver.model.case import Case
from reserver.model.host import totals
from reserver.model.records import ClaimRecord, InstanceRecord
from reserver.model.request import Request
from reserver.model.states import GIVEN_UP
from reserver.model.tenants import Tenant


def follow(case: Case, tenants: list[Tenant], hosts: set[str], now: int) -> int:
    """How many were added, changed or released. The case has all that these hosts hold."""
    listed, touched = {each.id for each in tenants}, 0
    for id, instance in case.instances.items():
        live = [each for each in case.claims[id] if each.state not in GIVEN_UP]
        if id not in listed and live and all(c.imported and c.host in hosts for c in live):
            claims.release(case, instance, now)
            touched += 1
    return touched + sum(_bring_in(case, each, now) for each in tenants)


def _bring_in(case: Case, tenant: Tenant, now: int) -> bool:
    spec = Request(project=tenant.project, resources=totals(tenant.allocations))
    own = case.claims.setdefault(tenant.id, [])
    if tenant.id in case.instances and not any(each.imported for each in own):
        raise BadInput(f"instances: {tenant.id} is one of Reserver's own")
    instance = case.instances.get(tenant.id) or _add(case, tenant, spec, now)
    if instance.project != tenant.project:
        raise BadInput(f"instances: {tenant.id} is already known, in project {instance.project!r}")
    shares, name = tenant.by_host(), tenant.name or tenant.id
    held = {each.host: each.allocations for each in own if each.state not in GIVEN_UP}
    if (held, instance.name) == (shares, name):
        return False
    instance.name, instance.spec, instance.state = name, spec, "running"
    for claim in own:
        claims.drop(claim, now, erase=False)
    # The host with most of it comes first, and so counts as its home.
    for host in sorted(shares, key=lambda host: -len(totals(shares[host]))):
        own.append(
            ClaimRecord(
                id=ids.new(),
                instance_id=instance.id,
                reservation_id=instance.reservation_id,
                steward_id=instance.reservation_id,
                number=len(own),
                host=host,
                allocations=shares[host],
                mappings={},
                domain=None,
                disk=instance.id,
                state="running",
                started=True,
                imported=True,
                since=now,
            )
        )
    return True


def _add(case: Case, tenant: Tenant, spec: Request, now: int) -> InstanceRecord:
    reservation = reservations.new(ids.new(), "boot", spec, "committed", now, 0)
    reservation.state, reservation.expires_at, reservation.quiet_since = "committed", None, now
    reservation.members, reservation.rev = (tenant.id,), 1
    reservations.note(reservation, now, "fleet import", "imported: another scheduler placed it")
    case.extra.inserts.append(reservation)
    instance = case.instances[tenant.id] = InstanceRecord(
        id=tenant.id,
        name=tenant.name or tenant.id,
        project=tenant.project,
        reservation_id=reservation.id,
        spec=spec,
        serial=ids.serial(now),
    )
    return instance

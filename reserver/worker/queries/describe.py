"""Converts the ledger's records into the results that callers see."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from reserver.model.backends import AGENT
from reserver.model.kinds import KINDS
from reserver.model.messages import results
from reserver.model.rules import host_status, reconcile
from reserver.model.specs import devices
from reserver.model.specs.host import Host, Provider, totals
from reserver.model.specs.term import FOREVER
from reserver.model.states import GIVEN_UP
from reserver.model.storage import charges
from reserver.model.storage.events import consumer
from reserver.model.storage.records import (
    AgentRecord,
    Counter,
    Event,
    HostRecord,
    InstanceRecord,
    MaintenanceRecord,
)
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import timestamp
from reserver.scheduler.state.pools import Shared, pool_by_class, without_classes
from reserver.scheduler.state.resource_classes import category_of
from reserver.worker.queries.diagnosis import waits_for, waits_for_order
from reserver.worker.runtime.timeouts import Timeouts

_MOST_LATER_EVENTS = 200


def reservation(
    unit: UnitOfWork, now: int, timeouts: Timeouts, warnings: Sequence[str] = ()
) -> results.Reservation:
    record, tries = unit.reservation, unit.own_claims()
    # An instance that was given up before the commit never ran, so it is left out.
    started = {each.instance_id for each in tries if each.started}
    started.update(record.members if record.kind == "restart" else ())
    members = [each for each in unit.instances.values() if each.live or each.id in started]
    turned_back = {id for own in unit.claims.values() for id in reconcile.turned_back(own)}
    routes = ((c.host, unit.routes.get(c.host)) for c in tries if c.state not in GIVEN_UP)
    disabled = sorted({host for host, route in routes if route and route.disabled})
    return results.Reservation(
        id=record.id,
        key=record.key,
        project=record.project,
        kind=record.kind,
        state=record.state,
        goal=record.goal,
        cause=record.cause,
        reason=record.reason,
        created_at=timestamp(record.created_at),
        expires_at=timestamp(record.expires_at) if record.expires_at else None,
        instances=tuple(instance(unit, each, now, timeouts) for each in members),
        claims=tuple(
            results.Claim(
                c.id,
                c.instance_id,
                c.host,
                c.state,
                timestamp(c.since),
                c.error,
                c.id in turned_back,
            )
            for c in tries
        ),
        history=tuple(
            results.Event(timestamp(e.at), e.state, e.by, e.detail) for e in _history(unit)
        ),
        waiting=waits_for(unit, now, timeouts),
        name=record.request.name if KINDS[record.kind].creates_instances else None,
        warnings=(
            *warnings,
            *(f"host {h} has been disabled since this was placed there" for h in disabled),
            *_cut_short(members),
        ),
        request_id=record.request_id,
    )


def _cut_short(members: Sequence[InstanceRecord]) -> list[str]:
    lives = (each.lifetime for each in members if each.slot and each.live and each.lifetime)
    ends = (each.ends_at for each in lives if each.ends_at < each.own_end < FOREVER)
    return [f"its booking ends at {timestamp(at)}, which cuts its lifetime short" for at in ends][
        :1
    ]


def _history(unit: UnitOfWork) -> Sequence[Event]:
    """A boot's history goes on with what has happened to its instances."""
    record, is_gang = unit.reservation, len(unit.instances) > 1
    later = [
        Event(e.at, record.state, e.by, f"{each.name}: {e.detail}" if is_gang else e.detail)
        for each in unit.instances.values()
        if each.history and each.reservation_id == record.id
        for e in each.history
    ]
    if not later:
        return record.history
    ended = next(at for at, each in enumerate(record.history, 1) if each.state == record.state)
    rest = sorted((*record.history[ended:], *later), key=lambda each: each.at)
    return (*record.history[:ended], *rest[-_MOST_LATER_EVENTS:])


def instance(
    unit: UnitOfWork, record: InstanceRecord, now: int, timeouts: Timeouts
) -> results.Instance:
    claims = unit.claims[record.id]
    current = next((each for each in claims if each.state not in GIVEN_UP), None)
    # An instance that has ended still shows its last host.
    host = current.host if current else None if record.live or not claims else claims[-1].host
    if not current and record.eviction and record.eviction.kept is not None:
        host = claims[record.eviction.kept].host
    # A consumer has a claim on each pool that it uses, and in an evacuation on two hosts.
    shown = [c for c in claims if c.state not in GIVEN_UP][: None if record.consumer else 1]
    route, reason = unit.routes.get(host or ""), record.reason
    if record.state == "released" and (left := [c.host for c in claims if c.state == "dropping"]):
        reason = f"its resources stay in use until {left[0]} confirms that the guest is deleted"
    elif record.state == "released" and record.consumer:
        moving = record.consumer.migrations and "its migration holds its host, and it holds nothing"
        reason = reason or moving or "Nova removed its allocations"
    elif claims and claims[-1].is_foreign:
        found = "Reserver did not make it, and only counts it until it is adopted"
        reason = found if record.live else "its host no longer has it"
    elif record.state == "released" and claims and not claims[-1].backend.takes_orders:
        reason = "it was imported, so Reserver freed its room but deleted no guest"
    elif record.state == "released" and any(each.keep_disk for each in claims):
        reason = "its disk was kept, because it was adopted or the ledger was restored"
    return results.Instance(
        id=record.id,
        name=record.name,
        project=record.project,
        reservation=record.reservation_id,
        state=record.state,
        reason=reason,
        host=host,
        cell=route.cell if route else None,
        allocations={path: held for each in shown for path, held in each.allocations.items()}
        or charges.kept_disk(record, claims),
        mappings=current.mappings if current else {},
        host_status=host_status.of_route(route, now, timeouts.down_ms) if route else None,
        consumer=consumer(record),
        tags=record.spec.tags,
        addresses=current.guest.addresses if current and current.guest else (),
        waiting=waits_for_order(unit, current, now, timeouts) if current else None,
        ends_at=timestamp(record.lifetime.ends_at) if record.lifetime and record.live else None,
        preemptible=record.spec.preemptible,
        booking=record.spec.booking if record.slot else None,
    )


def host(
    record: HostRecord,
    counters: Mapping[str, Counter],
    agent: AgentRecord | None,
    now: int,
    timeouts: Timeouts,
    shared: Shared,
    window: MaintenanceRecord | None = None,
) -> results.Host:
    """`window` is the one that the host is in now, or is being emptied for."""
    capacity = totals(_counted(record, counters, shared).capacity())
    silent = not record.is_pool and host_status.silent(record.backend, agent, now, timeouts.down_ms)
    avoided = host_status.avoided_until(record) > now
    reasons = []
    if record.fenced:
        reasons.append("an operator fenced it")
    if record.disabled:
        reasons.append(record.disabled_reason or "an operator disabled it")
    if silent:
        reasons.append(
            f"its agent last reported at {timestamp(agent.seen_at)}"
            if agent
            else f"it was renamed from {record.former_name!r}: restart its agent under the new name"
            if record.former_name and record.identity
            else "no agent (reserver-compute) has registered it"
        )
    if in_conflict := record.conflict_until > now:
        reasons.append(str(record.conflict))
    if silent and agent and not (record.fenced or record.unreported or in_conflict):
        reasons.append("start reserver-compute there, or fence the host once it is surely off")
    if record.unreported:
        reasons.append(
            "it has not reported since the restore of the ledger: "
            "start its agent, or fence it if it is off"
        )
    if avoided:
        reasons.append(
            f"it is avoided until {timestamp(host_status.avoided_until(record))} because it failed "
            f"{record.refusals} tries; the last error was: {record.refusal}"
        )
    maintenance = None
    if window and now < window.starts_at:
        maintenance, start = "emptying", timestamp(window.starts_at)
        reasons.append(f"it is being emptied for the maintenance {window.name!r} at {start}")
    elif window:
        maintenance, end = "active", timestamp(window.ends_at)
        reasons.append(f"it is in the maintenance {window.name!r} until {end}")
    return results.Host(
        name=record.id,
        cell=record.cell,
        zone=record.zone,
        rack=record.rack,
        aggregates=record.aggregates,
        status=host_status.status(record.fenced, record.disabled, silent, in_conflict),
        reason="; ".join(reasons) or None,
        avoided=avoided,
        reported_at=timestamp(agent.seen_at) if agent else None,
        used=dict.fromkeys(capacity, 0) | totals(charges.host_use(record.id, counters)),
        capacity=capacity,
        is_pool=record.is_pool,
        pools=pool_by_class(shared),
        backend=record.backend,
        uuid=record.uuid,
        maintenance=maintenance,
    )


def _counted(record: HostRecord, counters: Mapping[str, Counter], shared: Shared) -> Host:
    """The host without what pools replace, unless an external instance has some of that."""
    in_use = totals(charges.host_use(record.id, counters)) if shared else {}
    replaced = pool_by_class(shared).keys() - in_use.keys()
    return replace(record.spec(), tree=without_classes(record.tree, replaced))


def providers(
    record: HostRecord, counters: Mapping[str, Counter], shared: Shared, names: Mapping[str, str]
) -> tuple[results.Provider, ...]:
    """`names` are those in Placement's API, by UUID."""
    spec, use = _counted(record, counters, shared), charges.host_use(record.id, counters)
    capacity = spec.capacity()
    uuids = {record.id + at: id for at, id in (("", record.uuid), *(record.child_uuids or ()))}
    return tuple(
        results.Provider(
            path,
            provider.traits,
            dict.fromkeys(provider.inventory, 0) | use.get(path, {}),
            capacity.get(path, {}),
            uuids.get(path),
            names.get(uuids.get(path) or ""),
            provider.aggregates,
            _counted_only(record, provider),
        )
        for path, provider in spec.providers()
    )


def _counted_only(record: HostRecord, provider: Provider) -> tuple[str, ...]:
    if record.backend != AGENT or record.is_pool or devices.is_device(provider.name):
        return ()
    return tuple(each for each in sorted(provider.inventory) if category_of(each) == "device")

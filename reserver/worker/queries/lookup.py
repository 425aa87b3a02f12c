"""Reads reservations, instances and hosts from the ledger. None of this needs a running worker."""

from typing import Any

import msgspec
from msgspec.structs import replace

from reserver.errors import BadInput, NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model import limits
from reserver.model.backends import EXTERNAL
from reserver.model.messages import results
from reserver.model.rules import external_hosts, host_status
from reserver.model.specs.host import fleet_file, host_entry
from reserver.model.specs.host_names import did_you_mean
from reserver.model.states import GIVEN_UP
from reserver.model.storage import charges
from reserver.model.storage.records import HostRecord, MaintenanceRecord
from reserver.model.text import host_command
from reserver.scheduler.state.pools import Pools
from reserver.worker.queries import describe, names, nova_requests, pools
from reserver.worker.runtime.timeouts import Timeouts


def reservations(
    reader: Reader, ids: list[str], timeouts: Timeouts, project: str | None = None
) -> list[results.Reservation]:
    units, now = reader.units(ids), reader.now()
    for id in ids:
        if id not in units or project not in (None, units[id].reservation.project):
            raise NotFound(f"no reservation has the id {id!r}")
    return with_positions(reader, [describe.reservation(units[id], now, timeouts) for id in ids])


def with_positions(reader: Reader, views: list[results.Reservation]) -> list[results.Reservation]:
    """Give those that are queued their places in the queue."""
    if not any(map(may_be_queued, views)):
        return views
    places = {id: at for at, (id, _) in enumerate(reader.queued(limits.QUEUED), 1)}
    return [
        replace(each, waiting=replace(each.waiting, position=places[each.id]))
        if each.waiting and each.id in places
        else each
        for each in views
    ]


def may_be_queued(view: results.Reservation) -> bool:
    return view.state == "pending" and view.waiting is not None and view.waiting.owner is None


def reservation(
    reader: Reader, text: str, scope: names.Scope, timeouts: Timeouts
) -> results.Reservation:
    """An archived reservation is found only by its whole id."""
    try:
        target = names.reservation(reader, text, scope)
    except NotFound:
        if old := names.archived(reader, text, scope.project):
            return msgspec.convert(old.document, results.Reservation)
        if text.startswith(nova_requests.PREFIX) and not scope.strict:
            return _of_request(reader, text, scope.project, timeouts)
        raise
    unit = reader.units([target.id])[target.id]
    view = describe.reservation(unit, reader.now(), timeouts, target.warnings)
    return with_positions(reader, [view])[0]


def _of_request(
    reader: Reader, request_id: str, project: str | None, timeouts: Timeouts
) -> results.Reservation:
    if made := [each.id for each in nova_requests.outcome(reader, request_id, project)]:
        return replace(reservations(reader, made[:1], timeouts)[0], related=tuple(made[1:]))
    if old := names.archived(reader, nova_requests.failure_id(request_id), project):
        return msgspec.convert(old.document, results.Reservation)
    raise nova_requests.unknown(request_id)


def stuck(
    reader: Reader, after: str | None, limit: int, timeouts: Timeouts, **filters: Any
) -> list[results.Reservation]:
    found: list[results.Reservation] = []
    while len(found) < limit:
        ids = reader.reservation_ids(after, limit, unsettled=True, **filters)
        found += (r for r in reservations(reader, ids, timeouts) if r.waiting and r.waiting.stuck)
        if len(ids) < limit:
            break
        after = ids[-1]
    return found[:limit]


def instances(reader: Reader, ids: list[str], timeouts: Timeouts) -> list[results.Instance]:
    unit, now = reader.unit_of(ids), reader.now()
    return [describe.instance(unit, each, now, timeouts) for each in unit.instances.values()]


def instance_page(
    reader: Reader,
    after: str | None,
    limit: int,
    timeouts: Timeouts,
    tags: dict[str, str],
    **filters: Any,
) -> list[results.Instance]:
    found: list[results.Instance] = []
    while len(found) < limit:
        ids = reader.live_instance_ids(after, limit, tags=tags, **filters)
        by_id = {each.id: each for each in instances(reader, ids, timeouts)}
        found += (by_id[id] for id in ids if tags.items() <= by_id[id].tags.items())
        if len(ids) < limit:
            break
        after = ids[-1]
    return found[:limit]


def host_record(reader: Reader, name: str) -> HostRecord:
    return host_records(reader, [name])[0]


def host_records(reader: Reader, names: list[str]) -> list[HostRecord]:
    """Each host once, in the order of the names."""
    records = reader.records(HostRecord, names)
    for name in names:
        if name not in records:
            raise NotFound(f"no host is named {name!r}{did_you_mean(name, reader.host_revs())}")
    return [records[name] for name in dict.fromkeys(names)]


def refuse_pool(record: HostRecord, done: str) -> None:
    """Only under release 0.1.0 could an agent register a pool, and run guests on it."""
    if record.is_pool and record.agent is None:
        raise Refused(
            f"{record.id!r} is a pool, which runs no guests and cannot be {done}: to keep new "
            f"instances out of it, run `{host_command('disable', record.id)}`"
        )


def host_page(
    reader: Reader,
    after: str | None,
    limit: int,
    timeouts: Timeouts,
    status: str | None,
    **places: str | None,
) -> list[results.Host]:
    if status not in (None, *host_status.STATUSES):
        raise BadInput(f"status: {status!r} is none of {', '.join(host_status.STATUSES)}")
    found: list[results.Host] = []
    while len(found) < limit and (page := reader.hosts_after(after, limit, **places)):
        views = _hosts(reader, page, timeouts, _pools_for(reader, page))
        found += (each for each in views if status in (None, each.status))
        after = page[-1].id
    return found[:limit]


def _pools_for(reader: Reader, records: list[HostRecord]) -> Pools:
    return pools.stored(reader) if any(each.aggregates for each in records) else Pools()


def _hosts(
    reader: Reader, records: list[HostRecord], timeouts: Timeouts, known: Pools
) -> list[results.Host]:
    counters = reader.counters(charges.HOST + each.id for each in records)
    agents, now, windows = reader.agents(), reader.now(), _open_maintenance(reader)
    return [
        describe.host(
            each,
            counters[charges.HOST + each.id],
            agents.get(each.agent or ""),
            now,
            timeouts,
            pools.shared_with(known, each),
            windows.get(each.id),
        )
        for each in records
    ]


def _open_maintenance(reader: Reader) -> dict[str, MaintenanceRecord]:
    """By host, the window that it is in or is being emptied for. Of several, the earliest."""
    now, latest_first = reader.now(), reversed(reader.windows(MaintenanceRecord))
    is_open = (w for w in latest_first if w.live_name and w.opens_at <= now < w.ends_at)
    return {host: window for window in is_open for host in window.hosts}


def unreachable(reader: Reader, records: list[HostRecord], timeouts: Timeouts) -> set[str]:
    """The hosts that are silent and not fenced. Their guests may run, and cannot be stopped."""
    agents, now = reader.agents(), reader.now()
    unfenced = (each for each in records if not each.fenced)
    return {
        h.id
        for h in unfenced
        if host_status.silent(h.backend, agents.get(h.agent or ""), now, timeouts.down_ms)
    }


def residents(reader: Reader, hosts: list[str]) -> list[str]:
    """The instances that still have a claim on any of these hosts."""
    for record in host_records(reader, hosts):
        external_hosts.refuse([record], "evacuate")
        refuse_pool(record, "evacuated")
    claims = (each for each in reader.live_claims(hosts) if each.state not in GIVEN_UP)
    return sorted({each.instance_id for each in claims})


def host(reader: Reader, name: str, timeouts: Timeouts) -> results.Host:
    (view,) = hosts_with_providers(reader, [name], timeouts)
    ids = reader.live_instance_ids(None, 10**6, name, None)
    if view.is_pool:
        ids += {c.instance_id: 1 for c in reader.claims_on_pool(name) if c.state not in GIVEN_UP}
        view = replace(view, shared_by=pools.sharers(reader, host_record(reader, name)))
    return replace(view, instances=tuple(instances(reader, ids, timeouts)))


def hosts_with_providers(
    reader: Reader, names: list[str], timeouts: Timeouts
) -> list[results.Host]:
    records = host_records(reader, names)
    counters = reader.counters(charges.HOST + each for each in names)
    known, found = _pools_for(reader, records), []
    external = (each.id for each in records if each.backend == EXTERNAL)
    named = {each.id: each.name for each in reader.providers_of(external)}
    for record, view in zip(records, _hosts(reader, records, timeouts, known), strict=True):
        own, shared = counters[charges.HOST + record.id], pools.shared_with(known, record)
        found.append(replace(view, providers=describe.providers(record, own, shared, named)))
    return found


def fleet(reader: Reader, full: bool) -> dict[str, Any]:
    """Without the external hosts, of which an import of this would make hosts of our agents."""
    own = (each for page in reader.scan(HostRecord) for each in page if each.backend != EXTERNAL)
    entries = [fleet_entry(each, full) for each in own]
    return fleet_file(entries) if full else {"hosts": entries}


def fleet_entry(record: HostRecord, full: bool) -> dict[str, Any]:
    """Without `full`, it has none of the keys that a client of release 0.1.0 would refuse."""
    entry = host_entry(record.spec() if full else record.spec().without_uuids())
    return {key: value for key, value in entry.items() if full or key != "newer_names"}

"""Summarises the installation for `top`, `status` and the metrics, and records heartbeats."""

import collections
import functools

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import limits
from reserver.model.backends import AGENT, EXTERNAL
from reserver.model.messages import results
from reserver.model.rules import host_status
from reserver.model.specs.host import totals
from reserver.model.states import RESERVATION
from reserver.model.storage import charges
from reserver.model.storage.records import DaemonRecord, HostRecord, MaintenanceRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import timestamp
from reserver.scheduler.state.pools import pool_by_class
from reserver.worker.queries import describe, lookup, windows
from reserver.worker.queries import pools as pool_queries
from reserver.worker.runtime.timeouts import Timeouts

BEAT_SECONDS = 5
_DEAD_MS, _FORGOTTEN_MS = 4 * BEAT_SECONDS * 1000, 3600 * 1000
_MAX_LISTED, _MAX_STUCK, _MAX_EVICTED = 50, 1000, 1000
_ByCell = dict[str | None, collections.Counter[str]]


def overview(reader: Reader, timeouts: Timeouts) -> results.Overview:
    now, agents = reader.now(), reader.agents()
    stuck = lookup.stuck(reader, None, _MAX_STUCK, timeouts)
    statuses: _ByCell = collections.defaultdict(collections.Counter)
    external, silent, pools = 0, [], {each.id: each for each in reader.pools()}
    for name, cell, backend, agent, fenced, disabled, conflict_until in reader.host_conditions():
        if name in pools:
            continue
        is_silent = host_status.silent(backend, agents.get(agent or ""), now, timeouts.down_ms)
        status = host_status.status(fenced, disabled, is_silent, conflict_until > now)
        statuses[cell][status] += 1
        external += backend == EXTERNAL
        if status == "silent":
            silent.append(name)
    used, capacity, pool_views = _use(reader, pools)
    daemons = [each for page in reader.scan(DaemonRecord) for each in page]
    queue = [id for id, _ in reader.queued(limits.QUEUED)]
    heads = reader.units(queue[:1]).values()
    head = lookup.with_positions(reader, [describe.reservation(e, now, timeouts) for e in heads])
    maintenance = (windows.state_of(each, now) for each in reader.windows(MaintenanceRecord))
    return results.Overview(
        at=timestamp(now),
        reservations=dict.fromkeys(RESERVATION.states, 0) | reader.count_states(),
        last_minute={"committed": 0, "reverted": 0} | reader.count_states(ended_since=now - 60_000),
        stuck=len(stuck),
        oldest_stuck=tuple(stuck[:_MAX_LISTED]),
        cells=tuple(
            results.Cell(cell, dict(statuses[cell]), dict(used[cell]), dict(capacity[cell]))
            for cell in sorted({*statuses, *capacity}, key=lambda cell: cell or "")
        ),
        silent_hosts=tuple(sorted(silent)[:_MAX_LISTED]),
        daemons=tuple(
            results.Daemon(d.id, d.role, timestamp(d.seen_at), now - d.seen_at <= _DEAD_MS)
            for d in daemons
        ),
        unsent_notifications=reader.count_notifications(),
        pools=pool_views,
        external=results.External(external, **reader.count_consumers(now - 60_000))
        if external
        else None,
        bookings=dict.fromkeys(results.BOOKING_STATES, 0) | reader.count_bookings(),
        maintenance=dict.fromkeys(results.MAINTENANCE_STATES, 0) | collections.Counter(maintenance),
        queued=len(queue),
        queue_head=head[0] if head else None,
        evicted=len(reader.live_instance_ids(None, _MAX_EVICTED, None, None, "evicted")),
    )


def _use(
    reader: Reader, pools: dict[str, HostRecord]
) -> tuple[_ByCell, _ByCell, tuple[results.Pool, ...]]:
    """What is used and what there is, by cell and then by pool."""
    used: _ByCell = collections.defaultdict(collections.Counter)
    capacity: _ByCell = collections.defaultdict(collections.Counter)
    ours, cells = pool_queries.of(pools.values()), collections.defaultdict(set)
    for cell, backend, aggregates, counter, amount, ceiling in reader.use_by_cell(pools):
        resource = counter.rpartition(":")[2]
        for aggregate in aggregates:
            cells[backend, aggregate].add(cell)
        if backend != AGENT or resource not in pool_by_class(ours.shared_in(aggregates)):
            capacity[cell][resource] += ceiling
            used[cell][resource] += amount
    views, counters = [], reader.counters(charges.HOST + name for name in pools)
    for name, pool in pools.items():
        size = totals(pool.spec().capacity())
        taken = dict.fromkeys(size, 0) | totals(
            charges.host_use(name, counters[charges.HOST + name])
        )
        views.append(results.Pool(name, taken, size))
        reach = {cell for each in pool.aggregates for cell in cells[pool.backend, each]}
        cell = reach.pop() if len(reach) == 1 else pool.cell
        used[cell].update(taken)
        capacity[cell].update(size)
    return used, capacity, tuple(views)


def beat(ledger: Ledger, name: str, role: str, *, stopping: bool = False) -> None:
    """Records a daemon's heartbeat, and forgets daemons that have sent none for an hour."""
    ledger.decide(functools.partial(_record_heartbeat, name, role, stopping))


def _record_heartbeat(
    name: str, role: str, stopping: bool, reader: Reader
) -> tuple[WriteSet, None]:
    now, writes = reader.now(), WriteSet()
    known = {each.id: each for page in reader.scan(DaemonRecord) for each in page}
    own = DaemonRecord(id=name, role=role, seen_at=now)
    if stopping:
        writes.deletes += [own] if name in known else []
    else:
        (writes.updates if name in known else writes.inserts).append(own)
    writes.deletes += (
        d for d in known.values() if d.id != name and now - d.seen_at > _FORGOTTEN_MS
    )
    return writes, None

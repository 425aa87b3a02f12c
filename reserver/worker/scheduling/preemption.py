"""What happens to a query whose room is promised to nobody, but is still in use."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.model.query import Placement, PlacementQuery, Rejection, Selection, Wait
from reserver.model.rules import eviction, outbox, quarantine
from reserver.model.specs.host import own_and_pooled
from reserver.model.specs.term import Term, end_of_life
from reserver.model.storage import charges, timeline
from reserver.model.storage.records import Charges, Earmark, HostRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names
from reserver.worker.scheduling import destinations, slots
from reserver.worker.scheduling.selection_batch import SelectionBatch
from reserver.worker.scheduling.victims import Victims


class Plan(NamedTuple):
    placements: list[Placement]
    victims: list[str]


def select(
    query: PlacementQuery, batch: SelectionBatch, exact: bool
) -> Selection | Rejection | Wait:
    """The answer to any flow's query. Only a selection counts, unless the batch is exact."""
    is_booked = query.restart and query.moving[0].slot if query.moving else query.request.booking
    if is_booked:
        in_slot = slots.select(query, batch)
        if not (query.restart and isinstance(in_slot, Rejection)):
            return in_slot
    if query.earmark and query.earmark.kind == timeline.EARMARK:
        # Its victims have left for its sake, so it takes their room and no other.
        there = replace(query, among=query.earmark.hosts)
        if isinstance(found := _select(there, batch), Selection) or not exact:
            return found
        if (same := plan(there, batch, evicts=False)) and found.cause != "quota":
            return Wait(_waiting_for(same.placements))
    found = _select(query, batch)
    may_evict = exact and (query.resize or not query.moving) and batch.timelines.yielding
    if may_evict and isinstance(found, Rejection) and found.cause == "no-capacity":
        return _make_room(query, batch) or found
    return found


def with_time_to_evict(query: PlacementQuery, batch: SelectionBatch) -> PlacementQuery:
    """Its victims' grace comes before its hold, so its lifetime may begin that much later."""
    term = batch.term(query)
    if query.restart or not query.moving:
        term = replace(term, end=max(term.end, end_of_life(query.request, _deadline(query, batch))))
    return replace(query, term=term)


def plan(query: PlacementQuery, batch: SelectionBatch, evicts: bool = True) -> Plan | None:
    """Where it would go, and who would have to leave. It leaves the snapshot as it was."""
    mark, fit = batch.mark(), functools.partial(_fit, query, batch)
    with batch.timelines.adjusted() as withhold:
        victims = Victims(query, batch, withhold, _hosts(query, batch))
        placed = fit() if victims.any_leaving else []
        if evicts and not placed and (placed := victims.choose_until(fit)):
            victims.spare_those_not_needed([(each.host, each.allocations) for each in placed])
        batch.undo(mark)
    return Plan(placed, sorted(victims.chosen)) if placed else None


def fit_by_evicting(query: PlacementQuery, batch: SelectionBatch) -> list[Placement]:
    """A quicker answer to whether there is a plan. The placements are left charged."""
    query = with_time_to_evict(query, batch)
    with batch.timelines.adjusted() as withhold:
        victims = Victims(query, batch, withhold, _hosts(query, batch))
        victims.choose_all()
        return _fit(query, batch) if victims.chosen or victims.any_leaving else []


def mark_victims(
    batch: SelectionBatch, ids: Collection[str], taker: str, by: str
) -> tuple[WriteSet, dict[str, set[str]]] | None:
    """The write, and each victim's claims to order. None if one of them cannot be evicted now."""
    unit, now, timeouts = batch.read(Reader.unit_of, ids), batch.now, batch.timeouts
    are_free = all(each.live and not each.eviction for each in unit.instances.values())
    if not are_free or len(unit.instances) < len(ids) or quarantine.any_in(unit.all_claims()):
        return None
    for each in unit.instances.values():
        deadline = now + (each.lifetime.grace_ms if each.lifetime else timeouts.grace_ms)
        eviction.mark(unit, each, "preempted", f"{taker} took its place", deadline, now, by)
    due = outbox.take_due(unit, now, timeouts.lease_ms)
    return unit.write_set(), dict.fromkeys(ids, due)


def earmark(kind: str, query: PlacementQuery, placed: Sequence[Placement], term: Term) -> Earmark:
    """It covers the quota too, and leaves out what a resized or evicted instance already has."""
    total = WriteSet()
    for each in placed:
        total.charge(charges.on_hosts(each.allocations), +1)
        total.charge({charges.PROJECT + query.request.project: query.quota}, +1)
    for instance in query.moving:
        total.charge(charges.on_hosts(instance.allocations), -1)
    amounts: Charges = {}
    for (scope, name), amount in total.deltas.items():
        if amount > 0:
            amounts.setdefault(scope, {})[name] = amount
    return Earmark(kind, amounts, term, tuple(sorted({each.host for each in placed})))


def _make_room(query: PlacementQuery, batch: SelectionBatch) -> Wait | None:
    query = with_time_to_evict(query, batch)
    if (found := plan(query, batch)) is None:
        return None
    if found.victims and (placed := _fit_after_drops(query, batch)):
        return Wait(_waiting_for(placed))
    taker = f"reservation {query.owner}"
    if (marked := mark_victims(batch, found.victims, taker, taker)) is None:
        return Wait("the instances that it may evict cannot be evicted yet")
    guards, due = marked
    for host in {each.host for each in found.placements}:
        guards.check_version(HostRecord, host, batch.version_of(host))
    mark = earmark(timeline.EARMARK, query, found.placements, batch.term(query))
    return Wait(_waiting_for(found.placements), mark, _deadline(query, batch), guards, due)


def _fit_after_drops(query: PlacementQuery, batch: SelectionBatch) -> list[Placement]:
    """Instances with no interval may be on their way out too, and then nobody has to yield."""
    dropping = batch.read(Reader.dropping_claims, batch.now - batch.timeouts.confirm_ms)
    mark, erased = batch.mark(), set()
    for (instance, host), claim in {(c.instance_id, c.host): c for c in dropping}.items():
        if host in batch.snapshot and all(i.owner != instance for i in batch.timelines.of(host)):
            own, pooled = own_and_pooled(host, claim.allocations)
            # The claims of a move have one disk, which a pool counts once.
            batch.charge(
                host, own | pooled if claim.erase and claim.disk not in erased else own, -1
            )
            erased.add(claim.disk)
    placed: list[Placement] = []
    if batch.mark() > mark:
        with batch.timelines.adjusted() as withhold:
            Victims(query, batch, withhold, _hosts(query, batch))
            placed = _fit(query, batch)
    batch.undo(mark)
    return placed


def _hosts(query: PlacementQuery, batch: SelectionBatch) -> Collection[str]:
    if query.among is None:
        return batch.timelines.by_host
    return batch.timelines.by_host.keys() & {*query.among, *batch.snapshot.pools.by_name}


def _deadline(query: PlacementQuery, batch: SelectionBatch) -> int:
    ttl = None if query.moving else query.request.ttl
    return batch.now + batch.timeouts.grace_ms + batch.timeouts.hold_ms(ttl)


def _select(query: PlacementQuery, batch: SelectionBatch) -> Selection | Rejection:
    return destinations.select(query, batch) if query.moving else batch.select(query)


def _fit(query: PlacementQuery, batch: SelectionBatch) -> list[Placement]:
    """Nothing is evicted for more than the request's `min_count`."""
    if query.moving:
        return destinations.fit(query, batch)
    allowed = batch.restrict(query)
    return [] if isinstance(allowed, Rejection) else batch.fit(replace(allowed, count=query.least))


def _waiting_for(placed: Sequence[Placement]) -> str:
    return f"guests have yet to leave its room on {list_names(sorted({p.host for p in placed}))}"

"""Finds the destination of one move, or of an affinity group's. It keeps every constraint."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from reserver.model.query import MovingInstance, Placement, PlacementQuery, Rejection, Selection
from reserver.model.specs.host import Allocations, own_and_pooled
from reserver.model.specs.request import PLACES, Domain, Request
from reserver.model.storage import charges
from reserver.scheduler.state.snapshot import Snapshot
from reserver.worker.scheduling import slots
from reserver.worker.scheduling.selection_batch import SelectionBatch

MOST_DOMAINS_TRIED = 200  # for one affinity group

_Choose = Callable[[PlacementQuery], list[Placement] | Rejection]
_NO_ROOM = Rejection("no-capacity", "")


def select(query: PlacementQuery, batch: SelectionBatch) -> Selection | Rejection:
    allowed, why = batch.quota_room(query)
    placed = place(query, batch) if allowed else Rejection("quota", why)
    if isinstance(placed, Rejection):
        return placed
    found = batch.claim(query, placed)
    if all(each.id in batch.moved_into_slots for each in query.moving):
        found.guards.term = None
    if _ignores_group(query):
        found.guards.unguarded += (charges.GROUP,)
    return found


def place(query: PlacementQuery, batch: SelectionBatch) -> list[Placement] | Rejection:
    return _place(query, batch, batch.place)


def fit(query: PlacementQuery, batch: SelectionBatch) -> list[Placement]:
    """Like `place`, but it spends no time on explaining a rejection."""
    found = _place(query, batch, lambda one: batch.fit(one) or _NO_ROOM)
    return [] if isinstance(found, Rejection) else found


def staying(query: PlacementQuery, batch: SelectionBatch) -> dict[str, int]:
    """The group's other members, by domain."""
    if not ((rule := query.request.group) and (group := batch.group(query.request))):
        return {}
    leaving = collections.Counter(each.domain for each in query.moving if each.domain is not None)
    if rule.policy != "affinity":
        return dict(collections.Counter(batch.members(query)) - leaving)
    booked = slots.holding_back(query, query.others(group.intervals), batch)
    return dict(collections.Counter(group.members) - leaving + collections.Counter(booked))


@contextlib.contextmanager
def apart_from_its_group(query: PlacementQuery, batch: SelectionBatch) -> Iterator[PlacementQuery]:
    """The scheduler's query for one moving instance, and the snapshot as that instance sees it."""
    (instance,), query = query.moving, _for_its_agents(query, batch)
    one = _query_for(query, instance, {}, {instance.host: "is its source", **query.exclude}, batch)
    _, pooled = own_and_pooled(instance.host, instance.allocations)
    mark = batch.mark()
    with batch.snapshot.pools.capacity_raised_to_use():
        if pooled:
            batch.charge(instance.host, pooled, -1)
        try:
            yield batch.around_maintenance(replace(one, request=replace(one.request, group=None)))
        finally:
            batch.undo(mark)


def _place(
    query: PlacementQuery, batch: SelectionBatch, choose: _Choose
) -> list[Placement] | Rejection:
    query = _for_its_agents(_softened(query) if _ignores_group(query) else query, batch)
    rule, others = query.request.group, staying(query, batch)
    # An instance that is started again joins its group anew, as a boot does.
    group = batch.group(query.request) if query.restart else None
    if group and rule and (closed := group.closed(rule, others)):
        return Rejection("refused", closed)
    snapshot, excluded = batch.snapshot, dict(query.exclude)
    affine = rule is not None and rule.policy == "affinity"
    for tried in range(MOST_DOMAINS_TRIED):
        mark, members, placed = batch.mark(), collections.Counter(others), []
        for instance in query.moving:
            one = _query_for(query, instance, members, excluded, batch)
            found = _place_one(query, one, instance, batch, choose)
            if isinstance(found, Rejection):
                break
            placed.append(found)
            if rule:
                members[snapshot.host(found.host).domain(rule.domain)] += 1
        else:
            return placed
        batch.undo(mark)
        if rule and affine and others:
            everyone = f"all {sum(others.values()) + len(query.moving)} members of {rule.name!r}"
            hint = f" To leave its {rule.domain}, move {everyone} in one command."
            return Rejection(found.cause, found.reason + hint)
        if not (rule and affine and placed):
            return found
        full = {snapshot.host(placed[0].host).domain(rule.domain)}
        full |= set() if tried else _too_small(snapshot, rule.domain, query.moving)
        why = f"is in a {rule.domain} with no room for all of the affinity group {rule.name!r}"
        hosts = (snapshot.host(name) for name in snapshot.rows)
        excluded = {each.name: why for each in hosts if each.domain(rule.domain) in full} | excluded
    return Rejection(
        "search-limit", f"{MOST_DOMAINS_TRIED} places were tried for its affinity group."
    )


def _for_its_agents(query: PlacementQuery, batch: SelectionBatch) -> PlacementQuery:
    if batch.old_agents and not all(each.host in batch.old_agents for each in query.moving):
        return batch.without_old_agents(query, "keep the guest's UUID and MAC address")
    return query


def _ignores_group(query: PlacementQuery) -> bool:
    return any(each.plan and each.plan.ignores_group for each in query.moving)


def _softened(query: PlacementQuery) -> PlacementQuery:
    """With a policy that only prefers what the group's own demands."""
    if (rule := query.request.group) is None:
        return query
    rule = replace(rule, policy="soft-affinity" if rule.ceiling is None else "soft-anti-affinity")
    moving = [replace(each, spec=replace(each.spec, group=rule)) for each in query.moving]
    return replace(query, request=replace(query.request, group=rule), moving=moving)


def _too_small(snapshot: Snapshot, kind: Domain, moving: Sequence[MovingInstance]) -> set[str]:
    # What a request with `allow_flat` takes depends on the host.
    sizes = (each.spec.resources if each.spec.allow_flat else each.spec.size() for each in moving)
    needed = sum(map(collections.Counter, sizes), collections.Counter[str]())
    for resource in {resource for each in moving for resource in each.pools}:
        del needed[resource]  # some of them already have it
    free: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, row in snapshot.rows.items():
        free[snapshot.host(name).domain(kind)].update(snapshot.free_by_class(row))
    return {domain for domain, amounts in free.items() if not amounts >= needed}


def _query_for(
    query: PlacementQuery,
    instance: MovingInstance,
    members: Mapping[str, int],
    excluded: Mapping[str, str],
    batch: SelectionBatch,
) -> PlacementQuery:
    within = query.within or Request()
    # The original `host` said where to boot. Every other constraint still holds.
    return PlacementQuery(
        replace(instance.spec, host=within.host),
        1,
        1,
        members,
        excluded,
        replace(within, host=None),
        pools=instance.pools,
        term=batch.term(query),
        owner=query.owner,
        earmark=query.earmark,
        among=query.among,
    )


def _place_one(
    query: PlacementQuery,
    one: PlacementQuery,
    instance: MovingInstance,
    batch: SelectionBatch,
    choose: _Choose,
) -> Placement | Rejection:
    """What the instance has in a pool stays there, so there only an increase needs room."""
    _, pooled = own_and_pooled(instance.host, instance.allocations)
    if not pooled:
        return _find_host(query, one, instance, batch, choose)
    with batch.snapshot.pools.capacity_raised_to_use():
        batch.charge(instance.host, pooled, -1)
        found = None
        try:
            found = _find_host(query, one, instance, batch, choose)
        finally:
            new = found.allocations if isinstance(found, Placement) else {}
            batch.charge(instance.host, _beyond(pooled, new), +1)
    return found


def _find_host(
    query: PlacementQuery,
    one: PlacementQuery,
    instance: MovingInstance,
    batch: SelectionBatch,
    choose: _Choose,
) -> Placement | Rejection:
    if query.resize and (placement := _in_place(one, instance, batch)):
        return placement
    if not query.resize and (placement := slots.for_move(one, instance, batch)):
        return placement
    why = "has no room for the new size" if query.resize else "is where it runs now"
    why = "has its disk, but no room for it" if query.restart else why
    one = replace(one, exclude={instance.host: why, **one.exclude})
    if (plan := instance.plan) and plan.host:
        there = _on(plan.host, one)
        if planned := _as_planned(there, plan.host, plan.allocations, batch) or batch.fit(there):
            return planned[0]
        one = there if plan.is_fixed else one
    placed = choose(one)
    if not isinstance(placed, Rejection):
        return placed[0]
    within = query.within or Request()
    own = [kind for kind in PLACES if getattr(instance.spec, kind) and not getattr(within, kind)]
    if own and not query.resize:
        flags = " and ".join(f"--{kind}" for kind in own)
        hint = f"To replace the place that its request names, give `instance move` {flags}."
        return replace(placed, reason=f"{placed.reason} {hint}")
    return placed


def _as_planned(
    query: PlacementQuery, host: str, planned: Allocations, batch: SelectionBatch
) -> list[Placement]:
    """Leave the scheduler only the planned providers, since other moves may need the rest."""
    snapshot = batch.snapshot
    if (row := snapshot.rows.get(host)) is None or len(snapshot.topology_of(row).nodes) == 1:
        return []
    with batch.during(query):
        free, rest = snapshot.free(row), Allocations()
        for (below, resource), slot in snapshot.topology_of(row).slots.items():
            unplanned = free[slot] - planned.get(host + below, {}).get(resource, 0)
            if below[:1] in ("", "/") and unplanned > 0:
                rest.setdefault(host + below, {})[resource] = unplanned
        snapshot.charge(host, rest)
        try:
            return batch.fit(query)
        finally:
            snapshot.charge(host, rest, -1)


def _in_place(
    query: PlacementQuery, instance: MovingInstance, batch: SelectionBatch
) -> Placement | None:
    """A resize in place holds the larger of old and new on each provider, not their sum.

    So only an increase needs room, and an instance can shrink on a host that is overfull.
    """
    snapshot = batch.scheduler.snapshot
    if instance.host not in snapshot:
        return None  # release 0.1.0 placed it on what is now a pool
    own, _ = own_and_pooled(instance.host, instance.allocations)
    with batch.during(query), snapshot.capacity_raised_to_use(instance.host):
        batch.charge(instance.host, own, -1)
        placed = batch.fit(_on(instance.host, query))
    batch.charge(instance.host, _beyond(own, placed[0].allocations if placed else {}), +1)
    return placed[0] if placed else None


def _beyond(old: Allocations, new: Allocations) -> Allocations:
    return {
        path: {r: max(0, n - new.get(path, {}).get(r, 0)) for r, n in resources.items()}
        for path, resources in old.items()
    }


def _on(host: str, query: PlacementQuery) -> PlacementQuery:
    return replace(query, request=replace(query.request, host=host))

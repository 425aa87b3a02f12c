"""Finds destinations for moves. It keeps every constraint, and places the hardest first."""

import collections
from collections.abc import Sequence

from msgspec.structs import replace

from reserver.model.query import MovingInstance, Placement, PlacementQuery, Rejection, Selection
from reserver.model.specs.host import Allocations, own_and_pooled
from reserver.model.specs.request import PLACES, Domain, Request, Resources
from reserver.model.storage import charges
from reserver.scheduler.state.snapshot import Snapshot
from reserver.worker.scheduling import slots
from reserver.worker.scheduling.selection_batch import SelectionBatch

MOST_DOMAINS_TRIED = 200  # for one affinity group


def plan(
    queries: list[PlacementQuery], batch: SelectionBatch
) -> list[tuple[PlacementQuery, Selection | Rejection]]:
    """Given a query for each instance, join those that must move as one, and place them all."""
    together: dict[str, list[PlacementQuery]] = collections.defaultdict(list)
    jobs = []
    for query in queries:
        rule = query.request.group
        if rule and rule.policy == "affinity":
            together[charges.group_id(query.request)].append(query)
        else:
            jobs.append(query)
    for members in together.values():
        joined = replace(members[0], moving=[each.moving[0] for each in members])
        # If some members stay, so does the group's domain, and the rest can go one by one.
        jobs += members if _staying(joined, batch) else [joined]
    return [(each, select(each, batch)) for each in _hardest_first(jobs, batch)]


def select(query: PlacementQuery, batch: SelectionBatch) -> Selection | Rejection:
    allowed, why = batch.quota_room(query)
    placed = place(query, batch) if allowed else Rejection("quota", why)
    if isinstance(placed, Rejection):
        return placed
    found = batch.claim(query, placed)
    if all(each.id in batch.moved_into_slots for each in query.moving):
        found.guards.term = None
    return found


def _hardest_first(queries: list[PlacementQuery], batch: SelectionBatch) -> list[PlacementQuery]:
    """Groups come first, then whatever has the fewest hosts to choose from, then the largest."""
    largest: Resources = {}
    for query in queries:
        for instance in query.moving:
            for resource, amount in instance.spec.size().items():
                largest[resource] = max(amount, largest.get(resource, 0))
    known: dict[str, tuple[int, float]] = {}

    def ease(instance: MovingInstance) -> tuple[int, float]:
        spec = replace(instance.spec, key=None, name=None, host=None, group=None, tags={})
        if (key := repr((spec, instance.pools))) not in known:
            share = sum(amount / largest[resource] for resource, amount in spec.size().items())
            query = PlacementQuery(spec, exclude=queries[0].exclude, pools=instance.pools)
            known[key] = batch.scheduler.candidates(query), -share
        return known[key]

    queries = [replace(each, moving=sorted(each.moving, key=ease)) for each in queries]
    return sorted(queries, key=lambda query: (-len(query.moving), ease(query.moving[0])))


def _staying(query: PlacementQuery, batch: SelectionBatch) -> dict[str, int]:
    """The group's other members, by domain."""
    group = batch.group(query.request)
    leaving = collections.Counter(each.domain for each in query.moving)
    return dict(collections.Counter(batch.members(query)) - leaving) if group else {}  # type: ignore[operator]


def place(query: PlacementQuery, batch: SelectionBatch) -> list[Placement] | Rejection:
    if batch.old_agents and not all(each.host in batch.old_agents for each in query.moving):
        query = batch.without_old_agents(query, "keep the guest's UUID and MAC address")
    rule, staying = query.request.group, _staying(query, batch)
    # An instance that is started again joins its group anew, as a boot does.
    group = batch.group(query.request) if query.restart else None
    if group and rule and (closed := group.closed(rule, staying)):
        return Rejection("refused", closed)
    snapshot, excluded = batch.scheduler.snapshot, dict(query.exclude)
    affine = rule is not None and rule.policy == "affinity"
    for tried in range(MOST_DOMAINS_TRIED):
        mark, members, placed = batch.mark(), collections.Counter(staying), []
        for instance in query.moving:
            found = _place_one(query, instance, members, excluded, batch)
            if isinstance(found, Rejection):
                break
            placed.append(found)
            if rule:
                members[snapshot.host(found.host).domain(rule.domain)] += 1
        else:
            return placed
        batch.undo(mark)
        if rule and affine and staying:
            everyone = f"all {sum(staying.values()) + len(query.moving)} members of {rule.name!r}"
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


def _place_one(
    query: PlacementQuery,
    instance: MovingInstance,
    members: dict[str, int],
    excluded: dict[str, str],
    batch: SelectionBatch,
) -> Placement | Rejection:
    """What the instance has in a pool stays there, so there only an increase needs room."""
    _, pooled = own_and_pooled(instance.host, instance.allocations)
    if not pooled:
        return _find_host(query, instance, members, excluded, batch)
    with batch.scheduler.snapshot.pools.capacity_raised_to_use():
        batch.charge(instance.host, pooled, -1)
        found = None
        try:
            found = _find_host(query, instance, members, excluded, batch)
        finally:
            new = found.allocations if isinstance(found, Placement) else {}
            batch.charge(instance.host, _beyond(pooled, new), +1)
    return found


def _find_host(
    query: PlacementQuery,
    instance: MovingInstance,
    members: dict[str, int],
    excluded: dict[str, str],
    batch: SelectionBatch,
) -> Placement | Rejection:
    within = query.within or Request()
    # The original `host` said where to boot. Every other constraint still holds.
    one = PlacementQuery(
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
    if query.resize and (placement := _in_place(one, instance, batch)):
        return placement
    if not query.resize and (placement := slots.for_move(one, instance, batch)):
        return placement
    why = "has no room for the new size" if query.resize else "is where it runs now"
    why = "has its disk, but no room for it" if query.restart else why
    one = replace(one, exclude={instance.host: why} | excluded)
    if instance.planned and (planned := batch.fit(_on(instance.planned, one))):
        return planned[0]
    placed = batch.place(one)
    if not isinstance(placed, Rejection):
        return placed[0]
    own = [kind for kind in PLACES if getattr(instance.spec, kind) and not getattr(within, kind)]
    if own and not query.resize:
        flags = " and ".join(f"--{kind}" for kind in own)
        hint = f"To replace the place that its request names, give `instance move` {flags}."
        return replace(placed, reason=f"{placed.reason} {hint}")
    return placed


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

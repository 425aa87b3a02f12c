"""Where moved instances go: every constraint kept, groups together, the hardest first."""

import collections

from msgspec.structs import replace

from reserver.model.query import Placement, PlacementQuery
from reserver.model.specs.host import Allocations
from reserver.model.specs.request import Domain, Request, Resources
from reserver.model.storage import charges
from reserver.scheduler.state.snapshot import Snapshot
from reserver.worker.scheduling.selection_batch import Mover, No, Selection, SelectionBatch, Wish

MOST_DOMAINS_TRIED = 200  # for one affinity group


def plan(wishes: list[Wish], round: SelectionBatch) -> list[tuple[Wish, Selection | No]]:
    """Given a wish for each instance, join those that must move as one, and place them all."""
    together: dict[str, list[Wish]] = collections.defaultdict(list)
    jobs = []
    for wish in wishes:
        rule = wish.request.group
        if rule and rule.policy == "affinity":
            together[charges.group_id(wish.request)].append(wish)
        else:
            jobs.append(wish)
    for members in together.values():
        joined = replace(members[0], movers=[each.movers[0] for each in members])
        # If some members stay, so does the group's domain, and the rest can go one by one.
        jobs += members if _staying(joined, round) else [joined]
    return [(each, choose(each, round)) for each in _hardest_first(jobs, round)]


def choose(wish: Wish, round: SelectionBatch) -> Selection | No:
    allowed, why = round.quota_room(wish)
    placed = _place(wish, round) if allowed else No("quota", why)
    if isinstance(placed, No):
        return placed
    return round.take(wish, placed)


def _hardest_first(wishes: list[Wish], round: SelectionBatch) -> list[Wish]:
    """Groups first; then whatever has the fewest hosts to choose from; then the largest."""
    largest: Resources = {}
    for wish in wishes:
        for mover in wish.movers:
            for resource, amount in mover.spec.size().items():
                largest[resource] = max(amount, largest.get(resource, 0))
    known: dict[str, tuple[int, float]] = {}

    def ease(mover: Mover) -> tuple[int, float]:
        spec = replace(mover.spec, key=None, name=None, host=None, group=None)
        if (key := repr(spec)) not in known:
            share = sum(amount / largest[resource] for resource, amount in spec.size().items())
            known[key] = (
                round.scheduler.candidates(PlacementQuery(spec, exclude=wishes[0].exclude)),
                -share,
            )
        return known[key]

    for wish in wishes:
        wish.movers.sort(key=ease)
    return sorted(wishes, key=lambda wish: (-len(wish.movers), ease(wish.movers[0])))


def _staying(wish: Wish, round: SelectionBatch) -> dict[str, int]:
    """The group's other members, by domain."""
    group = round.group(wish.request)
    leaving = collections.Counter(each.domain for each in wish.movers)
    return dict(collections.Counter(group.members) - leaving) if group else {}  # type: ignore[operator]


def _place(wish: Wish, round: SelectionBatch) -> list[Placement] | No:
    rule, staying = wish.request.group, _staying(wish, round)
    snapshot, barred = round.scheduler.snapshot, dict(wish.exclude)
    affine = rule is not None and rule.policy == "affinity"
    for tried in range(MOST_DOMAINS_TRIED):
        mark, members, placed = round.mark(), collections.Counter(staying), []
        for mover in wish.movers:
            found = _place_one(wish, mover, members, barred, round)
            if isinstance(found, No):
                break
            placed.append(found)
            if rule:
                members[snapshot.host(found.host).domain(rule.domain)] += 1
        else:
            return placed
        round.undo(mark)
        if rule and affine and staying:
            everyone = f"all {sum(staying.values()) + len(wish.movers)} members of {rule.name!r}"
            hint = f" To leave its {rule.domain}, move {everyone} in one command."
            return No(found.cause, found.reason + hint)
        if not (rule and affine and placed):
            return found
        full = {snapshot.host(placed[0].host).domain(rule.domain)}
        full |= set() if tried else _too_small(snapshot, rule.domain, wish.movers)
        why = f"is in a {rule.domain} with no room for all of the affinity group {rule.name!r}"
        hosts = (snapshot.host(name) for name in snapshot.rows)
        barred = {each.name: why for each in hosts if each.domain(rule.domain) in full} | barred
    return No("search-limit", f"{MOST_DOMAINS_TRIED} places were tried for its affinity group.")


def _too_small(snapshot: Snapshot, kind: Domain, movers: list[Mover]) -> set[str]:
    needed = sum(
        (collections.Counter(each.spec.size()) for each in movers), collections.Counter[str]()
    )
    free: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, row in snapshot.rows.items():
        amounts, domain = snapshot.free(row), free[snapshot.host(name).domain(kind)]
        for (_, resource), slot in snapshot.layout_of(row).slots.items():
            domain[resource] += max(0, amounts[slot])
    return {domain for domain, amounts in free.items() if not amounts >= needed}


def _place_one(
    wish: Wish, mover: Mover, members: dict[str, int], barred: dict[str, str], round: SelectionBatch
) -> Placement | No:
    within = wish.within or Request()
    # The original `host` said where to boot. Every other constraint still holds.
    ask = PlacementQuery(
        replace(mover.spec, host=within.host), 1, 1, members, barred, replace(within, host=None)
    )
    if wish.resize and (placement := _in_place(ask, mover, round)):
        return placement
    why = "has no room for the new size" if wish.resize else "is where it runs now"
    ask = replace(ask, exclude={mover.host: why} | barred)
    if mover.planned and (planned := round.fit(_on(mover.planned, ask))):
        return planned[0]
    placed = round.place(ask)
    return placed if isinstance(placed, No) else placed[0]


def _in_place(ask: PlacementQuery, mover: Mover, round: SelectionBatch) -> Placement | None:
    """It holds the larger of old and new on each provider, not their sum."""
    round.charge(mover.host, mover.allocations, -1)
    placed = round.fit(_on(mover.host, ask))
    new: Allocations = placed[0].allocations if placed else {}
    beyond = {
        path: {r: max(0, n - new.get(path, {}).get(r, 0)) for r, n in resources.items()}
        for path, resources in mover.allocations.items()
    }
    round.charge(mover.host, beyond, +1)
    return placed[0] if placed else None


def _on(host: str, ask: PlacementQuery) -> PlacementQuery:
    return replace(ask, request=replace(ask.request, host=host))

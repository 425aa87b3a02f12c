"""Says why a query of Placement's API has no candidate, in the words of `explain`."""

import itertools
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from reserver.model import limits
from reserver.model.messages.results import Removed
from reserver.model.query import PlacementQuery, Rejection
from reserver.model.specs.request import Request
from reserver.scheduler.diagnosis.nearest_host import Diagnosis, diagnose
from reserver.scheduler.diagnosis.rejection import causes, describe, narrow, removed
from reserver.scheduler.diagnosis.translation import POOLS, Translation
from reserver.scheduler.explain import HOSTS_EXAMINED
from reserver.scheduler.layouts.listing import Listing, list_candidates
from reserver.scheduler.layouts.query import UNSUFFIXED, CandidateQuery, Condition
from reserver.scheduler.layouts.trees import Trees
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.search.constraints import present

NO_HOSTS = (
    "There are no external hosts: nova-compute registers each one when it starts, and "
    "`reserver fleet import URL --external` takes them from a Placement."
)

_NO_LAYOUT = "with no layout that meets the whole query"
_RELAXATIONS_TRIED = 8


def explain_empty(trees: Trees, query: CandidateQuery) -> Rejection:
    """The trees may have changed since they gave the empty answer. It leaves them as they were."""
    listing = _first(trees, query)
    if listing.candidates:
        reason = "No host fitted when Nova asked, and the hosts changed before they were examined."
    elif listing.cut_short:
        reason = "The search reached its work limit before it found a host. Ask for fewer parts."
        return Rejection("search-limit", reason)
    elif all(0 in each.form.structure.sharing for each in trees.by_row.values()):
        reason = NO_HOSTS
    else:
        named = (each.in_tree for each in query.groups.values() if each.in_tree)
        unknown = next((each for each in named if not trees.with_provider(each)), None)
        reason = f"No provider has the UUID {unknown}." if unknown else _why(trees, query)
    return Rejection("no-capacity", reason)


def _why(trees: Trees, query: CandidateQuery) -> str:
    translation = Translation(trees, query)
    request, scope, pool_room = translation.request(), translation.scope(), translation.pool_room()
    diagnosis, attempt = Diagnosis(), None
    if request.size() and len(request.parts) <= limits.PARTS:
        attempt = Scheduler(trees.snapshot, spans=False).begin(PlacementQuery(request))
        attempt.scope += scope + pool_room
        try:
            attempt.fill()
        finally:
            fitted = attempt.take_back()
        counts = removed(attempt)
        if not fitted and not attempt.undecided:
            diagnosis = _checked(diagnose(attempt, HOSTS_EXAMINED), trees, query, translation)
    else:
        found = narrow(present(trees.snapshot), scope + pool_room)
        counts = tuple(Removed(reason, count) for count, reason in found if count)
    if rest := len(trees.snapshot) - sum(each.hosts for each in counts):
        counts += (Removed(_NO_LAYOUT, rest),)
    counts = tuple(each for each in counts if each.constraint != POOLS)
    if attempt and not rest:
        sentences = [describe(attempt, counts, diagnosis).reason]
    else:
        sentences = [f"No host fits: {causes(counts)}.", *_without_one_condition(trees, query)]
    return " ".join([*sentences, *_short_pools(trees, translation)])


def _checked(
    diagnosis: Diagnosis, trees: Trees, query: CandidateQuery, translation: Translation
) -> Diagnosis:
    """Suggest a smaller request only if it would get a candidate on that host."""
    if not diagnosis.smaller or not diagnosis.nearest:
        return diagnosis
    less = _resized(query, translation.request(), diagnosis.smaller.request)
    root = trees.snapshot.host(diagnosis.nearest).uuid
    # Naming a tree would keep the unsuffixed group from its pools.
    free = {suffix for suffix, _ in translation.pooled}
    there = {s: g if s in free else replace(g, in_tree=root) for s, g in less.groups.items()}
    # Each tree's first layout comes before any tree's second.
    less = replace(less, groups=there, limit=len(trees.by_row))
    found = list_candidates(trees, less, np.random.default_rng(0))
    fits = any(tree.uuids[0] == root for tree, _ in found.candidates)
    return diagnosis if fits else diagnosis._replace(smaller=None)


def _resized(query: CandidateQuery, request: Request, less: Request) -> CandidateQuery:
    gone = request.parts.keys() - less.parts.keys()
    amounts = {UNSUFFIXED: less.resources} | {s: part.resources for s, part in less.parts.items()}
    groups = {
        suffix: replace(group, resources=group.resources | amounts.get(suffix, {}))
        for suffix, group in query.groups.items()
        if suffix not in gone
    }
    subtrees = tuple(each - gone for each in query.same_subtree if each - gone)
    return replace(query, groups=groups, same_subtree=subtrees)


def _without_one_condition(trees: Trees, query: CandidateQuery) -> list[str]:
    for name, relaxed in itertools.islice(_relaxations(query), _RELAXATIONS_TRIED):
        for tree, _ in _first(trees, relaxed).candidates:
            return [f"Without the query's {name}, {tree.host.name} would have room."]
    return []


def _relaxations(query: CandidateQuery) -> Iterator[tuple[str, CandidateQuery]]:
    """The query without each of its conditions in turn, by the name of the parameter."""
    fields = (("in_tree", "in_tree"), ("member_of", "aggregates"), ("required", "traits"))
    for suffix, group in query.groups.items():
        for name, field in fields:
            nothing = None if field == "in_tree" else Condition()
            if getattr(group, field) != nothing:
                groups = query.groups | {suffix: replace(group, **{field: nothing})}
                yield name + suffix, replace(query, groups=groups)
    if query.same_subtree:
        yield "same_subtree", replace(query, same_subtree=())
    if query.isolate:
        yield "group_policy", replace(query, isolate=False)


def _short_pools(trees: Trees, translation: Translation) -> Iterator[str]:
    """For each amount that no pool has free, name the pool that has the most."""
    amounts = (each for _, group in translation.pooled for each in group.resources.items())
    for resource, amount in dict.fromkeys(amounts):
        offers = [
            (max(tree.free[slot], 0), tree.host.name)
            for tree in trees.sharing.values()
            for at in tree.form.structure.sharing
            if (slot := tree.form.structure.slots[at].get(resource)) is not None
        ]
        if offers and (most := max(offers))[0] < amount:
            yield f"The pool with the most {resource}, {most[1]}, has {most[0]} free, not {amount}."


def _first(trees: Trees, query: CandidateQuery) -> Listing:
    return list_candidates(trees, replace(query, limit=1), np.random.default_rng(0))

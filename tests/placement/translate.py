"""Reserver's requests in Placement's terms, and back, as doc/reference/placement.rst explains."""

import itertools
import uuid

from reserver.model.specs.request import trait_rule

# An aggregate that holds every provider.
EVERYTHING = "00000000-0000-4000-8000-000000000001"


def provider_uuid(path):
    return _uuid("provider", path)


def aggregates(where, names):
    """The aggregates that stand for `names`, and for the zone and cell of a host or request."""
    named = [("zone", where.zone), ("cell", where.cell), *(("aggregate", n) for n in names)]
    return [_uuid(kind, name) for kind, name in named if name]


def queries(request):
    """Queries for /allocation_candidates whose answers, together, are the request's."""
    groups = {"": request.resources} if request.resources else {}
    common = []
    suffixes = _suffixes(request)
    for name, part in request.parts.items():
        for suffix in suffixes[name]:
            groups[suffix] = part.resources
            common += [(f"required{suffix}", each) for each in part.traits]
            if not part.resources:
                # Placement wants such a group in some same_subtree. This one demands nothing.
                common.append(("same_subtree", suffix))
                # It finds no provider for a group that only forbids.
                common.append((f"member_of{suffix}", EVERYTHING))
    for suffix, resources in groups.items():
        if resources:
            amounts = ",".join(f"{name}:{amount}" for name, amount in resources.items())
            common.append((f"resources{suffix}", amounts))
        common += [(f"member_of{suffix}", a) for a in aggregates(request, [request.aggregate])]
        if request.host:
            common.append((f"in_tree{suffix}", provider_uuid(request.host)))
    for names in request.same_subtree:
        common.append(("same_subtree", ",".join(s for name in names for s in suffixes[name])))
    if request.parts:
        common.append(("group_policy", "isolate" if _placement_isolates(request) else "none"))
    return [common + each for each in _top_traits(request)]


def candidates(request, answer, paths):
    """The (allocations, mappings) in an answer, less those that a query cannot rule out."""
    suffixes, forbidden = _suffixes(request), trait_rule(request.traits).forbidden
    for each in answer["allocation_requests"]:
        # On PostgreSQL, Placement 16 answers 500 to an unsuffixed `required=!X` over trees.
        top = [answer["provider_summaries"][p] for p in each["mappings"].get("", ())]
        if any(forbidden.intersection(summary["traits"]) for summary in top):
            continue
        mappings = {
            name: tuple(sorted({paths[each["mappings"][suffix][0]] for suffix in suffixes[name]}))
            for name in request.parts
        }
        if request.isolate and not _placement_isolates(request):
            chosen = [path for some in mappings.values() for path in some]
            if len(set(chosen)) < len(chosen):
                continue
        if all(len(mappings[name]) == part.count for name, part in request.parts.items()):
            yield {paths[p]: a["resources"] for p, a in each["allocations"].items()}, mappings


def _placement_isolates(request):
    """Under `isolate` Placement 16 miscounts a class that a part shares with the top level.

    It sums the two in an object that other candidates share, so their amounts grow.
    """
    classes = {name for part in request.parts.values() for name in part.resources}
    return request.isolate and classes.isdisjoint(request.resources)


def _top_traits(request):
    """Each way to share the wanted traits between the root and the unsuffixed group."""
    rule = trait_rule(request.traits)
    forbidden = [f"!{each}" for each in sorted(rule.forbidden)]
    ways = []
    for choice in [*({each} for each in sorted(rule.required)), *rule.any_of]:
        if not (names := sorted(choice - rule.forbidden)):
            return
        ways.append([("root", name) for name in names])
        if request.resources:
            ways[-1].append(("group", ("in:" if names[1:] else "") + ",".join(names)))
    for way in itertools.product(*ways):
        root = sorted({trait for at, trait in way if at == "root"}) + forbidden
        group = [("required", trait) for at, trait in way if at == "group"]
        yield [("root_required", ",".join(root)), *group] if root else group


def _suffixes(request):
    return {
        name: [f"_{number}_{copy}" for copy in range(part.count)]
        for number, (name, part) in enumerate(request.parts.items())
    }


def _uuid(kind, name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{kind}:{name}"))

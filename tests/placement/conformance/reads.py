"""The steps of a sequence that ask something. Each takes the `Caller`."""

from urllib.parse import urlencode

from tests.placement.conformance import calls, pair, writes
from tests.placement.conformance.caller import ODD_NAMES, SHARES

PARTS = ("", "/inventories", "/usages", "/aggregates", "/traits", "/allocations")


def paths(c):
    provider = f"/resource_providers/{c.provider()}"
    return [
        *(provider + part for part in PARTS),
        f"{provider}/inventories/{c.resource_class()}",
        f"/allocations/{c.spelt(c.choice(c.consumers))}",
        f"/resource_classes/{c.resource_class()}",
        f"/traits/{c.trait()}",
        "/resource_classes",
        "/",
    ]


def show(c):
    c.call("GET", c.choice(paths(c)))


def stray(c):
    """A call that may have no route, no such method or no such microversion."""
    first = c.choice(["resource_providers", "allocations", "traits", "resource_classes", "usages"])
    rest = c.choice(
        ["", "/", "/x", "/%C3%A9", "/a%20b", "/x/traits", "/x/y", "/x.json", "/x/usages"]
    )
    method = c.choice(["GET", "PUT", "POST", "DELETE", "PATCH", "HEAD", "OPTIONS"])
    version = c.choice([c.version(), c.version(), c.version(), 40, "x"])
    c.call(method, f"/{first}{rest}", c.choice([None, {}]), version)


def list_traits(c):
    names = ["startswith:CUSTOM_", "startswith:HW_NUMA", f"in:{c.trait()},{c.trait()}", "is:X"]
    filters = [("name", c.choice(names)), ("associated", c.choice(["true", "false", "True"]))]
    c.call("GET", "/traits", version=c.version(6), query=c.some(filters))


def usages(c):
    version = c.version(c.choice([9, 38]))
    query = [("project_id", c.choice([*c.owners, "00000000-0000-0000-0000-000000000000"]))]
    if c.chance(0.3):
        query.append(("user_id", c.choice(c.owners)))
    if version >= 38 and c.chance(0.5):
        query.append(("consumer_type", c.choice(["all", "unknown", "INSTANCE", "MIGRATION", "NO"])))
    answer = c.call("GET", "/usages", version=version, query=query)
    if answer.status == 200 and answer.body["usages"]:
        c.pair.counts["usages that are not empty"] += 1


def _resources(c):
    amounts = {c.resource_class(): c.choice([1, 1, 2, 2, 4]) for _ in range(c.choice([1, 1, 2, 3]))}
    return ",".join(f"{name}:{amount}" for name, amount in amounts.items())


def _traits(c, forbid):
    names = dict.fromkeys(
        c.trait() if c.chance(0.9) else SHARES for _ in range(c.choice([1, 1, 2]))
    )
    return ",".join("!" * (forbid and c.chance(0.5)) + name for name in names)


def _filters(c, has, since, share):
    """Some of the filters that the provider list and a request group have in common."""
    if has(since["required"]) and c.chance(share):
        yield "required", _traits(c, has(22))
    if has(39) and c.chance(share / 2):
        yield "required", f"in:{c.trait()},{c.trait()}"
    for first in since["member_of"], 24:
        if has(first) and c.chance(share / 2):
            which = c.choice([c.aggregate(), f"in:{c.aggregate()},{c.aggregate()}"])
            yield "member_of", "!" * (has(32) and c.chance(0.4)) + which
    if has(since["in_tree"]) and c.chance(share / 2):
        yield "in_tree", c.provider()


def _features(c, version):
    """Says whether to use what 1.`first` added. Now and then it says so too early."""
    return lambda first: version >= first or c.slips(0.02)


def list_providers(c):
    version = c.version()
    has = _features(c, version)
    query = list(_filters(c, has, {"member_of": 3, "in_tree": 14, "required": 18}, 0.5))
    if has(4) and c.chance(0.5):
        query.append(("resources", _resources(c)))
    if c.chance(0.15):
        names = [each["name"] for each in c.providers.values()]
        query.append(("name", c.choice([*names, c.choice(ODD_NAMES)])))
    if c.chance(0.1):
        query.append(("uuid", c.provider()))
    answer = c.call("GET", "/resource_providers", version=version, query=query)
    if query and answer.status == 200 and answer.body["resource_providers"]:
        c.pair.counts["filtered lists that are not empty"] += 1


def _candidates_query(c, version):
    has = _features(c, version)
    suffixes = c.some(["1", "2", "_a", "_B-1"] if has(33) else "123", 0, 3) if has(25) else []
    groups = [""] * (not suffixes or c.chance(0.6)) + suffixes
    query, subtree = [], c.some(suffixes, 1, 3) if has(36) and c.chance(0.4) else []
    for suffix in groups:
        since = {"required": 17, "member_of": 21, "in_tree": 31}
        group = list(_filters(c, has, since, 0.4 / len(groups)))
        if suffix in subtree and c.chance(0.25):
            group.append(("required", c.trait()))
        else:
            group.append(("resources", _resources(c) if c.chance(1 / len(groups)) else "VCPU:1"))
        query += [(key + suffix, value) for key, value in group]
    if len(suffixes) > 1 or (suffixes and c.chance(0.3)):
        query.append(("group_policy", c.choice(["none", "isolate"])))
    if subtree:
        query.append(("same_subtree", ",".join(subtree)))
    if has(35) and c.chance(0.15):
        query.append(("root_required", _traits(c, True)))
    return c.sample(query, len(query))


def candidates(c):
    version = c.version(c.choice([10, 29, 36]))
    query = _candidates_query(c, version)
    answer = c.call("GET", "/allocation_candidates", version=version, query=query)
    if answer.status != 200 or not answer.body["allocation_requests"]:
        return
    c.pair.counts["candidates that are not empty"] += 1
    summaries, found = answer.body["provider_summaries"], answer.body["allocation_requests"]
    if version < 17:
        return
    found = pair.ordered(found)
    for each in (each["allocations"] for each in found):
        if len(each) > 1 and any(SHARES in summaries[uuid]["traits"] for uuid in each):
            c.pair.counts["candidates with a sharing provider"] += 1
    if c.chance(0.3):
        _limited(c, query, version)
    if c.chance(0.3):
        writes.allocate(c, c.choice(found)["allocations"])


def _limited(c, query, version):
    """Each service may choose which candidates to leave out."""
    path, limit = f"/allocation_candidates?{urlencode(query)}", c.randint(1, 3)
    whole = c.pair.call("GET", path, None, version)
    if whole.status != 200:
        return
    theirs, ours = c.pair.send(calls.Call("GET", f"{path}&limit={limit}", None, version))
    pair.same(theirs.status, ours.status)
    whole, ours = pair.ordered(whole.body), pair.ordered(ours.body)
    chosen, summaries = ours["allocation_requests"], ours["provider_summaries"]
    pair.same(min(limit, len(whole["allocation_requests"])), len(chosen))
    pair.same([each for each in chosen if each in whole["allocation_requests"]], chosen)
    needed = {*summaries, *(uuid for each in chosen for uuid in each["allocations"])}
    pair.same({uuid: whole["provider_summaries"].get(uuid) for uuid in needed}, summaries)


def everything(c):
    c.list_providers()
    for uuid in c.providers:
        for part in PARTS[1:]:
            c.read(f"/resource_providers/{uuid}{part}")
    for consumer in c.consumers:
        c.read(f"/allocations/{consumer}")
    for project in c.owners:
        c.read(f"/usages?{urlencode({'project_id': project})}")
    c.read("/traits")
    c.read("/resource_classes")

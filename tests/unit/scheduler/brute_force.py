"""The rules of a request, applied by trying everything. Shares no code with the scheduler."""

import functools
import itertools
from collections import Counter

SPANNING = ("VCPU", "PCPU", "MEMORY_MB")


def divisions(amount, paths):
    """Every {path: share} whose shares add up to the amount."""
    for each in itertools.combinations_with_replacement(paths, amount):
        yield Counter(each)


def ways(host, request, span=True):
    """Every (amounts by path and class, mappings) that one instance could take of an empty host."""
    providers = dict(host.providers())

    def serves(path, resources):
        inventory = providers[path].inventory
        return all(c in inventory and inventory[c].allows(n) for c, n in resources.items())

    def shares(resource, amount):
        holders = [p for p in providers if resource in providers[p].inventory]
        whole = ({path: amount} for path in holders)
        found = divisions(amount, holders) if span and resource in SPANNING else whole
        return [each for each in found if all(serves(p, {resource: n}) for p, n in each.items())]

    tops = [shares(c, n) for c, n in request.resources.items()]
    parts = [
        itertools.combinations(
            sorted(
                path
                for path, provider in providers.items()
                if serves(path, part.resources) and _matches(part.traits, provider.traits)
            ),
            part.count,
        )
        for part in request.parts.values()
    ]
    for choice in itertools.product(*tops, *parts):
        top, picks = choice[: len(tops)], choice[len(tops) :]
        mappings = dict(zip(request.parts, picks, strict=True))
        serving = {host.name}.union(*top)
        if not _matches(request.traits, {t for p in serving for t in providers[p].traits}):
            continue
        if request.isolate and len(set().union(*picks)) < sum(map(len, picks)):
            continue
        if not all(
            _rooted([p for n in each for p in mappings[n]]) for each in request.same_subtree
        ):
            continue
        taken = Counter()
        for amounts, resource in zip(top, request.resources, strict=True):
            taken.update({(path, resource): n for path, n in amounts.items()})
        for name, paths in mappings.items():
            for path in paths:
                taken.update({(path, c): n for c, n in request.parts[name].resources.items()})
        if all(providers[p].inventory[c].allows(n) for (p, c), n in taken.items()):
            yield taken, mappings


def fitting_ways(host, used, request, span=True):
    room = flat(host.capacity())
    room.subtract(used)
    found = ways(host, request, span)
    return [each for each in found if all(n <= room[key] for key, n in each[0].items())]


def spans(request, taken, mappings):
    """Whether some top-level class comes from several providers."""
    top = Counter(taken)
    for name, paths in mappings.items():
        for path in paths:
            top.subtract({(path, c): n for c, n in request.parts[name].resources.items()})
    return len(+top) > len(request.resources)


def most_on_host(host, used, request, count, span=True):
    takes = list({frozenset(taken.items()) for taken, _ in fitting_ways(host, used, request, span)})
    room = flat(host.capacity())
    room.subtract(used)
    keys = list(room)
    # Stopping at what the host's totals allow spares the longest searches.
    for resource, amount in request.size().items():
        count = min(count, sum(n for (_, c), n in (+room).items() if c == resource) // amount)

    @functools.cache
    def most(left, wanted):
        best = 0
        for take in map(dict, takes):
            if best < wanted and all(left[keys.index(k)] >= n for k, n in take.items()):
                after = tuple(n - take.get(k, 0) for k, n in zip(keys, left, strict=True))
                best = max(best, 1 + most(after, wanted - 1))
        return best

    return most(tuple(room.values()), count)


def most_in_fleet(hosts, used, query, span=True):
    """Given only the hosts that may be chosen."""
    group, domains = query.request.group, Counter()
    for host in hosts:
        domain = host.domain(group.domain if group else "host")
        domains[domain] += most_on_host(host, used[host.name], query.request, query.count, span)
    most = domains.total()
    if group and group.policy == "affinity":
        most = max((n for d, n in domains.items() if d in (query.members or domains)), default=0)
    if group and group.policy == "anti-affinity":
        most = sum(
            max(0, min(n, group.ceiling - query.members.get(d, 0))) for d, n in domains.items()
        )
    return min(most, query.count)


def flat(allocations):
    return Counter({(p, c): n for p, each in allocations.items() for c, n in each.items()})


def _matches(wanted, traits):
    return all(
        each[1:] not in traits
        if each.startswith("!")
        else any(one in traits for one in each.removeprefix("in:").split(","))
        for each in wanted
    )


def _rooted(paths):
    return any(all(f"{path}/".startswith(f"{top}/") for path in paths) for top in paths)

"""Random fleets, changes and queries, checked against a search that tries everything."""

import random
from collections import Counter

import pytest

from reserver.model.query import Rejection
from reserver.scheduler.ranking.weighers import BUILT_IN
from reserver.scheduler.scheduler import Scheduler
from tests.unit.scheduler import brute_force
from tests.unit.scheduler.fleets import fleet, free, host, node, part, query_for

TRAITS = ["CUSTOM_A", "CUSTOM_B"]
POLICIES = ["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]


def some(rng, items, chance):
    return [each for each in items if rng.random() < chance]


def random_provider(rng, classes):
    def inventory():
        units = some(rng, [("min_unit", 2), ("max_unit", 3), ("step_size", 2)], 0.1)
        return {"total": rng.choice([2, 3, 4, 6]), **dict(units)}

    return {"traits": some(rng, TRAITS, 0.4), **{each: inventory() for each in classes}}


def random_host(rng, name):
    # Drawn from few kinds, so that like devices and like subtrees are common.
    devices = [random_provider(rng, ["VGPU"]) for _ in range(2)]
    numas = [random_provider(rng, ["VCPU", *some(rng, ["MEMORY_MB"], 0.8)]) for _ in range(2)]
    children = [
        node(
            f"n{n}",
            *(node(f"g{g}", **rng.choice(devices)) for g in range(rng.randint(0, 2))),
            **rng.choice(numas),
        )
        for n in range(rng.choice([0, 1, 2, 2, 3]))
    ]
    root = random_provider(rng, some(rng, ["VCPU", "MEMORY_MB"], 0.3 if children else 1))
    where = {"rack": rng.choice([None, "x", "y"]), "zone": rng.choice("xy")}
    return host(name, *children, aggregates=some(rng, "xy", 0.5), **where, **root)


def random_use(rng, each):
    return {
        path: {resource: rng.randint(0, amount + 1) for resource, amount in capacity.items()}
        for path, capacity in some(rng, each.capacity().items(), 0.25)
    }


def random_shape(rng):
    def traits():
        pool = [["CUSTOM_A"], ["!CUSTOM_B"], ["in:CUSTOM_A,CUSTOM_B"], TRAITS]
        return rng.choice(pool) if rng.random() < 0.3 else []

    def amounts(classes):
        return {each: rng.choice([1, 1, 2, 3]) for each in classes}

    parts = {}
    for name in "pqr"[: rng.randint(0, 3)]:
        classes = rng.choice([["VGPU"], ["VGPU"], ["VCPU"], ["VCPU", "MEMORY_MB"], []])
        wanted = traits() or ([] if classes else ["CUSTOM_A"])
        parts[name] = part(rng.choice([1, 1, 2]), wanted, **amounts(classes))
    sized = any(each["resources"] for each in parts.values())
    subtrees = [rng.sample(list(parts), 2) for _ in range(2) if len(parts) > 1]
    return {
        "resources": amounts(some(rng, ["VCPU", "MEMORY_MB"], 0.4) or ([] if sized else ["VCPU"])),
        "traits": traits(),
        "parts": parts,
        "same_subtree": some(rng, subtrees, 0.4),
        "isolate": rng.random() < 0.25,
    }


def random_query(rng, shape):
    more = dict(some(rng, [("host", "a"), ("zone", "x"), ("aggregate", "y")], 0.07))
    if rng.random() < 0.5:
        policy, domain = rng.choice(POLICIES), rng.choice(["host", "rack", "zone", "cell"])
        ceiling = rng.choice([1, 2, 3]) if policy == "anti-affinity" else None
        more["group"] = {"name": "g", "policy": policy, "domain": domain, "max_per_domain": ceiling}
        more["members"] = dict.fromkeys(
            some(rng, "abc" if domain == "host" else ["", *"xy"], 0.2), 1
        )
    count = rng.choice([1, 1, 2, 3, 5])
    exclude = dict.fromkeys(some(rng, "abcd", 0.05), "was already tried")
    return query_for(count, rng.randint(1, count), exclude=exclude, **shape, **more)


def may_choose(each, query):
    request = query.request
    return (
        each.name not in query.exclude
        and request.host in (None, each.name)
        and request.zone in (None, each.zone)
        and request.aggregate in (None, *each.aggregates)
    )


def check_group(query, chosen):
    group = query.request.group
    domains = Counter(each.domain(group.domain) for each in chosen)
    if group.policy == "affinity":
        assert len(domains) == 1
        assert set(domains) <= set(query.members or domains)
    if group.ceiling:
        assert all(n + query.members.get(d, 0) <= group.ceiling for d, n in domains.items())


def run(seed):
    """Returns how many queries were placed, and how many rejected."""
    rng, outcomes = random.Random(seed), Counter()
    strategy = rng.choice(["spread", "pack"])
    # No multiplier may change what fits.
    weighers = {name: rng.choice([0, 0.01, 50]) for name in some(rng, BUILT_IN, 0.2)}
    snapshot, scheduler = fleet(strategy=strategy, weighers=weighers)
    hosts, used, down = {}, {}, set()
    shapes = [random_shape(rng) for _ in range(3)]
    for turn in range(12):
        for name in some(rng, "abcd", 0.3 if turn else 0.9):
            change = rng.choice(["put", "use", "use", "condition", "remove"])
            if name not in hosts or change == "put":
                hosts[name] = random_host(rng, name)
                snapshot.put(hosts[name], use := random_use(rng, hosts[name]))
                used[name] = brute_force.flat(use)
            elif change == "use":
                snapshot.set_used(name, use := random_use(rng, hosts[name]))
                used[name] = brute_force.flat(use)
            elif change == "condition":
                status = rng.choice(["up", "up", "silent"])
                snapshot.set_condition(name, status, rng.random() < 0.5, rng.random())
                down = down - {name} if status == "up" else down | {name}
            else:
                snapshot.remove(name)
                del hosts[name]
                down.discard(name)

        query = random_query(rng, rng.choice(shapes))
        able = [h for h in hosts.values() if h.name not in down and may_choose(h, query)]
        most, before = brute_force.most_in_fleet(able, used, query), free(snapshot)
        whole = brute_force.most_in_fleet(able, used, query, span=False)
        answer = scheduler.place(query)
        outcomes[most >= query.least] += 1
        if most < query.least:
            assert isinstance(answer, Rejection), seed
            assert answer.cause == "no-capacity", seed
            assert free(snapshot) == before, seed
            continue
        assert not isinstance(answer, Rejection), seed
        assert len(answer) == most, seed
        spanning = [(brute_force.flat(each.allocations), each.mappings) for each in answer]
        spanned = any(brute_force.spans(query.request, *each) for each in spanning)
        assert spanned == (whole < most), seed
        outcomes["spanned"] += spanned
        for each in answer:
            chosen, taken = hosts[each.host], brute_force.flat(each.allocations)
            assert chosen in able, seed
            assert (taken, each.mappings) in brute_force.ways(chosen, query.request), seed
            used[each.host].update(taken)
            capacity = brute_force.flat(chosen.capacity())
            assert all(used[each.host][key] <= capacity[key] for key in taken), seed
        if query.request.group:
            check_group(query, [hosts[each.host] for each in answer])

        # Scores kept from earlier queries must choose as fresh ones do.
        for each in answer:
            snapshot.charge(each.host, each.allocations, -1)
        assert free(snapshot) == before, seed
        assert Scheduler(snapshot, strategy, (), weighers).place(query) == answer, seed
    return outcomes


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_as_many_are_placed_as_brute_force_can_and_each_is_valid(first):
    outcomes = sum(map(run, range(first, first + 100)), Counter())
    assert min(outcomes[True], outcomes[False]) > 200
    assert outcomes["spanned"] > 5

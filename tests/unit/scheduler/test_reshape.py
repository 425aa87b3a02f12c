"""Live claims follow a host into its new tree."""

import itertools
import random
from collections import Counter

from reserver.model.specs.request import parse_request
from reserver.scheduler import reshape
from reserver.scheduler.reshape import Misfit, refit
from reserver.scheduler.search.claim_pieces import LiveClaim
from tests.unit.scheduler import brute_force
from tests.unit.scheduler.fleets import gpus, host, node, part


def on_root(name, **resources):
    return LiveClaim(name, parse_request({"resources": resources}), {"h": resources}, {})


def in_part(name, **resources):
    request = parse_request({"parts": {"p": part(**resources)}})
    return LiveClaim(name, request, {"h": resources}, {"p": ("h",)})


def numa(*sizes):
    return host("h", *(node(f"n{i}", VCPU=n, MEMORY_MB=n) for i, n in enumerate(sizes)), DISK_GB=1)


def on_gpu(name, path):
    request = parse_request({"parts": {"gpu": part(VGPU=1)}})
    return LiveClaim(name, request, {path: {"VGPU": 1}}, {"gpu": (path,)})


def test_what_still_exists_stays_even_over_a_lowered_ceiling():
    claims = [on_root("a", DISK_GB=5), on_root("b", DISK_GB=5, VCPU=2)]
    assert refit(numa(4), claims) == {"b": ({"h": {"DISK_GB": 5}, "h/n0": {"VCPU": 2}}, {})}


def test_numa_nodes_fold_back_into_the_root():
    claim = on_root("a", VCPU=2)._replace(allocations={"h/n1": {"VCPU": 2}})
    assert refit(host("h", VCPU=2), [claim]) == {"a": ({"h": {"VCPU": 2}}, {})}


def test_a_wide_guest_spans_the_fewest_nodes_and_is_joined_again_where_it_can_be():
    claims = [on_root("wide", VCPU=8, MEMORY_MB=8), in_part("bound", VCPU=5)]
    moved = refit(numa(2, 5, 5, 5), claims)
    assert moved["bound"][0] == {"h/n1": {"VCPU": 5}}
    assert {p: each.get("VCPU") for p, each in moved["wide"][0].items()} == {"h/n2": 5, "h/n3": 3}
    spanned = claims[0]._replace(allocations=moved["wide"][0])
    other = host("h", node("a", VCPU=9, MEMORY_MB=9), node("b", VCPU=9, MEMORY_MB=9))
    assert refit(other, [spanned]) == {"wide": ({"h/a": {"VCPU": 8, "MEMORY_MB": 8}}, {})}


def test_a_packing_that_greed_misses_is_found():
    moved = refit(numa(6, 6), [on_root(str(i), VCPU=n) for i, n in enumerate([3, 3, 2, 2, 2])])
    assert moved["0"] == moved["1"] != moved["2"] == moved["3"] == moved["4"]


def test_cpus_and_memory_share_a_node_unless_they_cannot():
    sizes = [(3, 1), (3, 1), (1, 3), (1, 3)]
    claims = [on_root(str(i), VCPU=c, MEMORY_MB=m) for i, (c, m) in enumerate(sizes)]
    assert [len(each) for each, _ in refit(numa(4, 4), claims).values()] == [1] * 4
    lopsided = host("h", node("n0", VCPU=4, MEMORY_MB=1), node("n1", VCPU=1, MEMORY_MB=4))
    moved = refit(lopsided, [on_root("a", VCPU=4, MEMORY_MB=4)])
    assert moved == {"a": ({"h/n0": {"VCPU": 4}, "h/n1": {"MEMORY_MB": 4}}, {})}


def test_a_device_keeps_its_claim_when_another_needs_a_new_one():
    claims = [on_gpu("a", "h/gpu7"), on_gpu("b", "h/gpu1"), on_gpu("c", "h/gpu0")]
    moved = refit(host("h", node("n0", *gpus(1, 1, 1))), claims)
    paths = [moved[name][1]["gpu"] for name in "abc"]
    assert paths == [("h/n0/gpu2",), ("h/n0/gpu1",), ("h/n0/gpu0",)]


def test_cpus_follow_the_device_under_same_subtree():
    parts = {"cpu": part(VCPU=2), "gpu": part(VGPU=1)}
    request = parse_request({"parts": parts, "same_subtree": [["cpu", "gpu"]]})
    held = {"h": {"VCPU": 2}, "h/gpu1": {"VGPU": 1}}
    claim = LiveClaim("a", request, held, {"cpu": ("h",), "gpu": ("h/gpu1",)})
    first, second = gpus(1, 1)
    moved = refit(host("h", node("n0", first, VCPU=8), node("n1", second, VCPU=2)), [claim])
    assert moved["a"][1] == {"cpu": ("h/n1",), "gpu": ("h/n1/gpu1",)}
    assert "same_subtree" in refit(host("h", node("n0", VCPU=8), second), [claim]).reason


def test_a_misfit_names_the_claim_and_what_it_lacks():
    misfit = refit(numa(4, 4), [on_root("small", VCPU=1), in_part("wide", VCPU=6)])
    assert misfit == Misfit("wide", "no provider in the new tree has room for part 'p' (VCPU=6)")
    misfit = refit(numa(4, 4), [on_root("small", VCPU=1), on_root("wide", VCPU=9)])
    assert misfit == Misfit("wide", "the new tree has only 8 VCPU left for VCPU=9")
    assert "VGPU=1" in refit(numa(4), [on_gpu("a", "h/gpu0")]).reason


def test_equivalent_providers_are_not_permuted():
    misfit = refit(numa(*[3] * 16), [in_part(str(i), VCPU=2) for i in range(17)])
    assert "however the other instances are arranged" in misfit.reason


def test_a_search_that_reaches_its_work_limit_says_so(monkeypatch):
    monkeypatch.setattr(reshape, "WORK_LIMIT", 100)
    assert (
        "work limit" in refit(numa(*[3] * 16), [in_part(str(i), VCPU=2) for i in range(17)]).reason
    )


def test_a_full_host_of_small_instances_moves():
    claims = [on_root(str(i), VCPU=1, MEMORY_MB=1) for i in range(1000)]
    moved = refit(numa(500, 500), claims)
    assert Counter(path for each, _ in moved.values() for path in each) == {
        "h/n0": 500,
        "h/n1": 500,
    }


def random_tree(rng):
    def provider(*classes):
        units = rng.choice([{}] * 8 + [{"max_unit": 2}, {"step_size": 2}])
        inventory = {each: {"total": rng.choice([3, 4]), **units} for each in classes}
        return {"traits": ["CUSTOM_A"] * (rng.random() < 0.7), **inventory}

    like, nodes = provider("VGPU"), rng.choice([0, 2, 2, 3])
    below = [[] for _ in range(nodes + 1)]
    for number in rng.sample(range(4), rng.randint(2, 3)):
        rng.choice(below[1:] or below).append(node(f"g{number}", **like))
    prefix = rng.choice("nm")
    children = [node(f"{prefix}{i}", *below[i + 1], **provider("VCPU")) for i in range(nodes)]
    return host("h", *children, *below[0], **provider(*["VCPU"] * (not nodes)))


def random_claim(rng, name, old):
    def traits():
        return rng.choice([[]] * 6 + [["CUSTOM_A"], ["in:CUSTOM_A,CUSTOM_B"]])

    kinds = {
        "cpu": part(1, traits(), VCPU=rng.randint(1, 2)),
        "gpu": part(rng.randint(1, 2), traits(), VGPU=rng.randint(1, 3)),
        "tag": part(1, [rng.choice(["CUSTOM_A", "!CUSTOM_A"])]),
    }
    parts = {name: kinds[name] for name in rng.sample(list(kinds), rng.randint(0, 2))}
    top = set(parts) <= {"tag"} or rng.random() < 0.3
    request = parse_request(
        {
            "resources": {"VCPU": rng.randint(1, 3)} if top else {},
            "traits": traits() if top else [],
            "parts": parts,
            "same_subtree": [list(parts)] if parts and rng.random() < 0.4 else [],
            "isolate": rng.random() < 0.3,
        }
    )
    # Where a spanning claim keeps one share, its pieces cannot be told from its allocations.
    if not (ways := list(brute_force.ways(old, request, span=False))):
        return random_claim(rng, name, old)
    taken, mappings = rng.choice(ways)
    return LiveClaim(name, request, {p: {c: n} for (p, c), n in taken.items()}, mappings)


def pieces(request, taken, mappings):
    """Each (part, path, class, amount), where a provider has one class at most."""
    found, left = set(), Counter(taken)
    for name, paths in mappings.items():
        for path, (c, n) in itertools.product(
            paths, request.parts[name].resources.items() or [(None, 0)]
        ):
            found.add((name, path, c, n))
            left[path, c] -= n
    return found | {(None, path, c, n) for (path, c), n in (+left).items()}


def keeps_rules(new, request, kept, moved):
    """Only a rule that binds something moved is checked: the rest was settled before."""
    providers, whole, parts = dict(new.providers()), kept | moved, request.parts
    for name, path, c, n in moved:
        provider = providers[path]
        others = [e for e in whole - {(name, path, c, n)} if e[1] == path]
        if c and not (
            provider.inventory[c].allows(n)
            and n + sum(e[3] for e in others) <= provider.inventory[c].max_unit
        ):
            return False
        if name is None:
            serving = [new.tree, *(providers[e[1]] for e in whole if e[0] is None)]
            if not brute_force._matches(request.traits, [t for p in serving for t in p.traits]):
                return False
        elif (
            not brute_force._matches(parts[name].traits, provider.traits)
            or sum(e[0] == name for e in whole) < parts[name].count
            or (request.isolate and any(e[0] for e in others))
            or (request.same_subtree and not brute_force._rooted([e[1] for e in whole if e[0]]))
        ):
            return False
    return True


def choices(new, claim):
    """What the claim keeps, and every valid way to place the rest."""
    slots = {(p, c) for p, each in new.providers() for c in (None, *each.inventory)}
    old = pieces(claim.request, brute_force.flat(claim.allocations), claim.mappings)
    kept = {each for each in old if each[1:3] in slots}
    lost = [each for each in old - kept if each[0]]
    options = [[{(name, p, c, n)} for p, has in slots if has == c] for name, _, c, n in lost]
    if top := sum(n for name, _, _, n in old - kept if name is None):
        divisions = brute_force.divisions(top, [p for p, has in slots if has == "VCPU"])
        options.append([{(None, p, "VCPU", n) for p, n in each.items()} for each in divisions])
    ways = {frozenset().union(*each) for each in itertools.product(*options)}
    parts = sum(each[0] is not None for each in old)
    return kept, [
        way
        for way in ways
        if sum(each[0] is not None for each in way | kept) == parts
        and keeps_rules(new, claim.request, kept, way)
    ]


def is_whole(way):
    return sum(each[0] is None for each in way) <= 1


def within_capacity(new, kept, moved):
    room = brute_force.flat(new.capacity())
    for _, path, c, n in itertools.chain(*kept, *moved):
        room[path, c] -= n
    return all(room[path, c] >= 0 for _, path, c, _ in itertools.chain(*moved))


def test_it_rejects_only_when_brute_force_finds_nothing_and_each_answer_is_valid():
    outcomes = Counter()
    for seed in range(1000):
        rng = random.Random(seed)
        old, new = random_tree(rng), random_tree(rng)
        claims = [random_claim(rng, name, old) for name in "abcd"[: rng.randint(1, 4)]]
        kept, ways = zip(*(choices(new, each) for each in claims), strict=True)
        fits = any(within_capacity(new, kept, each) for each in itertools.product(*ways))
        answer = refit(new, claims)
        assert isinstance(answer, Misfit) != fits, seed
        outcomes[fits] += bool(answer)
        if not fits:
            assert "work limit" not in answer.reason, seed
            continue
        moved = []
        for claim, stays, valid in zip(claims, kept, ways, strict=True):
            assert (claim.id in answer) == (valid != [frozenset()]), seed
            allocations, mappings = answer.get(claim.id, claim[2:])
            now = pieces(claim.request, brute_force.flat(allocations), mappings)
            assert stays <= now, seed
            assert now - stays in valid, seed
            moved.append(now - stays)
        assert within_capacity(new, kept, moved), seed
        whole = itertools.product(*(filter(is_whole, each) for each in ways))
        assert all(map(is_whole, moved)) == any(within_capacity(new, kept, w) for w in whole), seed
        outcomes["spanned"] += not all(map(is_whole, moved))
    assert min(outcomes[True], outcomes[False]) > 200
    assert outcomes["spanned"] > 5

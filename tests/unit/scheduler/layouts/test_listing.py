import collections
import random

import numpy as np
import pytest
from msgspec.structs import replace

from reserver.model.specs.host import SHARES, Inventory, Provider
from reserver.scheduler.layouts import enumeration, listing
from reserver.scheduler.layouts.query import CandidateQuery, Condition, RequestGroup
from reserver.scheduler.layouts.trees import Trees
from reserver.scheduler.state.snapshot import Snapshot
from tests.unit.scheduler.layouts import oracle


def trees_of(fleet):
    trees = Trees(Snapshot())
    for host, used in fleet:
        trees.snapshot.put(host, used)
    trees.follow()
    return trees


def listed(trees, query, seed=0):
    return listing.list_candidates(trees, query, np.random.default_rng(seed))


def plain(found):
    """The candidates in the oracle's form."""

    def one(anchor, layout):
        def path(member):
            return (member.tree or anchor).uuids[member.provider]

        taken = layout.allocations().items()
        return (
            frozenset(((path(m), name), n) for m, each in taken for name, n in each.items()),
            frozenset((suffix, path(m)) for suffix, ms in layout.mappings().items() for m in ms),
        )

    return [one(*each) for each in found.candidates]


def by_host(found):
    return collections.Counter(tree.host.name for tree, _ in found.candidates)


def with_devices(name, totals, used=None):
    devices = (Provider(f"{name}-{n}", {"VGPU": Inventory(t)}) for n, t in enumerate(totals))
    return oracle.host(name, Provider("", {"VCPU": Inventory(8)}, (), tuple(devices))), used or {}


def for_devices(amounts, **options):
    groups = {f"_{at}": RequestGroup({"VGPU": amount}) for at, amount in enumerate(amounts)}
    return CandidateQuery(groups, **options)


@pytest.mark.parametrize("first", [0, 100])
def test_the_candidates_are_those_of_an_exhaustive_search_while_the_fleet_changes(first):
    answered = 0
    for seed in range(first, first + 100):
        rng, trees = random.Random(seed), Trees(Snapshot())
        for _ in range(2):
            fleet = oracle.random_fleet(rng)
            for name in trees.snapshot.rows.keys() - {host.name for host, _ in fleet}:
                trees.snapshot.remove(name)
            for host, used in fleet:
                trees.snapshot.put(host, used)
            trees.follow()
            for _ in range(3):
                query = oracle.random_query(rng, fleet)
                expected, found = oracle.candidates(fleet, query), listed(trees, query, seed)
                assert collections.Counter(plain(found)) == dict.fromkeys(expected, 1), seed
                assert not found.cut_short
                answered += bool(expected)
            group = oracle.random_group(rng, fleet, least=0)
            able = [node.path for node in oracle.nodes(fleet) if oracle.serves(node, group)]
            assert sorted(trees.providers_for(group)) == sorted(able), seed
    assert answered > 150


def test_tight_fits_on_nearly_alike_devices_are_those_of_an_exhaustive_search():
    """These meet many dead ends, which must rule out only what is like them."""
    for seed in range(150):
        rng = random.Random(seed)

        def device(name, children=(), rng=rng):
            inventory = {"VGPU": Inventory(rng.randint(2, 3))}
            return Provider(name, inventory, tuple(rng.choice(["A", "B", "AB", ""])), children)

        cards = (device(f"c{n}", (device("a"), device("b"))[: rng.randint(0, 2)]) for n in "12")
        fleet = [(oracle.host("h", Provider(children=tuple(cards))), {})]
        conditions = Condition(), Condition((frozenset("A"),)), Condition(forbidden=frozenset("A"))
        conditions += (Condition((frozenset("B"),)), Condition(), Condition())
        groups = {
            s: RequestGroup({"VGPU": rng.randint(1, 3)}, rng.choice(conditions)) for s in "1234"
        }
        subtrees = tuple(frozenset(rng.sample("1234", rng.randint(2, 3))) for _ in range(seed % 3))
        query = CandidateQuery(groups, seed % 2 == 0, subtrees)
        assert set(plain(listed(trees_of(fleet), query))) == oracle.candidates(fleet, query), seed


def test_a_limit_is_spread_evenly_over_the_hosts_however_many_layouts_one_has():
    fleet = [with_devices("wide", [6] * 30), *(with_devices(f"h{n}", [1] * 8) for n in range(9))]
    found = listed(trees_of(fleet), for_devices([1] * 6, limit=1000))
    assert set(by_host(found).values()) == {100}
    assert len(set(plain(found))) == 1000
    assert not found.cut_short


def test_a_limit_hides_no_host_and_no_layout_for_good():
    trees = trees_of([with_devices(f"h{n}", [1, 1]) for n in range(6)])
    answers = [listed(trees, for_devices([1], limit=2), seed) for seed in range(60)]
    assert all(len(by_host(each)) == 2 for each in answers)
    assert len({candidate for each in answers for candidate in plain(each)}) == 12


def test_without_a_limit_the_answer_is_bounded_but_has_every_host(monkeypatch):
    monkeypatch.setattr(listing, "MOST_CANDIDATES", 20)
    for hosts, each in (10, 2), (30, 1):
        trees = trees_of([with_devices(f"h{n}", [6] * 30) for n in range(hosts)])
        found = listed(trees, for_devices([1] * 6))
        assert list(by_host(found).values()) == [each] * hosts
        assert found.cut_short


def test_many_groups_make_the_bound_smaller(monkeypatch):
    monkeypatch.setattr(listing, "MOST_GROUPS_IN_ALL", 600)
    found = listed(trees_of([with_devices("h", [60] * 4)]), for_devices([1] * 60, limit=1000))
    assert (len(found.candidates), found.cut_short) == (10, True)


@pytest.mark.parametrize(
    ("totals", "amounts", "isolate"),
    [
        ([4] * 16, [1] * 17, True),
        ([5] * 12, [2] * 12 + [3] * 7 + [4] * 3, True),
        ([5] * 8, [3] * 9 + [1], False),
    ],
)
def test_a_near_miss_on_like_devices_is_ruled_out_within_the_budget(totals, amounts, isolate):
    found = listed(trees_of([with_devices("h", totals)]), for_devices(amounts, isolate=isolate))
    assert found == ([], False)


def test_a_host_that_is_too_hard_to_decide_leaves_the_others_their_candidates(monkeypatch):
    monkeypatch.setattr(listing, "Budget", lambda: enumeration.Budget(200))
    hard = with_devices("hard", range(101, 121))  # no device has room for two of the large ones
    trees = trees_of([hard, with_devices("easy", [2000])])
    for seed in range(4):
        found = listed(trees, for_devices([*range(61, 82), 1]), seed)
        assert (by_host(found), found.cut_short) == ({"easy": 1}, True)


def test_what_sharing_providers_serve_alone_is_listed_once_for_all_their_hosts():
    pool = Provider("", {"DISK_GB": Inventory(100)}, (SHARES,))
    hosts = [oracle.host(f"h{n}", Provider(), ["x"]) for n in range(50)]
    hosts += [oracle.host(f"pool{n}", pool, ["x"]) for n in range(2)]
    query = CandidateQuery({"": RequestGroup({"DISK_GB": 1})})
    found = listed(trees_of([(each, {}) for each in hosts]), query)
    assert sorted(dict(mapped)[""] for _, mapped in plain(found)) == ["pool0", "pool1"]


def test_a_provider_that_moves_to_another_tree_is_found_there():
    for source, target in ("a", "b"), ("b", "a"):
        trees = trees_of([(oracle.host(name, Provider()), {}) for name in "ab"])
        for owner in source, target:
            for name in "ab":
                children = (Provider("card"),) * (name == owner)
                host = oracle.host(name, Provider(children=children))
                uuids = (("/card", "the card"),) * len(children)
                trees.snapshot.put(replace(host, child_uuids=uuids), {})
            trees.follow()
            assert trees.with_provider("the card").host.name == owner


def test_a_spent_budget_still_allows_each_host_a_few_dead_ends(monkeypatch):
    monkeypatch.setattr(listing, "Budget", lambda: enumeration.Budget(0))
    trees = trees_of([with_devices("h", [3, 4])])  # the largest must go on the smaller device
    for seed in range(4):
        assert len(listed(trees, for_devices([3, 2, 2]), seed).candidates) == 1

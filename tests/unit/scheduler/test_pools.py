"""The scheduler on hosts that share pools."""

import random
from collections import Counter

import pytest

from reserver.model.specs.host import SHARES
from reserver.scheduler.capacity import capacity
from reserver.scheduler.ranking.scores import Ranking
from tests.unit.scheduler.fleets import fleet, host, node, query_for


def pooled_fleet(sizes, hosts, **settings):
    snapshot, scheduler = fleet(**settings)
    for name, size in sizes.items():
        snapshot.pools.update(host(name, traits=[SHARES], aggregates=[name], **size), {}, False)
    for each in hosts:
        snapshot.put(each, {})
    return scheduler


def test_a_boot_scores_only_its_own_host_again_even_once_a_pool_is_full(monkeypatch):
    hosts = [host(f"h{n}", VCPU=8, aggregates=["pq"[n % 2]]) for n in range(1000)]
    scheduler = pooled_fleet({"p": {"DISK_GB": 5}, "q": {"DISK_GB": 100}}, hosts, strategy="pack")
    query, scored, score = query_for(resources={"VCPU": 1, "DISK_GB": 1}), [], Ranking._score
    scheduler.place(query)
    monkeypatch.setattr(Ranking, "_score", lambda s, h: scored.extend(h.rows) or score(s, h))
    pools = Counter(max(scheduler.place(query)[0].allocations) for _ in range(50))
    assert (pools, len(scored)) == ({"p": 4, "q": 46}, 50)


def random_fleet(chance):
    sizes = {name: {"DISK_GB": chance.randint(1, 20)} for name in "pq"}
    sizes["r"] = {"IPV4_ADDRESS": chance.randint(1, 6)}
    hosts = []
    for number in range(chance.randint(1, 6)):
        aggregates = chance.sample("pqr", chance.randint(0, 2))
        cpus = [node(f"n{n}", VCPU=chance.randint(1, 4)) for n in range(chance.randint(1, 2))]
        own = {"DISK_GB": chance.randint(1, 9)} if chance.random() < 0.6 else {}
        place = {"rack": chance.choice("xy"), "aggregates": aggregates}
        hosts.append(host(f"h{number}", *cpus, **own, **place))
    return sizes, hosts


@pytest.mark.parametrize("seed", range(4))
def test_boots_stay_within_the_pools_stop_only_when_nothing_fits_and_match_capacity(seed):
    chance, exact = random.Random(seed), 0
    for _ in range(40):
        sizes, hosts = random_fleet(chance)
        scheduler = pooled_fleet(sizes, hosts, strategy=chance.choice(["spread", "pack"]))
        resources = {"VCPU": 1, "DISK_GB": chance.randint(1, 4)}
        resources |= {"IPV4_ADDRESS": 1} if chance.random() < 0.3 else {}
        query = query_for(resources=resources)
        promised, by_rack = capacity(scheduler, query), capacity(scheduler, query, "rack").domains
        free = Counter({(p, c): n for p, size in sizes.items() for c, n in size.items()})
        for each in hosts:
            free.update({(p, c): n for p, r in each.capacity().items() for c, n in r.items()})

        def sources(each, resource, sizes=sizes):
            pools = [name for name in each.aggregates if resource in sizes[name]]
            return pools[:1] or [path for path, _ in each.providers()]

        count = 0
        while placed := scheduler.fit(query):
            count += 1
            for path, taken in placed[0].allocations.items():
                for resource, amount in taken.items():
                    assert path in sources(scheduler.snapshot.host(placed[0].host), resource)
                    free[path, resource] -= amount
        assert min(free.values()) >= 0
        for each in hosts:
            assert any(all(free[p, c] < n for p in sources(each, c)) for c, n in resources.items())
        if promised.exact:
            exact += 1
            assert max(by_rack.values()) <= promised.count == count <= sum(by_rack.values())
    assert exact > 30


def test_an_affinity_gang_goes_to_the_rack_whose_pool_holds_it():
    hosts = [host(f"h{n}", VCPU=9 - n, rack=p, aggregates=[p]) for n, p in enumerate("ppqq")]
    scheduler = pooled_fleet({"p": {"DISK_GB": 3}, "q": {"DISK_GB": 4}}, hosts)
    group = {"name": "g", "policy": "affinity", "domain": "rack"}
    placed = scheduler.place(query_for(4, resources={"VCPU": 1, "DISK_GB": 1}, group=group))
    assert {each.host for each in placed} == {"h2", "h3"}


def test_capacity_applies_a_group_s_limit_and_then_the_pool_s():
    hosts = [host(f"h{n}", VCPU=8, aggregates=[p]) for n, p in enumerate("pppqq")]
    scheduler = pooled_fleet({"p": {"DISK_GB": 2}, "q": {"DISK_GB": 50}}, hosts)
    group = {"name": "g", "policy": "anti-affinity"}
    room = capacity(scheduler, query_for(resources={"VCPU": 1, "DISK_GB": 1}, group=group))
    assert (room.count, room.exact) == (4, True)
    assert room.reason.endswith("to a host. The pool 'p' allows no more.")

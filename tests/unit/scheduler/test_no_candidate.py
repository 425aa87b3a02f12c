"""An empty answer is explained truly, whatever the query."""

import random
import re

from reserver.model.query import PlacementQuery
from reserver.scheduler.diagnosis.translation import Translation
from reserver.scheduler.no_candidate import explain_empty
from reserver.scheduler.scheduler import Scheduler
from tests.unit.scheduler.layouts import oracle
from tests.unit.scheduler.layouts.test_listing import listed, trees_of


def cases(count):
    for seed in range(count):
        rng = random.Random(seed)
        fleet = oracle.random_fleet(rng)
        trees, hosts = trees_of(fleet), {host.name for host, _ in fleet if not host.is_pool}
        for _ in range(4):
            yield seed, trees, hosts, oracle.random_query(rng, fleet)


def test_nothing_is_held_against_a_host_that_has_a_candidate():
    checked = 0
    for seed, trees, hosts, query in cases(600):
        translation = Translation(trees, query)
        request = translation.request()
        for tree in {tree for tree, _ in listed(trees, query).candidates}:
            if tree.host.name in hosts:
                constraints = translation.scope() + translation.pool_room()
                assert [c.reason for c in constraints if not c.passes[tree.row]] == [], seed
                if request.size():
                    attempt = Scheduler(trees.snapshot, spans=False).begin(PlacementQuery(request))
                    assert attempt.solve(tree.row, 1), seed
                    checked += 1
    assert checked > 400


def test_every_host_is_counted_once_and_the_snapshot_stays_as_it_was():
    explained = 0
    for seed, trees, hosts, query in cases(200):
        if hosts and not listed(trees, query).candidates:
            used = trees.snapshot.used.tolist()
            reason = explain_empty(trees, query).reason
            assert reason.startswith("No host fits: "), (seed, reason)
            counts = re.findall(r"[:,] (\d+) hosts? ", reason)
            assert sum(map(int, counts)) == len(hosts), (seed, reason)
            assert trees.snapshot.used.tolist() == used
            explained += 1
    assert explained > 300

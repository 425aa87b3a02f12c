"""Claims that race on real databases, from several connections."""

import collections
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from tests.placement.inprocess import Cloud, stamp

HOSTS = [f"host{n}" for n in range(6)]


@pytest.fixture
def cloud(ledger_url):
    with contextlib.closing(Ledger(Database(ledger_url))) as ledger:
        cloud = Cloud(ledger)
        for host in HOSTS:
            cloud.provider(host, VCPU=20)
        yield cloud
        assert cloud.findings() == []


def together(work, count):
    start = threading.Barrier(count)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def first_that_takes(cloud, name, hosts, mark):
    return next((each for each in hosts if cloud.claim(name, each, mark).status == 204), None)


def test_claims_and_groups_hold_under_races(cloud):
    statuses = together(lambda n: cloud.claim(f"plain{n}", HOSTS[5]).status, 24)
    assert collections.Counter(statuses) == {204: 20, 409: 4}

    apart = together(lambda n: first_that_takes(cloud, f"apart{n}", HOSTS, stamp("apart")), 6)
    assert collections.Counter(apart) == dict.fromkeys([*HOSTS[:5], None], 1)

    near = stamp("near", "affinity")
    hosts = together(lambda n: first_that_takes(cloud, f"near{n}", HOSTS[n:] + HOSTS, near), 6)
    assert hosts[0] is not None
    assert set(hosts) == {hosts[0]}

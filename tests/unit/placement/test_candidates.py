"""Placement's own cases cover the forms of the answers and the errors. These cover the rest."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.model.specs.host import SHARES
from reserver.placement import candidate_writer, fleet_cache
from reserver.placement.fleet_cache import FleetCache
from reserver.scheduler.layouts import listing
from tests.integration.cloud import until
from tests.placement.inprocess import Cloud, uuid_of

NAMES = {uuid_of(each): each for each in (*"abcd", "gpu0", "gpu1", "pool")}
AVX, AGGREGATE = "HW_CPU_X86_AVX", uuid_of("aggregate")


def answer(cloud, query, version=39):
    return cloud.must("GET", f"/allocation_candidates?{query}", version=version)


def offered(cloud, query):
    """Each candidate as the names of the providers that give resources."""
    requests = answer(cloud, query)["allocation_requests"]
    return sorted("+".join(sorted(NAMES[id] for id in each["allocations"])) for each in requests)


def listed(cloud, query):
    found = cloud.must("GET", f"/resource_providers?{query}")["resource_providers"]
    return sorted(NAMES[each["uuid"]] for each in found)


def test_every_write_of_one_process_shows_in_the_next_answer_of_another(ledger_url):
    with (
        contextlib.closing(Ledger(Database(ledger_url))) as one,
        contextlib.closing(Ledger(Database(ledger_url))) as two,
    ):
        writer, reader = Cloud(one), Cloud(two)
        assert offered(reader, "resources=VCPU:2") == []
        for host in "ab":
            writer.provider(host, VCPU=2)
        assert offered(reader, "resources=VCPU:2") == ["a", "b"]
        writer.claim("one", "a")
        assert offered(reader, "resources=VCPU:2") == listed(reader, "resources=VCPU:2") == ["b"]
        summary = answer(reader, "resources=VCPU:1")["provider_summaries"][uuid_of("a")]
        assert summary["resources"] == {"VCPU": {"capacity": 2, "used": 1}}
        writer.put("a", "traits", [AVX])
        assert offered(reader, f"resources=VCPU:1&required={AVX}") == ["a"]
        writer.provider("gpu0", "a", VGPU=1)
        writer.put("gpu0", "aggregates", [AGGREGATE])
        assert listed(reader, f"member_of={AGGREGATE}") == ["gpu0"]
        writer.place("gpu0", parent="b")
        assert offered(reader, "resources=VCPU:1,VGPU:1") == ["b+gpu0"]
        writer.place("a", name="renamed")
        assert offered(reader, "resources=VCPU:1") == ["a", "b"]
        assert offered(reader, "resources=VCPU:2") == ["b"]
        writer.delete("one")
        writer.must("DELETE", f"/resource_providers/{uuid_of('a')}")
        assert offered(reader, "resources=VCPU:1") == ["b"]


def test_a_write_that_commits_long_after_its_time_stamp_is_seen(ledger_url):
    with contextlib.closing(Ledger(Database(ledger_url))) as ledger:
        cloud, late = Cloud(ledger), "UPDATE hosts SET touched_at = 0"
        for host in "abc":
            cloud.provider(host, VCPU=1)
        assert offered(cloud, "resources=VCPU:1") == ["a", "b", "c"]
        cloud.claim("one", "b")
        ledger.database.write(lambda connection: connection.exec_driver_sql(late))
        cloud.claim("two", "c")
        assert offered(cloud, "resources=VCPU:1") == ["a"]


def test_threads_share_a_refresh_only_if_it_began_after_they_arrived(world, cloud, monkeypatch):
    ledger, has_read, may_finish, arrived = Ledger(world.ledger.database), [], threading.Event(), []
    cache, read, lock = FleetCache(ledger), ledger.read, threading.Lock()

    def slow_read(*args, **kwargs):
        has_read.append(read(*args, **kwargs))
        may_finish.wait()

    class WatchedLock:
        release = lock.release

        def acquire(self, timeout):
            arrived.append(True)
            return lock.acquire(timeout=timeout)

    def free():
        with cache.current() as trees:
            return trees.with_provider(uuid_of("a")).free

    monkeypatch.setattr(ledger, "read", slow_read)
    monkeypatch.setattr(cache, "_lock", WatchedLock())
    with ThreadPoolExecutor(5) as pool:
        try:
            early = pool.submit(free)
            until(lambda: has_read)
            cloud.claim("one", "a")
            later = [pool.submit(free) for _ in range(4)]
            until(lambda: len(arrived) == 5)
        finally:
            may_finish.set()
    assert (early.result(), [each.result() for each in later]) == ([4], [[3]] * 4)
    assert len(has_read) == 2


def test_the_snapshot_is_read_afresh_once_most_of_its_topologies_are_unused(cloud, monkeypatch):
    monkeypatch.setattr(fleet_cache, "_SPARE_TOPOLOGIES", 0)
    cache = FleetCache(cloud.ledger)
    for step in range(2, 20):
        cloud.put("a", "inventories", {"VCPU": {"total": 40, "step_size": step}})
        with cache.current() as trees:
            assert trees.with_provider(uuid_of("a")).form.structure.units[0].step_size == step
            assert len(trees.snapshot.topologies) <= 7


def test_the_hosts_of_our_own_agents_are_never_offered(make_world):
    world = make_world([{"name": "own", "inventory": {"VCPU": 4}}])
    cloud = Cloud(world.ledger)
    cloud.provider("a", VCPU=4)
    assert offered(cloud, "resources=VCPU:1") == listed(cloud, "resources=VCPU:1") == ["a"]


@pytest.mark.parametrize("version", [10, 28, 39])
def test_an_answer_of_many_chunks_is_whole(cloud, monkeypatch, version):
    monkeypatch.setattr(candidate_writer, "_CHUNK", 2)
    found = answer(cloud, "resources=VCPU:1", version)
    assert (len(found["allocation_requests"]), len(found["provider_summaries"])) == (3, 3)


def test_an_answer_that_our_bound_has_cut_short_is_logged(cloud, monkeypatch, caplog):
    for name in "gpu0", "gpu1":
        cloud.provider(name, "a", VCPU=4)
    assert len(offered(cloud, "resources=VCPU:1&limit=4")) == 4
    assert not caplog.records
    monkeypatch.setattr(listing, "MOST_CANDIDATES", 4)
    assert len(offered(cloud, "resources=VCPU:1")) == 4
    assert "reached its bound" in caplog.text


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("resources=VCPU:1&limit=x&limit=1", 400),
        ("resources=VCPU:1&limit=" + "9" * 5000, 200),
        ("resources=VCPU:" + "9" * 30, 200),
        ("resources=VCPU:" + "9" * 5000, 400),
        ("resources=%25s:1", 400),
        ("resources%25s=VCPU:1", 400),
        ("resources=VCPU:1&resources1%0A=VCPU:1", 400),
        ("&".join(f"resources{n}=VCPU:1" for n in range(1, 1200)) + "&group_policy=none", 200),
    ],
    ids=range(8),
)
def test_an_odd_query_is_no_server_error(cloud, query, status):
    assert cloud.call("GET", f"/allocation_candidates?{query}").status == status


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (f"resources=VGPU:1&required=!{AVX}", ["gpu1"]),
        (f"resources1=VGPU:1&required2=!{AVX}&same_subtree=1,2", ["gpu0", "gpu1", "gpu1"]),
        ("resources=VGPU:1&resources1=VGPU:1", ["gpu0", "gpu0+gpu1", "gpu0+gpu1", "gpu1"]),
        ("resources=DISK_GB:1&resources1=VCPU:1", ["a+pool", "b+pool"]),
        (f"resources1=VCPU:1&in_tree2={uuid_of('b')}&same_subtree=1,2", ["b"]),
    ],
)
def test_the_queries_that_placement_gets_wrong(cloud, query, expected):
    cloud.provider("gpu0", "a", [AVX], VGPU=2)
    cloud.provider("gpu1", "a", VGPU=2)
    cloud.provider("d")
    cloud.provider("pool", "d", [SHARES], DISK_GB=10)
    for name in "a", "b", "pool":
        cloud.put(name, "aggregates", [AGGREGATE])
    assert offered(cloud, f"{query}&group_policy=none") == expected

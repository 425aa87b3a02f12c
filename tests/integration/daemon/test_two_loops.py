"""A single boot goes on while its worker has large work, or waits for a lock."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reserver import conf
from reserver.daemon import heartbeat
from reserver.rpc.embedded import Embedded
from reserver.worker.scheduling.selection_batch import SelectionBatch
from tests import services
from tests.integration.cloud import hosts, running, until
from tests.world import vcpu


@contextlib.contextmanager
def embedded(folder, database="postgresql"):
    with running(folder, {}, database=database, bus=False) as cloud:
        client = cloud.client()
        client.fleet_import({"hosts": hosts("a", "b", "c")})
        yield cloud, client


LARGE = {
    "plan": lambda client: client.evacuate("a", plan=True).moved,
    "gang": lambda client: client.boot(vcpu(2, count=30)).instances,
    "batch": lambda client: client.boot_many([vcpu(2)]),
    "queue": lambda client: client.boot(vcpu(2, queue_for=60)).instances,
    "capacity": lambda client: client.capacity(vcpu(2)).count,
}


@pytest.mark.parametrize("call", LARGE)
def test_a_boot_does_not_wait_for_a_large_call(tmp_path, monkeypatch, call):
    began, may_end, real = threading.Event(), threading.Event(), SelectionBatch.around_maintenance

    def slow(batch, query):
        if query.request.resources == {"VCPU": 2}:
            began.set()
            assert may_end.wait(60)
        return real(batch, query)

    with embedded(tmp_path) as (_, client), ThreadPoolExecutor(2) as pool:
        client.boot(vcpu(2, host="a"))
        monkeypatch.setattr(SelectionBatch, "around_maintenance", slow)
        large = pool.submit(LARGE[call], client)
        try:
            assert began.wait(60)
            assert pool.submit(client.boot, vcpu()).result(30).state == "committed"
            assert not large.done()
        finally:
            may_end.set()
        assert large.result()
        assert client.audit().findings == ()


@pytest.mark.parametrize("database", services.SERVERS)
@pytest.mark.parametrize("rows", ["counters WHERE scope = 'project:p'", "hosts WHERE id = 'a'"])
def test_a_lock_delays_only_the_calls_that_need_its_rows(tmp_path, database, rows):
    needing = vcpu(project="p", host="a")
    with embedded(tmp_path, database) as (cloud, client), ThreadPoolExecutor(2) as pool:
        old = client.boot(needing).instances[0]
        client.boot(vcpu(project="z", host="c"))  # MariaDB also locks the gap for new counters
        with services.engine(cloud.ledger_url).connect() as db:
            db.exec_driver_sql("BEGIN")
            db.exec_driver_sql(f"SELECT * FROM {rows} FOR UPDATE").all()
            release = pool.submit(client.instance_release, old.id)
            waiting = client.boot(needing, wait=False)
            for _ in range(3):
                other = pool.submit(client.boot, vcpu(project="z", host="c"))
                assert other.result(30).state == "committed"
            assert client.show(waiting.id).state == "pending"
            db.exec_driver_sql("COMMIT")
        assert release.result().state == "released"
        until(lambda: client.show(waiting.id).state == "committed")
        until(lambda: client.host_show("a").used == {"VCPU": 1})
        assert client.audit().findings == ()


@pytest.mark.parametrize(("role", "beats"), [("worker", 1), ("cleanup", 0)])
def test_a_bulk_loop_that_hangs_ends_the_heartbeat(tmp_path, monkeypatch, role, beats):
    monkeypatch.setattr(heartbeat, "OVERDUE_SECONDS", 0.2)
    with contextlib.closing(Embedded(conf.defaults(state_path=tmp_path))) as own:
        pulse, may_end = heartbeat.Heartbeat(own._service, role), threading.Event()
        pulse.beat()
        pulse._bulk_ping.result(60)
        own._service.start().bulk.waiter.loop.post(may_end.wait)
        with ThreadPoolExecutor(1) as pool:
            try:
                for _ in range(beats):  # a worker first allows for a long plan
                    pool.submit(pulse.beat).result(30)
                    monkeypatch.setattr(heartbeat, "BULK_SECONDS", 0)
                hanging = pool.submit(pulse.beat)
                until(lambda: pulse.overdue, 30)
                assert not hanging.done()
            finally:
                may_end.set()
        assert not pulse.overdue

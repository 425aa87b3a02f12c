"""The last room of a pool, raced through real workers on the database servers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import services
from tests.integration.cloud import hosts, running
from tests.world import pool, vm

HOSTS = [f"host-{n:02}" for n in range(24)]


@pytest.mark.parametrize("database", services.SERVERS)
def test_boots_on_24_hosts_at_once_take_exactly_what_their_pool_has(tmp_path, database):
    fleet = hosts(*HOSTS, aggregates=["shared"])
    with running(tmp_path, {}, database=database) as cloud:
        cloud.ready(cloud.worker("a"), cloud.worker("b"), cloud.compute("rack", fleet))
        client, together = cloud.client(), threading.Barrier(len(HOSTS))
        client.fleet_import({"pools": [pool(100)]})

        def boot(host):
            together.wait()
            return client.boot(vm(10, host=host))

        with ThreadPoolExecutor(len(HOSTS)) as threads:
            boots = list(threads.map(boot, HOSTS))
        lost = [each for each in boots if each.state != "committed"]
        assert [each.cause for each in lost] == ["no-capacity"] * 14
        assert all("in the pool 'nfs'" in each.reason for each in lost)
        assert len({each.history[0].by for each in boots}) == 2
        shown = client.host_show("nfs")
        assert (shown.used, len(shown.instances), len(cloud.guests())) == ({"DISK_GB": 100}, 10, 10)
        (cell,) = client.overview().cells
        assert (cell.hosts, cell.capacity["DISK_GB"]) == ({"up": 24}, 100)
        assert client.audit().findings == ()

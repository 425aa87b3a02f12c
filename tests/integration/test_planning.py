"""A shuffle and a rebalance through real daemons, where the worker that planned them dies."""

import signal

import pytest

from tests.integration import cloud as clouds
from tests.world import vcpu


@pytest.mark.parametrize("database", ["postgresql", "mariadb"])
def test_another_worker_carries_out_a_held_shuffle_in_its_order(tmp_path, database):
    with clouds.running(tmp_path, {}, database=database) as cloud:
        agent, worker = cloud.compute("sim", clouds.hosts(*"abcd", vcpus=8)), cloud.worker("one")
        cloud.ready(agent, worker)
        client = cloud.client()
        client.boot_many([vcpu(6, host="a"), *(vcpu(2, host=host, count=3) for host in "bcd")])
        assert [each.survivable for each in client.resilience()] == [False, True, True, True]
        held = client.evacuate("a", shuffle=True, hold=True)
        worker.stop(signal.SIGKILL)
        cloud.ready(cloud.worker("two"))
        assert client.commit(held.reservations[-1]).state == "committed"
        client.host_enable("a")
        clouds.until(lambda: not client.list(unsettled=True))
        assert [each.used.get("VCPU", 0) for each in client.host_list()] == [0, 8, 8, 8]
        client.rebalance(spread=True)
        clouds.until(lambda: not client.list(unsettled=True))
        assert [each.used["VCPU"] for each in client.host_list()] == [6, 6, 6, 6]
        assert not client.audit().findings

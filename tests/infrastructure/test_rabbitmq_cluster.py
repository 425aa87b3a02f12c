"""A cluster of three RabbitMQ 4 nodes, with the settings that the manual gives for one."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from reserver.ledger import migrate
from tests import servers, services
from tests.integration.cloud import QUICK, Cloud, hosts

ONE = {"resources": {"VCPU": 1}}


@pytest.fixture
def cluster():
    home = servers.installed("rabbitmq4")
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o711)  # the nodes have an account of their own
        with contextlib.closing(servers.RabbitMQCluster(folder / "cluster", home=home)) as cluster:
            cluster.start()
            yield cluster


@pytest.fixture
def cloud(cluster, tmp_path):
    with services.database("postgresql", tmp_path) as url:
        migrate.upgrade(url)
        with contextlib.closing(Cloud(tmp_path, url, cluster.url, QUICK, cluster.SETTINGS)) as each:
            each.ready(each.worker(), each.compute("agent", hosts("h")))
            yield each


def test_boots_go_on_when_the_cluster_loses_a_node(cluster, cloud):
    """It loses the node that leads the workers' queue."""
    old = cloud.client()
    boots = [old.boot(ONE)]
    leaders = dict(map(str.split, cluster.nodes[0].control("list_queues", "name", "pid")))
    (leader,) = [each for each in cluster.nodes if each.node in leaders["reserver"]]
    leader.stop(kill=True)
    boots += [client.boot(ONE) for _ in range(9) for client in (old, cloud.client())]
    leader.start()
    boots += [client.boot(ONE) for _ in range(3) for client in (old, cloud.client())]
    assert {each.instances[0].state for each in boots} == {"running"}
    assert sorted(each["instance"] for each in cloud.guests()) == sorted(
        each.instances[0].id for each in boots
    )

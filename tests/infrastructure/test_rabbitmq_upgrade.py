"""A broker that comes back refusing transient queues, as RabbitMQ does from version 4.3 on.

An earlier RabbitMQ 4 does the same if it is told not to permit that deprecated feature.
"""

import contextlib
import tempfile
from pathlib import Path

import oslo_messaging as messaging
import pytest
from oslo_config import cfg

from reserver.errors import Unavailable
from reserver.ledger import migrate
from reserver.rpc.rabbit.settings import with_metrics_options
from tests import servers
from tests.integration.cloud import QUICK, Cloud, hosts, until

ONE = {"resources": {"VCPU": 1}}
RABBIT = "oslo_messaging_rabbit"
PERMIT = "deprecated_features.permit.transient_nonexcl_queues = {}\n"
DELETE_QUEUES = "[rabbit_amqqueue:delete(Q, false, false, <<>>) || Q <- rabbit_amqqueue:list()]."


@pytest.fixture(scope="module")
def upgraded():
    """The broker, a cloud that ran before its upgrade, and a worker that wants classic queues."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o711)
        home = servers.installed("rabbitmq4")
        broker = servers.RabbitMQ(folder / "broker", PERMIT.format("true"), home)
        stack.callback(broker.close)
        broker.start()
        migrate.upgrade(ledger := f"sqlite:///{folder}/ledger.sqlite")
        cloud = Cloud(folder, ledger, broker.url, QUICK, {"notifications": {"enabled": True}})
        stack.callback(cloud.close)
        classic = cloud.worker("classic", {RABBIT: {"rabbit_quorum_queue": False}})
        cloud.ready(classic, cloud.worker(), cloud.compute("agent", hosts("h")))
        with cloud.client() as client:
            assert client.boot(ONE).state == "committed"
        until(lambda: "versioned_notifications.info" in queues(broker))
        with contextlib.ExitStack() as paused:
            # The broker will not start with that setting while it has any transient queue.
            for each in cloud.processes:
                paused.enter_context(each.frozen())
            broker.control("eval", DELETE_QUEUES)
            broker.stop()
            broker.configure(PERMIT.format("false"))
            broker.start()
        yield broker, cloud, classic


def queues(broker):
    rows = map(str.split, broker.control("list_queues", "name", "type", "messages"))
    return {name: (kind, int(messages)) for name, kind, messages in rows}


def boots(client):
    with contextlib.suppress(Unavailable):
        return client.boot(ONE, wait=10).state == "committed"


def test_running_daemons_change_to_quorum_queues(upgraded):
    broker, cloud, _ = upgraded
    until(lambda: boots(cloud.client()), 60)
    assert queues(broker)["reserver"][0] == "quorum"
    until(lambda: queues(broker).get("versioned_notifications.info", ("", 0))[1] > 0)


def test_a_worker_that_is_told_to_use_classic_queues_exits(upgraded):
    *_, classic = upgraded
    assert classic.wait(60) == 2
    assert f"[{RABBIT}] rabbit_quorum_queue: " in classic.log()


def test_the_queues_of_commands_soon_go(upgraded):
    broker, cloud, _ = upgraded
    until(lambda: boots(cloud.client()), 60)
    before = queues(broker).keys()
    for _ in range(30):
        with cloud.client({"database": {"connection": None}}) as client:
            assert [each.name for each in client.host_list()] == ["h"]
    assert len(queues(broker).keys() - before) > 2
    until(lambda: len(queues(broker).keys() - before) <= 2, 30)  # a daemon may yet make its own


def test_a_bare_client_boots_with_quorum_queues(upgraded):
    broker, cloud, _ = upgraded
    until(lambda: boots(cloud.client()), 60)
    url = f"{broker.url}?rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true"
    transport = messaging.get_rpc_transport(with_metrics_options(cfg.ConfigOpts()), url)
    try:
        rpc = messaging.get_rpc_client(transport, messaging.Target(topic="reserver"), retry=1)
        assert rpc.call({}, "boot", request=ONE)["state"] == "committed"
    finally:
        transport.cleanup()

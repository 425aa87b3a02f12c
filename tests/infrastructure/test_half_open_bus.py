"""Daemons whose connections to the broker are left half open, as by a firewall that forgot them."""

import contextlib
import time

import amqp
import kombu

from reserver.rpc.callers import AGENTS
from tests.integration.cloud import QUICK, hosts, running, until
from tests.proxy import Proxy

ONE = {"resources": {"VCPU": 1}}
DOWN_TIME = 18
SETTINGS = QUICK | {"DEFAULT": {"report_interval": 1, "service_down_time": DOWN_TIME}}


def test_boots_go_through_again_within_the_service_down_time(tmp_path):
    with (
        running(tmp_path, SETTINGS) as cloud,
        contextlib.closing(Proxy(cloud.transport_url)) as proxy,
    ):
        behind = {"DEFAULT": {"transport_url": proxy.url}}
        cloud.ready(cloud.worker(settings=behind), cloud.compute("agent", hosts("h"), behind))
        client = cloud.client()
        assert client.boot(ONE).state == "committed"
        assert proxy.silence()
        time.sleep(DOWN_TIME)  # the promise is about what holds after this time
        # Had the broker kept the old consumer, it would give that one every other message.
        assert [client.boot(ONE, wait=5).state for _ in range(4)] == ["committed"] * 4


def test_an_agent_that_cannot_listen_for_orders_looks_silent(tmp_path):
    """Another connection takes the agent's queue for itself, and later lets it go."""
    settings = QUICK | {"DEFAULT": {"report_interval": 0.5, "service_down_time": 3}}
    with running(tmp_path, settings) as cloud:
        cloud.ready(cloud.worker(), cloud.compute("agent", hosts("h")))
        client = cloud.client()

        def take_its_queue():
            with contextlib.suppress(amqp.ResourceLocked, amqp.PreconditionFailed):
                channel.queue_delete(f"{AGENTS}.simulated-h")
                return channel.queue_declare(f"{AGENTS}.simulated-h", exclusive=True)

        with kombu.Connection(cloud.transport_url.replace("rabbit://", "amqp://")) as connection:
            channel = connection.channel()
            until(take_its_queue)
            until(lambda: client.host_list()[0].status == "silent", 20)
        until(lambda: client.host_list()[0].status != "silent", 20)
        assert client.boot(ONE).state == "committed"

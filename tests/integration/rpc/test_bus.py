"""One bus on a real broker: what its servers take in, and what its callers leave behind."""

import contextlib
import json
import socket
import subprocess
import threading
import time
import types
import urllib.parse
import uuid
from concurrent.futures import ThreadPoolExecutor

import amqp
import oslo_messaging as messaging
import pytest
from oslo_config import cfg

from reserver.errors import NotFound, Unavailable
from reserver.rpc.bus import EXCHANGE, Bus, Unanswered
from reserver.rpc.callers import WORKERS, BusChannel
from tests import services
from tests.integration.cloud import until
from tests.proxy import Proxy


@pytest.fixture(scope="module")
def url():
    with services.virtual_hosts() as (url,):
        yield url


@pytest.fixture
def topic():
    return f"topic-{uuid.uuid4().hex}"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(url, stack):
    return lambda to=url: stack.enter_context(contextlib.closing(Bus(to)))


@pytest.fixture
def serve(connect, topic, stack):
    def serve(threads=4, on=topic, **methods):
        endpoint = types.SimpleNamespace(echo=lambda context, text: text, **methods)
        server = connect().serve(on, "one", endpoint, threads)
        stack.callback(server.wait)
        stack.callback(server.stop)

    return serve


@pytest.fixture
def channel(url):
    parts = urllib.parse.urlsplit(url)
    place, log_in = parts.netloc.rpartition("@")[2], (parts.username, parts.password)
    with amqp.Connection(place, *log_in, virtual_host=parts.path[1:]) as connection:
        yield connection.channel()


def echo(bus, topic, text="hello", seconds=30):
    return bus.call(topic, None, {}, "echo", {"text": text}, seconds)


def send(channel, topic, method, arguments, **fields):
    inner = json.dumps({"method": method, "args": arguments, **fields})
    body = json.dumps({"oslo.version": "2.0", "oslo.message": inner})
    message = amqp.Message(body, content_type="application/json")
    channel.basic_publish(message, EXCHANGE, topic)


def ready(channel, queue):
    return channel.queue_declare(queue, passive=True).message_count


def test_calls_wait_at_the_broker_while_every_thread_is_busy(serve, channel, topic):
    started, release = [], threading.Event()
    serve(2, hold=lambda context: (started.append(1), release.wait(60)))
    try:
        for _ in range(50):
            send(channel, topic, "hold", {})
        until(lambda: len(started) == 2 and ready(channel, topic) == 46, 20)
    finally:
        release.set()
    until(lambda: len(started) == 50)


def test_a_call_whose_caller_gave_up_is_not_served(serve, connect, topic):
    served, release, bus = [], threading.Event(), connect()
    serve(1, hold=lambda context, name: (served.append(name), release.wait(60)))
    with ThreadPoolExecutor() as pool:
        pool.submit(bus.call, topic, None, {}, "hold", {"name": "first"}, 60)
        until(lambda: served)
        for name in ("sent ahead to the server", "left at the broker"):
            with pytest.raises(Unanswered):
                bus.call(topic, None, {}, "hold", {"name": name}, 0.4)
        time.sleep(1)  # their time runs from their arrival, which is later than their sending
        release.set()
    assert echo(bus, topic) == "hello"
    assert served == ["first"]


def test_a_reply_waits_for_its_queue_and_keeps_no_thread(serve, connect, channel, topic):
    """As when a server is back at a restarted broker before its caller is."""
    serve(1)
    send(channel, topic, "echo", {"text": "late"}, _msg_id="1", _reply_q=f"reply-{topic}")
    until(lambda: ready(channel, topic) == 0)
    assert echo(connect(), topic) == "hello"
    channel.queue_declare(f"reply-{topic}", exclusive=True)
    reply = until(lambda: channel.basic_get(f"reply-{topic}"), 20)
    assert json.loads(json.loads(reply.body)["oslo.message"])["result"] == "late"


def test_a_message_that_is_no_call_or_comes_twice_is_dropped(serve, connect, channel, topic):
    served = []
    serve(1, note=lambda context, name: served.append(name))
    channel.basic_publish(amqp.Message(b"\xff not JSON"), EXCHANGE, topic)
    for name in ("twice", "twice", "last"):
        send(channel, topic, "note", {"name": name}, _unique_id=name)
    until(lambda: "last" in served)
    assert served == ["twice", "last"]


def test_a_server_declares_its_queue_again_if_it_is_deleted(serve, connect, channel, topic):
    serve()
    channel.queue_delete(topic)
    bus = connect()

    def answered():
        with contextlib.suppress(Unavailable):
            return echo(bus, topic)

    assert until(answered) == "hello"


def test_a_lost_notification_raises_and_the_next_one_keeps_its_id(connect, channel, topic):
    bus = connect()
    bus.notify(topic, {"message_id": "first"})
    channel.queue_delete(f"{topic}.info")
    with pytest.raises(Unavailable, match="cannot notify"):
        bus.notify(topic, {"message_id": "second"})
    bus.notify(topic, {"message_id": "second"})
    body = channel.basic_get(f"{topic}.info").body
    assert json.loads(json.loads(body)["oslo.message"])["message_id"] == "second"


def test_callers_leave_no_queue_behind(url, serve, topic):
    def reply_queues():
        command = ["rabbitmqctl", "list_queues", "-p", url.rpartition("/")[2], "name"]
        return {w for w in subprocess.check_output(command, text=True).split() if "reply_" in w}

    serve()
    before = reply_queues()
    for _ in range(5):
        with contextlib.closing(Bus(f"{url}?rabbit_transient_quorum_queue=true")) as bus:
            assert echo(bus, topic) == "hello"
    until(lambda: reply_queues() <= before, 15)


@pytest.mark.parametrize("hangs", [False, True], ids=["refuses", "hangs"])
def test_no_fresh_caller_fails_with_one_of_three_brokers_down(url, serve, connect, topic, hangs):
    serve()
    parts = urllib.parse.urlsplit(url)
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        if hangs:
            down.listen(64)
        place = f"{parts.username}:{parts.password}@127.0.0.1:{down.getsockname()[1]}"
        three = parts._replace(netloc=f"{place},{parts.netloc},{parts.netloc}").geturl()
        with ThreadPoolExecutor(6) as pool:
            answers = pool.map(lambda bus: echo(bus, topic), [connect(three) for _ in range(18)])
            assert list(answers) == ["hello"] * 18


def test_a_client_with_a_half_open_connection_is_answered(url, serve, connect, stack):
    serve(on=WORKERS)
    proxy = stack.enter_context(contextlib.closing(Proxy(url)))
    client = BusChannel(connect(proxy.url))
    assert client.call({}, "echo", {"text": "before"}) == "before"
    assert proxy.silence()
    assert client.call({}, "echo", {"text": "after"}) == "after"


def test_a_server_of_oslo_messagings_own_is_understood(url, connect, topic, stack):
    """As an agent or a worker of an earlier release is."""

    @messaging.expected_exceptions(NotFound)
    def show(context):
        raise NotFound(f"nothing for {context['user']}")

    endpoint = types.SimpleNamespace(show=show, echo=lambda context, text: text)
    transport = messaging.get_rpc_transport(cfg.ConfigOpts(), f"{url}?kombu_compression=gzip")
    target = messaging.Target(EXCHANGE, topic, server="old")
    server = messaging.get_rpc_server(transport, target, [endpoint])
    server.start()
    for step in (transport.cleanup, server.wait, server.stop):
        stack.callback(step)
    assert echo(connect(), topic, "héllo") == "héllo"
    with pytest.raises(NotFound, match=r"^nothing for ann$"):
        connect().call(topic, "old", {"user": "ann"}, "show", {}, 30)

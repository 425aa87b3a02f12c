"""One bus on a real broker: what its servers take in, and what its callers leave behind."""

import contextlib
import json
import socket
import subprocess
import threading
import types
import urllib.parse
import uuid
from concurrent.futures import ThreadPoolExecutor

import amqp
import oslo_messaging as messaging
import pytest
from oslo_config import cfg

from reserver.errors import Unavailable
from reserver.rpc.bus import EXCHANGE, Bus, Unanswered
from reserver.rpc.callers import WORKERS, BusChannel
from reserver.rpc.rabbit.server import BUSY
from reserver.rpc.rabbit.settings import with_metrics_options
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


def reply_queues(url):
    command = ["rabbitmqctl", "list_queues", "-p", url.rpartition("/")[2], "name"]
    return {w for w in subprocess.check_output(command, text=True).split() if "reply_" in w}


def test_a_busy_server_turns_calls_away_and_never_runs_them(url, serve, topic, stack):
    started, release = [], threading.Event()
    serve(2, hold=lambda context: (started.append(1), release.wait(60))[1])
    transport = messaging.get_rpc_transport(with_metrics_options(cfg.ConfigOpts()), url)
    stack.callback(transport.cleanup)
    bare = messaging.get_rpc_client(transport, messaging.Target(EXCHANGE, topic))
    with ThreadPoolExecutor(80) as pool:
        calls = [pool.submit(bare.call, {}, "hold") for _ in range(80)]
        try:
            until(lambda: sum(each.done() for each in calls) == 78, 30)
        finally:
            release.set()
    refusals = [error.value for each in calls if (error := each.exception())]
    assert (refusals, len(started)) == ([BUSY] * 78, 2)


def test_a_call_that_was_turned_away_is_repeated_until_its_time_is_up(
    serve, connect, topic, monkeypatch
):
    monkeypatch.setattr("reserver.rpc.rabbit.server._WAIT_SECONDS", 0)
    served, release, bus = [], threading.Event(), connect()
    serve(1, hold=lambda context, name: (served.append(name), release.wait(60)))
    with ThreadPoolExecutor() as pool:
        pool.submit(bus.call, topic, None, {}, "hold", {"name": "first"}, 60)
        until(lambda: served)
        patient = pool.submit(echo, bus, topic)
        with pytest.raises(Unanswered, match="had time for the call within 2 s"):
            bus.call(topic, None, {}, "hold", {"name": "impatient"}, 2)
        release.set()
    assert (patient.result(), served) == ("hello", ["first"])


def test_a_caller_takes_a_new_reply_queue_after_an_unanswered_call(url, serve, connect, topic):
    """After a restart of the broker, a server may be dropping all replies to the old one."""
    release, bus = threading.Event(), connect()
    serve(hold=lambda context: release.wait(60))
    before = reply_queues(url)
    with pytest.raises(Unanswered):
        bus.call(topic, None, {}, "hold", {}, 1)
    release.set()
    assert echo(bus, topic) == "hello"
    assert len(reply_queues(url) - before) == 2


def test_a_servers_unexpected_error_is_not_taken_for_a_lost_call(serve, connect, topic):
    serve(fail=lambda context: {}["absent"])
    with pytest.raises(Unavailable, match=r"^the remote call failed: KeyError: .*absent") as raised:
        connect().call(topic, None, {}, "fail", {}, 30)
    assert type(raised.value) is Unavailable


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

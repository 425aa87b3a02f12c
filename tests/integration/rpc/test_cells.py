"""Cells with buses of their own, on real daemons."""

import contextlib
import datetime
import socket
import threading
import urllib.parse

import kombu
import pytest

from reserver.rpc.bus import EXCHANGE
from reserver.rpc.callers import AGENTS
from tests import services
from tests.integration.cloud import hosts, running, until

ONE = {"resources": {"VCPU": 1}}
SICK = [f"sick-{n}" for n in range(4)]


class Tap:
    """A copy of each message for an agent, made by the broker."""

    def __init__(self, url):
        self._connection = kombu.Connection(url.replace("rabbit://", "amqp://"))
        self._channel = self._connection.channel()
        self._queue = self._channel.queue_declare(exclusive=True).queue
        self._channel.queue_bind(self._queue, EXCHANGE, f"{AGENTS}.#")

    def take(self):
        """How many have come since the last time."""
        return self._channel.queue_purge(self._queue)

    def close(self):
        self._connection.release()


class Proxy:
    """Stands before the broker. Once `stalled` is set, it accepts and never answers."""

    def __init__(self, url):
        parts = urllib.parse.urlsplit(url)
        self.stalled = threading.Event()
        self._broker = (parts.hostname, parts.port or 5672)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        place = f"{parts.netloc.rpartition('@')[0]}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = parts._replace(netloc=place).geturl()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                if not self.stalled.is_set():
                    self._sockets.append(far := socket.create_connection(self._broker))
                    for ends in ((near, far), (far, near)):
                        threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and not self.stalled.is_set():
                sink.sendall(data)
            if not self.stalled.is_set():
                sink.shutdown(socket.SHUT_WR)

    def recover(self):
        """As a broker's restart would: the old connections are cut, and new ones work."""
        self.stalled.clear()
        self._cut(list(self._sockets))

    def close(self):
        self._cut([self._listener, *self._sockets])

    def _cut(self, sockets):
        for each in sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


def test_of_70_cells_one_boot_reaches_one(tmp_path):
    cells = [f"c{n:02}" for n in range(70)]
    with contextlib.ExitStack() as stack:
        urls = dict(zip(cells, stack.enter_context(services.virtual_hosts(70)), strict=True))
        settings = {f"cell_{cell}": {"transport_url": url} for cell, url in urls.items()}
        # One report each, at registering: 70 agents would otherwise keep the machine busy.
        settings["DEFAULT"] = {"report_interval": 600, "service_down_time": 1200}
        cloud = stack.enter_context(running(tmp_path, settings))
        fleet = [host for cell in cells for host in hosts(f"{cell}-host", cell=cell)]
        _, agents = cloud.ready(cloud.worker(), cloud.compute("all", fleet))
        until(lambda: agents.log().count(" is ready") == 70, 120, "every cell's agent")
        client = cloud.client()
        assert [each.status for each in client.host_list()] == ["up"] * 70
        urls["the main bus"] = cloud.transport_url
        taps = {cell: stack.enter_context(contextlib.closing(Tap(u))) for cell, u in urls.items()}

        def messages():
            return {cell: count for cell, tap in taps.items() if (count := tap.take())}

        hold = client.reserve(ONE)
        assert (hold.state, messages()) == ("reserved", {})
        for request in (ONE, ONE | {"cell": "c41"}):
            (instance,) = client.boot(request).instances
            assert instance.state == "running"
            assert messages() == {instance.cell: 2}  # prepare, and start
        assert instance.cell == "c41"


@pytest.fixture
def two_cells(tmp_path):
    """Starts a cloud. The cell behind the proxy has the emptier hosts, so is the first choice."""
    with contextlib.ExitStack() as stack:
        (url,) = stack.enter_context(services.virtual_hosts())
        proxy = stack.enter_context(contextlib.closing(Proxy(url)))

        def start(report_interval, confirm_timeout=60, cells=("well",)):
            """Agents report twice a second, whatever interval the worker expects."""
            often = {"DEFAULT": {"report_interval": 0.5}, "database": {"connection": None}}
            settings = {
                "DEFAULT": {"report_interval": report_interval, "service_down_time": 1200},
                "reservation": {"confirm_timeout": confirm_timeout},
                "cell_sick": {"transport_url": proxy.url},
            }
            cloud = stack.enter_context(running(tmp_path, settings, cells=cells))
            sick = hosts(*SICK, vcpus=1000, cell="sick")
            worker, *_ = cloud.ready(
                cloud.worker(),
                cloud.compute("sick", sick, often),
                cloud.compute("well", hosts("well", cell="well"), often),
            )
            # With no [database], `list` and `show` must go through the worker.
            client = cloud.client({"database": {"connection": None}})
            assert client.boot(ONE | {"cell": "well"}).state == "committed"
            assert tries(started(client, client.boot(ONE))) == [("sick", "running")]
            # If that first answer was slow, the cell ranks last until its next report.
            until(lambda: client.explain(ONE).hosts[0] in SICK)
            return cloud, worker, client

        yield proxy, start


def tries(reservation):
    return [(each.host.partition("-")[0], each.state) for each in reservation.claims]


def started(client, boot):
    """A boot returns after `confirm_timeout`, even if its host has yet to answer the start."""

    def look():
        found = client.show(boot.id)
        return "starting" not in [each.state for each in found.claims] and found

    return until(look, what=f"{boot.id} to start")


def check_that_the_well_cell_serves(client):
    boots = [started(client, each) for each in (client.boot(ONE), *client.boot_many([ONE] * 10))]
    assert [tries(each) for each in boots] == [[("well", "running")]] * 11
    assert {each.id for each in boots} <= {each.id for each in client.list(state="committed")}
    for each in client.list(cell="sick"):
        assert client.show(each.id).id == each.id
    assert client.audit().findings == ()


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_cell_whose_report_is_overdue_gets_no_try(two_cells, from_the_start):
    proxy, start = two_cells
    cloud, worker, client = start(report_interval=2)  # overdue after 5 s
    proxy.stalled.set()
    if from_the_start:
        cloud.ready(worker.restart())

    def reported(host):
        return datetime.datetime.fromisoformat(client.host_show(host).reported_at).timestamp()

    until(lambda: reported("well") - reported("sick-0") > 5)
    assert client.host_show("sick-0").status == "up"  # overdue, and far from silent
    check_that_the_well_cell_serves(client)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_cell_that_left_an_order_unanswered_gets_no_try_until_it_is_back(
    two_cells, from_the_start
):
    proxy, start = two_cells
    # No report falls due, so only the unanswered order shows that the cell is down. The well cell
    # uses the main bus. With its own, one answer that took a second would rank it last too.
    cloud, worker, client = start(report_interval=600, confirm_timeout=3, cells=())
    proxy.stalled.set()
    if from_the_start:
        cloud.ready(worker.restart())
    first = started(client, client.boot(ONE))
    assert tries(first) == [("sick", "dropping"), ("well", "running")]
    check_that_the_well_cell_serves(client)

    proxy.recover()
    until(lambda: tries(client.show(first.id))[0] == ("sick", "dropped"))
    until(lambda: tries(client.boot(ONE | {"cell": "sick"}))[-1:] == [("sick", "running")])
    assert first.instances[0].id not in [each["instance"] for each in cloud.guests(*SICK)]

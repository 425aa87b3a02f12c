"""An oslo.messaging server that limits what it takes in, and is replaced if it stops hearing."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import oslo_messaging as messaging

from reserver.errors import BadInput, Unavailable
from reserver.rpc.background import in_background, keep_trying
from reserver.rpc.rabbit.broker import CONNECT_SECONDS, EXCHANGE, VERSION, Broker, problem
from reserver.rpc.rabbit.settings import SECTION

LOG = logging.getLogger(__name__)

# A caller knows by these words that its call was not run.
BUSY = "the server is too busy to take the call; try again"

_PING = "ping_own_queue"
_TICK_SECONDS = 0.5
# This is well within a caller's patience, so a call that is run is still waited for.
_WAIT_SECONDS = 3
_LEAST_WAITING = 64
# These threads turn calls away, and send replies.
_SPARE_THREADS = 32


class _Intake:
    """Runs an endpoint's methods, a few at a time. As many again may wait, but not for long.

    oslo.messaging takes every message from the broker at once, and would keep any number of them.
    """

    def __init__(self, endpoint: object, threads: int) -> None:
        self.size = threads + max(threads, _LEAST_WAITING)
        self.heard = threading.Event()
        self._endpoint = endpoint
        self._admitted, self._running = threading.Semaphore(self.size), threading.Semaphore(threads)
        self.target = messaging.Target(version=VERSION)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._endpoint, name)

        def serve(context: dict[str, Any], /, **arguments: Any) -> Any:
            self.heard.set()
            self._acquire(self._admitted, 0)
            try:
                self._acquire(self._running, _WAIT_SECONDS)
                try:
                    return method(context, **arguments)
                finally:
                    self._running.release()
            finally:
                self._admitted.release()

        return serve

    def ping_own_queue(self, context: dict[str, Any]) -> None:
        self.heard.set()

    @staticmethod
    @messaging.expected_exceptions(Unavailable)
    def _acquire(places: threading.Semaphore, seconds: float) -> None:
        if not places.acquire(timeout=seconds):
            raise Unavailable(BUSY)


class Server:
    """After a heartbeat with no call, it sends itself pings. After another, it starts anew."""

    def __init__(self, broker: Broker, topic: str, name: str, endpoint: object, threads: int):
        self._broker, self._target = broker, messaging.Target(EXCHANGE, topic, server=name)
        self._intake, self._stopping = _Intake(endpoint, threads), threading.Event()
        self._start()
        threading.Thread(target=self._watch, name=topic, daemon=True).start()

    @property
    def dispatcher(self) -> Any:
        return self._server.dispatcher

    def stop(self) -> None:
        """Take no more calls."""
        self._stopping.set()
        self._server.stop()

    def wait(self) -> None:
        """After `stop`, finish the calls in progress and close the connections."""
        _close(self._server)

    def _start(self) -> None:
        transport = self._broker.transport(to_serve=True)
        server = messaging.get_rpc_server(transport, self._target, [self._intake])
        # oslo.messaging may try for ever to connect, or to declare its queues.
        started = in_background(server.start, self._intake.size + _SPARE_THREADS)
        try:
            started.result(2 * CONNECT_SECONDS)
        except Exception as error:
            started.add_done_callback(lambda _: in_background(_close, server))
            why = f"cannot listen on {self._broker.name}: {problem(error)}"
            if "inequivalent arg" in why:
                advice = f"give every program the same kind of queue in [{SECTION}]"
                raise BadInput(f"{why}; {advice}") from None
            raise Unavailable(why) from None
        self._server, self.listening = server, True
        if self._stopping.is_set():
            _close(server)

    def _watch(self) -> None:
        while self._wait_until_deaf():
            self.listening = False
            line = "%s hears nothing on %s, not even its own pings; connecting again"
            LOG.warning(line, self._target.topic, self._broker.name)
            in_background(_close, self._server)
            keep_trying(self._start, self._stopping)

    def _wait_until_deaf(self) -> bool:
        """Return False if told to stop first. Time in which this process was frozen is one tick."""
        heartbeat, quiet = self._broker.heartbeat, 0.0
        ping: Future[None] | None = None
        while not self._stopping.wait(_TICK_SECONDS):
            quiet = 0 if self._intake.heard.is_set() else quiet + _TICK_SECONDS
            self._intake.heard.clear()
            if quiet >= heartbeat + max(heartbeat, CONNECT_SECONDS):
                return True
            # Servers of one name take turns at their queue, so one ping may not be enough.
            if quiet >= heartbeat and (ping is None or ping.done()):
                client = messaging.get_rpc_client(self._server.transport, self._target, retry=1)
                ping = in_background(client.cast, {}, _PING)
        return False


def _close(server: Any) -> None:
    server.stop()
    server.wait()
    server.transport.cleanup()

"""Serves one topic, and connects again whenever its connection or one of its queues is lost."""

import collections
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import amqp
import msgspec
import oslo_messaging as messaging

from reserver.errors import Unavailable
from reserver.rpc.background import keep_trying
from reserver.rpc.rabbit import wire
from reserver.rpc.rabbit.broker import Broker
from reserver.rpc.rabbit.connection import Connection, Forbidden

LOG = logging.getLogger(__name__)

# After a restart of the broker, a caller's reply queue is missing until that caller is back too.
_RESEND_SECONDS, _RESEND_INTERVAL = 10, 0.5
_REMEMBERED_CALLS = 1024


@dataclasses.dataclass
class _Incoming:
    """A call, as oslo.messaging's dispatcher takes it."""

    message: dict[str, Any]
    ctxt: dict[str, Any]
    client_timeout: float | None
    heartbeat: Callable[[], None]


class Server:
    """Acknowledges a call only when a thread is free to run it.

    The broker sends only a few calls ahead of the acknowledgements. The rest wait there, where
    another server can take them, and expire there.
    """

    def __init__(self, broker: Broker, topic: str, name: str, endpoint: object, threads: int):
        self.dispatcher = messaging.RPCDispatcher([endpoint], None)
        self._broker, self._queues = broker, (topic, f"{topic}.{name}")
        self._prefetch = min(threads, broker.options["rabbit_qos_prefetch_count"] or threads)
        self._pool = ThreadPoolExecutor(threads, topic)
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._served: collections.deque[str] = collections.deque(maxlen=_REMEMBERED_CALLS)
        self._connect()
        threading.Thread(target=self._stay_connected, name=topic, daemon=True).start()

    @property
    def listening(self) -> bool:
        return self._connection.alive

    def stop(self) -> None:
        """Take no more calls."""
        self._stopping.set()
        self._connection.submit(self._cancel)

    def wait(self) -> None:
        """After `stop`, finish the calls in progress and close the connection."""
        self._connection.submit(lambda: None).exception()
        self._pool.shutdown()
        self._connection.close(1)

    def _connect(self) -> None:
        self._broker.open(self._consume)
        if self._stopping.is_set():
            self._connection.close()

    def _stay_connected(self) -> None:
        while (reason := self._connection.ended.result()) and not self._stopping.is_set():
            LOG.warning("lost the queue %s on %s: %s", self._queues[0], self._broker.name, reason)
            if not self._stopping.wait(0.1) and keep_trying(self._connect, self._stopping):
                LOG.info("listening to %s on %s again", self._queues[0], self._broker.name)

    def _consume(self, connection: Connection) -> None:
        for queue in self._queues:
            self._broker.declare(connection, queue, expendable=True)
        channel = connection.amqp.channel()
        channel.basic_qos(0, self._prefetch, False)
        receive = functools.partial(self._receive, connection)
        tags = [channel.basic_consume(queue, callback=receive) for queue in self._queues]
        self._cancel = lambda: [channel.basic_cancel(tag) for tag in tags]
        self._connection = connection

    def _receive(self, connection: Connection, message: amqp.Message) -> None:
        self._pool.submit(self._take, connection, message, time.monotonic())

    def _take(self, connection: Connection, message: amqp.Message, received_at: float) -> None:
        channel, tag = message.channel, message.delivery_tag
        if self._stopping.is_set():
            connection.submit(lambda: channel.basic_reject(tag, requeue=True))
            return
        # If the connection is lost first, the broker gives the call to another server.
        if connection.submit(lambda: channel.basic_ack(tag)).exception():
            return
        try:
            if time.monotonic() - received_at < wire.lifetime(message):
                self._serve(wire.decode(message))
        except Exception as error:
            LOG.warning("dropped a message on %s that is not a call: %r", self._queues[0], error)

    def _serve(self, fields: dict[str, Any]) -> None:
        call, ended = msgspec.convert(fields, wire.Call), threading.Event()
        if self._is_repeat(call):
            return

        def heartbeat() -> None:
            if ended.is_set():  # the dispatcher beats on for a method that it did not find
                raise EOFError
            self._connection.publish("", call.reply_queue or "", wire.heartbeat(call))

        try:
            incoming = _Incoming(fields, wire.context_of(fields), call.heartbeat, heartbeat)
            reply = wire.reply(call, self.dispatcher.dispatch(incoming))
        except messaging.ExpectedException as expected:
            reply = wire.reply(call, error=expected.exc_info[1])
        except Exception as error:
            LOG.exception("the call %r failed", fields.get("method"))
            reply = wire.reply(call, error=error)
        ended.set()
        self._reply(call, reply, time.monotonic() + _RESEND_SECONDS)

    def _is_repeat(self, call: wire.Call) -> bool:
        """The broker delivers a call again if its acknowledgement was lost."""
        with self._lock:
            repeat = call.unique_id in self._served
            if call.unique_id and not repeat:
                self._served.append(call.unique_id)
        return repeat

    def _reply(self, call: wire.Call, reply: amqp.Message, deadline: float) -> None:
        """This does not wait, so a caller that died keeps none of the server's threads."""

        def check(sent: Future[None]) -> None:
            if not (error := sent.exception()):
                return
            if time.monotonic() > deadline:
                LOG.info("dropped a reply on %s: %s", self._broker.name, error)
                return
            again = reply
            if isinstance(error, Forbidden):
                why = Unavailable(f"{self._broker.name} did not take the reply: {error}")
                again = wire.reply(call, error=why)
            timer = threading.Timer(_RESEND_INTERVAL, self._reply, (call, again, deadline))
            timer.daemon = True
            timer.start()

        if call.id and call.reply_queue:
            self._connection.publish("", call.reply_queue, reply).add_done_callback(check)

"""Sends calls and notifications, on connections that are opened when they are needed."""

import contextlib
import functools
import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import amqp
import msgspec
import oslo_messaging as messaging
import tenacity

from reserver.errors import Unavailable
from reserver.rpc.background import in_background
from reserver.rpc.rabbit import wire
from reserver.rpc.rabbit.broker import CONNECT_SECONDS, Broker
from reserver.rpc.rabbit.connection import Connection, Lost, NotDelivered, Unroutable

LOG = logging.getLogger(__name__)

# How long a call waits for a broker that has gone to come back, and then for its server to.
_RETURN_SECONDS = 7


class _OnDemand:
    """Holds one connection. All the threads that find it gone share one attempt to replace it."""

    def __init__(self, broker: Broker, prepare: Callable[[Connection], object]) -> None:
        self._broker, self._prepare = broker, prepare
        self._lock = threading.Lock()
        self._attempt: Future[Connection] | None = None

    def get(self) -> Connection:
        with self._lock:
            last = self._attempt
            if last is None or (last.done() and (last.exception() or not last.result().alive)):
                last = self._attempt = in_background(self._broker.open, self._prepare)
        try:
            return last.result(CONNECT_SECONDS + 1)
        except TimeoutError:
            raise Unavailable(f"{self._broker.name} does not answer") from None

    def close(self) -> None:
        def close(attempt: Future[Connection]) -> None:
            if not attempt.exception():
                attempt.result().close(0.05)

        with self._lock:
            last, self._attempt = self._attempt, None
        if last:
            last.add_done_callback(close)


class Caller:
    """Its reply queue is exclusive, so the broker deletes it however the connection ends."""

    def __init__(self, broker: Broker) -> None:
        self._connection = _OnDemand(broker, self._listen_for_replies)
        self._waiting: dict[str, tuple[Connection, queue.Queue[wire.Reply | BaseException]]] = {}
        self._has_connected = False
        self._servers_back_by = 0.0

    def connect(self) -> None:
        self._connection.get()

    def call(self, key: str, request: wire.Request, seconds: float, heartbeat: int | None) -> Any:
        """Return the result, or raise RemoteError, TimeoutError, NotDelivered or Unavailable."""
        patience = min(seconds, _RETURN_SECONDS)
        deadline = time.monotonic() + patience
        # A broker that restarts loses its transient queues, until their servers are back too.
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unroutable),
            stop=lambda _: time.monotonic() > min(deadline + patience, self._servers_back_by),
            wait=tenacity.wait_fixed(0.2),
            reraise=True,
        )
        try:
            return retry(
                lambda: self._call(self._connected(patience), key, request, seconds, heartbeat)
            )
        except Lost:
            # The caller will repeat the call, and that is of no use until the broker is back.
            with contextlib.suppress(Unavailable):
                self._connected(deadline - time.monotonic())
            raise

    def close(self) -> None:
        self._has_connected = False
        self._connection.close()

    def _connected(self, patience: float) -> Connection:
        """A bus that has never answered gets one attempt, so that a command fails at once."""
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            stop=tenacity.stop_after_delay(patience if self._has_connected else 0),
            wait=tenacity.wait_fixed(0.3),
            reraise=True,
        )(self._connection.get)

    def _call(
        self,
        connection: Connection,
        key: str,
        request: wire.Request,
        seconds: float,
        heartbeat: int | None,
    ) -> Any:
        id, deadline = uuid.uuid4().hex, time.monotonic() + seconds
        fields = request.fields(wire.Call(id, _reply_queue(connection), heartbeat))
        # A call that no server takes before its caller gives up must expire.
        message = wire.encode(fields, min(seconds, heartbeat or seconds))
        _, events = self._waiting[id] = connection, queue.Queue()

        def check(sent: Future[None]) -> None:
            if error := sent.exception():
                events.put(error)

        try:
            connection.publish(wire.EXCHANGE, key, message).add_done_callback(check)
            while True:
                left = max(deadline - time.monotonic(), 0)
                event = events.get(timeout=min(left, heartbeat or left))
                if isinstance(event, BaseException):
                    raise event
                if event.failure:
                    raise messaging.RemoteError(*wire.failure_of(event.failure))
                if event.ending:
                    return event.result
        except queue.Empty:
            raise TimeoutError from None
        finally:
            del self._waiting[id]

    def _listen_for_replies(self, connection: Connection) -> None:
        channel, name = connection.amqp.channel(), _reply_queue(connection)
        channel.queue_declare(name, exclusive=True)
        channel.basic_consume(name, no_ack=True, callback=self._receive)
        connection.ended.add_done_callback(functools.partial(self._fail_calls, connection))
        if self._has_connected:
            self._servers_back_by = time.monotonic() + _RETURN_SECONDS
        self._has_connected = True

    def _receive(self, message: amqp.Message) -> None:
        try:
            reply = msgspec.convert(wire.decode(message), wire.Reply)
        except Exception as error:
            LOG.warning("dropped a message that is not a reply: %r", error)
            return
        if waiting := self._waiting.get(reply.id):
            waiting[1].put(reply)

    def _fail_calls(self, connection: Connection, ended: Future[str]) -> None:
        for used, events in list(self._waiting.values()):
            if used is connection:
                events.put(Lost(ended.result()))


class Notifier:
    """Sends to one queue, which it declares so that nothing is lost before a listener starts."""

    def __init__(self, broker: Broker, name: str) -> None:
        self._name = name
        declare = functools.partial(broker.declare, queue=name, expendable=False)
        self._connection = _OnDemand(broker, declare)

    def send(self, fields: dict[str, Any]) -> None:
        """Return once the broker has confirmed the message."""
        sent = self._connection.get().publish(wire.EXCHANGE, self._name, wire.encode(fields))
        try:
            sent.result(2 * CONNECT_SECONDS)
        except NotDelivered:
            self.close()  # the next connection declares the queue again
            raise

    def close(self) -> None:
        self._connection.close()


def _reply_queue(connection: Connection) -> str:
    return f"reply_{connection.id}"

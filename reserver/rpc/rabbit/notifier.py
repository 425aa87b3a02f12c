"""Publishes notifications. oslo.messaging's Notifier hides a loss, and chooses the message's id."""

import contextlib
import json
import threading
import uuid
from typing import Any

import amqp

from reserver.errors import Unavailable
from reserver.rpc.rabbit.broker import EXCHANGE, Broker, problem
from reserver.rpc.rabbit.settings import SECTION

_PERSISTENT = 2


class Notifier:
    """Sends to one queue, which it declares so that nothing is lost before a listener starts."""

    def __init__(self, broker: Broker, queue: str) -> None:
        self._broker, self._queue = broker, queue
        self._lock = threading.Lock()
        self._connection: amqp.Connection | None = None

    def send(self, fields: dict[str, Any]) -> None:
        """Return once the broker has confirmed the message."""
        inner = json.dumps(fields | {"_unique_id": uuid.uuid4().hex})
        message = amqp.Message(
            json.dumps({"oslo.version": "2.0", "oslo.message": inner}),
            content_type="application/json",
            content_encoding="utf-8",
            delivery_mode=_PERSISTENT,
        )
        with self._lock:
            try:
                if self._connection is None:
                    self._open()
                self._channel.basic_publish(message, EXCHANGE, self._queue, mandatory=True)
            except (OSError, amqp.AMQPError, amqp.exceptions.MessageNacked) as error:
                self._drop()
                why = problem(error)
                raise Unavailable(f"cannot notify on {self._broker.name}: {why}") from None

    def close(self) -> None:
        if self._lock.acquire(blocking=False):
            self._drop()
            self._lock.release()

    def _drop(self) -> None:
        if self._connection:
            self._connection.collect()
        self._connection = None

    def _open(self) -> None:
        options, hosts = self._broker.probe()
        rabbit = options[SECTION]
        self._connection = self._broker.connect(rabbit, hosts[0])
        self._channel = channel = self._connection.channel()
        kind = {
            "durable": rabbit.rabbit_quorum_queue or rabbit.amqp_durable_queues,
            "auto_delete": rabbit.amqp_auto_delete,
        }
        # These must be the arguments with which a listener will declare the same queue.
        arguments: dict[str, Any] = {"x-ha-policy": rabbit.rabbit_ha_queues and "all"}
        if rabbit.rabbit_quorum_queue:
            arguments = {
                "x-queue-type": "quorum",
                "x-delivery-limit": rabbit.rabbit_quorum_delivery_limit,
                "x-max-in-memory-length": rabbit.rabbit_quorum_max_memory_length,
                "x-max-in-memory-bytes": rabbit.rabbit_quorum_max_memory_bytes,
            }
        with contextlib.suppress(amqp.PreconditionFailed):  # it exists, with other settings
            channel.exchange_declare(EXCHANGE, "topic", **kind)
        arguments = {key: value for key, value in arguments.items() if value}
        channel.queue_declare(self._queue, arguments=arguments, **kind)
        channel.queue_bind(self._queue, EXCHANGE, self._queue)

"""Finds a broker that answers, among those of one transport_url, and declares queues on it."""

import contextlib
import functools
import logging
import os
import random
import re
import ssl
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import amqp

from reserver.errors import BadInput, ReserverError, Unavailable
from reserver.rpc.background import in_background
from reserver.rpc.rabbit import settings
from reserver.rpc.rabbit.connection import Connection
from reserver.rpc.rabbit.settings import SECTION
from reserver.rpc.rabbit.wire import EXCHANGE

LOG = logging.getLogger(__name__)

CONNECT_SECONDS = 5
HEARTBEAT_SECONDS = 10

# How long one of several brokers has to itself, before the next is tried as well.
_HEAD_START_SECONDS = 0.3
# From this version RabbitMQ refuses transient queues that are not exclusive, unless told not to.
_QUORUM_ONLY = (4, 3)
_TRANSIENT_QUEUES = "transient_nonexcl_queues"
# These errors appear when a TLS handshake fails, or when only one end uses TLS.
_TLS_SYMPTOMS = re.compile(r"SSL|violation of protocol|reset by peer")
_DENIALS = (amqp.AccessRefused, amqp.NotAllowed, ssl.SSLCertVerificationError)
_QUORUM_ARGUMENTS = {
    "x-delivery-limit": "rabbit_quorum_delivery_limit",
    "x-max-in-memory-length": "rabbit_quorum_max_memory_length",
    "x-max-in-memory-bytes": "rabbit_quorum_max_memory_bytes",
}


class Denied(Unavailable):
    """A broker is up, but the log-in, the virtual host or its certificate is wrong."""


class Broker:
    """A connection is given up after two `heartbeat`s of silence, and by the broker after three."""

    def __init__(self, url: str, files: Sequence[str], heartbeat: int) -> None:
        self._url, self._files, self._heartbeat = settings.parse_url(url), files, heartbeat
        self._refuses_transient_queues = False
        self.name = f"the bus at {','.join(map(_place, self._url.hosts))}"

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        return settings.read_options(self._url, self._files)

    def open(self, prepare: Callable[[Connection], object]) -> Connection:
        """Connect, let `prepare` declare what it needs, and start the connection's thread."""
        connected, connection = self._first_to_answer(), None
        try:
            prepare(connection := Connection(connected))
        except Exception as error:
            if connection:
                connection.end(problem(error))
            connected.collect()
            if _TRANSIENT_QUEUES not in str(error) or self._refuses_transient_queues:
                raise self._unavailable("use", error) from None
            if self.options["rabbit_quorum_queue"] is False:
                raise BadInput(
                    f"[{SECTION}] rabbit_quorum_queue: {self.name} refuses transient queues; "
                    "remove this setting, or set it to true"
                ) from None
            self._refuses_transient_queues = True
            return self.open(prepare)
        # From now on, this limits the writing of one message and the reading of one frame.
        connected.sock.settimeout(2 * HEARTBEAT_SECONDS)
        connection.start()
        return connection

    def declare(self, connection: Connection, queue: str, *, expendable: bool) -> None:
        """Declare a queue as oslo.messaging would, and bind it under its own name."""
        options, quorum = self.options, self._wants_quorum(connection.amqp)
        arguments: dict[str, Any] = {"x-ha-policy": "all"} if options["rabbit_ha_queues"] else {}
        if quorum:
            arguments = {key: options[name] for key, name in _QUORUM_ARGUMENTS.items()}
            arguments = {"x-queue-type": "quorum"} | {k: v for k, v in arguments.items() if v}
        kind = {
            "durable": quorum or options["amqp_durable_queues"],
            "auto_delete": options["amqp_auto_delete"],
        }
        channel = connection.amqp.channel()
        with self._or_as_it_is():
            try:
                channel.queue_declare(queue, arguments=arguments, **kind)
            except amqp.NotFound:
                # It is a classic queue on a node that is down.
                if not expendable:
                    raise
                channel.queue_delete(queue)
                channel.queue_declare(queue, arguments=arguments, **kind)
        with self._or_as_it_is():
            channel.exchange_declare(EXCHANGE, "topic", **kind)
        channel.queue_bind(queue, EXCHANGE, queue)
        channel.close()

    @contextlib.contextmanager
    def _or_as_it_is(self) -> Iterator[None]:
        try:
            yield
        except amqp.PreconditionFailed as error:
            if "inequivalent" not in error.reply_text:
                raise
            LOG.warning("using what already exists on %s: %s", self.name, error.reply_text)

    def _wants_quorum(self, connected: amqp.Connection) -> bool:
        """Unless told to, use them only if needed: a caller with default settings cannot."""
        if (chosen := self.options["rabbit_quorum_queue"]) is not None:
            return chosen
        version = re.findall(r"\d+", connected.server_properties["version"])
        return self._refuses_transient_queues or tuple(map(int, version[:2])) >= _QUORUM_ONLY

    def _first_to_answer(self) -> amqp.Connection:
        """The attempts overlap, so that a broker that hangs costs only its head start."""
        connect = functools.partial(self._connect, self.options)
        hosts = random.SystemRandom().sample(self._url.hosts, len(self._url.hosts))
        deadline = time.monotonic() + CONNECT_SECONDS
        trying: set[Future[amqp.Connection]] = set()
        errors: list[BaseException] = []
        try:
            while (hosts or trying) and (left := deadline - time.monotonic()) > 0:
                if hosts:
                    trying.add(in_background(connect, hosts.pop()))
                wait = _HEAD_START_SECONDS if hosts else left
                for attempt in futures.wait(trying, wait, futures.FIRST_COMPLETED).done:
                    trying.remove(attempt)
                    if (error := attempt.exception()) is None:
                        return attempt.result()
                    errors.append(error)
        finally:
            for attempt in trying:
                attempt.add_done_callback(_discard)
        errors = [each for each in errors if not isinstance(each, TimeoutError)]
        if not errors:
            raise Unavailable(f"{self.name} does not answer")
        raise self._unavailable("reach", max(errors, key=lambda each: isinstance(each, _DENIALS)))

    def _connect(self, options: dict[str, Any], host: Any) -> amqp.Connection:
        asked = options["heartbeat_timeout_threshold"]
        connection = amqp.Connection(
            _place(host),
            host.username or "guest",
            host.password or "guest",
            login_method=options["rabbit_login_method"],
            virtual_host=self._url.virtual_host or "/",
            ssl=settings.tls(options, host.hostname),
            connect_timeout=CONNECT_SECONDS,
            heartbeat=min(asked, self._heartbeat) if asked > 0 else self._heartbeat,
            client_properties={"connection_name": f"{os.path.basename(sys.argv[0])}:{os.getpid()}"},
        )
        try:
            connection.connect()
        except Exception:
            connection.collect()
            raise
        connection.sock.settimeout(CONNECT_SECONDS)
        return connection

    def _unavailable(self, verb: str, error: BaseException) -> ReserverError:
        kind = Denied if isinstance(error, _DENIALS) else Unavailable
        return kind(f"cannot {verb} {self.name}: {problem(error)}")


def problem(error: BaseException) -> str:
    """Describe an error on one line, with no password."""
    text = " ".join(str(error).split()) or type(error).__name__
    if _TLS_SYMPTOMS.search(text):
        text += f" (if the broker is up, check [{SECTION}] ssl and its certificates)"
    return re.sub(r"://[^/\s]*@", "://", text)


def _place(host: Any) -> str:
    name = host.hostname or "localhost"
    return f"{f'[{name}]' if ':' in name else name}:{host.port or 5672}"


def _discard(attempt: Future[amqp.Connection]) -> None:
    if not attempt.exception():
        in_background(attempt.result().close)

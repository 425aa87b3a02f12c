"""One message bus, through oslo.messaging. No call to it blocks for longer than its timeout."""

import contextlib
import functools
import logging
import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import oslo_messaging as messaging
from oslo_config import cfg
from oslo_messaging._drivers import amqpdriver
from oslo_messaging.rpc.server import RPCServer

from reserver import conf, errors
from reserver.errors import BadInput, ReserverError, Unavailable
from reserver.rpc.background import in_background

# oslo.messaging's default, named here because a service's own transport may have another.
EXCHANGE = "openstack"
VERSION = "1.0"

_CONNECT_SECONDS = 5
_MISSING_QUEUE_SECONDS = 2
_RABBIT = "oslo_messaging_rabbit"
# From this version RabbitMQ refuses the transient queues that oslo.messaging makes by default.
_QUORUM_ONLY = (4, 3)
# These errors appear when a TLS handshake fails, or when only one end uses TLS.
_TLS_SYMPTOMS = re.compile(r"SSL|violation of protocol|reset by peer")


# The choice of queues is made in `_connect`, so oslo.messaging's advice about it is only noise.
logging.getLogger("oslo.messaging._drivers.impl_rabbit").addFilter(
    lambda record: not str(record.msg).startswith("Quorum queues are disabled")
)
# Reserver keeps many calls in flight on purpose, so the warning about a leak does not apply.
logging.getLogger("oslo_messaging._drivers.amqpdriver").addFilter(
    lambda record: not str(record.msg).startswith("Number of call queues")
)


class Unanswered(Unavailable):
    """The call was sent. It may have been lost, or may still run."""


class _BoundedServer(RPCServer):
    """Takes a message only when a thread is free. The rest wait at the broker, and expire there."""

    free_threads: threading.Semaphore

    def _on_incoming(self, incoming: Any) -> None:
        self.free_threads.acquire()
        super()._on_incoming(incoming)

    def _process_incoming(self, incoming: Any) -> None:
        try:
            super()._process_incoming(incoming)
        finally:
            self.free_threads.release()


class Bus:
    """Uses the caller's `transport`, or else connects to `url` when it is first needed."""

    def __init__(self, url: str = "", files: Sequence[str] = (), transport: Any = None) -> None:
        self._url, self._files = url, files
        self._transport, self._own = transport, transport is None
        self._lock = threading.Lock()
        self._connecting: Future[Any] | None = None
        self.name = "the bus"
        if self._own:
            self._parsed = _parse(url)
            places = (f"{h.hostname}:{h.port or 5672}" for h in self._parsed.hosts)
            self.name += f" at {','.join(places) or 'localhost'}"

    def call(
        self,
        topic: str,
        server: str | None,
        context: dict[str, Any],
        method: str,
        arguments: dict[str, Any],
        seconds: float,
        heartbeat: int | None = None,
    ) -> Any:
        """With `heartbeat`, the call also ends after that many seconds with no sign of life."""
        target = messaging.Target(EXCHANGE, topic, version=VERSION, server=server)
        # Without at_least_once, a call to a queue that does not exist waits out its timeout.
        options = messaging.TransportOptions(at_least_once=True)
        client = messaging.get_rpc_client(
            self.transport(),
            target,
            timeout=seconds,
            call_monitor_timeout=heartbeat,
            retry=1,
            transport_options=options,
        )
        callee = f"agent {server}" if server else "reserver-worker"
        try:
            # oslo.messaging's timeout does not cover connecting, which it may retry for ever.
            call = in_background(lambda: client.call(context, method, **arguments))
            return call.result(seconds + 1)
        except ReserverError as error:
            kind = type(error).__name__.removesuffix("_Remote")
            raise _local_error(kind, error.args[0]) from None
        except messaging.RemoteError as error:
            raise _local_error(error.exc_type, error.value) from None
        except messaging.MessageUndeliverable:
            raise Unavailable(f"no {callee} is listening on {self.name}") from None
        except (TimeoutError, messaging.MessagingTimeout):
            waited = heartbeat or seconds
            raise Unanswered(f"no {callee} answered on {self.name} within {waited:g} s") from None
        except Exception as error:
            raise Unavailable(f"cannot use {self.name}: {self._problem(error)}") from None

    def notify(self, topic: str, message: dict[str, Any]) -> None:
        """Send a notification. Unlike oslo.messaging's Notifier, this raises if it is lost."""
        target, transport = messaging.Target(EXCHANGE, f"{topic}.info"), self.transport()
        send = functools.partial(transport._send_notification, target, {}, message, 2.0, retry=1)
        try:
            in_background(send).result(_CONNECT_SECONDS * 2)
        except Exception as error:
            raise Unavailable(f"cannot notify on {self.name}: {self._problem(error)}") from None

    def serve(self, topic: str, server: str, endpoint: object, threads: int) -> Any:
        """Start an RPC server, and return it."""
        # A server drops every reply to a queue that it once found missing, by default for a
        # minute. After a restart of the broker, that is any caller who reconnects later than it.
        amqpdriver.ObsoleteReplyQueuesCache.TTL = _MISSING_QUEUE_SECONDS
        target = messaging.Target(EXCHANGE, topic, server=server)
        rpc_server = messaging.get_rpc_server(
            self.transport(), target, [endpoint], server_cls=_BoundedServer
        )
        rpc_server.free_threads = threading.Semaphore(threads)
        rpc_server.start(override_pool_size=threads)
        return rpc_server

    def transport(self) -> Any:
        with self._lock:
            if self._transport is not None:
                return self._transport
            last = self._connecting
            if last is None or (last.done() and last.exception()):
                last = self._connecting = in_background(self._connect)
        try:
            self._transport = last.result(_CONNECT_SECONDS)
        except TimeoutError:
            raise Unavailable(f"{self.name} does not answer") from None
        except ReserverError:
            raise
        except Exception as error:
            raise Unavailable(f"cannot reach {self.name}: {self._problem(error)}") from None
        return self._transport

    def close(self) -> None:
        if self._own and self._transport is not None:
            transport, self._transport, self._connecting = self._transport, None, None
            # Its listener notices only at its next poll, and nothing is lost by not waiting.
            with contextlib.suppress(Exception):
                in_background(transport.cleanup).result(0.05)

    def _connect(self) -> Any:
        options = conf.read(self._files)

        def transport() -> Any:
            return messaging.get_rpc_transport(options, self._url, [errors.__name__])

        try:
            first = transport()
        except messaging.DriverLoadFailure:
            raise BadInput("transport_url: must begin with rabbit://") from None
        if not self._parsed.transport.startswith(("rabbit", "kombu", "amqp")):
            return first
        _check_tls_files(options[_RABBIT])
        # A caller that died must not keep one of the server's threads for a minute.
        options.set_default("kombu_missing_consumer_retry_timeout", 5, _RABBIT)
        options.set_default("rabbit_qos_prefetch_count", 16, _RABBIT)
        # This is the only way to try just once to connect, with the configured TLS and log-in.
        with first._driver._get_connection(retry=0) as probe:
            version = probe.connection.connection.connection.server_properties["version"]
        # Use quorum queues only if needed, since a caller with default settings cannot use them.
        quorum = tuple(map(int, re.findall(r"\d+", version)[:2])) >= _QUORUM_ONLY
        options.set_default("rabbit_quorum_queue", quorum, _RABBIT)
        options.set_default("rabbit_transient_quorum_queue", quorum, _RABBIT)
        first.cleanup()
        return transport()

    def _problem(self, error: Exception) -> str:
        text = " ".join(str(error).split()) or type(error).__name__
        if _TLS_SYMPTOMS.search(text):
            text += f" (if the broker is up, check [{_RABBIT}] ssl and its certificates)"
        return re.sub(r"://[^/\s]*@", "://", text)


def _check_tls_files(options: Any) -> None:
    """Python's own error names neither the file nor the setting."""
    for name in ("ssl_ca_file", "ssl_cert_file", "ssl_key_file") if options.ssl else ():
        if options[name] and not os.access(options[name], os.R_OK):
            raise BadInput(f"[{_RABBIT}] {name}: cannot read {options[name]}")


def _parse(url: str) -> Any:
    try:
        return messaging.TransportURL.parse(cfg.ConfigOpts(), url)
    except (messaging.InvalidTransportURL, ValueError):
        # Its own message quotes the URL, password and all.
        raise BadInput("transport_url: expected rabbit://user:password@host:port/vhost") from None


def _local_error(kind: str, message: str) -> ReserverError:
    """Rebuild the remote error, without the traceback that came with it."""
    own = getattr(errors, kind, None)
    if isinstance(own, type) and issubclass(own, ReserverError):
        return own(message)
    return Unavailable(f"the remote call failed: {kind}: {message}".splitlines()[0])

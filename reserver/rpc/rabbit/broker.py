"""Finds the brokers of a transport_url that answer, and makes oslo.messaging transports to them.

oslo.messaging cannot bound an attempt to connect or say what a broker permits, so this asks with
py-amqp, the library beneath it.
"""

import re
import ssl
import time
import uuid
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import amqp
import oslo_messaging as messaging
from oslo_config import cfg

from reserver import errors
from reserver.errors import BadInput, Unavailable
from reserver.rpc.background import in_background
from reserver.rpc.rabbit import settings
from reserver.rpc.rabbit.settings import SECTION

# oslo.messaging's default, named here because a service's own transport may have another.
EXCHANGE = "openstack"
VERSION = "1.0"
CONNECT_SECONDS = 5
HEARTBEAT_SECONDS = 10

# Once one of several brokers has answered, the others have this long to do so too.
_STRAGGLER_SECONDS = 0.3
# From the first version RabbitMQ can refuse transient queues, and from the second it does so
# unless it is told not to.
_MAY_REFUSE, _QUORUM_ONLY = (3, 13), (4, 3)
_QUORUM_OPTIONS = ("rabbit_quorum_queue", "rabbit_transient_quorum_queue")
# These errors appear when a TLS handshake fails, or when only one end uses TLS.
_TLS_SYMPTOMS = re.compile(r"SSL|violation of protocol|reset by peer")


class Denied(Unavailable):
    """A broker is up, but the log-in, the virtual host or its certificate is wrong."""


class Broker:
    """A connection is given up after two `heartbeat`s of silence, and by the broker after three."""

    def __init__(self, url: str, files: Sequence[str], heartbeat: int) -> None:
        self._url, self._files, self.heartbeat = settings.parse_url(url), files, heartbeat
        self.name = f"the bus at {','.join(map(_place, self._url.hosts))}"

    def options(self) -> cfg.ConfigOpts:
        return settings.read_options(self._url, self._files, self.heartbeat)

    def transport(self, *, to_serve: bool = False) -> Any:
        """Make a transport that knows only the brokers that answer now."""
        options, hosts = self.probe()
        if to_serve and options[SECTION].rabbit_quorum_queue:
            self._make_exchange_durable(options[SECTION], hosts[0])
        url = messaging.TransportURL(options, "rabbit", self._url.virtual_host, hosts)
        try:
            return messaging.get_rpc_transport(options, url, [errors.__name__])
        except RuntimeError as error:
            raise BadInput(f"[{SECTION}] {error}") from None

    def probe(self) -> tuple[cfg.ConfigOpts, list[Any]]:
        """Return the options, with the kind of queue chosen, and the hosts that answer."""
        options = self.options()
        rabbit, deadline = dict(options[SECTION]), time.monotonic() + CONNECT_SECONDS
        asked = {in_background(self._ask, rabbit, host): host for host in self._url.hosts}
        while (waiting := [each for each in asked if not each.done()]) and (
            left := deadline - time.monotonic()
        ) > 0:
            if any(each.done() and not each.exception() for each in asked):
                futures.wait(waiting, _STRAGGLER_SECONDS)
                break
            futures.wait(waiting, left, futures.FIRST_COMPLETED)
        done = [each for each in asked if each.done()]
        if not (live := [each for each in done if not each.exception()]):
            raise self._unreachable([error for each in done if (error := each.exception())])
        version, refuses = max(each.result() for each in live)
        # Use quorum queues only if needed, since a caller with default settings cannot use them.
        for name in _QUORUM_OPTIONS:
            options.set_default(name, refuses or version >= _QUORUM_ONLY, SECTION)
            durable = name == "rabbit_quorum_queue" and rabbit["amqp_durable_queues"]
            if refuses and rabbit[name] is False and not durable:
                raise BadInput(
                    f"[{SECTION}] {name}: {self.name} refuses transient queues; "
                    "remove this setting, or set it to true"
                )
        return options, [asked[each] for each in live]

    def connect(self, rabbit: Any, host: Any) -> amqp.Connection:
        """Make one attempt. No read or write on the connection waits for long."""
        connection = amqp.Connection(
            _place(host),
            host.username or "",
            host.password or "",
            login_method=rabbit["rabbit_login_method"],
            virtual_host=self._url.virtual_host or "/",
            ssl=settings.tls(rabbit, host.hostname),
            connect_timeout=CONNECT_SECONDS,
            confirm_publish=True,
        )
        try:
            connection.connect()
        except Exception:
            connection.collect()
            raise
        connection.sock.settimeout(CONNECT_SECONDS)
        return connection

    def _ask(self, rabbit: dict[str, Any], host: Any) -> tuple[tuple[int, ...], bool]:
        """Return the broker's version, and whether it was seen to refuse a transient queue."""
        with self.connect(rabbit, host) as connection:
            numbers = re.findall(r"\d+", connection.server_properties["version"])
            version = tuple(map(int, numbers[:2]))
            chosen = [rabbit[name] for name in _QUORUM_OPTIONS]
            if all(chosen) or version < _MAY_REFUSE:
                return version, False
            if version >= _QUORUM_ONLY and False not in chosen:
                return version, False
            channel, name = connection.channel(), f"reply_{uuid.uuid4().hex}"
            try:
                channel.queue_declare(name, arguments={"x-expires": 1000 * CONNECT_SECONDS})
            except amqp.InternalError as error:
                if "transient_nonexcl_queues" in str(error):
                    return version, True
                raise
            channel.queue_delete(name)
            return version, False

    def _make_exchange_durable(self, rabbit: Any, host: Any) -> None:
        """A transient one can outlast an upgrade, and oslo.messaging would retry for ever."""
        try:
            with self.connect(rabbit, host) as connection:
                channel, kind = connection.channel(), {"auto_delete": rabbit.amqp_auto_delete}
                try:
                    channel.exchange_declare(EXCHANGE, "topic", durable=True, **kind)
                except amqp.PreconditionFailed:
                    channel.exchange_delete(EXCHANGE, if_unused=True)
                    channel.exchange_declare(EXCHANGE, "topic", durable=True, **kind)
        except amqp.PreconditionFailed:
            raise BadInput(
                f"[{SECTION}] rabbit_quorum_queue: the exchange {EXCHANGE} on {self.name} is in "
                "use by another kind of queue; delete those queues, or use a new virtual host"
            ) from None
        except (OSError, amqp.AMQPError) as error:
            raise self._unreachable([error]) from None

    def _unreachable(self, failures: list[BaseException]) -> Unavailable:
        failures = [each for each in failures if not isinstance(each, TimeoutError)]
        if not failures:
            return Unavailable(f"{self.name} does not answer")
        error = max(failures, key=_is_denial)
        kind = Denied if _is_denial(error) else Unavailable
        return kind(f"cannot reach {self.name}: {problem(error)}")


def problem(error: BaseException) -> str:
    """Describe an error on one line, with no password."""
    text = " ".join(str(error).split()) or type(error).__name__
    if _TLS_SYMPTOMS.search(text):
        text += f" (if the broker is up, check [{SECTION}] ssl and its certificates)"
    return re.sub(r"://[^/\s]*@", "://", text)


def _is_denial(error: BaseException) -> bool:
    """A broker that has too many connections for now gives the same code as for a wrong vhost."""
    denials = (amqp.AccessRefused, amqp.NotAllowed, ssl.SSLCertVerificationError)
    return isinstance(error, denials) and "limit" not in str(error)


def _place(host: Any) -> str:
    name = host.hostname or "localhost"
    return f"{f'[{name}]' if ':' in name else name}:{host.port or 5672}"

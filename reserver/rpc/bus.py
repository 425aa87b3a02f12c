"""One message bus. No call to it blocks for ever, and its errors are Reserver's own."""

import threading
from collections.abc import Sequence
from typing import Any

import oslo_messaging as messaging

from reserver import errors
from reserver.errors import BadInput, ReserverError, Unavailable
from reserver.rpc.background import in_background
from reserver.rpc.rabbit.broker import HEARTBEAT_SECONDS, Broker, Denied, problem
from reserver.rpc.rabbit.connection import Lost, NotDelivered, Unroutable
from reserver.rpc.rabbit.sender import Caller, Notifier
from reserver.rpc.rabbit.server import Server
from reserver.rpc.rabbit.wire import EXCHANGE, VERSION, Request


class Unanswered(Unavailable):
    """The call was sent. It may have been lost, or may still run."""


class _BorrowedCaller:
    """Calls through a service's own oslo.messaging transport, and changes nothing about it."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport

    def call(self, key: str, request: Request, seconds: float, heartbeat: int | None) -> Any:
        client = messaging.get_rpc_client(
            self._transport,
            messaging.Target(EXCHANGE, key, version=VERSION),
            timeout=seconds,
            call_monitor_timeout=heartbeat,
            retry=1,
            # Without at_least_once, a call to a queue that does not exist waits out its timeout.
            transport_options=messaging.TransportOptions(at_least_once=True),
        )
        # oslo.messaging's timeout does not cover connecting, which it may retry for ever.
        call = in_background(
            lambda: client.call(request.context, request.method, **request.arguments)
        )
        try:
            return call.result(seconds + 1)
        except ReserverError as error:
            kind = type(error).__name__.removesuffix("_Remote")
            raise messaging.RemoteError(kind, error.args[0]) from None

    def connect(self) -> None:
        """The transport connects by itself."""

    def close(self) -> None:
        """The transport stays open for its owner."""


class Bus:
    """Connects to `url` when it is first needed. With a borrowed `transport`, it can only call."""

    def __init__(
        self,
        url: str = "",
        files: Sequence[str] = (),
        transport: Any = None,
        heartbeat: int = HEARTBEAT_SECONDS,
    ) -> None:
        self._lock = threading.Lock()
        self._notifiers: dict[str, Notifier] = {}
        self._caller: Caller | _BorrowedCaller
        if transport is None:
            self._broker = Broker(url, files, heartbeat)
            self.name, self._caller = self._broker.name, Caller(self._broker)
        else:
            self.name, self._caller = "the bus", _BorrowedCaller(transport)

    def check_settings(self) -> None:
        """Raise BadInput for whatever is plainly wrong without asking the broker."""
        _ = self._broker.options

    def check_log_in(self) -> None:
        """Raise BadInput if a broker is up, and the settings do not let us in."""
        try:
            self._broker.open(lambda _: None).close()
        except Denied as error:
            raise BadInput(f"{error}; correct its transport_url or TLS settings") from None
        except Unavailable:
            pass

    def connect(self) -> None:
        self._caller.connect()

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
        key = f"{topic}.{server}" if server else topic
        callee = f"agent {server}" if server else "reserver-worker"
        try:
            return self._caller.call(key, Request(method, arguments, context), seconds, heartbeat)
        except messaging.RemoteError as error:
            raise _local_error(error.exc_type, error.value) from None
        except (Unroutable, messaging.MessageUndeliverable):
            raise Unavailable(f"no {callee} is listening on {self.name}") from None
        except (TimeoutError, messaging.MessagingTimeout):
            waited = heartbeat or seconds
            raise Unanswered(f"no {callee} answered on {self.name} within {waited:g} s") from None
        except Lost as error:
            raise Unanswered(f"no {callee} answered on {self.name}: {problem(error)}") from None
        except ReserverError:
            raise
        except Exception as error:
            raise Unavailable(f"cannot use {self.name}: {problem(error)}") from None

    def notify(self, topic: str, message: dict[str, Any]) -> None:
        """Send a notification. Unlike oslo.messaging's Notifier, this raises if it is lost."""
        with self._lock:
            if topic not in self._notifiers:
                self._notifiers[topic] = Notifier(self._broker, f"{topic}.info")
        try:
            self._notifiers[topic].send(message)
        except (NotDelivered, TimeoutError) as error:
            raise Unavailable(f"cannot notify on {self.name}: {problem(error)}") from None

    def serve(self, topic: str, server: str, endpoint: object, threads: int) -> Server:
        """Start an RPC server, and return it."""
        return Server(self._broker, topic, server, endpoint, threads)

    def close(self) -> None:
        self._caller.close()
        for each in list(self._notifiers.values()):
            each.close()


def _local_error(kind: str, message: str) -> ReserverError:
    """Rebuild the remote error, without the traceback that came with it."""
    own = getattr(errors, kind, None)
    if isinstance(own, type) and issubclass(own, ReserverError):
        return own(message)
    return Unavailable(f"the remote call failed: {kind}: {message}".splitlines()[0])

"""One message bus. No call to it blocks for ever, and its errors are Reserver's own."""

import re
import threading
from collections.abc import Sequence
from typing import Any

import oslo_messaging as messaging
import tenacity

from reserver import errors
from reserver.errors import BadInput, ReserverError, Unavailable
from reserver.rpc.background import in_background
from reserver.rpc.rabbit.broker import EXCHANGE, HEARTBEAT_SECONDS, VERSION, Broker, Denied, problem
from reserver.rpc.rabbit.notifier import Notifier
from reserver.rpc.rabbit.server import BUSY, Server
from reserver.rpc.rabbit.transports import BorrowedTransport, OwnTransport

_REFUSED = re.compile("PRECONDITION_FAILED|ACCESS_REFUSED")


class Unanswered(Unavailable):
    """The call was sent. It may have been lost, or may still run."""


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
        self._transport: OwnTransport | BorrowedTransport
        if transport is None:
            self._broker = Broker(url, files, heartbeat)
            self.name, self._transport = self._broker.name, OwnTransport(self._broker)
        else:
            self.name, self._transport = "the bus", BorrowedTransport(transport)

    def check_settings(self) -> None:
        """Raise BadInput for whatever is plainly wrong without asking the broker."""
        self._broker.options()

    def check_log_in(self) -> None:
        """Raise BadInput if a broker is up, and the settings do not let us in."""
        try:
            self._broker.probe()
        except Denied as error:
            raise BadInput(f"{error}; correct its transport_url or TLS settings") from None
        except Unavailable:
            pass

    def connect(self) -> None:
        with self._transport.use(0):
            pass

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
        callee, waited = f"agent {server}" if server else "reserver-worker", heartbeat or seconds

        def send() -> Any:
            with self._transport.use(seconds) as transport:
                return _call(transport, target, context, method, arguments, seconds, heartbeat)

        # A busy server has not run the call, and another server may be free.
        while_busy = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_busy),
            wait=tenacity.wait_random_exponential(0.2, max=2),
            stop=tenacity.stop_after_delay(waited),
            reraise=True,
        )
        try:
            return while_busy(send)
        except messaging.RemoteError as error:
            if _is_busy(error):
                raise Unanswered(f"no {callee} had time for the call within {waited:g} s") from None
            raise _local_error(error.exc_type, error.value) from None
        except messaging.MessageUndeliverable:
            raise Unavailable(f"no {callee} is listening on {self.name}") from None
        except (TimeoutError, messaging.MessagingTimeout):
            raise Unanswered(f"no {callee} answered on {self.name} within {waited:g} s") from None
        except ReserverError:
            raise
        except Exception as error:
            # Unless the broker refused it, the call may have arrived before the connection broke.
            kind = Unavailable if _REFUSED.search(str(error)) else Unanswered
            raise kind(f"cannot use {self.name}: {problem(error)}") from None

    def notify(self, topic: str, message: dict[str, Any]) -> None:
        """Send a notification. Unlike oslo.messaging's Notifier, this raises if it is lost."""
        with self._lock:
            if topic not in self._notifiers:
                self._notifiers[topic] = Notifier(self._broker, f"{topic}.info")
        self._notifiers[topic].send(message)

    def serve(self, topic: str, server: str, endpoint: object, threads: int) -> Server:
        """Start an RPC server, and return it."""
        return Server(self._broker, topic, server, endpoint, threads)

    def close(self) -> None:
        self._transport.close()
        for each in list(self._notifiers.values()):
            each.close()


def _call(
    transport: Any,
    target: Any,
    context: dict[str, Any],
    method: str,
    arguments: dict[str, Any],
    seconds: float,
    heartbeat: int | None,
) -> Any:
    """Whatever the server raised is raised as a RemoteError."""
    client = messaging.get_rpc_client(
        transport,
        target,
        timeout=seconds,
        call_monitor_timeout=heartbeat,
        retry=1,
        # Without at_least_once, a call to a queue that does not exist waits out its timeout.
        transport_options=messaging.TransportOptions(at_least_once=True),
    )
    # oslo.messaging's timeout does not cover connecting, which it may retry for ever.
    call = in_background(lambda: client.call(context, method, **arguments))
    try:
        return call.result(seconds + 1)
    except ReserverError as error:
        kind = type(error).__name__.removesuffix("_Remote")
        raise messaging.RemoteError(kind, error.args[0]) from None
    except Exception as error:
        # oslo.messaging rebuilds Python's own errors, with the server's traceback in their text.
        if "Traceback (most recent call last)" in str(error) and not hasattr(error, "exc_type"):
            kind = type(error).__name__.removesuffix("_Remote")
            raise messaging.RemoteError(kind, str(error)) from None
        raise


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, messaging.RemoteError) and error.value == BUSY


def _local_error(kind: str, message: str) -> ReserverError:
    """Rebuild the remote error, without the traceback that came with it."""
    own = getattr(errors, kind, None)
    if isinstance(own, type) and issubclass(own, ReserverError):
        return own(message)
    return Unavailable(f"the remote call failed: {kind}: {message}".splitlines()[0])

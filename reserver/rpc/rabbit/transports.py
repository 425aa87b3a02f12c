"""The oslo.messaging transport that a bus's calls go through, and its replacement when it fails."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import oslo_messaging as messaging
import tenacity

from reserver.errors import Unavailable
from reserver.rpc.background import in_background
from reserver.rpc.rabbit.broker import Broker

# How long a call waits for a broker that has gone to come back.
_RETURN_SECONDS = 7


class BorrowedTransport:
    """A service's own transport. Nothing about it is changed, and it stays open for its owner."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport

    def use(self, seconds: float) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self._transport)

    def close(self) -> None:
        pass


@dataclasses.dataclass
class _InUse:
    transport: Future[Any]
    calls: int = 0
    answered_at: float = 0


class OwnTransport:
    """Replaces the transport when a call fails and no other has been answered since it was sent.

    A new transport has new connections, to brokers that answer now, and a new reply queue. That
    matters because a server drops, for a minute, all replies to a queue that it once found missing.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker, self._lock = broker, threading.Lock()
        self._current: _InUse | None = None
        self._has_connected = False

    @contextlib.contextmanager
    def use(self, seconds: float) -> Iterator[Any]:
        """A bus that has never answered gets one attempt, so that a command fails at once."""
        patience = min(seconds, _RETURN_SECONDS) if self._has_connected else 0
        used = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            stop=tenacity.stop_after_delay(patience),
            wait=tenacity.wait_fixed(0.3),
            reraise=True,
        )(self._take)
        sent_at, failed = time.monotonic(), False
        try:
            yield used.transport.result()
            used.answered_at = time.monotonic()
        except (messaging.RemoteError, messaging.MessageUndeliverable):
            used.answered_at = time.monotonic()
            raise
        except Exception:
            failed = used.answered_at < sent_at
            raise
        finally:
            self._give_back(used, failed)

    def close(self) -> None:
        with self._lock:
            used, self._has_connected = self._current, False
            if used is None:
                return
            used.calls += 1
        self._give_back(used, retire=True)

    def _take(self) -> _InUse:
        """All the threads that find no transport share one attempt to make it."""
        with self._lock:
            used = self._current = self._current or _InUse(in_background(self._broker.transport))
            used.calls += 1
        if error := used.transport.exception():
            self._give_back(used, retire=True)
            raise error
        self._has_connected = True
        return used

    def _give_back(self, used: _InUse, retire: bool) -> None:
        with self._lock:
            used.calls -= 1
            if retire and self._current is used:
                self._current = None
            if used.calls or self._current is used:
                return
        # Its listener notices only at its next poll, and nothing is lost by not waiting.
        futures.wait([in_background(lambda: used.transport.result().cleanup())], 0.05)

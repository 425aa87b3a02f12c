"""One connection to a broker. py-amqp is not thread-safe, so one thread does all its I/O."""

import collections
import itertools
import logging
import selectors
import socket
import ssl
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple

import amqp

LOG = logging.getLogger(__name__)

# A broker that says nothing at all for this long after a message was sent to it is gone.
_CONFIRM_SECONDS = 5
_TICK_SECONDS = 0.5


class NotDelivered(Exception):
    """The broker has not confirmed a message."""


class Lost(NotDelivered):
    """The connection or the queue failed, so the message may or may not have arrived."""


class Unroutable(NotDelivered):
    """The message's queue does not exist."""


class Forbidden(NotDelivered):
    """The broker will not take this message, as when it is too large."""


class _Unconfirmed(NamedTuple):
    future: Future[None]
    size: int
    sent_at: float


class Connection:
    """Until `start`, its maker may use `amqp`. After that, only work given to `submit` may."""

    def __init__(self, connected: amqp.Connection) -> None:
        self.amqp, self.id = connected, uuid.uuid4().hex
        self.ended: Future[str] = Future()  # its result is the reason
        self._lock = threading.Lock()
        self._work: collections.deque[tuple[Callable[[], object], Future[None]]]
        self._work = collections.deque()
        self._unconfirmed: dict[int, _Unconfirmed] = {}
        self._closing = self._blocked = False
        self._thread = threading.Thread(target=self._run, name="bus", daemon=True)
        connected.on_blocked, connected.on_unblocked = self._block, self._unblock
        # The broker closes a channel over one bad message, so the consumers have another.
        self._channel = connected.channel()
        self._channel.events["basic_ack"].add(self._confirm)
        self._channel.events["basic_nack"].add(self._disown)
        self._channel.events["basic_return"].add(self._return)
        self._ask_for_confirms()
        self._woken, self._wake = socket.socketpair()

    def start(self) -> None:
        self._thread.start()

    @property
    def alive(self) -> bool:
        """It is not, in the child of a fork."""
        return self._thread.is_alive() and not self.ended.done() and not self._closing

    def submit(self, work: Callable[[], object]) -> Future[None]:
        """Run `work` on the connection's thread. If it fails, that ends the connection."""
        future: Future[None] = Future()

        def run() -> None:
            work()
            future.set_result(None)

        self._enqueue(run, future)
        return future

    def publish(self, exchange: str, key: str, message: amqp.Message) -> Future[None]:
        """The future ends when the broker confirms the message, or else with NotDelivered."""
        future: Future[None] = Future()

        def send() -> None:
            tag = next(self._tags)
            self._unconfirmed[tag] = _Unconfirmed(future, len(message.body), time.monotonic())
            message.properties["correlation_id"] = str(tag)
            self._channel.basic_publish(message, exchange, key, mandatory=True)

        self._enqueue(send, future)
        return future

    def close(self, seconds: float = 0) -> None:
        """Send what is waiting, and then close. Wait for that for at most `seconds`."""
        self.submit(lambda: setattr(self, "_closing", True))
        futures.wait([self.ended], seconds)

    def _enqueue(self, work: Callable[[], object], future: Future[None]) -> None:
        with self._lock:
            if self._wake.fileno() >= 0:
                self._work.append((work, future))
                if len(self._work) == 1:
                    self._wake.send(b".")
                return
        future.set_exception(Lost(self.ended.result()))

    def _run(self) -> None:
        reason = "the connection was closed"
        try:
            self._exchange_frames()
            self.amqp.close()
        except Exception as error:
            reason = str(error) or type(error).__name__
        self.end(reason)

    def end(self, reason: str) -> None:
        """Fail everything that waits. Only its thread calls this, or its maker before `start`."""
        with self._lock:
            self._wake.close()
            self._woken.close()
        self.ended.set_result(reason)
        unconfirmed = [each.future for each in self._unconfirmed.values()]
        for future in (*unconfirmed, *(future for _, future in self._work)):
            if not future.done():
                future.set_exception(Lost(reason))
        self.amqp.collect()

    def _exchange_frames(self) -> None:
        sock, self._heard_at = self.amqp.sock, time.monotonic()
        ticked_at = 0.0
        with selectors.DefaultSelector() as selector:
            selector.register(sock, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while not self._closing:
                decrypted = isinstance(sock, ssl.SSLSocket) and sock.pending()
                wait = 0 if decrypted or self._work else _TICK_SECONDS
                ready = [key.fileobj for key, _ in selector.select(wait)]
                if self._woken in ready:
                    self._woken.recv(4096)
                try:
                    if decrypted or sock in ready:
                        self.amqp.blocking_read()
                        self._heard_at = time.monotonic()
                    else:
                        self._check_confirms()
                    if time.monotonic() - ticked_at >= _TICK_SECONDS:
                        ticked_at = time.monotonic()
                        self.amqp.heartbeat_tick()
                    self._do_work()
                except amqp.ChannelError as error:
                    if error.method_sig != amqp.spec.Basic.Publish:
                        raise
                    self._fail_unconfirmed(error)

    def _do_work(self) -> None:
        for _ in range(len(self._work)):
            work, future = self._work.popleft()
            try:
                work()
            except Exception as error:
                if all(future is not each.future for each in self._unconfirmed.values()):
                    future.set_exception(Lost(str(error)))
                raise

    def _check_confirms(self) -> None:
        """This notices a half-open connection sooner than the heartbeats do."""
        oldest = next(iter(self._unconfirmed.values()), None)
        silence = time.monotonic() - max(oldest.sent_at, self._heard_at) if oldest else 0
        if silence > _CONFIRM_SECONDS and not self._blocked:
            raise TimeoutError(f"the broker was silent for {_CONFIRM_SECONDS} s")

    def _ask_for_confirms(self) -> None:
        self._tags = itertools.count(1)
        self._channel.confirm_select()

    def _confirm(self, tag: int, multiple: bool) -> None:
        for future in self._take(tag, multiple):
            future.set_result(None)

    def _disown(self, tag: int, multiple: bool) -> None:
        for future in self._take(tag, multiple):
            future.set_exception(Lost("the broker could not store the message"))

    def _return(self, error: Exception, exchange: str, key: str, message: Any) -> None:
        for future in self._take(int(message.correlation_id), False):
            future.set_exception(Unroutable(f"there is no queue for {key}"))

    def _take(self, tag: int, multiple: bool) -> list[Future[None]]:
        self._heard_at = time.monotonic()
        tags = [each for each in self._unconfirmed if each <= tag] if multiple else [tag]
        return [self._unconfirmed.pop(each).future for each in tags if each in self._unconfirmed]

    def _fail_unconfirmed(self, error: amqp.ChannelError) -> None:
        """py-amqp has opened the channel again. The broker does not say which message it meant."""
        failed = sorted(self._unconfirmed.values(), key=lambda each: each.size)
        self._unconfirmed.clear()
        for each in failed:
            if isinstance(error, amqp.NotFound):
                each.future.set_exception(Unroutable(error.reply_text))
            else:
                kind = Forbidden if each is failed[-1] else Lost
                each.future.set_exception(kind(error.reply_text))
        self._ask_for_confirms()

    def _block(self, reason: str) -> None:
        self._blocked = True
        LOG.warning("the broker is short of memory or disk, and takes no messages for now")

    def _unblock(self) -> None:
        self._blocked = False

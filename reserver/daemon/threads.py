"""Ties a daemon's life to its threads.

An exception that ends any thread of the process stops the daemon, and decides its exit status. So
code that cannot go on just raises, on whichever thread it runs.
"""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence

from reserver.errors import ReserverError

LOG = logging.getLogger(__name__)

# A function that serves until the event is set.
Service = Callable[[threading.Event], None]

STOP_SECONDS = 20  # the systemd units allow 30
_POLL_SECONDS = 0.2


def start(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def run_until_stopped(services: Sequence[Service]) -> None:
    """Run each service on a thread until SIGTERM or SIGINT. If a thread dies, stop and raise."""
    stop, signalled = threading.Event(), []
    failures: list[ReserverError] = []

    def died(death: threading.ExceptHookArgs) -> None:
        error, name = death.exc_value, getattr(death.thread, "name", None)
        if not isinstance(error, ReserverError):
            LOG.error("the thread %r died", name, exc_info=error)
            error = ReserverError(f"stopped by an unexpected error: {error!r}")
        failures.append(error)
        stop.set()

    def serve(service: Service) -> None:
        service(stop)
        if not stop.is_set():
            raise ReserverError("a service ended without being told to stop")

    with contextlib.ExitStack() as restore:
        restore.callback(setattr, threading, "excepthook", threading.excepthook)
        threading.excepthook = died
        for number in (signal.SIGTERM, signal.SIGINT):
            # A handler that set the event could interrupt this thread while it holds its lock.
            before = signal.signal(number, lambda received, _: signalled.append(received))
            restore.callback(signal.signal, number, before)
        running = [start("service", serve, each) for each in services]
        while not signalled and not stop.wait(_POLL_SECONDS):
            pass
        stop.set()
        deadline = time.monotonic() + STOP_SECONDS
        for thread in running:
            thread.join(max(0, deadline - time.monotonic()))
    if failures:
        raise failures[0]
    if any(thread.is_alive() for thread in running):
        raise ReserverError(
            f"gave up work that had not finished {STOP_SECONDS:g} s after the signal to stop"
        )
    LOG.info("stopped")

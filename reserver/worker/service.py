"""Puts a worker together."""

import math
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from reserver.conf import Settings
from reserver.errors import Unavailable
from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.worker.api.methods import Api
from reserver.worker.housekeeping import archive
from reserver.worker.runtime.timeouts import Timeouts

if TYPE_CHECKING:
    from reserver.worker.execution.order_sender import AgentLink
    from reserver.worker.execution.runner import Runner
    from reserver.worker.operations.reservations import Bookings

T = TypeVar("T")


def open_ledger(settings: Settings) -> Ledger:
    # A worker that stalls inside a transaction must lose its locks no later than its leases.
    ledger = Ledger(Database(settings.ledger_url, min(5, max(2, math.ceil(settings.lease)))))
    ledger.notifies = settings.notifications_enabled and settings.transport_url is not None
    return ledger


class Service:
    """The API, and behind it the flow runner, which starts when first needed.

    Until then neither taskflow nor NumPy is imported, so a command that only looks is quick.
    """

    def __init__(
        self,
        role: str,
        settings: Settings,
        timeouts: Timeouts,
        ledger: Ledger,
        link: Callable[[], "AgentLink"],
        sweep_every: float | None,
    ) -> None:
        self.name = f"{role}-{settings.host[:200]}-{os.getpid()}"
        self.ledger = ledger
        self.api = Api(ledger, timeouts, self._on_loop, settings.files)
        self._settings, self._timeouts = settings, timeouts
        self._link, self._sweep_every = link, sweep_every
        self._lock = threading.Lock()
        self._started: tuple[Runner, Bookings] | None = None
        self._closed = False

    def start(self) -> "tuple[Runner, Bookings]":
        with self._lock:
            if self._closed:
                raise Unavailable("the worker has stopped")
            if self._started is None:
                from reserver.worker.execution.runner import Runner
                from reserver.worker.operations.reservations import Bookings

                runner = Runner(
                    self.name, self._settings, self._timeouts, self.ledger, self._link()
                )
                self._started = runner, Bookings(runner)
                runner.start(self._sweep_every)
            return self._started

    def settle(self) -> None:
        """One pass of cleanup, if anything is due."""
        now = self.ledger.now()
        if self.ledger.read(
            lambda r: r.due_reservations(now, 1) or r.due_instances(now, 1) or r.queued(1)
        ):
            runner, _ = self.start()
            runner.call(runner.settle)

    def archive(self) -> bool:
        """One batch. Whether there may be more."""
        return archive.archive_some(self.ledger, self._timeouts)

    def stop_waiting(self) -> None:
        """Answer the calls that are waiting for an outcome with what there is."""
        if self._started:
            runner = self._started[0]
            runner.loop.post(lambda: runner.loop.set(runner.stopping))

    def close(self, grace_seconds: float) -> None:
        with self._lock:
            started, self._started, self._closed = self._started, None, True
        if started:
            started[0].stop(grace_seconds)
        self.ledger.close()

    def _on_loop(self, work: Callable[["Bookings"], T]) -> T:
        runner, bookings = self.start()
        return runner.call(lambda: work(bookings))

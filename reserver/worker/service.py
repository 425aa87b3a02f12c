"""Puts a worker together."""

import contextlib
import math
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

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
    from reserver.worker.operations.operations import Operations


def open_ledger(settings: Settings) -> Ledger:
    # A worker that stalls inside a transaction must lose its locks no later than its leases.
    ledger = Ledger(Database(settings.ledger_url, min(5, max(2, math.ceil(settings.lease)))))
    ledger.notifies = settings.notifications_enabled and settings.transport_url is not None
    return ledger


class Service:
    """The API, and behind it the flow runner, which starts when first needed.

    Until then neither taskflow nor NumPy is imported, so a command that only reads is quick.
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
        self.api = Api(ledger, timeouts, self.start, settings)
        self._settings, self._timeouts = settings, timeouts
        self._link, self._sweep_every = link, sweep_every
        self._lock = threading.Lock()
        self._started: tuple[Runner, Operations] | None = None
        self._closed = False

    def start(self) -> "Operations":
        with self._lock:
            if self._closed:
                raise Unavailable("the worker has stopped")
            if self._started is None:
                from reserver.worker.execution.runner import Runner
                from reserver.worker.operations.operations import Operations
                from reserver.worker.runtime.loop import Loop

                loop, link = Loop(self.ledger.monotonic), self._link()
                runner = Runner(self.name, self._settings, self._timeouts, self.ledger, link, loop)
                self._started = runner, Operations(runner)
                if self._sweep_every:
                    loop.spawn(runner.keep_sweeping, self._sweep_every)
                loop.start()
            return self._started[1]

    def settle(self) -> None:
        """One pass of cleanup, if anything is due."""
        now = self.ledger.now()
        if self.ledger.read(
            lambda r: r.due_reservations(now, 1) or r.due_instances(now, 1) or r.queued(1)
        ):
            self.start().settle()

    def archive(self) -> bool:
        """Archive one batch, and say whether there may be more."""
        return archive.archive_some(self.ledger, self._timeouts)

    def stop_waiting(self) -> None:
        """Answer the calls that are waiting for an outcome with what there is."""
        if self._started:
            runner = self._started[0]
            runner.loop.post(runner.stopping.set)

    def abort(self, error: Unavailable) -> None:
        """Give up every flow. Until `recover`, a call that needs the flows gets this error."""
        if started := self._started:
            started[0].loop.abort(str(error))

    def recover(self) -> None:
        """After `abort`, let the next call start afresh. It resumes flows as their leases end."""
        with self._lock:
            if self._started and self._started[0].loop.failure:
                self._started[0].loop.stop()
                self._started = None

    def close(self, grace_seconds: float) -> None:
        with self._lock:
            started, self._started, self._closed = self._started, None, True
        if started:
            with contextlib.suppress(Unavailable):
                started[0].drain(grace_seconds)
            started[0].loop.stop()
        self.ledger.close()

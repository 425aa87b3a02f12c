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
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.storage.records import BookingRecord, InstanceRecord, MaintenanceRecord
from reserver.worker.api.methods import Api
from reserver.worker.housekeeping import archive
from reserver.worker.runtime.timeouts import Timeouts

if TYPE_CHECKING:
    from reserver.worker.execution.order_sender import AgentLink
    from reserver.worker.execution.runner import Runner
    from reserver.worker.operations.operations import Loops


def open_ledger(settings: Settings) -> Ledger:
    # A worker that stalls inside a transaction must lose its locks no later than its leases.
    ledger = Ledger(Database(settings.ledger_url, min(5, max(2, math.ceil(settings.lease)))))
    ledger.notifies = settings.notifications_enabled and settings.transport_url is not None
    return ledger


class Service:
    """The API, and behind it the two loops of flows, which start when first needed.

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
        self._loops: Loops | None = None
        self._runners: list[Runner] = []
        self._closed = False

    def start(self) -> "Loops":
        with self._lock:
            if self._closed:
                raise Unavailable("the worker has stopped")
            if self._loops is None:
                from reserver.worker.execution.runner import Runner
                from reserver.worker.operations.operations import Loops, Operations
                from reserver.worker.runtime.loop import Loop

                same = self.name, self._settings, self._timeouts, self.ledger, self._link()
                bulk = Runner(*same, Loop(self.ledger.monotonic, "bulk loop"))
                quick = Runner(*same, Loop(self.ledger.monotonic, "quick loop"), bulk)
                self._loops, self._runners = (
                    Loops(Operations(quick), Operations(bulk)),
                    [quick, bulk],
                )
                if self._sweep_every:
                    bulk.loop.spawn(bulk.keep_sweeping, self._sweep_every)
                for runner in self._runners:
                    runner.loop.start()
            return self._loops

    def settle(self) -> None:
        """One pass of cleanup, if anything is due."""
        if self.ledger.read(self._has_work, self.ledger.now()):
            self.start().bulk.settle()

    def archive(self) -> bool:
        """Archive one batch, and say whether there may be more."""
        return archive.archive_some(self.ledger, self._timeouts)

    def stop_waiting(self) -> None:
        """Answer the calls that are waiting for an outcome with what there is."""
        for runner in self._runners:
            runner.loop.post(runner.stopping.set)

    def abort(self, error: Unavailable) -> None:
        """Give up every flow. Until `recover`, a call that needs the flows gets this error."""
        for runner in self._runners:
            runner.loop.abort(str(error))

    def recover(self) -> None:
        """After `abort`, let the next call start afresh. It resumes flows as their leases end."""
        with self._lock:
            if any(runner.loop.failure for runner in self._runners):
                for runner in self._runners:
                    runner.loop.stop()
                self._loops, self._runners = None, []

    def close(self, grace_seconds: float) -> None:
        self.stop_waiting()
        with self._lock:
            runners, self._runners, self._closed = self._runners, [], True
        until = self.ledger.monotonic() + grace_seconds
        for runner in runners:
            with contextlib.suppress(Unavailable):
                runner.drain(until - self.ledger.monotonic())
            runner.loop.stop()
        self.ledger.close()

    def _has_work(self, reader: Reader, now: int) -> bool:
        timed = (InstanceRecord, BookingRecord, MaintenanceRecord)
        return bool(
            reader.due_reservations(now, 1)
            or reader.due_instances(now, 1)
            or reader.queued(1)
            or any(reader.due(kind, now, 1) for kind in timed)
            or reader.bookings_on_lost_hosts(self._timeouts.heard_since(now))
        )

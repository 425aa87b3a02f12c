"""The heartbeat of a worker or cleanup daemon, which it gives only while it can do its work."""

import math
import threading
import time
from concurrent import futures
from typing import TYPE_CHECKING

from reserver.rpc.background import in_background

if TYPE_CHECKING:
    from reserver.worker.service import Service

# With the time between two beats, this makes the default lease.
OVERDUE_SECONDS = 10
BULK_SECONDS = 120  # as long as a caller waits for a plan
_WITHDRAW_SECONDS = 4


class Heartbeat:
    def __init__(self, service: "Service", role: str) -> None:
        self._service, self._role = service, role
        self._trying_since = -math.inf  # infinite while no beat is under way
        self._lock, self._withdrawn = threading.Lock(), False
        self._bulk_ping: futures.Future[None] | None = None
        self._bulk_pinged_at = 0.0

    @property
    def overdue(self) -> bool:
        """Whether beats have been failing or hanging for long, or none has been stored yet."""
        return time.monotonic() - self._trying_since > OVERDUE_SECONDS

    def beat(self) -> None:
        self._trying_since = min(self._trying_since, time.monotonic())
        self._ping_loops()
        self._store(stopping=False)
        self._trying_since = math.inf

    def withdraw(self) -> None:
        """Remove the daemon's row, if the ledger allows it soon."""
        futures.wait([in_background(self._store, True)], _WITHDRAW_SECONDS)

    def _ping_loops(self) -> None:
        """A worker's bulk loop may be busy for long. A cleanup daemon has nothing else to do."""
        loops = self._service.start()
        loops.quick.ping()
        if self._bulk_ping is None or self._bulk_ping.done():
            self._bulk_ping, self._bulk_pinged_at = in_background(loops.bulk.ping), time.monotonic()
        if self._role == "cleanup" or time.monotonic() - self._bulk_pinged_at > BULK_SECONDS:
            self._bulk_ping.result()

    def _store(self, stopping: bool) -> None:
        from reserver.worker.queries import overview

        with self._lock:
            if not self._withdrawn:
                self._withdrawn = stopping
                service = self._service
                overview.beat(service.ledger, service.name, self._role, stopping=stopping)

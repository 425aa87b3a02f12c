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
_WITHDRAW_SECONDS = 4


class Heartbeat:
    def __init__(self, service: "Service", role: str) -> None:
        self._service, self._role = service, role
        self._trying_since = -math.inf  # infinite while no beat is under way
        self._lock, self._withdrawn = threading.Lock(), False

    @property
    def overdue(self) -> bool:
        """Whether beats have been failing or hanging for long, or none has been stored yet."""
        return time.monotonic() - self._trying_since > OVERDUE_SECONDS

    def beat(self) -> None:
        self._trying_since = min(self._trying_since, time.monotonic())
        self._service.start().ping()
        self._store(stopping=False)
        self._trying_since = math.inf

    def withdraw(self) -> None:
        """Remove the daemon's row, if the ledger allows it soon."""
        futures.wait([in_background(self._store, True)], _WITHDRAW_SECONDS)

    def _store(self, stopping: bool) -> None:
        from reserver.worker.queries import overview

        with self._lock:
            if not self._withdrawn:
                self._withdrawn = stopping
                service = self._service
                overview.beat(service.ledger, service.name, self._role, stopping=stopping)

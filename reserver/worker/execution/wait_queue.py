"""Requests that wait for room. They are parked, with no owner, and any worker may wake them."""

import functools
from typing import TYPE_CHECKING

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.model import limits
from reserver.model.query import PlacementQuery, Selection
from reserver.model.rules import reservations
from reserver.model.specs.request import Request
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.loop import Signal
from reserver.worker.scheduling.selection_batch import SelectionBatch

if TYPE_CHECKING:
    from reserver.worker.execution.runner import Job, Runner

# Looking at the queue takes at most a tenth of the time, however long it is.
_PAUSE_RATIO = 10


class WaitQueue:
    def __init__(self, runner: "Runner") -> None:
        self.length = 0  # when last seen
        self._runner = runner
        self._looking: Signal | None = None
        self._next_look = 0.0

    def wake(self, *, now: bool = False) -> list["Job"]:
        """Start the flows of those that fit, oldest first, and wait until they hold their room."""
        loop = self._runner.loop
        if self._looking:
            self._looking.wait()
            return []
        if not now and loop.monotonic() < self._next_look:
            return []
        self._looking, began = Signal(loop), loop.monotonic()
        try:
            return self._wake()
        finally:
            self._looking.set()
            self._looking = None
            self._next_look = loop.monotonic() + min(10, (loop.monotonic() - began) * _PAUSE_RATIO)

    def _wake(self) -> list["Job"]:
        runner = self._runner
        queued = runner.ledger.read(Reader.queued, limits.QUEUED)
        self.length = len(queued)
        if not queued:
            return []
        queries = {each.id: PlacementQuery.for_boot(each.spec) for each in queued}
        fitting = runner.selector.rehearse(
            [*queries.values()], functools.partial(_fitting, queries)
        )
        jobs = []
        for unit in runner.records.reservations.many(fitting):
            # One by one, so that they select hosts in the order in which they were rehearsed.
            if unit and (job := runner.take(OpenRecord(runner.records, unit), _still_queued)):
                jobs.append(job)
        for job in jobs:
            job.placed.wait()
        return jobs


def _still_queued(unit: UnitOfWork, now: int) -> bool:
    return reservations.queued(unit.reservation)


def _fitting(queries: dict[str, PlacementQuery], batch: SelectionBatch) -> list[str]:
    """Each takes its room before the next is tried, so two workers would wake the same ones."""
    fitting: list[str] = []
    rejected: list[Request] = []
    for id, query in queries.items():
        alike = replace(query.request, key=None, name=None, ttl=None, queue_for=None)
        if alike in rejected[-100:]:
            continue
        if isinstance(batch.select(query), Selection):
            fitting.append(id)
        else:
            rejected.append(alike)
    return fitting

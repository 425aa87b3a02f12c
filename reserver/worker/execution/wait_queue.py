"""Requests that wait for room. They are parked, with no owner, and any worker may wake them."""

import functools
from collections.abc import Callable

from msgspec.structs import replace

from reserver.ledger.store import Ledger
from reserver.model import limits
from reserver.model.rules import reservations
from reserver.model.specs.request import Request
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.job import Job
from reserver.worker.lease import Tools
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.loop import Signal
from reserver.worker.scheduling.selection_batch import Selection, SelectionBatch, Wish, first_wish

# Looking at the queue takes at most a tenth of the time, however long it is.
_PAUSE_RATIO = 10

Take = Callable[[OpenRecord, Callable[[UnitOfWork, int], bool]], Job | None]


class Queue:
    def __init__(self, ledger: Ledger, tools: Tools, take: Take) -> None:
        self.length = 0  # when last seen
        self._ledger, self._tools, self._take = ledger, tools, take
        self._looking: Signal | None = None
        self._rested_at = 0.0

    def look(self, *, now: bool = False) -> list[Job]:
        """Wake those that fit, oldest first, and give their jobs once they have chosen."""
        loop = self._tools.loop
        if self._looking:
            loop.join(self._looking)
            return []
        if not now and loop.monotonic() < self._rested_at:
            return []
        self._looking, began = Signal(), loop.monotonic()
        try:
            return self._wake()
        finally:
            loop.set(self._looking)
            self._looking = None
            self._rested_at = loop.monotonic() + min(10, (loop.monotonic() - began) * _PAUSE_RATIO)

    def _wake(self) -> list[Job]:
        tools = self._tools
        queued = self._ledger.read(lambda reader: reader.queued(limits.QUEUED))
        self.length = len(queued)
        if not queued:
            return []
        wishes = {each.id: first_wish(each.spec) for each in queued}
        fitting = tools.placer.rehearse(list(wishes.values()), functools.partial(_fitting, wishes))
        jobs = []
        for unit in tools.desk.reservations.many(fitting):
            # One by one, so that they choose in the order in which they were rehearsed.
            if unit and (job := self._take(OpenRecord(tools.desk, unit), _still_queued)):
                jobs.append(job)
        for job in jobs:
            tools.loop.join(job.placed)
        return jobs


def _still_queued(unit: UnitOfWork, now: int) -> bool:
    return reservations.queued(unit.reservation)


def _fitting(wishes: dict[str, Wish], round: SelectionBatch) -> list[str]:
    """Each takes its room before the next is asked, so two workers would wake the same ones."""
    fitting: list[str] = []
    refused: list[Request] = []
    for id, wish in wishes.items():
        alike = replace(wish.request, key=None, name=None, ttl=None, queue_for=None)
        if alike in refused[-100:]:
            continue
        if isinstance(round.choose(wish), Selection):
            fitting.append(id)
        else:
            refused.append(alike)
    return fitting

"""Requests that wait for room. They are parked, with no owner, and any worker may wake them."""

from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.model import limits
from reserver.model.query import Placement, PlacementQuery, Rejection
from reserver.model.rules import reservations
from reserver.model.storage.records import ReservationRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.scheduler.new_room import Shortfalls
from reserver.worker.execution.queue_head import Queued, QueueHead
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.loop import Signal
from reserver.worker.scheduling import preemption, slots
from reserver.worker.scheduling.selection_batch import SelectionBatch

if TYPE_CHECKING:
    from reserver.worker.execution.runner import Job, Runner

# Looking at the queue takes at most a tenth of the time, however long it is.
_PAUSE_RATIO = 10


class WaitQueue:
    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self._looking: Signal | None = None
        self._next_look = 0.0
        self._waiting: dict[str, Queued] = {}  # by id, in the queue's order
        self._head = QueueHead(runner)
        self._shortfalls: Shortfalls | None = None

    @property
    def length(self) -> int:
        """When it was last read."""
        return len(self._waiting)

    def wake_soon(self) -> None:
        """Any thread may call this."""
        loop = self._runner.loop
        loop.post(lambda: loop.spawn(self.wake))

    def wake(self, *, now: bool = False) -> list["Job"]:
        """Start the flows of those that fit, in order, and wait until they hold their room."""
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
        self._waiting = waiting = runner.ledger.read(self._read)
        if not waiting:
            self._shortfalls = None
            return []
        if self._head.tend(waiting):
            self._waiting = waiting = runner.ledger.read(self._read)
        distinct = {each.alike: each.query for each in waiting.values()}
        fitting = runner.selector.rehearse([*distinct.values()], self._fitting)
        jobs = []
        for unit in runner.records.reservations.many(fitting):
            # One by one, so that they select hosts in the order in which they were rehearsed.
            if unit and (job := runner.take(OpenRecord(runner.records, unit), _still_queued)):
                jobs.append(job)
        for job in jobs:
            job.placed.wait()
        return jobs

    def _read(self, reader: Reader) -> dict[str, Queued]:
        """Only the requests that are new or changed are read whole."""
        queued, known = reader.queued(limits.QUEUED), self._waiting
        new = (id for id, rev in queued if id not in known or known[id].rev != rev)
        read = {id: _waiting(each) for id, each in reader.records(ReservationRecord, new).items()}
        return {id: read.get(id) or known[id] for id, _ in queued}

    def _fitting(self, batch: SelectionBatch) -> list[str]:
        """Each takes its room before the next is tried, so two workers would wake the same ones."""
        scheduler = batch.scheduler
        # What a plug-in filter passes may change at any time.
        if self._shortfalls is None or scheduler.has_plugin_filters:
            self._shortfalls = Shortfalls(scheduler.snapshot)
        shortfalls, fitting = self._shortfalls, list[str]()
        shortfalls.keep_only({each.shape for each in self._waiting.values()})
        not_allowed: set[bytes] = set()  # by quota or group
        without_room: set[bytes] = set()
        for id, (_, query, alike, shape, *_) in self._waiting.items():
            if alike in not_allowed or shape in without_room:
                continue
            if query.request.booking:
                in_slot = slots.select(query, batch)
                if isinstance(in_slot, Rejection) and in_slot.cause == "no-capacity":
                    not_allowed.add(alike)
                else:
                    fitting.append(id)
            elif isinstance(allowed := batch.restrict(query), Rejection):
                not_allowed.add(alike)
            elif not shortfalls.may_fit(shape, allowed, not fitting, _sees_more(query, batch)):
                without_room.add(shape)
            elif isinstance(found := _fit(allowed, batch), int):
                without_room.add(shape)
                if not fitting:  # whose flows might not take that room after all
                    shortfalls.note(shape, allowed, found)
            else:
                batch.claim(query, found)
                fitting.append(id)
        return fitting


def _sees_more(query: PlacementQuery, batch: SelectionBatch) -> bool:
    """Whether it may get room that the snapshot shows as taken."""
    request, timelines = query.request, batch.timelines
    is_special = query.earmark or request.lifetime or request.preemptible or not request.keeps_disk
    return bool(timelines.yielding or (timelines.promised and is_special))


def _fit(query: PlacementQuery, batch: SelectionBatch) -> list[Placement] | int:
    found = batch.fit_or_shortfall(query)
    if isinstance(found, int) and batch.timelines.yielding:
        return preemption.fit_by_evicting(query, batch) or found
    return found


def _still_queued(unit: UnitOfWork, now: int) -> bool:
    return reservations.queued(unit.reservation)


def _waiting(reservation: ReservationRecord) -> Queued:
    spec = reservation.spec
    ttl = spec.ttl if spec.lifetime else None  # Its interval includes its hold.
    query = PlacementQuery.for_boot(replace(spec, key=None, name=None, ttl=ttl, queue_for=None))
    if reservation.earmark:
        query = replace(query, owner=reservation.id, earmark=reservation.earmark)
    shape = query if spec.group else replace(query, request=replace(query.request, project=""))
    keys = msgspec.json.encode(query), msgspec.json.encode(shape)
    return Queued(reservation.rev, query, *keys, reservation.created_at, reservation.expected_at)

"""Runs one flow for each reservation that this process owns, and takes up what is overdue."""

import collections
import contextlib
import functools
import importlib
import logging
from collections.abc import Callable, Container
from typing import NamedTuple

from flows.engine import Engines
from reserver.conf import Settings
from reserver.errors import NotFound, Unavailable
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import ids, limits
from reserver.model.kinds import KINDS
from reserver.model.query import Hints
from reserver.model.rules import reservations
from reserver.model.states import ENDED
from reserver.model.storage.unit_of_work import Rule, UnitOfWork
from reserver.worker.execution.lease import Lease
from reserver.worker.execution.move_throttle import MoveThrottle
from reserver.worker.execution.order_sender import AgentLink, OrderSender
from reserver.worker.execution.wait_queue import WaitQueue
from reserver.worker.queries import diagnosis
from reserver.worker.runtime.batched_ledger import BatchedLedger, NewReservation, OpenRecord
from reserver.worker.runtime.loop import Loop, Signal, on_loop
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling.host_selector import HostSelector

LOG = logging.getLogger(__name__)

# A sweep reads many rows and takes few of them, or every daemon would fight over the same ones.
_SWEEP_READS, _SWEEP_TAKES = 1000, 100
_BACKLOG_SECONDS = 0.05
_NO_HINTS = Hints()


class Job(NamedTuple):
    """One run of a reservation's flow."""

    lease: Lease
    placed: Signal  # its first selection of hosts has been stored
    ended: Signal


class Timer(NamedTuple):
    """Work that falls due by the clock."""

    due: Callable[[Reader, int, int], list[str]]  # ids, given the time and a limit
    work: Callable[[str], None]


class Runner:
    """Each loop of a worker, a cleanup daemon or an embedded command has one."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        timeouts: Timeouts,
        ledger: Ledger,
        link: AgentLink,
        loop: Loop,
        bulk: "Runner | None" = None,
    ) -> None:
        """`bulk` is another runner of this process, which sweeps and keeps the queue for both."""
        self.name, self.timeouts, self.ledger, self.loop = name, timeouts, ledger, loop
        self.records = BatchedLedger(ledger, loop)
        self.selector: HostSelector = HostSelector(
            ledger, loop, settings, timeouts, bulk.selector if bulk else None
        )
        self.sender = OrderSender(self.records, link, timeouts)
        self.queue: WaitQueue = bulk.queue if bulk else WaitQueue(self)
        self.jobs: dict[str, Job] = {}
        self.jobs_in_process: list[Container[str]] = bulk.jobs_in_process if bulk else []
        self.jobs_in_process.append(self.jobs)
        # The states of the last few whose flows ended here with nothing left to wait for.
        self.ended: collections.OrderedDict[str, str] = collections.OrderedDict()
        self.stopping = Signal(loop)
        self.timers = [
            Timer(Reader.due_reservations, self._resume),
            Timer(Reader.due_instances, self.sender.resend),
        ]
        self._throttle = MoveThrottle(loop, settings.per_host)
        self._engines = functools.cache(_engines)
        self._sweeping: dict[str, Signal] = {}

    def lease_ms(self) -> int:
        return self.timeouts.lease_under_load_ms(self.records.write_ms)

    def run(self, record: OpenRecord, hints: Hints = _NO_HINTS) -> Job:
        """Start the flow of a reservation that is new, or whose lease has just been stored."""
        lease, placed = Lease(self.name, self.timeouts, record), Signal(self.loop)
        job = Job(lease, placed, self.loop.spawn(self._run, lease, placed, hints))
        self.jobs[lease.reservation.id] = job
        return job

    def take(self, record: OpenRecord, rule: Rule[bool]) -> Job | None:
        """Apply a rule. If it gives True, take the lease in the same write and start the flow."""

        def take(unit: UnitOfWork, now: int) -> bool:
            if wanted := rule(unit, now):
                reservations.take(unit.reservation, now, self.name, self.lease_ms())
            return wanted

        return self.run(record) if record.write(take) else None

    def sweep(self) -> list[Signal]:
        """Start on what is due, such as expired leases, expired holds and unanswered orders."""
        now = self.ledger.now()
        limit = _SWEEP_READS + len(self._sweeping)
        due = self.ledger.read(lambda r: [(t.due(r, now, limit), t.work) for t in self.timers])
        return [started for ids, work in due for started in self._take_up(ids, work)]

    def keep_sweeping(self, seconds: float) -> None:
        while not self.stopping.is_set:
            try:
                started = self.sweep()
                self.queue.wake()
            except Exception as error:
                LOG.warning("cannot sweep: %s", error, exc_info=not isinstance(error, Unavailable))
                started = []
            backlog = len(started) >= _SWEEP_TAKES
            self.stopping.wait(min(seconds, _BACKLOG_SECONDS) if backlog else seconds)

    @on_loop
    def ping(self) -> None:
        """It returns only if the loop is turning."""

    @on_loop
    def settle(self) -> None:
        """One pass of cleanup: start on all that is due, and wait for it."""
        while True:
            started = self.sweep()
            for ended in list(self._sweeping.values()):  # the periodic sweep may have come first
                ended.wait()
            if len(started) < _SWEEP_TAKES:
                break
        for job in self.queue.wake(now=True):
            job.ended.wait()

    @on_loop
    def drain(self, seconds: float) -> None:
        """Let the flows finish, and hand back the leases of those that do not."""
        self.stopping.set()
        until = self.loop.monotonic() + seconds
        while self.loop.spawned > 1 and self.loop.monotonic() < until:
            self.loop.sleep(0.002)
        for ended in [self.loop.spawn(self._hand_back, job.lease) for job in self.jobs.values()]:
            ended.wait(5)

    def _run(self, lease: Lease, placed: Signal, hints: Hints) -> None:
        id, flow = lease.reservation.id, KINDS[lease.reservation.kind].flow
        store = {"lease": lease, "placed": placed, "hints": hints}
        store |= {"selector": self.selector, "sender": self.sender, "throttle": self._throttle}
        try:
            self._engines(flow).run(store)
            self._remember(lease)
        except Exception as error:
            lease.failure = error
            raise
        finally:
            if isinstance(lease.record, NewReservation):
                lease.record.stored_or_ended.set()
            placed.set()
            self._throttle.leave(lease)
            if id in self.jobs and self.jobs[id].lease is lease:
                del self.jobs[id]

    def _remember(self, lease: Lease) -> None:
        final = lease.all_stored and lease.reservation.state in ENDED
        if final and diagnosis.has_outcome(lease.unit, self.ledger.now(), self.timeouts):
            self.ended[lease.reservation.id] = lease.reservation.state
            if len(self.ended) > limits.FLOWS:
                self.ended.popitem(last=False)

    def _take_up(self, due: list[str], work: Callable[[str], None]) -> list[Signal]:
        def run(id: str) -> None:
            try:
                with contextlib.suppress(NotFound):
                    work(id)
            finally:
                del self._sweeping[id]

        taken = (*self.jobs_in_process, self._sweeping)
        free = [id for id in due if not any(id in each for each in taken)]
        if len(free) > _SWEEP_TAKES:  # each daemon then takes a different part
            free = sorted(free, key=lambda id: ids.derived(self.name, id))[:_SWEEP_TAKES]
        started = {id: self.loop.spawn(run, id) for id in free}
        self._sweeping |= started
        return list(started.values())

    def _resume(self, id: str) -> None:
        def overdue(unit: UnitOfWork, now: int) -> bool:
            reservation = unit.reservation
            if reservation.due_at is None or reservation.due_at > now:
                return False
            if reservation.owner:
                detail = f"taken over from {reservation.owner}, whose lease expired"
                reservations.note(reservation, now, self.name, detail)
            return True

        if job := self.take(self.records.open(id), overdue):
            job.ended.wait()

    def _hand_back(self, lease: Lease) -> None:
        def hand_back(unit: UnitOfWork, now: int) -> None:
            if unit.reservation.owner and unit.reservation.fencing_token == lease.fencing_token:
                reservations.let_go(unit.reservation, now)

        self.records.open(lease.reservation.id).write(hand_back)


def _engines(flow: str) -> Engines:
    return Engines(importlib.import_module(f"flows.{flow}").flow)

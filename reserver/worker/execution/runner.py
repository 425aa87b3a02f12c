"""Runs one flow for each reservation that this process owns, and takes up what is due."""

import collections
import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import TypeVar

import flows.boot
import flows.move
from flows.engine import Engines
from reserver.conf import Settings
from reserver.errors import NotFound, Unavailable
from reserver.ledger.store import Ledger
from reserver.model import ids, limits
from reserver.model.rules import reservations
from reserver.model.states import ENDED
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.boot import BootJob
from reserver.worker.execution.move_throttle import MoveThrottle
from reserver.worker.execution.order_sender import AgentLink, OrderSender
from reserver.worker.execution.wait_queue import Queue
from reserver.worker.job import Job
from reserver.worker.lease import Tools
from reserver.worker.move import MoveJob
from reserver.worker.queries import diagnosis
from reserver.worker.runtime.batched_ledger import BatchedLedger, OpenRecord
from reserver.worker.runtime.loop import Loop, Signal
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling.host_selector import HostSelector

LOG = logging.getLogger(__name__)

T = TypeVar("T")

# A sweep looks at many, and takes few: otherwise every daemon would fight over the same rows.
_SWEEP_SIGHT, _SWEEP_BATCH = 1000, 100
_BACKLOG_SECONDS = 0.05


class Runner:
    """Workers, the cleanup daemon and embedded commands each have one.

    `start`, `call` and `stop` are for other threads; the rest runs on the loop.
    """

    def __init__(
        self, name: str, settings: Settings, timeouts: Timeouts, ledger: Ledger, link: AgentLink
    ) -> None:
        self.ledger = ledger
        self.loop = loop = Loop(ledger.monotonic)
        desk = BatchedLedger(ledger, loop)
        placer = HostSelector(ledger, loop, settings, timeouts)
        courier, lanes = (
            OrderSender(desk, loop, link, timeouts),
            MoveThrottle(loop, settings.per_host),
        )
        self.tools = Tools(name, timeouts, loop, desk, placer, courier, lanes)
        self.jobs: dict[str, Job] = {}
        # The states of the last few whose flows ended here with nothing left to wait for.
        self.ended: collections.OrderedDict[str, str] = collections.OrderedDict()
        self.queue = Queue(ledger, self.tools, self.take)
        self.stopping = Signal()
        self._engines: dict[type[Job], Engines] = {
            BootJob: Engines(flows.boot.flow),
            MoveJob: Engines(flows.move.flow),
        }
        self._sweeping: set[str] = set()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="flows", daemon=True)

    def start(self, sweep_every: float | None) -> None:
        self._thread.start()
        if sweep_every:
            self.loop.submit(functools.partial(self.keep_sweeping, sweep_every))

    def call(self, work: Callable[[], T]) -> T:
        future = self.loop.submit(work)
        while True:
            with contextlib.suppress(TimeoutError):
                return future.result(timeout=1)
            if not self._thread.is_alive() and not future.done():
                raise Unavailable("the worker has stopped")

    def stop(self, grace_seconds: float) -> None:
        """Let the flows finish, and hand back the leases of those that do not."""
        with contextlib.suppress(Unavailable):
            self.call(functools.partial(self._drain, grace_seconds))
        self.loop.post(lambda: setattr(self, "_stopped", True))
        self._thread.join()

    def run(self, job: Job) -> Job:
        """Run the flow of a reservation whose lease has just been stored."""
        id = job.reservation.id
        self.jobs[id] = job

        def run() -> None:
            try:
                self._engines[type(job)].run(job)
                self._remember(job)
            except Exception:
                job.intact = False
                raise
            finally:
                job.close()
                if self.jobs.get(id) is job:
                    del self.jobs[id]

        job.ended = self.loop.spawn(run)
        return job

    def take(self, file: OpenRecord, should: Callable[[UnitOfWork, int], bool]) -> Job | None:
        """Apply a rule, and if it says so take the lease in the same write and run the flow."""

        def take(unit: UnitOfWork, now: int) -> bool:
            if wanted := should(unit, now):
                tools = self.tools
                reservations.take(unit.reservation, now, tools.name, tools.lease_ms())
            return wanted

        if not file.edit(take):
            return None
        return self.run(
            (BootJob if file.unit.reservation.kind == "boot" else MoveJob)(self.tools, file)
        )

    def sweep(self) -> list[Signal]:
        """Start on what is due: lapsed leases, expired holds and unanswered orders."""
        now = self.ledger.now()
        limit = _SWEEP_SIGHT + len(self._sweeping)
        lapsed, unanswered = self.ledger.read(
            lambda r: (r.due_reservations(now, limit), r.due_instances(now, limit))
        )
        resend = self.tools.courier.resend
        return [self._once(id, self._resume) for id in self._share(lapsed)] + [
            self._once(id, resend) for id in self._share(unanswered)
        ]

    def settle(self) -> None:
        """One pass of cleanup: start on all that is due, and wait for it."""
        while True:
            started = self.sweep()
            for ended in started:
                self.loop.join(ended)
            if len(started) < _SWEEP_BATCH:
                break
        for job in self.queue.look(now=True):
            self.loop.join(job.ended)

    def keep_sweeping(self, seconds: float) -> None:
        while not self.stopping.is_set:
            try:
                started = self.sweep()
                self.queue.look()
            except Exception as error:
                LOG.warning("cannot sweep: %s", error, exc_info=not isinstance(error, Unavailable))
                started = []
            backlog = len(started) >= _SWEEP_BATCH
            self.loop.wait(self.stopping, min(seconds, _BACKLOG_SECONDS) if backlog else seconds)

    def _share(self, due: list[str]) -> list[str]:
        free = [id for id in due if id not in self.jobs and id not in self._sweeping]
        if len(free) > _SWEEP_BATCH:
            free.sort(key=lambda id: ids.derived(self.tools.name, id))
        return free[:_SWEEP_BATCH]

    def _remember(self, job: Job) -> None:
        unit, reservation = job.file.unit, job.reservation
        final = job.intact and reservation.state in ENDED
        if final and diagnosis.has_outcome(unit, self.ledger.now(), self.tools.timeouts):
            self.ended[reservation.id] = reservation.state
            if len(self.ended) > limits.FLOWS:
                self.ended.popitem(last=False)

    def _once(self, id: str, job: Callable[[str], object]) -> Signal:
        def run() -> None:
            try:
                with contextlib.suppress(NotFound):
                    job(id)
            finally:
                self._sweeping.discard(id)

        self._sweeping.add(id)
        return self.loop.spawn(run)

    def _resume(self, id: str) -> None:
        def lapsed(unit: UnitOfWork, now: int) -> bool:
            reservation = unit.reservation
            if reservation.due_at is None or reservation.due_at > now:
                return False
            if reservation.owner:
                detail = f"taken over from {reservation.owner}, whose lease lapsed"
                reservations.note(reservation, now, self.tools.name, detail)
            return True

        if job := self.take(self.tools.desk.open(id), lapsed):
            self.loop.join(job.ended)

    def _serve(self) -> None:
        self.loop.run_until(lambda: self._stopped)
        self.loop.abandon()

    def _drain(self, seconds: float) -> None:
        self.loop.set(self.stopping)
        until = self.loop.monotonic() + seconds
        while self.loop.jobs > 1 and self.loop.monotonic() < until:
            self.loop.sleep(0.002)
        handing = [functools.partial(self._hand_back, job) for job in self.jobs.values()]
        for ended in [self.loop.spawn(each) for each in handing]:
            self.loop.wait(ended, 5)

    def _hand_back(self, job: Job) -> None:
        def hand_back(unit: UnitOfWork, now: int) -> None:
            reservation = unit.reservation
            if reservation.owner and reservation.fencing_token == job.fencing_token:
                reservations.let_go(reservation, now)

        self.tools.desk.open(job.reservation.id).edit(hand_back)

"""Waits for reservations to have their outcomes, whichever worker runs their flows."""

from collections.abc import Sequence
from typing import NamedTuple

from reserver.errors import NotFound
from reserver.model.rules import host_status
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.execution.runner import Job, Runner
from reserver.worker.queries import diagnosis
from reserver.worker.runtime.loop import on_loop

_POLL_SECONDS = (0.01, 0.25)  # at first, and at most


class Outcome(NamedTuple):
    unit: UnitOfWork
    done: bool  # there is nothing more to wait for


class Waiter:
    def __init__(self, runner: Runner) -> None:
        self._runner, self.loop = runner, runner.loop

    def wait_until_placed(self, ids: list[str]) -> None:
        for id in ids:
            if job := self._runner.jobs.get(id):
                job.placed.wait()

    @on_loop
    def states(self, ids: Sequence[str], seconds: float) -> dict[str, str]:
        """Wait as `wait` does, and give only the states of those that are done."""
        ended = self._runner.ended
        known = {id: ended[id] for id in ids if id in ended}
        outcomes = self.wait([id for id in ids if id not in known], seconds)
        return known | {u.reservation.id: u.reservation.state for u, done in outcomes if done}

    @on_loop
    def wait(self, ids: Sequence[str], seconds: float) -> list[Outcome]:
        """Wait until all are done, or the time is up."""
        loop, runner = self.loop, self._runner
        until, pause = loop.monotonic() + seconds, _POLL_SECONDS[0]
        outcomes: dict[str, Outcome] = {}
        todo = list(dict.fromkeys(ids))
        while True:
            local = [job for id in todo if (job := runner.jobs.get(id))]
            look_again = min(until, loop.monotonic() + 1)
            for job in local:
                job.ended.wait(look_again - loop.monotonic())
            outcomes |= {id: self.outcome(unit) for id, unit in self._units(todo, local).items()}
            todo = [id for id in todo if not outcomes[id].done]
            if not todo or loop.monotonic() >= until or runner.stopping.is_set:
                return [outcomes[id] for id in ids]
            loop.sleep(min(pause, until - loop.monotonic()))
            pause = min(pause * 1.5, _POLL_SECONDS[1])

    def outcome(self, unit: UnitOfWork) -> Outcome:
        runner = self._runner
        return Outcome(unit, diagnosis.has_outcome(unit, runner.ledger.now(), runner.timeouts))

    def _units(self, ids: list[str], local: list[Job]) -> dict[str, UnitOfWork]:
        """A flow that has just ended here saves reading its reservation back."""
        ended = (job.lease for job in local if job.ended.is_set and job.lease.all_stored)
        units = {lease.reservation.id: lease.unit for lease in ended if self._is_recent(lease.unit)}
        unknown = [id for id in ids if id not in units]
        for id, unit in zip(unknown, self._runner.records.reservations.many(unknown), strict=True):
            if unit is None:
                raise NotFound(f"no reservation has the id {id!r}")
            units[id] = unit
        return units

    def _is_recent(self, unit: UnitOfWork) -> bool:
        """A flow that read its hosts long ago would have them all look silent."""
        now, down_ms = self._runner.records.now(), self._runner.timeouts.down_ms
        return not any(host_status.silent_for(r, now, down_ms) for r in unit.routes.values())

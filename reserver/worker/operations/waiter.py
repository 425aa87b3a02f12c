"""Waits, on the runner's loop, for reservations to have their outcomes."""

from collections.abc import Sequence

from reserver.errors import NotFound
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.execution.runner import Runner
from reserver.worker.job import Job
from reserver.worker.queries import diagnosis

_POLL_SECONDS = (0.01, 0.25)  # at first, and at most


class Waiter:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._tools = runner, runner.tools
        self._desk, self._loop = runner.tools.desk, runner.loop

    def placement(self, ids: list[str]) -> None:
        for id in ids:
            if job := self._runner.jobs.get(id):
                self._loop.join(job.placed)

    def states(self, ids: Sequence[str], seconds: float) -> dict[str, str]:
        """The state of each that has its outcome; once all have, or the time is up."""
        ended = self._runner.ended
        known = {id: ended[id] for id in ids if id in ended}
        results = self.wait([id for id in ids if id not in known], seconds)
        return known | {c.reservation.id: c.reservation.state for c, done in results if done}

    def wait(self, ids: Sequence[str], seconds: float) -> list[tuple[UnitOfWork, bool]]:
        """Each reservation, and whether it has its outcome; once all have, or the time is up."""
        loop, timeouts = self._loop, self._tools.timeouts
        until, pause = loop.monotonic() + seconds, _POLL_SECONDS[0]
        results: dict[str, tuple[UnitOfWork, bool]] = {}
        todo = list(dict.fromkeys(ids))
        while True:
            local = [job for id in todo if (job := self._runner.jobs.get(id))]
            look_again = min(until, loop.monotonic() + 1)
            for job in local:
                loop.wait(job.ended, look_again - loop.monotonic())
            units = self._cases(todo, local)
            now = self._desk.now()
            for id, unit in units.items():
                results[id] = (unit, diagnosis.has_outcome(unit, now, timeouts))
            todo = [id for id in todo if not results[id][1]]
            if not todo or loop.monotonic() >= until or self._runner.stopping.is_set:
                return [results[id] for id in ids]
            loop.sleep(min(pause, until - loop.monotonic()))
            pause = min(pause * 1.5, _POLL_SECONDS[1])

    def _cases(self, ids: list[str], local: list[Job]) -> dict[str, UnitOfWork]:
        """A flow that has just ended here saves reading its reservation back."""
        units = {j.reservation.id: j.file.unit for j in local if j.ended.is_set and j.intact}
        unknown = [id for id in ids if id not in units]
        for id, unit in zip(unknown, self._desk.reservations.many(unknown), strict=True):
            if unit is None:
                raise NotFound(f"no reservation has the id {id!r}")
            units[id] = unit
        return units

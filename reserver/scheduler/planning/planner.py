"""The planner's entry point. It places greedily, and searches where that leaves a move out."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from reserver.scheduler.planning import exact, order
from reserver.scheduler.planning.problem import Fleet, Job, Move, Option, Step
from reserver.scheduler.planning.program import Work
from reserver.scheduler.planning.subproblem import Subproblem

_MOST_SEARCHES = 4


def plan(fleet: Fleet, jobs: Sequence[Job], work: Work | None = None) -> "Planner":
    """Give the hardest jobs first. The fleet is left as it is once the steps have ended."""
    planner = Planner(fleet, jobs, work or Work())
    planner.place(jobs)
    planner.search()
    return planner


class Planner:
    def __init__(self, fleet: Fleet, jobs: Sequence[Job], work: Work) -> None:
        self.steps: list[Step] = []  # in an order in which each fits
        self.is_best = False  # whether it is proved that no plan makes more of the moves
        self._fleet, self._jobs, self._work, self._start = fleet, jobs, work, fleet.mark()
        self._wanted = dict.fromkeys(move for job in jobs for move in job)

    @property
    def left(self) -> list[Move]:
        made = {move for step in self.steps for move in step.moves}
        return [move for move in self._wanted if move not in made]

    @property
    def left_jobs(self) -> list[Job]:
        """Once some moves of a job are made, the others can only follow one by one."""
        left, found = set(self.left), list[Job]()
        for job in self._jobs:
            found += [job] if left.issuperset(job) else [(move,) for move in job if move in left]
        return found

    def dependencies(self) -> list[list[int]]:
        """For each step, the positions of those that must have ended before it begins."""
        return order.dependencies(self.steps, self._fleet.room)

    def place(self, jobs: Iterable[Job], planned: Mapping[Move, Option] = {}) -> None:
        """Add the jobs that fit. Freed room comes last, because its use makes a move wait."""
        while jobs:
            begun, left = [], []
            for job in jobs:
                if options := self._fleet.place(job, [planned[m] for m in job if m in planned]):
                    begun.append(Step(job, tuple(options)))
                else:
                    left.append(job)
            for step in begun:
                self._fleet.finish(step)
            self.steps += begun
            jobs = left if begun else []

    def search(self, others: Sequence[Job] = ()) -> None:
        """Look for a plan that leaves fewer moves out, and that moves others only to make room."""
        self.is_best, hard = not self.left, set(self.left)
        best = self.steps
        for _ in range(0 if self.is_best else _MOST_SEARCHES):
            self.undo()
            most = self._search_around(hard, best, others)
            newly_left = set(self.left) - hard
            if self._count(self.steps) > self._count(best):
                best = self.steps
            self.is_best = self._count(best) == most and self._fleet.is_exact
            if self.is_best or not (self.steps and newly_left):
                break
            hard |= newly_left
        if self.steps is not best:
            self.undo()
            self.follow(best)

    def follow(self, steps: Sequence[Step]) -> bool:
        """The fleet checks each step by its own rules, so a wrong option cannot reach a plan."""
        before = len(self.steps)
        for step in steps:
            self.place([step.moves], dict(zip(*step, strict=True)))
        return len(self.steps) == before + len(steps)

    def undo(self) -> None:
        self._fleet.undo(self._start)
        self.steps = []

    def _search_around(
        self, hard: Collection[Move], best: list[Step], others: Sequence[Job]
    ) -> int | None:
        """Follow a plan that may be better than the best. Give the most that any plan can move."""
        part = Subproblem(self._fleet, [*self._jobs, *others], self._wanted, best, self._work)
        part.gather(job for job in self._jobs if any(move in hard for move in job))
        rest = [step for step in best if step.moves[0] not in part.options]
        made = {move for step in best for move in step.moves}
        answer = exact.Answer([], True)
        if any(part.options.get(move) for move in self._wanted if move not in made):
            problem = exact.Problem(part.jobs, part.options, self._wanted, part.room)
            answer = exact.search(problem, self._count(best) - self._count(rest) + 1, self._work)
        if not self.follow(answer.steps):
            self.undo()
            return None
        if answer.steps:
            planned = {move: option for step in rest for move, option in zip(*step, strict=True)}
            self.place([step.moves for step in rest], planned)
            left = set(self.left)
            self.place([step.moves for step in rest if step.moves[0] in left])
        most = max(self._count(best), self._count(answer.steps + rest))
        return most if answer.is_proved and part.is_complete else None

    def _count(self, steps: Iterable[Step]) -> int:
        return sum(move in self._wanted for step in steps for move in step.moves)

"""Finds the moves that compete with those left out, so that the search can leave the rest alone."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Sequence

from reserver.scheduler.planning.exact import MOST_OPTIONS
from reserver.scheduler.planning.problem import Fleet, Job, Move, Option, Step
from reserver.scheduler.planning.program import Work

_MANY_HOSTS = 16


class Subproblem:
    """Make it while the fleet is as it was before the steps."""

    def __init__(
        self,
        fleet: Fleet,
        jobs: Sequence[Job],
        wanted: Collection[Move],
        steps: Sequence[Step],
        work: Work,
    ) -> None:
        self.jobs: list[Job] = []
        self.options: dict[Move, list[Option]] = {}
        # Whether no plan for all the jobs makes more of these moves than a plan for these alone.
        self.is_complete = True
        self._fleet, self._wanted, self._work, self._size = fleet, wanted, work, 0
        self._chosen = {m: o for step in steps for m, o in zip(*step, strict=True)}
        self._freed, self._kept = Counter[Hashable](), Counter[Hashable]()
        self._taking: defaultdict[Hashable, list[Job]] = defaultdict(list)
        self._freeing: defaultdict[Hashable, list[Job]] = defaultdict(list)
        for job in jobs:
            for move in job:
                self._freed.update(frees := fleet.frees(move))
                for limit in frees:
                    self._freeing[limit].append(job)
                for limit in self._chosen[move].takes if move in self._chosen else ():
                    self._taking[limit].append(job)
        self._sources = dict.fromkeys(filter(None, (fleet.source(m) for j in jobs for m in j)))

    def gather(self, left: Iterable[Job]) -> None:
        """Breadth first, so that a bound cuts off the moves that matter least."""
        queue = deque(dict.fromkeys(left))
        seen, needed, skipped = set(queue), set(queue), set()
        while queue:
            job = queue.popleft()
            if job not in needed and self._fits_anyway(job):
                skipped.add(job)
                continue
            if not self._add(job):
                self._keep_the_rest(skipped)
                return
            taken = dict.fromkeys(limit for move in job for limit in self._limits(move))
            freed = (limit for move in job for limit in self._fleet.frees(move))
            rivals = [each for limit in (*taken, *freed) for each in self._taking.get(limit, ())]
            helpers = [each for limit in taken for each in self._freeing.get(limit, ())]
            needed.update(helpers)
            for other in helpers + rivals:
                if other not in seen or (other in skipped and other in needed):
                    seen.add(other)
                    skipped.discard(other)
                    queue.append(other)

    def room(self, limit: Hashable) -> int:
        return self._fleet.room(limit) - self._kept[limit]

    def _keep_the_rest(self, skipped: Iterable[Job]) -> None:
        """Rivals for which the search has no space keep what they have."""
        self.is_complete = False
        for move in self._chosen.keys() - self.options.keys() - {job[0] for job in skipped}:
            self._kept.update(self._chosen[move].takes)

    def _fits_anyway(self, job: Job) -> bool:
        """With more hosts than there are moves, it will all but surely find one afterwards."""
        enough = max(_MANY_HOSTS, len(self._chosen))
        return len(job) == 1 and job[0] in self._wanted and len(self._fleet.hosts(job[0])) > enough

    def _add(self, job: Job) -> bool:
        found = {move: self._options_of(move) for move in job}
        size = sum(map(len, found.values()))
        self._work.options -= size
        if self._size + size > MOST_OPTIONS or self._work.options < 0:
            return False
        self._size += size
        self.jobs.append(job)
        self.options |= found
        return True

    def _options_of(self, move: Move) -> list[Option]:
        hosts, chosen = list(self._fleet.hosts(move)), self._chosen.get(move)
        if move not in self._wanted and len(hosts) > _MANY_HOSTS:
            hosts, self.is_complete = hosts[:_MANY_HOSTS], False
        else:
            hosts += self._sources
        # The scheduler's own choice has weighed what the search cannot, such as soft groups.
        return [
            each._replace(cost=each.cost + 1) if chosen and host != chosen.host else each
            for host in dict.fromkeys([chosen.host, *hosts] if chosen else hosts)
            for each in self._fleet.options(move, host, self._freed)
        ]

    def _limits(self, move: Move) -> Iterable[Hashable]:
        for option in self.options[move]:
            yield from option.takes
            yield from (limit for share in option.shares for limit in share.limits)

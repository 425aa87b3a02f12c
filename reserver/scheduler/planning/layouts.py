"""Lists every way in which a host could serve one instance, for the exact search to choose from."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from reserver.model.query import PlacementQuery
from reserver.scheduler.planning.problem import Amounts, Option, Share
from reserver.scheduler.ranking.scores import OUT
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.search.solver import SearchLimit
from reserver.scheduler.search.spanning import Span
from reserver.scheduler.search.tree_problem import TreeProblem, cached_problem
from reserver.scheduler.state.request_shape import RequestShape

MOST_LAYOUTS = 500  # of one instance on one host
_MOST_WORK = 20_000


class Layout(NamedTuple):
    takes: tuple[tuple[int, int], ...]  # pairs of a slot and an amount
    shares: tuple[tuple[int, tuple[int, ...]], ...]  # pairs of an amount and its slots
    cost: int


class Layouts:
    """A limit is a pair of a provider's path and a class. The query's group plays no part."""

    def __init__(self, scheduler: Scheduler, query: PlacementQuery) -> None:
        self.is_complete = True
        self._snapshot, attempt = scheduler.snapshot, scheduler.begin(query)
        shape = attempt.ranking.shape
        self._shapes = [scheduler.begin(query, may_span=False).ranking.shape, shape]
        self._kept = query.pools
        masks = [each.passes for each in attempt.scope + attempt.constraints()]
        self._allowed = np.logical_and.reduce([np.ones(len(self._snapshot.hosts), bool), *masks])
        scores = attempt.scores().values
        rows = np.flatnonzero(scores > OUT)
        self._rows = rows[np.argsort(-scores[rows], kind="stable")]

    @functools.cached_property
    def hosts(self) -> list[str]:
        """Those that passed the filters when this was made, the best first."""
        return [self._snapshot.hosts[row].name for row in self._rows.tolist()]

    def options(self, host: str, freed: Amounts) -> Iterator[Option]:
        snapshot = self._snapshot
        if snapshot.status_of(host) != "up" or not self._allowed[row := snapshot.rows[host]]:
            return
        topology = snapshot.topology_of(row)
        # What the instance has in a pool stays there, and needs no more room.
        limits: dict[int, Hashable] = {
            slot: (host + path if path[:1] in ("", "/") else path, resource)
            for (path, resource), slot in topology.slots.items()
            if self._kept.get(resource) != path
        }
        room = tuple(
            max(0, free + freed.get(limits[slot], 0)) if slot in limits else units.max_unit
            for slot, (free, units) in enumerate(
                zip(snapshot.free(row), topology.units, strict=True)
            )
        )
        for problem in self._problems(row):
            layouts, is_complete = _listed(problem, room)
            self.is_complete &= is_complete
            for takes, shares, cost in layouts:
                yield Option(
                    host,
                    {limits[slot]: amount for slot, amount in takes if slot in limits},
                    cost=cost,
                    shares=tuple(Share(n, tuple(map(limits.get, slots))) for n, slots in shares),
                )

    def _problems(self, row: int) -> Iterator[TreeProblem]:
        topology, (whole, spanning) = self._snapshot.topology_of(row), self._shapes
        for shape in dict.fromkeys((whole, spanning)):
            problem = cached_problem(shape.on(topology), topology)
            if (shape is whole or problem.divided) and _has_traits(shape, problem):
                yield problem


@functools.lru_cache(maxsize=4096)
def _has_traits(shape: RequestShape, problem: TreeProblem) -> bool:
    return shape.suits(problem.topology)


@functools.lru_cache(maxsize=1024)
def _listed(problem: TreeProblem, room: tuple[int, ...]) -> tuple[list[Layout], bool]:
    """The distinct layouts, and whether they are all."""
    found: dict[Layout, None] = {}
    try:
        for layout in _Walk(problem, room).layouts():
            found[layout] = None
            if len(found) >= MOST_LAYOUTS:
                raise SearchLimit
    except SearchLimit:
        return list(found), False
    return list(found), True


class _Walk:
    def __init__(self, problem: TreeProblem, room: tuple[int, ...]) -> None:
        self._problem, self._work = problem, 0
        self._room = list(map(min, room, problem.max_units))

    def layouts(self) -> Iterator[Layout]:
        return self._from(0, Counter(), [0] * len(self._problem.rules), set())

    def _from(
        self, index: int, taken: Counter[int], held: list[int], nodes: set[int]
    ) -> Iterator[Layout]:
        """`held` has the providers under each rule, and `nodes` the NUMA nodes in use."""
        problem = self._problem
        if index == len(problem.steps):
            yield from self._divided(taken, held, cost=max(0, len(nodes - {0}) - 1))
            return
        step = problem.steps[index]
        usable = [
            provider
            for provider, takes in step.options.items()
            if all(taken[slot] + amount <= self._room[slot] for slot, amount in takes)
        ]
        for providers in itertools.combinations(usable, step.need.providers):
            self._spend()
            now_held, more, obeys = list(held), Counter(taken), True
            for provider in providers:
                to_come = 0 if provider == providers[-1] else step.option_bits
                for rule, later in step.rules:
                    obeys &= problem.rules[rule].allows(now_held[rule], provider, later | to_come)
                    now_held[rule] |= 1 << provider
                more.update(dict(step.options[provider]))
            if obeys:
                near = nodes.union(problem.topology.numa_of[each] for each in providers)
                yield from self._from(index + 1, more, now_held, near)

    def _divided(self, taken: Counter[int], held: list[int], cost: int) -> Iterator[Layout]:
        """Add the CPUs and memory that may span NUMA nodes."""
        problem = self._problem
        room = [each - taken[slot] for slot, each in enumerate(self._room)]
        shares = tuple(
            (step.need.resources[0][1], tuple(slot for ((slot, _),) in step.options.values()))
            for step in problem.divided
        )
        cost += problem.topology.numa_count if shares else 0
        units = (problem.topology.units[slot] for _, slots in shares for slot in slots)
        if shares and (problem.trait_holders or not all(each.allows_any for each in units)):
            span = Span(problem, room, held[-1] if problem.trait_holders else 0, self._spend)
            for way in span.ways(near=set()):
                whole = taken + Counter({slot: amount for _, slot, amount in way})
                yield Layout(tuple(sorted(whole.items())), (), cost)
        elif all(amount <= sum(room[slot] for slot in slots) for amount, slots in shares):
            yield Layout(tuple(sorted(taken.items())), shares, cost)

    def _spend(self) -> None:
        self._work += 1
        if self._work > _MOST_WORK:
            raise SearchLimit

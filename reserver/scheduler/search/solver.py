"""A complete backtracking search for the providers that serve instances on one host."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from reserver.model.query import Placement
from reserver.model.specs.host import Allocations, Mappings
from reserver.scheduler.search.provider_order import ProviderOrder, Ranked
from reserver.scheduler.search.spanning import Share, Span
from reserver.scheduler.search.tree_problem import Step, TreeProblem


class SearchLimit(Exception):
    """The search reached its work limit before it knew the answer."""


class Search:
    """Looks for room for `instances` at once. Use it once.

    Each level of the search picks one provider for one step of one instance. The first descent
    takes the preferred providers and records nothing, since it nearly always succeeds. If it does
    not, the search starts again with backtracking, where a unit of work is one provider examined.
    If an instance has needs that several providers may share, one last level serves them all.
    """

    def __init__(
        self,
        problem: TreeProblem,
        free: list[int],
        instances: int,
        order: ProviderOrder,
        work_limit: int,
    ) -> None:
        self.work = 0
        self._problem = problem
        self._instances = instances
        self._order = order
        self._work_limit = work_limit
        self._free = free
        # What the instance being placed may still take of each slot under max_unit, and the
        # providers that it holds under each rule.
        self._allowed, self._held = self._fresh()
        self._picks: list[int] = []
        self._spans: list[list[Share]] = []  # by instance
        self._levels = len(problem.steps) + bool(problem.divided)  # for each instance
        self._backtracking = False
        self._dead_ends: set[Hashable] = set()

    def run(self, host: str) -> list[Placement] | None:
        free = list(self._free)
        if not self._descend():
            self._backtracking = True
            self._free, self._picks, self._spans = free, [], []
            self._allowed, self._held = self._fresh()
            if not self._descend():
                return None
        return self._placements(host)

    def _descend(self) -> bool:
        # Each generator makes a choice, yields the next level, and undoes it when resumed.
        # Many instances make thousands of levels, which is too deep for recursion.
        levels = [self._begin(0)]
        while levels:
            level = next(levels[-1], False)
            if level is True:
                return True
            if level is not False:
                levels.append(level)
            elif self._backtracking:
                levels.pop()
            else:
                break
        return False

    def _fresh(self) -> tuple[list[int], list[int]]:
        return list(self._problem.max_units), [0] * len(self._problem.rules)

    def _begin(self, number: int) -> Iterator[Any]:
        """Start on a step, numbered across all instances, unless the state is known to fail."""
        problem, free = self._problem, self._free
        instance, index = divmod(number, self._levels)
        if instance == self._instances:
            yield True
            return
        before = self._allowed, self._held
        if instance and not index:
            self._allowed, self._held = self._fresh()
        if not self._backtracking or self._may_succeed(number):
            if not index:
                self._order.begin(free)
            if index == len(problem.steps):
                yield from self._span(number)
            else:
                step = problem.steps[index]
                ranked = self._order.rank(step, free, self._allowed)
                yield from self._pick(number, step, ranked, 0, step.need.providers)
            if self._backtracking:
                self._dead_ends.add((number, self._state()))
        self._allowed, self._held = before

    def _pick(
        self, number: int, step: Step, ranked: Ranked, first: int, wanted: int
    ) -> Iterator[Any]:
        """Try each choice for the next of `wanted` providers, skipping equivalent ones."""
        free, allowed, held = self._free, self._allowed, self._held
        tried: set[Hashable] = set()
        for position in range(first, len(ranked) - wanted + 1):
            provider = ranked[position][-1]
            if self._backtracking:
                self._spend(1)
            if tried and self._symmetry_key(provider) in tried:
                continue
            if step.rules:
                self._held = list(held)
                if not self._obeys(step, provider, step.option_bits if wanted > 1 else 0):
                    self._held = held
                    continue
            for slot, amount in step.options[provider]:
                free[slot] -= amount
                allowed[slot] -= amount
            self._picks.append(provider)
            if wanted > 1:
                yield self._pick(number, step, ranked, position + 1, wanted - 1)
            else:
                yield self._begin(number + 1)
            self._picks.pop()
            for slot, amount in step.options[provider]:
                free[slot] += amount
                allowed[slot] += amount
            self._held = held
            tried.add(self._symmetry_key(provider))

    def _span(self, number: int) -> Iterator[Any]:
        """Try each way to divide the instance's CPUs and memory, as long as it may matter."""
        problem, free = self._problem, self._free
        picks = self._picks[len(self._picks) - sum(s.need.providers for s in problem.steps) :]
        held = self._held[-1] if problem.trait_holders else 0
        span = Span(problem, list(map(min, free, self._allowed)), held, lambda: self._spend(1))
        for shares in span.ways(near={problem.topology.numa_of[each] for each in picks} - {0}):
            for _, slot, amount in shares:
                free[slot] -= amount
            self._spans.append(shares)
            yield self._begin(number + 1)
            self._spans.pop()
            for _, slot, amount in shares:
                free[slot] += amount
            if not problem.division_matters:
                return

    def _obeys(self, step: Step, provider: int, to_come: int) -> bool:
        for rule, later in step.rules:
            if not self._problem.rules[rule].allows(self._held[rule], provider, later | to_come):
                return False
            self._held[rule] |= 1 << provider
        return True

    def _may_succeed(self, number: int) -> bool:
        return (number, self._state()) not in self._dead_ends and self._could_hold(number)

    def _could_hold(self, number: int) -> bool:
        """Check that, for each amount of each class, all the amounts as large have room."""
        steps = self._problem.steps
        instance, index = divmod(number, self._levels)
        pieces: defaultdict[str, Counter[int]] = defaultdict(Counter)
        slots: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
        for position, step in enumerate(steps):
            if left := self._instances - instance - (position < index):
                self._spend(len(step.options))
                for at, (resource, amount) in enumerate(step.need.resources):
                    pieces[resource][amount] += left * step.need.providers
                    slots[resource, amount].update(each[at][0] for each in step.options.values())
        for resource, sizes in pieces.items():
            count = volume = 0
            usable: set[int] = set()
            for amount in sorted(sizes, reverse=True):
                count += sizes[amount]
                volume += sizes[amount] * amount
                usable |= slots[resource, amount]
                free = [self._free[slot] for slot in usable if self._free[slot] >= amount]
                if sum(free) < volume or sum(each // amount for each in free) < count:
                    return False
        to_place = self._instances - instance
        return all(self._could_share(each, to_place, pieces) for each in self._problem.divided)

    def _could_share(self, step: Step, instances: int, pieces: Mapping[str, Counter[int]]) -> bool:
        """Check the sums for a divided need, alone and with the parts that take its class."""
        ((resource, amount),) = step.need.resources
        units, slots = self._problem.topology.units, [s for ((s, _),) in step.options.values()]
        room = sum(min(max(self._free[s], 0), instances * units[s].max_unit) for s in slots)
        in_all = sum(
            max(n, 0) for n, u in zip(self._free, units, strict=True) if u.resource == resource
        )
        in_parts = sum(size * count for size, count in pieces[resource].items())
        return room >= instances * amount and in_all >= instances * amount + in_parts

    def _signature(self, provider: int) -> tuple[int, ...]:
        """Everything about a provider that affects the rest of the search, except its position."""
        slots = self._problem.slots[provider]
        return (
            self._problem.kinds[provider],
            *[self._free[slot] for slot in slots],
            *[min(self._free[slot], self._allowed[slot]) for slot in slots],
            *[each >> provider & 1 for each in self._held],
        )

    def _symmetry_key(self, provider: int) -> Hashable:
        """Equal for providers that can be swapped with no effect."""
        if not self._problem.positional:
            return self._signature(provider)
        topology = self._problem.topology
        if topology.children[provider]:
            return provider
        return topology.parents[provider], self._signature(provider)

    def _state(self) -> Hashable:
        """Equal for states that differ only by a swap of equivalent providers or subtrees."""
        providers = range(len(self._problem.kinds))
        self._spend(len(providers))
        if self._problem.positional:
            return self._subtree(0)
        return tuple(sorted(map(self._signature, providers)))

    def _subtree(self, provider: int) -> tuple[Any, ...]:
        children = self._problem.topology.children[provider]
        return self._signature(provider), tuple(sorted(map(self._subtree, children)))

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > self._work_limit:
            raise SearchLimit

    def _placements(self, host: str) -> list[Placement]:
        nodes, picks, placements = self._problem.topology.nodes, iter(self._picks), []
        for instance in range(self._instances):
            allocations: Allocations = {}
            mappings: Mappings = {}
            for step in self._problem.steps:
                need = step.need
                paths = [nodes[next(picks)].path_on(host) for _ in range(need.providers)]
                if need.part is not None:
                    mappings[need.part] = tuple(sorted(paths))
                for path in paths:
                    for resource, amount in need.resources:
                        taken = allocations.setdefault(path, {})
                        taken[resource] = taken.get(resource, 0) + amount
            for provider, slot, amount in self._spans[instance] if self._spans else ():
                taken = allocations.setdefault(host + nodes[provider].path, {})
                resource = self._problem.topology.units[slot].resource
                taken[resource] = taken.get(resource, 0) + amount
            placements.append(Placement(host, allocations, mappings))
        return placements

"""Applies the weighers within a host: the order in which the solver tries providers.

The order never changes what fits. Choosing each provider alone could put the CPUs on a NUMA node
whose GPUs are taken, so the NUMA nodes are ranked first, for the whole instance.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from reserver.scheduler.search.tree_problem import Step, TreeProblem
from reserver.scheduler.state.request_shape import Takes

# For an instance with devices, a node's spare CPUs only break ties.
_TIE_BREAK = 1e-3

# Sorts best first. The last entry is the provider.
Ranked = list[tuple[float, float, float, int]]


class _NumaStep(NamedTuple):
    """A step, with only the options that lie within one NUMA node."""

    step: Step
    options: list[Takes]
    at_root: bool  # no NUMA node could serve it


class ProviderOrder:
    """Orders the providers for one search on one host."""

    def __init__(
        self,
        problem: TreeProblem,
        capacity: list[int],
        multipliers: Mapping[str, float],
        losses: Mapping[int, float] = {},
    ) -> None:
        """`losses` is the fragmentation by slot. It outranks the other weighers of devices."""
        self._losses = losses
        self._problem = problem
        self._capacity = capacity
        self._multipliers = multipliers
        self._numa_of = problem.topology.numa_of
        shape = problem.shape
        self._near = bool(multipliers["near_device"] and shape.cpus and shape.devices)
        self._together = bool(multipliers["one_node"] and shape.may_be_split)
        # The weight of a device in use. It is halved to stay below `near_device`, and does not
        # override an operator who wants a host's devices used evenly.
        self._fill = multipliers["fill_devices"] / 2 if multipliers["even_devices"] < 0 else 0
        # For each NUMA node: the weight of its spare memory, and its rank.
        self._memory = self._ranks = [0.0] * problem.topology.numa_count

    def begin(self, free: list[int]) -> None:
        """Rank the NUMA nodes for the next instance."""
        problem = self._problem
        if problem.topology.numa_count == 1:
            return
        if problem.shape.devices:
            memory, most = [0.0] * problem.topology.numa_count, 1
            for numa, slot in problem.topology.memory_slots:
                memory[numa] += max(free[slot], 0)
                most = max(most, self._capacity[slot])
            scale = self._multipliers["numa_memory"] / most
            self._memory = [scale * each for each in memory]
        if self._near or self._together or problem.positional:
            scores = self._score_numa_nodes(free)
            self._ranks = [float(len(scores))] * problem.topology.numa_count
            # Ranks are distinct, or the steps of one instance could choose different nodes.
            for rank, numa in enumerate(sorted(scores, key=lambda numa: -scores[numa])):
                self._ranks[numa] = rank

    def rank(self, step: Step, free: list[int], allowed: list[int]) -> Ranked:
        """Return the providers that have room for the step, best first."""
        if len(step.options) == 1:
            ((provider, takes),) = step.options.items()
            for slot, amount in takes:
                if amount > free[slot] or amount > allowed[slot]:
                    return []
            return [(0, 0, 0, provider)]
        device = step.category == "device"
        multiplier = self._multipliers["even_devices" if device else "spare"]
        follows, capacity, numa_of = self._follows_numa(step), self._capacity, self._numa_of
        losses = self._losses
        ranked: Ranked = []
        for provider, takes in step.options.items():
            left = loss = 0.0
            for slot, amount in takes:
                if amount > free[slot] or amount > allowed[slot]:
                    break
                if losses and device:
                    loss += losses.get(slot, 0)
                left += (free[slot] - amount) / capacity[slot]
            else:
                weight = multiplier * left / (len(takes) or 1)
                if device:
                    weight += self._memory[numa_of[provider]]
                    if self._fill and self._is_in_use(takes, free):
                        weight += self._fill
                rank = self._ranks[numa_of[provider]] if follows else 0
                ranked.append((rank, loss, -weight, provider))
        ranked.sort()
        return ranked

    def _is_in_use(self, takes: Takes, free: list[int]) -> bool:
        for slot, _ in takes:  # noqa: SIM110 (a generator costs more)
            if free[slot] < self._capacity[slot]:
                return True
        return False

    def _follows_numa(self, step: Step) -> bool:
        """Whether the rank of the NUMA nodes outweighs that of the step's own providers."""
        return (
            step.need.part in self._problem.shape.in_subtree
            or (self._near and step.category in ("cpu", "device"))
            or (self._together and step.category in ("cpu", "memory"))
        )

    def _score_numa_nodes(self, free: list[int]) -> dict[int, float]:
        multipliers, capacity, shape = self._multipliers, self._capacity, self._problem.shape
        spare = multipliers["spare"] * (_TIE_BREAK if shape.devices else 1)
        scores = {}
        for numa, steps in _steps_by_numa(self._problem).items():
            cpus = memory = True
            devices = found = others = 0
            device_left = other_left = 0.0
            for step, options, at_root in steps:
                lefts, fill = [], 0.0
                may_fill = self._fill and step.category == "device"
                for takes in options:
                    left = 0.0
                    for slot, amount in takes:
                        if amount > free[slot]:
                            break
                        left += (free[slot] - amount) / capacity[slot]
                    else:
                        lefts.append(left / len(takes))
                        if may_fill and self._is_in_use(takes, free):
                            fill = self._fill
                if step.category == "device":
                    devices += step.need.providers
                    found += min(len(lefts), step.need.providers)
                    if lefts:
                        even = multipliers["even_devices"]
                        device_left += even * (max(lefts) if even > 0 else min(lefts)) + fill
                elif lefts:
                    others += 1
                    other_left += max(lefts)
                elif not at_root:
                    cpus &= step.category != "cpu"
                    memory &= step.category != "memory"
            score = self._memory[numa] + spare * other_left / (others or 1)
            score += device_left / (len(shape.devices) or 1)
            if self._near and cpus:
                score += multipliers["near_device"] * found / devices
            if self._together and cpus and memory:
                score += multipliers["one_node"]
            scores[numa] = score
        return scores


@functools.lru_cache(maxsize=4096)
def _steps_by_numa(problem: TreeProblem) -> dict[int, list[_NumaStep]]:
    """Covers only the NUMA nodes that could serve some step."""
    numa_of = problem.topology.numa_of
    steps = [step for step in problem.steps if step.category in ("cpu", "memory", "device")]
    return {
        numa: [
            _NumaStep(
                step,
                [takes for provider, takes in step.options.items() if numa_of[provider] == numa],
                not any(numa_of[provider] for provider in step.options),
            )
            for step in steps
        ]
        for numa in sorted({numa_of[provider] for step in steps for provider in step.options})
    }

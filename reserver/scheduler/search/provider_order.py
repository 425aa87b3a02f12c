"""Applies the weighers within a host: the order in which the solver tries providers.

An order never changes what fits. Choosing each provider alone would put the CPUs on a node whose
GPUs are taken, so the NUMA nodes are ranked first, for the whole instance, and its steps follow.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from reserver.scheduler.search.tree_problem import Plan, Step

# For an instance with devices, a node's spare CPUs only break ties.
_TIE_BREAK = 1e-3

# Sorts best first. The last entry is the provider.
Ranked = list[tuple[float, float, float, int]]


class _Local(NamedTuple):
    """A step as one home sees it."""

    step: Step
    options: list[tuple[tuple[int, int], ...]]
    at_root: bool  # no NUMA node could serve it


class Preference:
    """For one search on one host."""

    def __init__(
        self,
        plan: Plan,
        capacity: list[int],
        multipliers: Mapping[str, float],
        losses: Mapping[int, float] = {},
    ) -> None:
        """`losses` is from `fragments`, by slot. It outranks the other weighers of devices."""
        self._losses = losses
        self._plan = plan
        self._capacity = capacity
        self._multipliers = multipliers
        self._homes = plan.layout.homes
        shape = plan.shape
        self._near = bool(multipliers["near_device"] and shape.cpus and shape.devices)
        self._together = bool(multipliers["one_node"] and shape.may_be_split)
        # By home: the weight of its spare memory, and its place among the homes.
        self._memory = self._places = [0.0] * plan.layout.home_count

    def begin(self, free: list[int]) -> None:
        """Rank the NUMA nodes for the next instance."""
        plan = self._plan
        if plan.layout.home_count == 1:
            return
        if plan.shape.devices:
            memory, most = [0.0] * plan.layout.home_count, 1
            for home, slot in plan.layout.memory_slots:
                memory[home] += max(free[slot], 0)
                most = max(most, self._capacity[slot])
            scale = self._multipliers["numa_memory"] / most
            self._memory = [scale * each for each in memory]
        if self._near or self._together or plan.positional:
            scores = self._score_homes(free)
            self._places = [float(len(scores))] * plan.layout.home_count
            # No two tie, or the steps could part ways.
            for place, home in enumerate(sorted(scores, key=lambda home: -scores[home])):
                self._places[home] = place

    def rank(self, step: Step, free: list[int], allowed: list[int]) -> Ranked:
        """The providers that have room for the step."""
        if len(step.options) == 1:
            ((provider, takes),) = step.options.items()
            for slot, amount in takes:
                if amount > free[slot] or amount > allowed[slot]:
                    return []
            return [(0, 0, 0, provider)]
        device = step.sort == "device"
        multiplier = self._multipliers["even_devices" if device else "spare"]
        follows, capacity, homes = self._follows(step), self._capacity, self._homes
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
                    weight += self._memory[homes[provider]]
                place = self._places[homes[provider]] if follows else 0
                ranked.append((place, loss, -weight, provider))
        ranked.sort()
        return ranked

    def _follows(self, step: Step) -> bool:
        """Whether the step goes by the order of the nodes before that of its own providers."""
        return (
            step.need.part in self._plan.shape.in_subtree
            or (self._near and step.sort in ("cpu", "device"))
            or (self._together and step.sort in ("cpu", "memory"))
        )

    def _score_homes(self, free: list[int]) -> dict[int, float]:
        multipliers, capacity, shape = self._multipliers, self._capacity, self._plan.shape
        spare = multipliers["spare"] * (_TIE_BREAK if shape.devices else 1)
        scores = {}
        for home, steps in _steps_by_home(self._plan).items():
            cpus = memory = True
            devices = found = others = 0
            device_left = other_left = 0.0
            for step, options, at_root in steps:
                lefts = []
                for takes in options:
                    left = 0.0
                    for slot, amount in takes:
                        if amount > free[slot]:
                            break
                        left += (free[slot] - amount) / capacity[slot]
                    else:
                        lefts.append(left / len(takes))
                if step.sort == "device":
                    devices += step.need.providers
                    found += min(len(lefts), step.need.providers)
                    if lefts:
                        even = multipliers["even_devices"]
                        device_left += even * (max(lefts) if even > 0 else min(lefts))
                elif lefts:
                    others += 1
                    other_left += max(lefts)
                elif not at_root:
                    cpus &= step.sort != "cpu"
                    memory &= step.sort != "memory"
            score = self._memory[home] + spare * other_left / (others or 1)
            score += device_left / (len(shape.devices) or 1)
            if self._near and cpus:
                score += multipliers["near_device"] * found / devices
            if self._together and cpus and memory:
                score += multipliers["one_node"]
            scores[home] = score
        return scores


@functools.lru_cache(maxsize=4096)
def _steps_by_home(plan: Plan) -> dict[int, list[_Local]]:
    """Only the homes that could serve some step."""
    homes = plan.layout.homes
    steps = [step for step in plan.steps if step.sort in ("cpu", "memory", "device")]
    return {
        home: [
            _Local(
                step,
                [takes for provider, takes in step.options.items() if homes[provider] == home],
                not any(homes[provider] for provider in step.options),
            )
            for step in steps
        ]
        for home in sorted({homes[provider] for step in steps for provider in step.options})
    }

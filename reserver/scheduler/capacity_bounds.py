"""Bounds how many instances a host takes one after another, by arithmetic instead of search.

The bounds hold whichever providers the scheduler prefers. They are equal if order is irrelevant.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from reserver.scheduler.state.request_shape import Need, RequestShape, Takes
from reserver.scheduler.state.snapshot import Column
from reserver.scheduler.state.topology import Topology

# No host is counted for more, so that a fleet's sum stays within 64 bits.
MAX_COUNT = 2**40
Range = tuple[Column, Column]  # a lower and an upper bound for each host


class NeedGroup(NamedTuple):
    """Interchangeable needs, with what each provider would give to one of them."""

    needs: list[Need]
    takes: dict[int, Takes]


class CapacityBounds:
    """The bounds for one shape on the hosts of one topology."""

    def __init__(self, shape: RequestShape, topology: Topology) -> None:
        self._shape, self._topology = shape, topology
        groups: dict[Hashable, NeedGroup] = {}
        for need in shape.needs:
            takes = shape.options(need, topology)
            key = (need.part is None, need.resources, need.providers, *takes)
            groups.setdefault(key, NeedGroup([], takes)).needs.append(need)
        self._groups = list(groups.values())
        # What every instance takes, for the needs that leave no choice.
        self.fixed: Counter[int] = Counter()
        self._with_choice: list[NeedGroup] = []
        for group in self._groups:
            if len(group.takes) != group.needs[0].providers:
                self._with_choice.append(group)
                continue
            for takes_of_one in group.takes.values():
                for slot, amount in takes_of_one:
                    self.fixed[slot] += amount * len(group.needs)
        # If there is only one way, `of` assumes that it obeys the request's rules.
        self.forced = not self._with_choice

    def of(self, free: Column) -> Range:
        """Return the lower and upper bounds. `free` has a row per slot and a column per host."""
        most = np.full(free.shape[1], MAX_COUNT + 1)
        for slot, amount in self.fixed.items():
            most = np.minimum(most, free[slot] // amount)
        least = most
        for group in self._with_choice:
            low, high = self._rounds(group, list(group.takes), free)
            least, most = np.minimum(least, low), np.minimum(most, high)
        if not self.forced and not self._independent():
            return np.zeros_like(most), most
        if not self.forced and self._shape.same_subtree:
            low, high = self._by_subtree(free)
            least, most = np.minimum(least, low), np.minimum(most, high)
        return np.minimum(least, MAX_COUNT), most

    def _rounds(self, group: NeedGroup, providers: list[int], free: Column) -> Range:
        """Bound how many times these providers can serve the group."""
        width, repeats = group.needs[0].providers, len(group.needs)
        if self._shape.divides(group.needs[0], self._topology):
            slots = [slot for ((slot, _),) in group.takes.values()]
            summed = free[slots].sum(axis=0) // group.needs[0].resources[0][1]
            return summed, summed
        if self._shape.isolate and group.needs[0].part is not None:
            width, repeats = width * repeats, 1
        pieces = np.full((len(providers), free.shape[1]), (MAX_COUNT + 1) * width * repeats)
        for row, provider in zip(pieces, providers, strict=True):
            for slot, amount in group.takes[provider]:
                np.minimum(row, free[slot] // amount, out=row)
        total = pieces.sum(axis=0)
        if len(providers) < width:
            return np.zeros_like(total), np.zeros_like(total)
        if width == 1:
            return total // repeats, total // repeats
        # It ends when fewer than `width` providers have room. At worst, the largest are left.
        pieces.sort(axis=0)
        stranded = pieces[1 - width :].sum(axis=0)
        least = -((stranded - total) // width)
        most = np.minimum(total // width, total - stranded)
        return least // repeats, most // repeats

    def _independent(self) -> bool:
        """Whether no choice for one NeedGroup can narrow another's, ignoring same_subtree."""
        units = self._topology.units
        drawn = Counter(self.fixed.keys())
        if any(amount > units[slot].max_unit for slot, amount in self.fixed.items()):
            return False
        for group in self._with_choice:
            divided = self._shape.divides(group.needs[0], self._topology)
            for takes in group.takes.values():
                drawn.update(slot for slot, _ in takes)
                if divided and not all(units[slot].allows_any for slot, _ in takes):
                    return False
                if any(amount * len(group.needs) > units[slot].max_unit for slot, amount in takes):
                    return False
        if self._shape.isolate:
            parts = [group for group in self._groups if group.needs[0].part is not None]
            providers = [provider for group in parts for provider in group.takes]
            if len(providers) > len(set(providers)) or any(
                len(group.needs) * group.needs[0].providers > len(group.takes) for group in parts
            ):
                return False
        shared = max(drawn.values(), default=1) > 1
        return not shared and not self._shape.non_root_traits(self._topology)

    def _by_subtree(self, free: Column) -> Range:
        """Where one part is above the others, like a NUMA node over GPUs, count each subtree."""
        names, *others = self._shape.same_subtree
        groups = [each for each in self._groups if any(need.part in names for need in each.needs)]
        least, most = np.zeros((2, free.shape[1]), np.int64)
        whole = all(need.part in names for group in groups for need in group.needs)
        head = next((group for group in groups if self._heads(group, groups)), None)
        if others or not whole or head is None:
            return least, most + MAX_COUNT + 1
        for top in head.takes:
            below = self._topology.subtrees[top]
            rounds = [
                self._rounds(group, [each for each in group.takes if below >> each & 1], free)
                for group in groups
            ]
            low, high = np.min(rounds, axis=0)
            least, most = least + low, most + high
        return least, most

    def _heads(self, head: NeedGroup, groups: list[NeedGroup]) -> bool:
        """Whether `head` takes one provider, and no group's provider can be above that one."""
        if len(head.needs) > 1 or head.needs[0].providers > 1:
            return False
        tops = sum(1 << provider for provider in head.takes)
        return not any(
            self._topology.subtrees[provider] & tops & ~(1 << provider)
            for group in groups
            for provider in group.takes
        )

"""How many instances like hosts take one after another, by arithmetic and not by search.

The bounds hold whichever providers the scheduler prefers. They meet where the order cannot matter.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from reserver.scheduler.state.request_shape import Need, RequestShape
from reserver.scheduler.state.snapshot import Column
from reserver.scheduler.state.topology import Layout

# No host is counted for more, so that a fleet's sum stays within 64 bits.
MOST = 2**40


class Pool(NamedTuple):
    """Needs that are alike, with the slots and amounts that each provider would give to one."""

    needs: list[Need]
    takes: dict[int, tuple[tuple[int, int], ...]]


class Bounds:
    """For one shape on one layout."""

    def __init__(self, shape: RequestShape, layout: Layout) -> None:
        self._shape, self._layout = shape, layout
        pools: dict[Hashable, Pool] = {}
        for need in shape.needs:
            takes = {
                provider: tuple(
                    (layout.slots[layout.nodes[provider].path, resource], amount)
                    for resource, amount in need.resources
                )
                for provider in shape.servers(need, layout)
            }
            key = (need.part is None, need.resources, need.providers, *takes)
            pools.setdefault(key, Pool([], takes)).needs.append(need)
        self._pools = list(pools.values())
        # What every instance takes, from the pools that leave no choice.
        self.fixed: Counter[int] = Counter()
        self._open: list[Pool] = []
        for pool in self._pools:
            if len(pool.takes) != pool.needs[0].providers:
                self._open.append(pool)
                continue
            for takes_of_one in pool.takes.values():
                for slot, amount in takes_of_one:
                    self.fixed[slot] += amount * len(pool.needs)

    @property
    def forced(self) -> bool:
        """There is one way only. If so, `of` assumes that it keeps the request's rules."""
        return not self._open

    def of(self, free: Column) -> tuple[Column, Column]:
        """The least and the most for each host, given what is free, slot by host."""
        most = np.full(free.shape[1], MOST + 1)
        for slot, amount in self.fixed.items():
            most = np.minimum(most, free[slot] // amount)
        least = most
        for pool in self._open:
            low, high = self._rounds(pool, list(pool.takes), free)
            least, most = np.minimum(least, low), np.minimum(most, high)
        if self.forced:
            return np.minimum(least, MOST), most
        if not self._independent():
            return np.zeros_like(most), most
        if self._shape.same_subtree:
            low, high = self._by_subtree(free)
            least, most = np.minimum(least, low), np.minimum(most, high)
        return np.minimum(least, MOST), most

    def _rounds(self, pool: Pool, providers: list[int], free: Column) -> tuple[Column, Column]:
        """How many times some providers can serve the pool."""
        width, repeats = pool.needs[0].providers, len(pool.needs)
        if self._shape.isolate and pool.needs[0].part is not None:
            width, repeats = width * repeats, 1
        pieces = np.full((len(providers), free.shape[1]), (MOST + 1) * width * repeats)
        for row, provider in zip(pieces, providers, strict=True):
            for slot, amount in pool.takes[provider]:
                np.minimum(row, free[slot] // amount, out=row)
        total = pieces.sum(axis=0)
        if len(providers) < width:
            return np.zeros_like(total), np.zeros_like(total)
        if width == 1:
            return total // repeats, total // repeats
        # It ends when fewer than `width` providers have room: at worst, the largest are left.
        pieces.sort(axis=0)
        stranded = pieces[1 - width :].sum(axis=0)
        least = -((stranded - total) // width)
        most = np.minimum(total // width, total - stranded)
        return least // repeats, most // repeats

    def _independent(self) -> bool:
        """Whether no choice for one pool can narrow another's, same_subtree apart."""
        units = self._layout.units
        drawn = Counter(self.fixed.keys())
        if any(amount > units[slot].max_unit for slot, amount in self.fixed.items()):
            return False
        for pool in self._open:
            for takes in pool.takes.values():
                drawn.update(slot for slot, _ in takes)
                if any(amount * len(pool.needs) > units[slot].max_unit for slot, amount in takes):
                    return False
        if self._shape.isolate:
            parts = [pool for pool in self._pools if pool.needs[0].part is not None]
            servers = [provider for pool in parts for provider in pool.takes]
            if len(servers) > len(set(servers)) or any(
                len(pool.needs) * pool.needs[0].providers > len(pool.takes) for pool in parts
            ):
                return False
        return max(drawn.values(), default=1) == 1 and not self._shape.beyond_root(self._layout)

    def _by_subtree(self, free: Column) -> tuple[Column, Column]:
        """Where one part heads the others, as a NUMA node does its GPUs, each head counts alone."""
        names, *others = self._shape.same_subtree
        pools = [pool for pool in self._pools if any(need.part in names for need in pool.needs)]
        least, most = np.zeros((2, free.shape[1]), np.int64)
        whole = all(need.part in names for pool in pools for need in pool.needs)
        head = next((pool for pool in pools if self._heads(pool, pools)), None)
        if others or not whole or head is None:
            return least, most + MOST + 1
        for top in head.takes:
            below = self._layout.subtrees[top]
            rounds = [
                self._rounds(pool, [each for each in pool.takes if below >> each & 1], free)
                for pool in pools
            ]
            low, high = np.min(rounds, axis=0)
            least, most = least + low, most + high
        return least, most

    def _heads(self, head: Pool, pools: list[Pool]) -> bool:
        """One provider serves it, and none of the pools' could be above that one."""
        if len(head.needs) > 1 or head.needs[0].providers > 1:
            return False
        tops = sum(1 << provider for provider in head.takes)
        return not any(
            self._layout.subtrees[provider] & tops & ~(1 << provider)
            for pool in pools
            for provider in pool.takes
        )

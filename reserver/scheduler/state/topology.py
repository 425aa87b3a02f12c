"""The structure of a host's provider tree, without its sizes, so that many hosts share it."""

from collections import Counter
from typing import NamedTuple

from reserver.model import limits
from reserver.model.specs.host import Inventory, Provider
from reserver.scheduler.state.pools import NOTHING_SHARED, Shared, pool_by_class, without_classes
from reserver.scheduler.state.resource_classes import category_of, may_span


class Units(NamedTuple):
    """The amounts of a class that one instance may take from one provider."""

    resource: str
    min_unit: int
    max_unit: int
    step_size: int

    def allows(self, amount: int) -> bool:
        return self.min_unit <= amount <= self.max_unit and amount % self.step_size == 0

    @property
    def allows_any(self) -> bool:
        return (self.min_unit, self.max_unit, self.step_size) == (1, limits.AMOUNT, 1)

    def largest(self, limit: int) -> int:
        """The largest allowed amount that is within the limit, or 0 if there is none."""
        amount = min(limit, self.max_unit) // self.step_size * self.step_size
        return amount if amount >= self.min_unit else 0


class Node(NamedTuple):
    # Below the host: "" for the root, else such as "/numa0/gpu0". A pool that the host shares
    # counts as a child of the root, and has its own name here, with no slash.
    path: str
    traits: frozenset[str]
    units: tuple[Units, ...]

    @property
    def is_pool(self) -> bool:
        return self.path[:1] not in ("", "/")

    def path_on(self, host: str) -> str:
        return self.path if self.is_pool else host + self.path


class Topology:
    """Numbers a tree's providers, parents first, and its slots. A slot is a provider's class."""

    def __init__(self, number: int, nodes: tuple[Node, ...]) -> None:
        self.number = number
        self.nodes = nodes
        self.units = [units for node in nodes for units in node.units]
        keys = [(node.path, units.resource) for node in nodes for units in node.units]
        self.slots = {key: slot for slot, key in enumerate(keys)}
        index = {node.path: provider for provider, node in enumerate(nodes)}
        self.parents = [-1] + [index[node.path.rpartition("/")[0]] for node in nodes[1:]]
        self.children: list[list[int]] = [[] for _ in nodes]
        # Each provider with all below it, as a bit set.
        self.subtrees = [1 << provider for provider in range(len(nodes))]
        for provider in range(len(nodes) - 1, 0, -1):
            self.children[self.parents[provider]].append(provider)
            self.subtrees[self.parents[provider]] |= self.subtrees[provider]

        # A provider's NUMA node is the highest provider at or above it, other than the root, that
        # has CPUs or memory. Number 0 stands for the root and for all that is under no NUMA node.
        self.numa_of = [0] * len(nodes)
        self.numa_count = 1
        for provider, node in enumerate(nodes[1:], 1):
            self.numa_of[provider] = self.numa_of[self.parents[provider]]
            categories = {category_of(units.resource) for units in node.units}
            if not self.numa_of[provider] and categories & {"cpu", "memory"}:
                self.numa_of[provider] = self.numa_count
                self.numa_count += 1
        self.is_flat = self.numa_count == 1
        # Pairs of a NUMA node and a slot. The root's memory is near no device in particular.
        self.memory_slots = [
            (numa, slot)
            for (path, resource), slot in self.slots.items()
            if resource == "MEMORY_MB" and (numa := self.numa_of[index[path]])
        ]
        pools = {node.path for node in nodes if node.is_pool}
        self.pool_slots = [(slot, *key) for key, slot in self.slots.items() if key[0] in pools]
        self.devices = {r for path, r in keys if category_of(r) == "device" and path not in pools}
        self.device_slots = [slot for (_, r), slot in self.slots.items() if r in self.devices]
        holders = Counter(resource for _, resource in keys)
        self.spannable = {each for each, count in holders.items() if count > 1 and may_span(each)}


def split(tree: Provider, shared: Shared = NOTHING_SHARED) -> tuple[tuple[Node, ...], list[int]]:
    """Separate a tree into its structure and the capacity of each slot."""
    nodes, capacity, own = [], [], without_classes(tree, pool_by_class(shared))
    for path, provider in (*own.walk(""), *shared.items()):
        inventory = sorted(provider.inventory.items())
        units = tuple(_units(resource, each) for resource, each in inventory)
        nodes.append(Node(path, frozenset(provider.traits), units))
        capacity += [each.capacity for _, each in inventory]
    return tuple(nodes), capacity


def _units(resource: str, inventory: Inventory) -> Units:
    # A max_unit that limits nothing must not give hosts of different sizes different topologies.
    most = inventory.max_unit if inventory.max_unit < inventory.capacity else limits.AMOUNT
    return Units(resource, inventory.min_unit, most, inventory.step_size)

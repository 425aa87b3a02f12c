"""The form of a host's tree, without its sizes, so that many hosts share one."""

from typing import NamedTuple

from reserver.model import limits
from reserver.model.specs.host import Inventory, Provider
from reserver.scheduler.state.resource_classes import sort_of


class Units(NamedTuple):
    """The amounts of a class that one instance may take from one provider."""

    resource: str
    min_unit: int
    max_unit: int
    step_size: int

    def allows(self, amount: int) -> bool:
        return self.min_unit <= amount <= self.max_unit and amount % self.step_size == 0


class Node(NamedTuple):
    path: str  # below the host: "" for the root, else such as "/numa0/gpu0"
    traits: frozenset[str]
    units: tuple[Units, ...]


class Layout:
    """Numbers a tree's providers, parents first, and its slots: one class on one provider."""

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

        # A provider's home is its NUMA node: the highest provider below the root, at or above it,
        # with CPUs or memory. Home 0 is the root, with all that is under no node.
        self.homes = [0] * len(nodes)
        self.home_count = 1
        for provider, node in enumerate(nodes[1:], 1):
            self.homes[provider] = self.homes[self.parents[provider]]
            sorts = {sort_of(units.resource) for units in node.units}
            if not self.homes[provider] and sorts & {"cpu", "memory"}:
                self.homes[provider] = self.home_count
                self.home_count += 1
        # Each with its home. The root's memory is beside no device in particular.
        self.memory_slots = [
            (home, slot)
            for (path, resource), slot in self.slots.items()
            if resource == "MEMORY_MB" and (home := self.homes[index[path]])
        ]
        self.devices = {resource for _, resource in keys if sort_of(resource) == "device"}


def split(tree: Provider) -> tuple[tuple[Node, ...], list[int]]:
    """A tree's form, and the capacity of each slot."""
    nodes, capacity = [], []
    for path, provider in tree.walk(""):
        inventory = sorted(provider.inventory.items())
        units = tuple(_units(resource, each) for resource, each in inventory)
        nodes.append(Node(path, frozenset(provider.traits), units))
        capacity += [each.capacity for _, each in inventory]
    return tuple(nodes), capacity


def _units(resource: str, inventory: Inventory) -> Units:
    # A max_unit that cannot bind must not set hosts of different sizes apart.
    most = inventory.max_unit if inventory.max_unit < inventory.capacity else limits.AMOUNT
    return Units(resource, inventory.min_unit, most, inventory.step_size)

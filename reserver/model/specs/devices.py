"""Providers that stand for one real device each, and that an agent attaches to guests."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from reserver.model.specs.host import Allocations, Inventory, Provider

# Unlike libvirt's and Nova's names for them, so that no imported provider is taken for one.
_NAME = re.compile(r"pci-[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]|mdev-[0-9a-f-]{36}")
_CPUS = ("VCPU", "PCPU")


def is_device(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def among(allocations: Allocations) -> list[str]:
    """The names of the devices that a claim has."""
    names = (path.rpartition("/")[2] for path in allocations if "/" in path)
    return sorted(filter(is_device, names))


def of(tree: Provider) -> Iterator[tuple[str, Provider]]:
    """Each device, with the name of its parent."""
    for _, parent in tree.walk(""):
        yield from ((parent.name, child) for child in parent.children if is_device(child.name))


def added(tree: Provider, source: Provider) -> Provider:
    """The tree with those of the source's devices that it lacks. The root stands in for a node."""
    have, parents = {each.name for _, each in of(tree)}, {p.name for _, p in tree.walk("")}
    new = [(at if at in parents else "", each) for at, each in of(source) if each.name not in have]

    def grow(provider: Provider) -> Provider:
        own = (each for at, each in new if at == provider.name)
        return replace(provider, children=(*map(grow, provider.children), *own))

    return grow(tree) if new else tree


def as_found(tree: Provider, found: Provider, in_use: Iterable[str] = ()) -> Provider:
    """A known host keeps its inventory, but only its agent knows its devices."""
    gone = {each.name for _, each in of(tree)} - {each.name for _, each in of(found)}
    kept = _without(tree, gone.difference(in_use)) if gone else tree
    return _with_dedicated_cpus(added(kept, found), found)


def _without(tree: Provider, names: set[str]) -> Provider:
    children = tuple(_without(each, names) for each in tree.children if each.name not in names)
    return replace(tree, children=children)


def _with_dedicated_cpus(tree: Provider, found: Provider) -> Provider:
    """A tree that has no PCPU yet takes the agent's division of each node's CPUs."""
    if any("PCPU" in each.inventory for _, each in tree.walk("")):
        return tree
    by_name = {each.name: each for each in found.children}
    children = tuple(
        _with_dedicated_cpus(each, by_name[each.name]) if each.name in by_name else each
        for each in tree.children
    )
    inventory = dict(tree.inventory)
    for resource in _CPUS if "PCPU" in found.inventory else ():
        total = found.inventory.get(resource, Inventory(0)).total
        if total or resource in inventory:
            old = inventory.get(resource, Inventory(0))
            inventory[resource] = replace(old, total=total, reserved=min(old.reserved, total))
    return replace(tree, inventory=inventory, children=children)

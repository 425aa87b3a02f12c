"""Which pool each of our own hosts takes a resource class from. This needs no NumPy.

An agent has one folder for disks, so a host takes each class from one place. A pool replaces the
host's own inventory of its classes. Of several pools with one class, the first by name is used.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from reserver.model.specs.host import Allocations, Host, Mappings, Provider, root_of
from reserver.model.specs.request import Request
from reserver.scheduler.state.resource_classes import may_span

# By a pool's name: its root provider, with only the classes that one host takes from it.
Shared = Mapping[str, Provider]
NOTHING_SHARED: Shared = {}


def shared_classes(pool: Host) -> list[str]:
    """A guest cannot use the CPUs or the memory of another machine."""
    return [each for each in pool.tree.inventory if not may_span(each)]


class Pools:
    def __init__(self, pools: Iterable[Host] = ()) -> None:
        self.by_name: dict[str, Host] = {}
        self._by_aggregate: defaultdict[str, set[str]] = defaultdict(set)
        self._shared: dict[tuple[str, ...], Shared] = {}
        for pool in pools:
            self.put(pool)

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def put(self, pool: Host) -> None:
        self.remove(pool.name)
        self.by_name[pool.name] = pool
        for aggregate in pool.aggregates:
            self._by_aggregate[aggregate].add(pool.name)

    def remove(self, name: str) -> None:
        self._shared.clear()
        if pool := self.by_name.pop(name, None):
            for aggregate in pool.aggregates:
                self._by_aggregate[aggregate].discard(name)

    def in_aggregates(self, aggregates: Iterable[str]) -> list[Host]:
        """The pools that are in any of them, by name."""
        names = {name for each in aggregates for name in self._by_aggregate.get(each, ())}
        return [self.by_name[name] for name in sorted(names)]

    def shared_in(self, aggregates: tuple[str, ...]) -> Shared:
        """What a host in these aggregates takes from pools. Equal aggregates get one object."""
        if not self.by_name:
            return NOTHING_SHARED
        if aggregates not in self._shared:
            shared, taken = {}, set[str]()
            for pool in self.in_aggregates(aggregates):
                if classes := [each for each in shared_classes(pool) if each not in taken]:
                    inventory = {each: pool.tree.inventory[each] for each in classes}
                    shared[pool.name] = Provider("", inventory, pool.tree.traits)
                    taken.update(classes)
            self._shared[aggregates] = shared or NOTHING_SHARED
        return self._shared[aggregates]

    def shared_with(self, host: Host) -> Shared:
        return NOTHING_SHARED if host.is_pool else self.shared_in(host.aggregates)


def pool_by_class(shared: Shared) -> dict[str, str]:
    return {resource: name for name, each in shared.items() for resource in each.inventory}


def without_classes(tree: Provider, classes: Collection[str]) -> Provider:
    if not classes:
        return tree
    inventory = {name: each for name, each in tree.inventory.items() if name not in classes}
    children = tuple(without_classes(child, classes) for child in tree.children)
    return replace(tree, inventory=inventory, children=children)


def carried_over(
    host: str, shared: Shared, request: Request, allocations: Allocations, mappings: Mappings
) -> tuple[Allocations, Mappings]:
    """A claim on the host, with each class in its pool. What has left a pool goes on the root."""
    pools = pool_by_class(shared)

    def new_path(path: str, resource: str) -> str:
        return pools.get(resource) or (path if root_of(path) == host else host)

    def serving(part: str, paths: tuple[str, ...]) -> tuple[str, ...]:
        classes = request.parts[part].resources if part in request.parts else {}
        found = [{new_path(path, each) for each in classes} for path in paths]
        whole = (min(new) if len(new) == 1 else old for old, new in zip(paths, found, strict=True))
        return tuple(sorted({p if root_of(p) == host or p in shared else host for p in whole}))

    carried: Allocations = {}
    for path, resources in allocations.items():
        for resource, amount in resources.items():
            there = carried.setdefault(new_path(path, resource), {})
            there[resource] = there.get(resource, 0) + amount
    return carried, {part: serving(part, paths) for part, paths in mappings.items()}

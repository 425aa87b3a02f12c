"""Whether a claim fits a host, by the totals that the agent found and its own count of their use.

An order brings the ledger's ratios and reserved amounts, and those apply to the totals. What the
agent did not find, such as a GPU, is held to the ledger's ceiling alone. What comes from a pool
is not checked, because the agent cannot see what the pool's other hosts use.
"""

from collections.abc import Iterable, Mapping

from reserver.compute.journal import Entry
from reserver.importers.sources import capabilities
from reserver.model.messages.ceilings import WHOLE_HOST, Ceiling
from reserver.model.messages.orders import Order
from reserver.model.specs.host import Allocations, Host, Inventory, Provider, totals

_Providers = Mapping[str, Provider]


def shortage(host: Host, order: Order, used: Allocations, own: Allocations) -> str | None:
    """Why the order does not fit, if it does not. `own` is the part of `used` that it replaces."""
    found = dict(host.providers())
    # A resize in place may keep what its guest has, even on a host that is overfull.
    kept = own if order.replaces else {}
    for path, resources in order.allocations.items():
        if path not in found and path not in order.ceilings:
            return f"the agent on {host.name} found no provider {path}"
        taken, mine = used.get(path, {}), own.get(path, {})
        for resource, amount in resources.items():
            if resource in order.pooled:
                continue
            capacity = _provider_capacity(found, order, path, resource)
            if capacity is not None and amount > kept.get(path, {}).get(resource, 0):
                free = capacity - taken.get(resource, 0) + mine.get(resource, 0)
                if amount > free:
                    return _reason(host, path, resource, free, capacity)
    for resource, amount in sorted(totals(order.allocations).items()):
        # A claim on a provider that the agent did not find draws on the whole host's total.
        paths = (p for each in (order.allocations, used) for p in each if each[p].get(resource))
        if resource in order.pooled or all(_counterpart(found, order, p, resource) for p in paths):
            continue
        capacity = _host_capacity(found, order, resource)
        if capacity is not None and amount > totals(kept).get(resource, 0):
            free = capacity - totals(used).get(resource, 0) + totals(own).get(resource, 0)
            if amount > free:
                return _reason(host, host.name, resource, free, capacity)
    return None


def as_found(host: Host, order: Order) -> Allocations:
    """The order's allocations, with those on providers that only the ledger has on the root."""
    found = dict(host.providers())
    allocations: Allocations = {}
    for path, resources in order.allocations.items():
        for resource, amount in resources.items():
            stays = path not in order.ceilings or _counterpart(found, order, path, resource)
            there = allocations.setdefault(path if stays else host.name, {})
            there[resource] = there.get(resource, 0) + amount
    return allocations


def by_instance(entries: Iterable[Entry]) -> tuple[Allocations, dict[str, Allocations]]:
    """Return what is in use in total, and what each instance uses.

    Only one of an instance's guests can run, so the instance uses the largest of its claims for
    each provider and class. This needs no record of which claim replaces which.
    """
    used: Allocations = {}
    shares: dict[str, Allocations] = {}
    for entry in entries:
        share = shares.setdefault(entry.instance, {})
        for path, resources in (entry.share or {}).items():
            total, largest = used.setdefault(path, {}), share.setdefault(path, {})
            for resource, amount in resources.items():
                growth = max(amount - largest.get(resource, 0), 0)
                largest[resource] = largest.get(resource, 0) + growth
                total[resource] = total.get(resource, 0) + growth
    return used, shares


def summed(*several: Allocations) -> Allocations:
    if len(parts := [each for each in several if each]) == 1:
        return parts[0]
    total: Allocations = {}
    for path, resources in (item for each in parts for item in each.items()):
        there = total.setdefault(path, {})
        for resource, amount in resources.items():
            there[resource] = there.get(resource, 0) + amount
    return total


def _reason(host: Host, path: str, resource: str, free: int, capacity: int) -> str:
    what = f"{max(free, 0)} of {capacity} {resource} free" if capacity else f"no {resource}"
    return f"the agent on {host.name} found {what}" + ("" if path == host.name else f" on {path}")


def _counterpart(found: _Providers, order: Order, path: str, resource: str) -> Inventory | None:
    """What the agent found for the ledger's provider of this path, if it found that provider."""
    inventory = found[path].inventory.get(resource) if path in found else None
    ceiling = order.ceilings.get(path, {}).get(resource)
    # Where the ledger has fewer and larger providers, one of its own stands for several real ones.
    if inventory and ceiling and ceiling.total > inventory.total:
        whole = _host_ceiling(order, resource) or ceiling
        return None if whole.providers < len(_inventories(found, resource)) else inventory
    return inventory


def _provider_capacity(found: _Providers, order: Order, path: str, resource: str) -> int | None:
    """The result is None if only the whole host's total limits it."""
    inventory = _counterpart(found, order, path, resource)
    if ceiling := order.ceilings.get(path, {}).get(resource):
        return min(ceiling.applied_to((inventory or ceiling).total), ceiling.capacity)
    if inventory:
        return inventory.capacity
    return None if path == order.host else 0


def _host_capacity(found: _Providers, order: Order, resource: str) -> int | None:
    """The result is None for a class that only the ledger knows."""
    inventories, ceiling = _inventories(found, resource), _host_ceiling(order, resource)
    if ceiling is None:
        return sum(each.capacity for each in inventories)
    # The agent looks for huge pages, so if it found none, there are none.
    if inventories or capabilities.page_kib(resource):
        return ceiling.applied_to(sum(each.total for each in inventories))
    return None


def _host_ceiling(order: Order, resource: str) -> Ceiling | None:
    places = (order.ceilings.get(path, {}) for path in (WHOLE_HOST, *order.allocations))
    return next((each[resource] for each in places if resource in each), None)


def _inventories(found: _Providers, resource: str) -> list[Inventory]:
    return [each.inventory[resource] for each in found.values() if resource in each.inventory]

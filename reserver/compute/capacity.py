"""Whether a claim fits a host, by the agent's own inventory and its own count of what is used."""

from collections.abc import Iterable

from reserver.compute.journal import Entry
from reserver.model.specs.host import Allocations, Host, Provider, totals


def shortage(host: Host, used: Allocations, own: Allocations, wanted: Allocations) -> str | None:
    """Why `wanted` does not fit, if it does not. `own` is the part of `used` that it replaces."""
    for path, resources in wanted.items():
        provider = _provider(host, path)
        if provider is None:
            return f"the agent on {host.name} found no provider {path}"
        taken, mine = used.get(path, {}), own.get(path, {})
        for resource, amount in resources.items():
            inventory = provider.inventory.get(resource)
            if inventory is None and path == host.name:
                continue
            capacity = inventory.capacity if inventory else 0
            free = capacity - taken.get(resource, 0) + mine.get(resource, 0)
            # What it already holds needs no room, even if the host has become overfull.
            if amount > max(free, mine.get(resource, 0)):
                return _reason(host, path, resource, free, capacity)
    # The ledger may not know a host's NUMA nodes. Its claims then draw on the whole host's total.
    pooled = {*used.get(host.name, ()), *wanted.get(host.name, ())} - host.tree.inventory.keys()
    if not pooled:
        return None
    has, taken, mine, asked = map(totals, (host.capacity(), used, own, wanted))
    for resource in sorted(pooled & asked.keys()):
        free = has.get(resource, 0) - taken.get(resource, 0) + mine.get(resource, 0)
        if asked[resource] > max(free, mine.get(resource, 0)):
            return _reason(host, host.name, resource, free, has.get(resource, 0))
    return None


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


def _reason(host: Host, path: str, resource: str, free: int, capacity: int) -> str:
    what = f"{max(free, 0)} of {capacity} {resource} free" if capacity else f"no {resource}"
    return f"the agent on {host.name} found {what}" + ("" if path == host.name else f" on {path}")


def _provider(host: Host, path: str) -> Provider | None:
    root, *names = path.split("/")
    if root != host.name:
        return None
    provider = host.tree
    for name in names:
        for child in provider.children:
            if child.name == name:
                provider = child
                break
        else:
            return None
    return provider

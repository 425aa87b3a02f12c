"""Whether a claim fits a host by the agent's own count."""

from collections.abc import Iterable

from reserver.compute.journal import Entry
from reserver.model.specs.host import Allocations, Host, Provider, totals


def shortage(
    host: Host | None, used: Allocations, own: Allocations, wanted: Allocations
) -> str | None:
    """Why `wanted` does not fit, if it does not. `own` is the part of `used` that it replaces."""
    if host is None:
        return "its own books have no such host"
    for path, resources in wanted.items():
        provider = _provider(host, path)
        if provider is None:
            return f"its own books have no provider {path}"
        taken, mine = used.get(path, {}), own.get(path, {})
        for resource, amount in resources.items():
            inventory = provider.inventory.get(resource)
            if inventory is None and path == host.name:
                continue
            capacity = inventory.capacity if inventory else 0
            free = capacity - taken.get(resource, 0) + mine.get(resource, 0)
            if amount > free:
                return _words(resource, free, capacity, "" if path == host.name else f" on {path}")
    # The ledger may hold as flat a host that has nodes. Such a claim draws on the whole tree.
    loose = {*used.get(host.name, ()), *wanted.get(host.name, ())} - host.tree.inventory.keys()
    if not loose:
        return None
    has, taken, mine, asked = map(totals, (host.capacity(), used, own, wanted))
    for resource in sorted(loose & asked.keys()):
        free = has.get(resource, 0) - taken.get(resource, 0) + mine.get(resource, 0)
        if asked[resource] > free:
            return _words(resource, free, has.get(resource, 0), "")
    return None


def by_instance(entries: Iterable[Entry]) -> tuple[Allocations, dict[str, Allocations]]:
    """What is in use, in all and by each instance.

    Only one of an instance's guests can run, so it takes the largest of its claims for each
    provider and class. That needs no record of which claim replaces which, so none can be lost.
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


def _words(resource: str, free: int, capacity: int, where: str) -> str:
    what = f"{max(free, 0)} of {capacity} {resource} free" if capacity else f"no {resource}"
    return f"its own books have {what}{where}"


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

"""Where in its host's tree a guest is counted, if no scheduler has placed it there."""

from reserver.ledger.reader import Reader
from reserver.model.specs import devices
from reserver.model.specs.host import Allocations, Mappings, totals
from reserver.model.specs.request import Part, Request
from reserver.model.storage import charges
from reserver.model.storage.records import HostRecord
from reserver.scheduler.state.pools import NOTHING_SHARED, pool_by_class
from reserver.scheduler.state.resource_classes import may_span
from reserver.worker.queries import pools


class Footprints:
    """Those of one host. Each takes its room before the next is placed."""

    def __init__(self, reader: Reader, host: HostRecord) -> None:
        scope, self._free = charges.HOST + host.id, host.spec().capacity()
        for path, resources in charges.host_use(host.id, reader.counters([scope])[scope]).items():
            for resource in resources.keys() & self._free.get(path, {}).keys():
                self._free[path][resource] -= resources[resource]
        shared = (
            pools.shared_with(pools.stored(reader), host) if host.aggregates else NOTHING_SHARED
        )
        self._pools = pool_by_class(shared)

    def place(self, size: Allocations) -> Allocations:
        """`size` is by the agent's own providers. A class that the ledger lacks is left out."""
        placed: Allocations = {}
        for path, resources in size.items():
            for resource, amount in resources.items():
                for home, share in self._shares(path, resource, amount):
                    there = placed.setdefault(home, {})
                    there[resource] = there.get(resource, 0) + share
        return placed

    def _shares(self, path: str, resource: str, amount: int) -> list[tuple[str, int]]:
        if resource in self._pools:
            return [(self._pools[resource], amount)]
        having = [each for each, free in self._free.items() if resource in free]
        same = [each for each in having if _name(each) == _name(path)]
        homes = same or [each for each in having if not devices.is_device(_name(each))]
        shares: list[tuple[str, int]] = []
        for home in sorted(homes, key=lambda each: -self._free[each][resource]):
            # The last takes the rest even if it has no room, since the guest is there anyway.
            is_last = len(shares) == len(homes) - 1
            share = amount if is_last else max(0, min(amount, self._free[home][resource]))
            self._free[home][resource] -= share
            amount -= share
            shares.append((home, share))
        return [each for each in shares if each[1]]


def request_for(allocations: Allocations) -> tuple[Request, Mappings]:
    """A request that they would satisfy. Several devices of a class become a part."""
    resources, parts, mappings = totals(allocations), {}, {}
    for resource in [each for each in resources if not may_span(each)]:
        shares = {path: each[resource] for path, each in allocations.items() if resource in each}
        if len(shares) > 1 and len(set(shares.values())) == 1:
            each = resources.pop(resource) // len(shares)
            parts[resource] = Part({resource: each}, count=len(shares))
            mappings[resource] = tuple(sorted(shares))
    return Request(resources=resources, parts=parts), mappings


def _name(path: str) -> str:
    return path.rpartition("/")[2]

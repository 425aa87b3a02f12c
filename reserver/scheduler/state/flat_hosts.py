"""What a request with `allow_flat` asks of a host whose NUMA nodes are not known."""

import math
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from reserver.importers.sources.capabilities import page_kib
from reserver.model.specs.request import Request
from reserver.scheduler.state.resource_classes import may_span
from reserver.scheduler.state.topology import Topology


def is_numa_part(resources: Iterable[str], traits: tuple[str, ...]) -> bool:
    """Whether a part asks for a NUMA node and nothing more."""
    return not traits and all(map(may_span, resources))


def counted_as(resource: str, topology: Topology) -> tuple[str, float]:
    """The class in which a flat host counts this one, and how much of it each unit takes."""
    if (kib := page_kib(resource)) and not lists_pages(topology):
        return "MEMORY_MB", kib / 1024
    return resource, 1


def lists_pages(topology: Topology) -> bool:
    return any(page_kib(each.resource) for each in topology.nodes[0].units)


def flattened(request: Request, topology: Topology) -> Request:
    """The request with the totals of its NUMA parts among its top-level resources."""
    resources, parts = Counter(request.resources), dict(request.parts)
    for name, part in request.parts.items():
        if is_numa_part(part.resources, part.traits):
            del parts[name]
            for resource, amount in part.resources.items():
                counted, size = counted_as(resource, topology)
                resources[counted] += math.ceil(amount * part.count * size)
    # The root serves them, and it is above every other provider.
    subtrees = tuple(names for names in request.same_subtree if parts.keys() >= set(names))
    return replace(
        request, resources=dict(resources), parts=parts, same_subtree=subtrees, allow_flat=False
    )

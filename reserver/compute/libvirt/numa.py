"""The part of a guest's XML that gives it CPUs and memory, on the NUMA nodes it was given."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from msgspec.structs import replace

from reserver.compute.driver import Refusal
from reserver.errors import BadInput
from reserver.importers.sources import capabilities
from reserver.model.specs.host import Allocations, Inventory, Provider


class _MemoryRegion(NamedTuple):
    """A guest's memory of one page size from one NUMA node."""

    node: int | None  # None means anywhere on the host
    page_kib: int | None  # None means ordinary pages
    kib: int


class _Vcpu(NamedTuple):
    node: int | None
    dedicated: bool


class HostCpus(NamedTuple):
    every: frozenset[int]
    dedicated: frozenset[int] = frozenset()
    taken: frozenset[int] = frozenset()  # by the dedicated vCPUs of other guests


# The elements of a domain that `bind` writes.
ELEMENTS = ("memory", "currentMemory", "vcpu", "cputune", "numatune", "memoryBacking")


def dedicated_cpus(setting: str | None, every: frozenset[int]) -> frozenset[int]:
    cpus: set[int] = set()
    for text in setting.split(",") if setting else ():
        match = re.fullmatch(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*", text)
        if not (match and (found := range(int(match[1]), int(match[2] or match[1]) + 1))):
            raise BadInput("[compute] dedicated_cpus: expected CPUs and ranges, such as 2,4-15")
        cpus.update(found)
    if absent := cpus - every:
        raise BadInput(f"[compute] dedicated_cpus: this host has no CPU {min(absent)}")
    return frozenset(cpus)


def with_pcpus(
    tree: Provider, nodes: Sequence[capabilities.Node], dedicated: frozenset[int]
) -> Provider:
    """The tree with the dedicated CPUs counted as PCPU, and no longer as VCPU."""

    def divided(provider: Provider, count: int) -> Provider:
        if not count:
            return provider
        shared = Inventory(provider.inventory["VCPU"].total - count)
        inventory = provider.inventory | {"VCPU": shared, "PCPU": Inventory(count)}
        return replace(provider, inventory={k: v for k, v in inventory.items() if v.total})

    counts = (len(dedicated.intersection(node.cpus)) for node in nodes)
    children = tuple(map(divided, tree.children, counts))
    return replace(tree, children=children) if nodes else divided(tree, len(dedicated))


def bind(
    domain: Element,
    cpu: Element,
    allocations: Allocations,
    nodes: Sequence[capabilities.Node],
    cpus: HostCpus,
) -> list[int]:
    """Add the elements for vCPUs and memory to the <domain> and to its <cpu>.

    The result is the CPUs that it has taken for itself.
    """
    host_cpus = {node.id: node.cpus for node in nodes}
    vcpus, regions = _vcpus_and_memory(allocations, host_cpus)
    SubElement(domain, "memory", unit="KiB").text = str(sum(region.kib for region in regions))
    places = _places(vcpus, host_cpus, cpus)
    _pin(domain, places)
    _bind_memory(domain, cpu, [each.node for each in vcpus], regions)
    return [min(place) for vcpu, place in zip(vcpus, places, strict=True) if vcpu.dedicated]


def _bind_memory(
    domain: Element, cpu: Element, vcpus: list[int | None], regions: list[_MemoryRegion]
) -> None:
    # libvirt gives a node and a page size to the whole guest, or to each of the guest's own cells.
    several = len(regions) > 1
    if several:
        _cells(SubElement(cpu, "numa"), vcpus, regions)
    bound = {cell: region.node for cell, region in enumerate(regions) if region.node is not None}
    if bound:
        tune = SubElement(domain, "numatune")
        if len(bound) == len(regions):
            SubElement(tune, "memory", mode="strict", nodeset=_id_list(bound.values()))
        for cell, node in bound.items() if several else ():
            SubElement(tune, "memnode", cellid=str(cell), mode="strict", nodeset=str(node))
    if sizes := {region.page_kib for region in regions if region.page_kib}:
        pages = SubElement(SubElement(domain, "memoryBacking"), "hugepages")
        for size in sorted(sizes):
            page = SubElement(pages, "page", size=str(size), unit="KiB")
            if several:
                page.set(
                    "nodeset", _id_list(i for i, b in enumerate(regions) if b.page_kib == size)
                )


def _vcpus_and_memory(
    allocations: Allocations, host_cpus: Mapping[int, Sequence[int]]
) -> tuple[list[_Vcpu], list[_MemoryRegion]]:
    vcpus: list[_Vcpu] = []
    memory: collections.Counter[tuple[int | None, int | None]] = collections.Counter()
    for path, resources in sorted(allocations.items()):
        node = capabilities.node_of(path)
        for resource, amount in sorted(resources.items()):
            page_kib = capabilities.page_kib(resource)
            if resource in ("VCPU", "PCPU"):
                if node is not None and not host_cpus.get(node):
                    raise Refusal(f"the host has no CPU on NUMA node {node}")
                vcpus += [_Vcpu(node, resource == "PCPU")] * amount
            elif resource == "MEMORY_MB" or page_kib:
                if node is not None and node not in host_cpus:
                    raise Refusal(f"the host has no NUMA node {node}")
                memory[node, page_kib] += amount * (page_kib or 1024)
    if not vcpus:
        raise Refusal("a real guest needs VCPU or PCPU in its request", blameless=True)
    if not memory:
        raise Refusal("a real guest needs MEMORY_MB or huge pages in its request", blameless=True)
    return vcpus, [_MemoryRegion(*where, kib) for where, kib in memory.items()]


def _places(
    vcpus: list[_Vcpu], host_cpus: Mapping[int, Sequence[int]], cpus: HostCpus
) -> list[frozenset[int]]:
    """The CPUs on which each vCPU may run. No CPU at all means any."""
    free, places = set((cpus.dedicated or cpus.every) - cpus.taken), []
    for node, dedicated in vcpus:
        near = cpus.every if node is None else frozenset(host_cpus[node])
        where = "the host" if node is None else f"NUMA node {node}"
        if dedicated:
            if not near & free:
                raise Refusal(f"{where} has no CPU left for a vCPU to have by itself")
            free.remove(own := min(near & free))
            places.append(frozenset([own]))
        elif near and near <= cpus.dedicated:
            raise Refusal(f"every CPU of {where} is dedicated, so it has none for VCPU")
        else:
            places.append(
                near - cpus.dedicated if cpus.dedicated or node is not None else frozenset()
            )
    return places


def _pin(domain: Element, places: list[frozenset[int]]) -> None:
    count = SubElement(domain, "vcpu")
    count.text = str(len(places))
    if all(places):
        # This pins QEMU's own threads too.
        count.set("cpuset", _id_list(each for cpus in places for each in cpus))
    if len(set(places)) > 1:
        tune = SubElement(domain, "cputune")
        for vcpu, cpus in enumerate(places):
            if cpus:
                SubElement(tune, "vcpupin", vcpu=str(vcpu), cpuset=_id_list(cpus))


def _cells(numa: Element, vcpus: list[int | None], regions: list[_MemoryRegion]) -> None:
    """Give each region a guest NUMA cell. A vCPU joins the first on its node, or else cell 0."""
    places = [region.node for region in regions]
    homes = [places.index(node) if node in places else 0 for node in vcpus]
    for index, region in enumerate(regions):
        cell = SubElement(numa, "cell", id=str(index), memory=str(region.kib), unit="KiB")
        if index in homes:
            cell.set("cpus", _id_list(vcpu for vcpu, home in enumerate(homes) if home == index))


def _id_list(numbers: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(numbers))))

"""The part of a guest's XML that gives it CPUs and memory, on the NUMA nodes it was given."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from reserver.compute.driver import Refusal
from reserver.importers.sources import capabilities
from reserver.model.specs.host import Allocations


class _MemoryRegion(NamedTuple):
    """A guest's memory of one page size from one NUMA node."""

    node: int | None  # None means anywhere on the host
    page_kib: int | None  # None means ordinary pages
    kib: int


def bind(
    domain: Element, cpu: Element, allocations: Allocations, nodes: Sequence[capabilities.Node]
) -> None:
    """Add the elements for vCPUs and memory to the <domain> and to its <cpu>."""
    host_cpus = {node.id: node.cpus for node in nodes}
    vcpus, regions = _vcpus_and_memory(allocations, host_cpus)
    SubElement(domain, "memory", unit="KiB").text = str(sum(region.kib for region in regions))
    _pin(domain, vcpus, host_cpus)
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
) -> tuple[list[int | None], list[_MemoryRegion]]:
    """Return the NUMA node of each vCPU, and the regions of memory."""
    vcpus: list[int | None] = []
    memory: collections.Counter[tuple[int | None, int | None]] = collections.Counter()
    for path, resources in sorted(allocations.items()):
        node = capabilities.node_of(path)
        for resource, amount in sorted(resources.items()):
            page_kib = capabilities.page_kib(resource)
            if resource in ("VCPU", "PCPU"):
                if node is not None and not host_cpus.get(node):
                    raise Refusal(f"the host has no CPU on NUMA node {node}")
                vcpus += [node] * amount
            elif resource == "MEMORY_MB" or page_kib:
                if node is not None and node not in host_cpus:
                    raise Refusal(f"the host has no NUMA node {node}")
                memory[node, page_kib] += amount * (page_kib or 1024)
    if not vcpus:
        raise Refusal("a real guest needs VCPU or PCPU in its request", blameless=True)
    if not memory:
        raise Refusal("a real guest needs MEMORY_MB or huge pages in its request", blameless=True)
    return vcpus, [_MemoryRegion(*where, kib) for where, kib in memory.items()]


def _pin(domain: Element, vcpus: list[int | None], host_cpus: Mapping[int, Sequence[int]]) -> None:
    count = SubElement(domain, "vcpu")
    count.text = str(len(vcpus))
    pinned = {vcpu: host_cpus[node] for vcpu, node in enumerate(vcpus) if node is not None}
    if len(pinned) == len(vcpus):
        # This pins QEMU's own threads too.
        count.set("cpuset", _id_list(each for cpus in pinned.values() for each in cpus))
    if len(set(vcpus)) > 1:
        tune = SubElement(domain, "cputune")
        for vcpu, cpus in pinned.items():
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

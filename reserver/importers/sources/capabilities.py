"""Reads a host from libvirt's capabilities XML, which `virsh capabilities` prints."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from reserver.errors import BadInput
from reserver.model import validation
from reserver.model.specs.host import Host, Inventory, Provider

_KIB_IN = {"G": 2**20, "M": 2**10, "K": 1}
_PAGE_CLASS = re.compile(r"CUSTOM_HUGEPAGES_([1-9][0-9]*)([GMK])")
_NODE_NAME = re.compile(r"numa(0|[1-9][0-9]*)")

# libvirt and os-traits have different names for these CPU features.
_FEATURES = {"aes": "AESNI", "fma": "FMA3", "pclmuldq": "CLMUL", "pni": "SSE3", "sha-ni": "SHA"}


class Node(NamedTuple):
    """One of the host's NUMA nodes."""

    id: int
    cpus: tuple[int, ...]
    memory_mb: int  # not counting its huge pages
    huge_pages: dict[int, int]  # how many, by their size in KiB


def host(name: str, xml: str, reserved_memory_mb: int = 0, cpu: Sequence[str] = ()) -> Host:
    """Each NUMA node becomes a child. `cpu` holds more <cpu> elements to take traits from."""
    if not (found := nodes(xml)):
        raise BadInput("host/topology: lists no NUMA cell")
    reserved = split_proportionally(reserved_memory_mb, [node.memory_mb for node in found])
    children = tuple(map(_provider, found, reserved))
    return Host(name, Provider("", {}, cpu_traits(host_cpu(xml), *cpu), children))


def nodes(xml: str) -> list[Node]:
    found: dict[int, Node] = {}
    for node in map(_node, _root(xml).iterfind("host/topology/cells/cell")):
        if found.setdefault(node.id, node) is not node:
            raise BadInput(f"cell {node.id}: is listed twice")
    return [found[each] for each in sorted(found)]


def node_of(path: str) -> int | None:
    """Return the number of the NUMA node that this provider is, or is under."""
    matches = (_NODE_NAME.fullmatch(name) for name in path.split("/")[1:])
    return next((int(match[1]) for match in matches if match), None)


def page_class(size_kib: int) -> str:
    unit = next(unit for unit, kib in _KIB_IN.items() if size_kib % kib == 0)
    return f"CUSTOM_HUGEPAGES_{size_kib // _KIB_IN[unit]}{unit}"


def page_kib(resource: str) -> int | None:
    """Return the page size of a resource class that counts huge pages, or else None."""
    match = _PAGE_CLASS.fullmatch(resource)
    return int(match[1]) * _KIB_IN[match[2]] if match else None


def architecture(xml: str) -> str | None:
    return _root(xml).findtext("host/cpu/arch")


def has_kvm(xml: str) -> bool:
    root, native = _root(xml), architecture(xml)
    return any(
        arch.get("name") == native and arch.find("domain[@type='kvm']") is not None
        for arch in root.iterfind("guest/arch")
    )


def host_cpu(xml: str) -> str:
    cpu = _root(xml).find("host/cpu")
    return "<cpu/>" if cpu is None else ElementTree.tostring(cpu, encoding="unicode")


def cpu_traits(*descriptions: str) -> tuple[str, ...]:
    """Return the standard traits for the architecture and features in these <cpu> elements."""
    import os_traits

    cpus = [ElementTree.fromstring(each) for each in descriptions]
    arch = (cpus[0].findtext("arch") or "").upper()
    family = "X86" if arch in ("X86_64", "I686") else arch
    names = {f"HW_ARCH_{arch}"}
    for feature in (each for cpu in cpus for each in cpu.iter("feature")):
        if feature.get("policy", "require") == "require":
            name = feature.get("name", "")
            name = _FEATURES.get(name, name.upper().replace(".", "").replace("-", "_"))
            names |= {f"HW_CPU_{family}_{name}", f"HW_CPU_{family}_{name.replace('_', '')}"}
    return tuple(sorted(names.intersection(os_traits.get_traits())))


def _root(xml: str) -> Element:
    if "<!DOCTYPE" in xml:
        raise BadInput("expected libvirt's capabilities, which have no DOCTYPE")
    try:
        root = ElementTree.fromstring(xml)
    except (ElementTree.ParseError, ValueError) as error:
        raise BadInput(f"is not XML: {error}") from None
    if root.tag != "capabilities":
        raise BadInput(f"expected the element 'capabilities', got {validation.quoted(root.tag)}")
    return root


def _node(cell: Element) -> Node:
    number = _whole(cell.get("id"), "cell id")
    where = f"cell {number}"
    cpus = {_whole(cpu.get("id"), f"{where}: cpu id") for cpu in cell.iterfind("cpus/cpu")}
    memory = cell.find("memory")
    kib = 0 if memory is None else _kib(memory, memory.text, f"{where}: memory")
    pages = {
        _kib(each, each.get("size"), f"{where}: page size"): _whole(each.text, f"{where}: pages")
        for each in cell.iterfind("pages")
    }
    # The smallest size is the ordinary page, whatever the architecture makes it.
    huge = {size: pages[size] for size in sorted(pages)[1:] if pages[size]}
    kib -= sum(size * count for size, count in huge.items())
    if kib < 0:
        raise BadInput(f"{where}: its huge pages are more than its memory")
    return Node(number, tuple(sorted(cpus)), kib // 1024, huge)


def _kib(element: Element, amount: str | None, where: str) -> int:
    if (unit := element.get("unit", "KiB")) != "KiB":  # libvirt writes no other unit here.
        raise BadInput(f"{where}: expected the unit KiB, got {validation.quoted(unit)}")
    return _whole(amount, where)


def _whole(text: str | None, where: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", (text or "").strip()):
        raise BadInput(f"{where}: expected a whole number, got {validation.quoted(text or '')}")
    return int(text or "")


def split_proportionally(amount: int, sizes: list[int]) -> list[int]:
    """The shares add up to exactly the amount, or to the sum of the sizes if that is less."""
    shares, rest = [], sum(sizes)
    amount = min(amount, rest)
    for size in sizes:
        shares.append(amount * size // rest if size else 0)
        amount, rest = amount - shares[-1], rest - size
    return shares


def _provider(node: Node, reserved_mb: int) -> Provider:
    inventory = {
        "VCPU": Inventory(len(node.cpus)),
        "MEMORY_MB": Inventory(node.memory_mb, reserved_mb),
        **{page_class(size): Inventory(count) for size, count in node.huge_pages.items()},
    }
    return Provider(f"numa{node.id}", {k: v for k, v in inventory.items() if v.total})

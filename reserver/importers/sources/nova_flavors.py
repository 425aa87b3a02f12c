"""`openstack flavor list --long`, read as Nova would ask Placement for each flavor."""

import collections
import re
from typing import Any

from reserver.errors import BadInput
from reserver.importers.files import prefix_errors
from reserver.importers.formats import openstack_values
from reserver.importers.formats.amounts import COUNT, Amounts, Measure
from reserver.importers.formats.tables import Table
from reserver.importers.sources import capabilities
from reserver.model import limits, validation
from reserver.model.specs.request import Resources, parse_request
from reserver.model.text import list_names

_GROUPED = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{0,64}):(.+)")
_PAGE = re.compile(r"([1-9][0-9]{0,9}) ?(?:([KMG])i?B?)?", re.IGNORECASE)
_ORDINARY_KIB = 4
_LARGE_KIB = 2048


def is_list(keys: set[str]) -> bool:
    return {"name", "ram", "vcpus"} <= keys and not keys.isdisjoint({"ephemeral", "ispublic"})


def read(table: Table) -> dict[str, Any]:
    """The content of a flavor file."""
    name, properties = table.needed("Name"), table.column("properties")
    cpus, ram, disk = map(table.needed, ("VCPUs", "RAM", "Disk"))
    ephemeral, swap = table.column("ephemeral"), table.column("swap")
    mib, gib = Measure("m", "m"), Measure("g", "g")
    measures = {cpus: COUNT, ram: mib, disk: gib, ephemeral: gib, swap: mib}
    amounts = Amounts(table, {at: each for at, each in measures.items() if at is not None})
    flavors, remarks = [], collections.defaultdict(list)
    for flavor, row in table.named(name):
        extra_gb, swap_mb = (
            0 if at is None or row.cells[at] == "" else amounts.whole(row, at)
            for at in (ephemeral, swap)
        )
        size = {
            "VCPU": amounts.whole(row, cpus),
            "MEMORY_MB": amounts.whole(row, ram),
            "DISK_GB": amounts.whole(row, disk) + extra_gb + _up(swap_mb, 1024),
        }
        specs, said = openstack_values.properties(table, row, properties), list[str]()
        with prefix_errors(row.place if properties is None else table.where(row, properties)):
            fields = _fields(size, specs, said)
            parse_request(fields, flavor)
        flavors.append({"name": flavor, **fields})
        for remark in said + [f"Ignored the property {each}" for each in specs]:
            remarks[remark].append(flavor)
    table.notes += [f"{remark}, in {list_names(names, 5)}." for remark, names in remarks.items()]
    if properties is None:
        table.notes.append("This list has no properties or swap; --long adds them.")
    return {"flavors": flavors}


def _fields(size: Resources, specs: dict[str, str], said: list[str]) -> dict[str, Any]:
    """Takes from `specs` the properties that it reads."""
    groups = _groups(specs)
    stated = {resource for group in groups.values() for resource in group["resources"]}
    if "PCPU" in stated:
        stated.add("VCPU")
    fields = groups.pop("", {"resources": {}, "traits": []})
    # A class that a property names replaces the flavor's own figure, and 0 takes it away.
    fields["resources"] |= {k: v for k, v in size.items() if k not in stated}
    for group in (fields, *groups.values()):
        group["resources"] = {k: v for k, v in group["resources"].items() if v}
    parts = {f"group{suffix}": group for suffix, group in groups.items() if any(group.values())}
    if specs.get("group_policy") in ("isolate", "none"):
        fields["isolate"] = specs.pop("group_policy") == "isolate" and len(parts) > 1
    if node := _numa(fields["resources"], specs, said):
        parts["numa"] = node
    return {k: v for k, v in (fields | {"parts": parts}).items() if v}


def _groups(specs: dict[str, str]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name in sorted(specs):
        if match := _GROUPED.fullmatch(name):
            group = groups.setdefault(match[2], {"resources": {}, "traits": []})
            value = specs.pop(name)
            if match[1] == "resources":
                group["resources"][validation.resource_class(match[3], name)] = _whole(
                    value, name, 0
                )
            elif value in ("required", "forbidden"):
                group["traits"].append(
                    "!" * (value == "forbidden") + validation.trait(match[3], name)
                )
            else:
                got = validation.quoted(value)
                raise BadInput(f"{name}: expected required or forbidden, got {got}")
    return groups


def _numa(resources: Resources, specs: dict[str, str], said: list[str]) -> dict[str, Any] | None:
    """A part for the guest's nodes, which takes the CPUs and memory out of `resources`."""
    if resources.keys().isdisjoint({"VCPU", "PCPU", "MEMORY_MB"}):
        return None
    # In Nova a page size alone confines the guest to one node.
    if "hw:numa_nodes" not in specs and "hw:mem_page_size" not in specs:
        return None
    count = _whole(specs.pop("hw:numa_nodes", "1"), "hw:numa_nodes", 1, limits.PARTS)
    page_kib = _page_kib(specs.pop("hw:mem_page_size", "small"), said)
    node = {}
    for resource in ("VCPU", "PCPU", "MEMORY_MB"):
        if amount := resources.pop(resource, 0):
            divisor = count
            if resource == "MEMORY_MB" and page_kib != _ORDINARY_KIB:
                resource = capabilities.page_class(page_kib)
                amount, divisor = amount * 1024, count * page_kib
            node[resource] = _up(amount, divisor)
            if amount % divisor:
                said.append(f"Rounded {resource} up to the same whole number on each NUMA node")
    return {"resources": node, "count": count}


def _page_kib(value: str, said: list[str]) -> int:
    if value.lower() == "large":
        said.append("Took hw:mem_page_size=large as 2 MiB pages")
        return _LARGE_KIB
    if value.lower() == "any":
        said.append("Took hw:mem_page_size=any as ordinary pages")
    if value.lower() in ("small", "any"):
        return _ORDINARY_KIB
    if match := _PAGE.fullmatch(value):
        kib = int(match[1]) << 10 * "KMG".index((match[2] or "K").upper())
        if kib >= _ORDINARY_KIB and kib.bit_count() == 1:
            return kib
    raise BadInput(
        "hw:mem_page_size: expected small, large, any or a page size such as 2MB, "
        f"got {validation.quoted(value)}"
    )


def _whole(value: str, name: str, least: int, most: int = limits.AMOUNT) -> int:
    number = int(value) if re.fullmatch(r"\s*[0-9]{1,12}\s*", value) else value
    return validation.whole(number, name, least, most)


def _up(amount: int, divisor: int) -> int:
    return -(-amount // divisor)

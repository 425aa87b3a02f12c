"""Reads `openstack flavor list --long`, and asks for what Nova would ask Placement for."""

import collections
import math
import re
from typing import Any

from reserver.errors import BadInput
from reserver.importers.formats import openstack_values
from reserver.importers.formats.amounts import COUNT, GIB, MIB, Amounts
from reserver.importers.formats.tables import Table
from reserver.importers.formats.text import prefix_errors
from reserver.importers.sources import capabilities
from reserver.model import limits, validation
from reserver.model.specs.request import Resources, parse_request
from reserver.model.text import list_names
from reserver.model.validation import quoted

_GROUPED = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{0,64}):(.+)")
_PAGE = re.compile(r"([1-9][0-9]{0,9}) ?(?:([KMG])i?B?)?", re.IGNORECASE)
_ORDINARY_KIB, _LARGE_KIB = 4, 2048


def is_list(keys: set[str]) -> bool:
    return {"name", "ram", "vcpus"} <= keys and not keys.isdisjoint({"ephemeral", "ispublic"})


def read(table: Table) -> dict[str, Any]:
    """Return the content of a flavor file."""
    name, cpus, ram, disk = map(table.required, ("Name", "VCPUs", "RAM", "Disk"))
    ephemeral, swap, properties = map(table.column, ("ephemeral", "swap", "properties"))
    units = {cpus: COUNT, ram: MIB, disk: GIB, ephemeral: GIB, swap: MIB}
    amounts = Amounts(table, {at: each for at, each in units.items() if at is not None})
    flavors, flavors_by_note = [], collections.defaultdict(list)
    for flavor, row in table.rows_by_name(name).items():
        extra_gb, swap_mb = (
            0 if at is None or row.cells[at] == "" else amounts.whole(row, at)
            for at in (ephemeral, swap)
        )
        size = {"VCPU": amounts.whole(row, cpus), "MEMORY_MB": amounts.whole(row, ram)}
        size["DISK_GB"] = amounts.whole(row, disk) + extra_gb + math.ceil(swap_mb / 1024)
        specs, notes = openstack_values.properties(row, properties), list[str]()
        with prefix_errors(row.location if properties is None else row.where(properties)):
            fields = _request_fields(size, specs, notes)
            parse_request(fields, flavor)
        flavors.append({"name": flavor, **fields})
        for note in notes + [f"Ignored the property {each}" for each in specs]:
            flavors_by_note[note].append(flavor)
    table.notes += [f"{note}, in {list_names(each, 5)}." for note, each in flavors_by_note.items()]
    if properties is None:
        table.notes.append("This list has no properties or swap; --long adds them.")
    return {"flavors": flavors}


def _request_fields(size: Resources, specs: dict[str, str], notes: list[str]) -> dict[str, Any]:
    """Each property that is understood is removed from `specs`."""
    groups = _request_groups(specs)
    overridden = {resource for group in groups.values() for resource in group["resources"]}
    if "PCPU" in overridden:
        overridden.add("VCPU")
    fields = groups.pop("", {"resources": {}, "traits": []})
    # A class that a property names replaces the flavor's own figure, and 0 takes it away.
    fields["resources"] |= {k: v for k, v in size.items() if k not in overridden}
    for group in (fields, *groups.values()):
        group["resources"] = {k: v for k, v in group["resources"].items() if v}
    parts = {f"group{suffix}": group for suffix, group in groups.items() if any(group.values())}
    if specs.get("group_policy") in ("isolate", "none"):
        fields["isolate"] = specs.pop("group_policy") == "isolate" and len(parts) > 1
    if node := _numa(fields["resources"], specs, notes):
        parts["numa"] = node
    return {k: v for k, v in (fields | {"parts": parts}).items() if v}


def _request_groups(specs: dict[str, str]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name in sorted(specs):
        if match := _GROUPED.fullmatch(name):
            group = groups.setdefault(match[2], {"resources": {}, "traits": []})
            value = specs.pop(name)
            if match[1] == "resources":
                resource = validation.resource_class(match[3], name)
                group["resources"][resource] = _whole(value, name, 0)
            elif value in ("required", "forbidden"):
                prefix = "!" if value == "forbidden" else ""
                group["traits"].append(prefix + validation.trait(match[3], name))
            else:
                raise BadInput(f"{name}: expected required or forbidden, got {quoted(value)}")
    return groups


def _numa(resources: Resources, specs: dict[str, str], notes: list[str]) -> dict[str, Any] | None:
    """Take the CPUs and memory out of `resources`, and return a part for the guest's nodes."""
    if resources.keys().isdisjoint({"VCPU", "PCPU", "MEMORY_MB"}):
        return None
    # In Nova a page size alone confines the guest to one node.
    if "hw:numa_nodes" not in specs and "hw:mem_page_size" not in specs:
        return None
    count = _whole(specs.pop("hw:numa_nodes", "1"), "hw:numa_nodes", 1, limits.PARTS)
    page_kib = _page_kib(specs.pop("hw:mem_page_size", "small"), notes)
    node = {}
    for resource in ("VCPU", "PCPU", "MEMORY_MB"):
        if amount := resources.pop(resource, 0):
            divisor = count
            if resource == "MEMORY_MB" and page_kib != _ORDINARY_KIB:
                resource = capabilities.page_class(page_kib)
                amount, divisor = amount * 1024, count * page_kib
            node[resource] = math.ceil(amount / divisor)
            if amount % divisor:
                notes.append(f"Rounded {resource} up to the same whole number on each NUMA node")
    return {"resources": node, "count": count}


def _page_kib(value: str, notes: list[str]) -> int:
    if value.lower() == "large":
        notes.append("Took hw:mem_page_size=large as 2 MiB pages")
        return _LARGE_KIB
    if value.lower() == "any":
        notes.append("Took hw:mem_page_size=any as ordinary pages")
    if value.lower() in ("small", "any"):
        return _ORDINARY_KIB
    if match := _PAGE.fullmatch(value):
        kib = int(match[1]) << 10 * "KMG".index((match[2] or "K").upper())
        if kib >= _ORDINARY_KIB and kib.bit_count() == 1:
            return kib
    expected = "small, large, any or a page size such as 2MB"
    raise BadInput(f"hw:mem_page_size: expected {expected}, got {quoted(value)}")


def _whole(value: str, name: str, least: int, most: int = limits.AMOUNT) -> int:
    number = int(value) if re.fullmatch(r"\s*[0-9]{1,12}\s*", value) else value
    return validation.whole(number, name, least, most)

"""Merges what a file says about a host into what is known. Whatever the file lacks is kept."""

import dataclasses
import re
from collections.abc import Iterator, Set
from typing import Any

from msgspec.structs import asdict, replace

from reserver.errors import BadInput
from reserver.importers.sources import capabilities
from reserver.model.specs.host import Host, Inventory, Provider
from reserver.model.specs.host_names import did_you_mean
from reserver.model.text import list_names

KnownHosts = dict[str, Host]

_TOPOLOGY = ("cell", "zone", "rack")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclasses.dataclass
class HostRow:
    """What one row of a table says about a host. An empty field means that it says nothing."""

    where: str
    name: str
    topology: dict[str, str]
    totals: dict[str, int] = dataclasses.field(default_factory=dict)
    ratios: dict[str, float] = dataclasses.field(default_factory=dict)
    aggregates: list[str] = dataclasses.field(default_factory=list)
    traits: list[str] = dataclasses.field(default_factory=list)
    cluster: str = ""  # an aggregate that replaces any other cluster of the same table


def table_rows(rows: list[HostRow], known: KnownHosts, notes: list[str]) -> list[Host]:
    hosts, divided = [], []
    clusters = {row.cluster for row in rows}
    for row in rows:
        if row.name not in known and not row.totals:
            problem = f"is a new host, but has no vCPUs or memory{did_you_mean(row.name, known)}"
            raise BadInput(f"{row.where}: {row.name!r} {problem}")
        old = known.get(row.name) or Host(row.name, Provider())
        inventory = dict(old.tree.inventory)
        kept = _divided_classes(old, row) & row.totals.keys()
        for resource, total in row.totals.items():
            if resource not in kept and (total or resource in inventory):
                inventory[resource] = replace(inventory.get(resource, Inventory(0)), total=total)
        if kept:
            divided.append(row.name)
        traits = tuple(sorted(set(row.traits))) or old.tree.traits
        tree = _with_ratios(replace(old.tree, inventory=inventory, traits=traits), row.ratios)
        names = set(row.aggregates or old.aggregates)
        if row.cluster:
            names = names - clusters | {row.cluster}
        hosts.append(replace(old, tree=tree, aggregates=tuple(sorted(names)), **row.topology))
    for resource in ("VCPU", "MEMORY_MB"):
        if empty := [r.name for r in rows if r.name not in known and not r.totals.get(resource)]:
            notes.append(f"New hosts with no {resource}: {list_names(empty, 10)}.")
    if divided:
        notes.append(
            "Ignored the totals of resources that these hosts already divide among NUMA nodes, "
            f"devices, huge pages or dedicated CPUs: {list_names(divided, 10)}."
        )
    return hosts


def _divided_classes(host: Host, row: HostRow) -> set[str]:
    """Return the classes that would be counted twice if the row's totals went on the root."""
    classes = {c for path, each in host.providers() if path != host.name for c in each.inventory}
    not_in_row = (classes | host.tree.inventory.keys()) - row.totals.keys()
    if any(map(capabilities.page_kib, not_in_row)):
        classes.add("MEMORY_MB")
    if "PCPU" in not_in_row:
        classes.add("VCPU")
    return classes


def _with_ratios(provider: Provider, ratios: dict[str, float]) -> Provider:
    if not ratios:
        return provider
    inventory = {
        resource: replace(each, allocation_ratio=ratios.get(resource, each.allocation_ratio))
        for resource, each in provider.inventory.items()
    }
    children = tuple(_with_ratios(child, ratios) for child in provider.children)
    return replace(provider, inventory=inventory, children=children)


def numa_host(new: Host, known: KnownHosts) -> Host:
    """Put the CPUs and memory on the new NUMA nodes, with their ratios and reserved amounts."""
    if (old := known.get(new.name)) is None:
        return new
    before = {child.name: child for child in old.tree.children}
    inventories = {node.name: dict(node.inventory) for node in new.tree.children}
    for resource in {each for inventory in inventories.values() for each in inventory}:
        was = [p.inventory[resource] for _, p in old.providers() if resource in p.inventory]
        nodes = {name: each[resource] for name, each in inventories.items() if resource in each}
        totals = [each.total for each in nodes.values()]
        reserved = capabilities.split_proportionally(sum(each.reserved for each in was), totals)
        for (name, now), share in zip(nodes.items(), reserved, strict=True):
            inherited = replace(was[0] if was else now, reserved=share)
            own = before.get(name, Provider()).inventory.get(resource, inherited)
            inventories[name][resource] = replace(own, total=now.total)
    rest = _without_cpu_and_memory(old.tree)
    children = {child.name: child for child in rest.children}
    for name, inventory in inventories.items():
        child = children.get(name, Provider(name))
        children[name] = replace(child, inventory=inventory | child.inventory)
    # The XML lists only the features beyond the CPU's model, so the old traits are kept too.
    traits = tuple(sorted({*rest.traits, *new.tree.traits}))
    return replace(old, tree=replace(rest, traits=traits, children=tuple(children.values())))


def _without_cpu_and_memory(provider: Provider) -> Provider:
    inventory = {
        resource: each
        for resource, each in provider.inventory.items()
        if resource not in ("VCPU", "MEMORY_MB") and not capabilities.page_kib(resource)
    }
    children = tuple(map(_without_cpu_and_memory, provider.children))
    return replace(provider, inventory=inventory, children=children)


def placement_hosts(hosts: list[Host], known: KnownHosts, stated: Set[str]) -> Iterator[Host]:
    """Placement has whole trees, but no cells, zones or racks, and no names for aggregates.

    `stated` has the keys that the providers have, since saved data may leave some out.
    """
    for new in hosts:
        old = known.get(new.name, new)
        topology = {field: getattr(new, field) or getattr(old, field) for field in _TOPOLOGY}
        kept = {a for a in old.aggregates if "aggregates" not in stated or not _UUID.fullmatch(a)}
        tree = new.tree if "traits" in stated else _with_traits_of(old.tree, new.tree)
        aggregates = tuple(sorted(kept.union(new.aggregates)))
        yield replace(new, tree=tree, aggregates=aggregates, **topology)


def _with_traits_of(old: Provider, new: Provider) -> Provider:
    before = {child.name: child for child in old.children}
    children = tuple(_with_traits_of(before.get(each.name, each), each) for each in new.children)
    return replace(new, traits=old.traits, children=children)


def differences(old: Host | None, new: Host) -> Iterator[tuple[str, str, str]]:
    """Yield each field that differs, with its old and new values. An absent value is empty."""
    before, after = _fields(old) if old else {}, _fields(new)
    for field in after | before:
        # An import that gives no UUID keeps the known one.
        if field.endswith("uuid") and new.uuid is None and field not in after:
            continue
        if before.get(field) != after.get(field):
            yield field, str(before.get(field, "")), str(after.get(field, ""))


def _fields(host: Host) -> dict[str, Any]:
    fields = {field: getattr(host, field) for field in _TOPOLOGY}
    fields["aggregates"] = ", ".join(host.aggregates)
    defaults = asdict(Inventory(-1))
    uuids = {"": host.uuid, **dict(host.child_uuids)}
    for path, provider in host.tree.walk(""):
        at = f"{path[1:]} " if path else ""
        fields[f"{at}uuid"] = uuids.get(path)
        fields[f"{at}traits"] = " ".join(provider.traits)
        if path and not provider.inventory:
            fields[path[1:]] = "no inventory"
        for resource, inventory in provider.inventory.items():
            for name, value in asdict(inventory).items():
                if value != defaults[name]:
                    fields[f"{at}{resource} {name}".removesuffix(" total")] = value
    return {field: value for field, value in fields.items() if value not in (None, "")}

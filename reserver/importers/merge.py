"""What a file says of a host, laid over what is known of it. What the file lacks is kept."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict, replace

from reserver.errors import BadInput
from reserver.importers.sources import capabilities
from reserver.model import validation
from reserver.model.specs.host import Host, Inventory, Provider
from reserver.model.text import list_names

Known = dict[str, Host]

_PLACES = ("cell", "zone", "rack")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclasses.dataclass
class Facts:
    """One row of a table. Whatever is empty is not known."""

    where: str
    name: str
    places: dict[str, str]
    totals: dict[str, int] = dataclasses.field(default_factory=dict)
    ratios: dict[str, float] = dataclasses.field(default_factory=dict)
    aggregates: list[str] = dataclasses.field(default_factory=list)
    traits: list[str] = dataclasses.field(default_factory=list)
    cluster: str = ""  # an aggregate, in place of any other that is a cluster in this table


def rows(found: list[Facts], known: Known, notes: list[str]) -> list[Host]:
    hosts, divided = [], []
    clusters = {facts.cluster for facts in found}
    for facts in found:
        if facts.name not in known and not facts.totals:
            name = validation.quoted(facts.name)
            raise BadInput(f"{facts.where}: {name} is a new host, and has no vCPUs or memory here")
        old = known.get(facts.name) or Host(facts.name, Provider())
        inventory = dict(old.tree.inventory)
        kept = _divided(old, facts) & facts.totals.keys()
        for resource, total in facts.totals.items():
            if resource not in kept and (total or resource in inventory):
                inventory[resource] = replace(inventory.get(resource, Inventory(0)), total=total)
        if kept:
            divided.append(facts.name)
        traits = tuple(sorted(set(facts.traits))) or old.tree.traits
        tree = _with_ratios(replace(old.tree, inventory=inventory, traits=traits), facts.ratios)
        names = set(facts.aggregates or old.aggregates)
        if facts.cluster:
            names = {each for each in names if each not in clusters} | {facts.cluster}
        hosts.append(replace(old, tree=tree, aggregates=tuple(sorted(names)), **facts.places))
    for resource in ("VCPU", "MEMORY_MB"):
        if bare := [f.name for f in found if f.name not in known and not f.totals.get(resource)]:
            notes.append(f"New hosts with no {resource}: {list_names(bare, 10)}.")
    if divided:
        notes.append(
            "Ignored the totals of resources that these hosts already divide among NUMA nodes, "
            f"devices, huge pages or dedicated CPUs: {list_names(divided, 10)}."
        )
    return hosts


def _divided(host: Host, facts: Facts) -> set[str]:
    """The classes that would be counted twice, were the row's total put on the host itself."""
    classes = {c for path, each in host.providers() if path != host.name for c in each.inventory}
    unsaid = (classes | host.tree.inventory.keys()) - facts.totals.keys()
    if any(map(capabilities.page_kib, unsaid)):
        classes.add("MEMORY_MB")
    if "PCPU" in unsaid:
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


def numa(new: Host, known: Known) -> Host:
    """The CPUs and memory move to the new host's nodes, with their ratios and reserved amounts."""
    old = known.get(new.name)
    if old is None:
        return new
    before = {child.name: child for child in old.tree.children}
    inventories = {node.name: dict(node.inventory) for node in new.tree.children}
    for resource in {each for inventory in inventories.values() for each in inventory}:
        was = [
            each.inventory[resource] for _, each in old.providers() if resource in each.inventory
        ]
        nodes = {name: each[resource] for name, each in inventories.items() if resource in each}
        reserved = capabilities.shares(
            sum(each.reserved for each in was), [each.total for each in nodes.values()]
        )
        for (name, now), share in zip(nodes.items(), reserved, strict=True):
            moved = replace(was[0] if was else now, reserved=share)
            own = before.get(name, Provider()).inventory.get(resource, moved)
            inventories[name][resource] = replace(own, total=now.total)
    rest = _without_cpu_and_memory(old.tree)
    children = {child.name: child for child in rest.children}
    for name, inventory in inventories.items():
        child = children.get(name, Provider(name))
        children[name] = replace(child, inventory=inventory | child.inventory)
    # The XML lists only the features beyond the CPU's model, so a trait that it lacks may be true.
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


def placed(new: Host, known: Known) -> Host:
    """Placement has whole trees, but no cells, zones or racks, and no names for aggregates."""
    old = known.get(new.name)
    if old is None:
        return new
    places = {field: getattr(new, field) or getattr(old, field) for field in _PLACES}
    names = {each for each in old.aggregates if not _UUID.fullmatch(each)}
    return replace(new, aggregates=tuple(sorted(names.union(new.aggregates))), **places)


def differences(old: Host | None, new: Host) -> Iterator[tuple[str, str, str]]:
    """Each field that differs, with its value before and after. An absent one is empty."""
    before, after = _fields(old) if old else {}, _fields(new)
    for field in after | before:
        if before.get(field) != after.get(field):
            yield field, str(before.get(field, "")), str(after.get(field, ""))


def _fields(host: Host) -> dict[str, Any]:
    fields = {field: getattr(host, field) for field in _PLACES}
    fields["aggregates"] = ", ".join(host.aggregates)
    usual = asdict(Inventory(-1))
    for path, provider in host.tree.walk(""):
        at = f"{path[1:]} " if path else ""
        fields[f"{at}traits"] = " ".join(provider.traits)
        if path and not provider.inventory:
            fields[path[1:]] = "no inventory"
        for resource, inventory in provider.inventory.items():
            for name, value in asdict(inventory).items():
                if value != usual[name]:
                    fields[f"{at}{resource} {name}".removesuffix(" total")] = value
    return {field: value for field, value in fields.items() if value not in (None, "")}

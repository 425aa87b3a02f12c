"""Turns OpenStack Placement's providers and allocations into a fleet."""

import collections
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from reserver.errors import BadInput
from reserver.model import limits, validation
from reserver.model.specs.external_instances import parse_external_instances
from reserver.model.specs.host import SHARES, parse_fleet
from reserver.model.specs.host_names import without_ancestor
from reserver.model.specs.request import DEFAULT_PROJECT
from reserver.model.text import list_names
from reserver.model.validation import quoted

# The operator is told this about a root provider that has one of these traits.
_CAVEATS = {
    "COMPUTE_STATUS_DISABLED": "disabled in Nova, and so here too",
    SHARES: "shared in Placement, and so a pool for the hosts in its aggregates",
}
_UUID = re.compile(r"(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


class _Provider(msgspec.Struct):
    uuid: str
    name: str
    inventories: dict[str, dict[str, Any]]
    parent_provider_uuid: str | None
    traits: list[str] = []
    aggregates: list[str] = []


class _Allocation(msgspec.Struct):
    resources: dict[str, int]


class Consumer(msgspec.Struct):
    allocations: dict[str, _Allocation]  # by provider
    project_id: str | None = None


class _Saved(msgspec.Struct, forbid_unknown_fields=True):
    resource_providers: list[Any]
    consumers: dict[str, Any] | None = None
    # Only an import with --external needs these.
    traits: Any = None
    resource_classes: Any = None
    source: Any = None


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def from_saved(document: object) -> dict[str, Any]:
    """Return the validated content of a fleet file, from the document that --save writes."""
    saved = validation.convert(document, _Saved, "Placement")
    providers = _providers(saved.resource_providers)
    children = collections.defaultdict(list)
    for each in sorted(providers.values(), key=lambda each: (each.name, each.uuid)):
        children[each.parent_provider_uuid].append(each)
    paths: dict[str, str] = {}

    def names_in(provider: _Provider) -> set[str]:
        below = map(names_in, children[provider.uuid])
        return {*provider.traits, *provider.inventories}.union(*below)

    def entries(ancestors: list[_Provider]) -> list[dict[str, Any]]:
        parent, found = ancestors[-1].uuid if ancestors else None, []
        if children[parent] and len(ancestors) > limits.TREE_DEPTH:
            raise BadInput(f"{quoted(ancestors[0].name)}: the tree is too deep")
        for each, name in zip(children[parent], _names(children[parent], ancestors), strict=True):
            paths[each.uuid] = name if parent is None else f"{paths[parent]}/{name}"
            entry = {
                "name": name,
                "aggregates": [] if ancestors else sorted(each.aggregates),
                "traits": sorted(each.traits),
                "inventory": {k: _inventory(v) for k, v in sorted(each.inventories.items())},
                "children": entries([*ancestors, each]),
                "uuid": each.uuid if _UUID.fullmatch(each.uuid) else None,
                "newer_names": [] if ancestors else sorted(validation.newer(names_in(each))),
            }
            found.append({k: v for k, v in entry.items() if v or k == "name"})
        return found

    fleet = {"hosts": entries([])}
    if orphans := [each.name for each in providers.values() if each.uuid not in paths]:
        raise BadInput(f"provider {quoted(orphans[0])}: its parents lead to no root provider")
    if saved.consumers is not None:
        instances = (_instance(id, saved.consumers[id], paths) for id in sorted(saved.consumers))
        fleet["instances"] = [each for each in instances if each["allocations"]]
    parse_external_instances(fleet, parse_fleet(fleet))
    return fleet


def caveats(fleet: dict[str, Any]) -> list[str]:
    """Return notes for the operator about a result of `from_saved`."""
    return [
        f"{list_names(names, 20)}: {caveat}"
        for trait, caveat in _CAVEATS.items()
        if (names := [repr(h["name"]) for h in fleet["hosts"] if trait in h.get("traits", ())])
    ]


def omissions(document: object, fleet: dict[str, Any]) -> Iterator[str]:
    """Yield notes on what `from_saved` left out of this document, or took on trust."""
    saved = validation.convert(document, _Saved, "Placement")
    providers = _providers(saved.resource_providers).values()
    if names := sorted({name for host in fleet["hosts"] for name in host.get("newer_names", ())}):
        yield (
            "Took these names from Placement, although the installed os-traits and "
            f"os-resource-classes do not have them: {list_names(names, 20)}."
        )
    if names := [each.name for each in providers if each.parent_provider_uuid and each.aggregates]:
        yield f"Ignored the aggregates of these child providers: {list_names(names, 10)}."
    if names := [
        each.name for each in providers if each.parent_provider_uuid and SHARES in each.traits
    ]:
        yield f"Only a root can be a pool, so these are not shared: {list_names(names, 10)}."
    if names := [each.name for each in providers if not _UUID.fullmatch(each.uuid)]:
        yield f"Ignored the uuid of these providers, as it is not a UUID: {list_names(names, 10)}."
    if saved.consumers is None:
        yield "This file has no consumers, so what Placement has allocated was not imported."


def _providers(rows: list[Any]) -> dict[str, _Provider]:
    if not rows:
        raise BadInput("Placement has no resource providers")
    providers: dict[str, _Provider] = {}
    for index, raw in enumerate(rows):
        where = f"resource_providers[{index}]"
        if isinstance(raw, dict) and "inventories" not in raw:
            raise BadInput(
                f"{where}: has no inventories, which Placement's list of providers leaves out; "
                "import the service's URL instead"
            )
        provider = validation.convert(raw, _Provider, where)
        if providers.setdefault(provider.uuid, provider) is not provider:
            raise BadInput(f"{where}: duplicate provider {quoted(provider.uuid)}")
    return providers


def _names(siblings: list[_Provider], ancestors: list[_Provider]) -> list[str]:
    above = [each.name for each in ancestors]
    short = [without_ancestor(each.name, above).replace("/", "_") for each in siblings]
    times = collections.Counter(short)
    return [
        name if times[name] == 1 or name == each.name else f"{name[:160]}_{each.uuid}"
        for each, name in zip(siblings, short, strict=True)
    ]


def _inventory(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("allocation_ratio") == 0:
        # Placement allows a ratio of 0 for no capacity, but a fleet file does not.
        return fields | {"allocation_ratio": 1.0, "reserved": fields.get("total")}
    return dict(fields)


def _instance(id: str, raw: object, paths: dict[str, str]) -> dict[str, Any]:
    where = f"consumers[{quoted(id)}]"
    consumer = validation.convert(raw, Consumer, where)
    if unknown := consumer.allocations.keys() - paths.keys():
        raise BadInput(f"{where}: no provider has the uuid {quoted(min(unknown))}")
    shares = {paths[uuid]: share.resources for uuid, share in consumer.allocations.items()}
    project = consumer.project_id or DEFAULT_PROJECT
    return {"id": id.lower(), "project": project, "allocations": dict(sorted(shares.items()))}

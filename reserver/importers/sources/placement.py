"""OpenStack Placement's providers and allocations as a fleet.

`python -m reserver.fleet.placement URL` prints the document that `from_saved` reads.
"""

import collections
from typing import Any

import msgspec

from reserver.errors import BadInput
from reserver.importers.sources import placement_api
from reserver.model import limits, validation
from reserver.model.specs.external_instances import parse_external_instances
from reserver.model.specs.host import parse_fleet
from reserver.model.specs.request import DEFAULT_PROJECT
from reserver.model.text import list_names

# What becomes of a root provider that has one of these traits.
_CAVEATS = {
    "COMPUTE_STATUS_DISABLED": "disabled in Nova, and so here too",
    "MISC_SHARES_VIA_AGGREGATE": "shared storage or addresses, counted but lent to no other host",
}


class _Provider(msgspec.Struct):
    uuid: str
    name: str
    inventories: dict[str, dict[str, Any]]
    parent_provider_uuid: str | None
    traits: list[str] = []
    aggregates: list[str] = []


class _Saved(msgspec.Struct, forbid_unknown_fields=True):
    resource_providers: list[Any]
    consumers: dict[str, Any] | None = None


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def fetch(url: str) -> dict[str, Any]:
    """The saved document of a live service."""
    return placement_api.read(url)


def is_saved(document: object) -> bool:
    return isinstance(document, dict) and "resource_providers" in document


def from_saved(document: object) -> dict[str, Any]:
    """The content of a fleet file, checked."""
    saved = validation.convert(document, _Saved, "Placement")
    providers = _providers(saved.resource_providers)
    children = collections.defaultdict(list)
    for each in sorted(providers.values(), key=lambda each: (each.name, each.uuid)):
        children[each.parent_provider_uuid].append(each)
    paths: dict[str, str] = {}

    def entries(above: list[_Provider]) -> list[dict[str, Any]]:
        parent, found = above[-1].uuid if above else None, []
        if children[parent] and len(above) > limits.TREE_DEPTH:
            raise BadInput(f"{validation.quoted(above[0].name)}: the tree is too deep")
        for each, name in zip(children[parent], _names(children[parent], above), strict=True):
            paths[each.uuid] = name if parent is None else f"{paths[parent]}/{name}"
            entry = {
                "name": name,
                "aggregates": [] if above else sorted(each.aggregates),
                "traits": sorted(each.traits),
                "inventory": {k: _inventory(v) for k, v in sorted(each.inventories.items())},
                "children": entries([*above, each]),
            }
            found.append({k: v for k, v in entry.items() if v or k == "name"})
        return found

    fleet = {"hosts": entries([])}
    if lost := [each.name for each in providers.values() if each.uuid not in paths]:
        raise BadInput(
            f"provider {validation.quoted(lost[0])}: its parents lead to no root provider"
        )
    if saved.consumers is not None:
        instances = (_instance(id, saved.consumers[id], paths) for id in sorted(saved.consumers))
        fleet["instances"] = [each for each in instances if each["allocations"]]
    parse_external_instances(fleet, parse_fleet(fleet))
    return fleet


def caveats(fleet: dict[str, Any]) -> list[str]:
    """What to tell whoever imports a result of `from_saved`."""
    return [
        f"{list_names(names, 20)}: {caveat}"
        for trait, caveat in _CAVEATS.items()
        if (names := [repr(h["name"]) for h in fleet["hosts"] if trait in h.get("traits", ())])
    ]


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
            raise BadInput(f"{where}: duplicate provider {validation.quoted(provider.uuid)}")
    return providers


def _names(siblings: list[_Provider], above: list[_Provider]) -> list[str]:
    """Placement's names are unique in the whole cloud, so a child's often repeats its parent's."""
    short = [_shortened(each.name, above).replace("/", "_") for each in siblings]
    times = collections.Counter(short)
    return [
        name if times[name] == 1 or name == each.name else f"{name[:160]}_{each.uuid}"
        for each, name in zip(siblings, short, strict=True)
    ]


def _shortened(name: str, above: list[_Provider]) -> str:
    for ancestor in reversed(above):
        rest = name[len(ancestor.name) :]
        if name.startswith(ancestor.name) and rest[1:].strip() and rest[0] in "_:/-":
            return rest[1:]
    return name


def _inventory(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("allocation_ratio") == 0:
        # Placement allows this way of saying that there is no capacity, and a fleet file does not.
        return fields | {"allocation_ratio": 1.0, "reserved": fields.get("total")}
    return dict(fields)


def _instance(id: str, raw: object, paths: dict[str, str]) -> dict[str, Any]:
    where = f"consumers[{validation.quoted(id)}]"
    consumer = validation.convert(raw, placement_api.Consumer, where)
    if unknown := consumer.allocations.keys() - paths.keys():
        raise BadInput(f"{where}: no provider has the uuid {validation.quoted(min(unknown))}")
    shares = {paths[uuid]: share.resources for uuid, share in consumer.allocations.items()}
    return {
        "id": id.lower(),
        "project": consumer.project_id or DEFAULT_PROJECT,
        "allocations": dict(sorted(shares.items())),
    }

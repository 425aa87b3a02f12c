"""A provider's inventories."""

from typing import Any

import msgspec
import webob

from reserver.errors import BadInput, NotFound, Refused
from reserver.model.specs.host import Inventory
from reserver.placement import schemas
from reserver.placement.call import Call, decision, no_content
from reserver.placement.handlers.providers import check_generation
from reserver.worker.external import errors
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.external.trees import Node

STALE = "resource provider generation conflict"


@decision
def index(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    return _reply_all(call, fleet.trees.get(uuid))


@decision
def show(call: Call, fleet: ExternalFleet, uuid: str, resource: str) -> webob.Response:
    if resource not in (node := fleet.trees.get(uuid)).inventory:
        raise NotFound(f"No inventory of class {resource} for {uuid}")
    return _reply_one(call, node, resource)


@decision
def create(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    node, body = fleet.trees.get(uuid), call.body(schemas.new_inventory)
    resource, new = body["resource_class"], parse(body)
    failure = f"Unable to create inventory for resource provider {uuid}"
    _check_capacity(call, {resource: new}, failure)
    if resource in node.inventory:
        message = f"Update conflict: {uuid} already has an inventory of {resource}."
        raise errors.coded(Refused(message), errors.CONCURRENT_UPDATE)
    put(fleet, node, node.inventory | {resource: new}, failure)
    response = _reply_one(call, node, resource, 201)
    response.location = call.url("resource_providers", uuid, "inventories", resource)
    return response


@decision
def update(call: Call, fleet: ExternalFleet, uuid: str, resource: str) -> webob.Response:
    node, body = fleet.trees.get(uuid), call.body(schemas.inventory)
    check_generation(node, body, STALE)
    new, failure = parse(body), f"Unable to update inventory for resource provider {uuid}"
    _check_capacity(call, {resource: new}, failure)
    if resource not in fleet.classes:
        raise NotFound(f"No such resource class {resource}.")
    if resource not in node.inventory:
        lead = f"No inventory record with resource class for resource provider {uuid}"
        raise BadInput(f"{lead}: No inventory of class {resource} found.")
    put(fleet, node, node.inventory | {resource: new}, failure)
    return _reply_one(call, node, resource)


@decision
def replace_all(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    node, body = fleet.trees.get(uuid), call.body(schemas.inventories)
    check_generation(node, body, STALE)
    new = {resource: parse(each) for resource, each in body["inventories"].items()}
    _check_capacity(call, new, f"Unable to update inventory for resource provider {uuid}")
    put(fleet, node, new, f"Unknown resource class in inventory for resource provider {uuid}")
    return _reply_all(call, node)


@decision
def delete(call: Call, fleet: ExternalFleet, uuid: str, resource: str) -> webob.Response:
    if resource not in (node := fleet.trees.get(uuid)).inventory:
        unknown = "" if resource in fleet.classes else f": No such resource class {resource}."
        raise NotFound(f"No inventory of class {resource} found for delete{unknown}")
    rest = {name: each for name, each in node.inventory.items() if name != resource}
    try:
        put(fleet, node, rest)
    except Refused as error:
        message = f"Unable to delete inventory of class {resource}: {error}"
        raise errors.coded(Refused(message), errors.CONCURRENT_UPDATE) from None
    return no_content()


@decision
def delete_all(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    put(fleet, fleet.trees.get(uuid), {})
    return no_content()


def parse(fields: dict[str, Any]) -> Inventory:
    # To JSON Schema, 1.0 is an integer and 1 is a number.
    kinds = {each.name: each.type for each in msgspec.structs.fields(Inventory)}
    return Inventory(**{name: kind(fields[name]) for name, kind in kinds.items() if name in fields})


def put(fleet: ExternalFleet, node: Node, new: dict[str, Inventory], failure: str = "") -> None:
    """`failure` begins the message about an unknown class."""
    added = [each for each in new if each not in node.inventory]
    if unknown := fleet.classes.unknown(added):
        raise BadInput(f"{failure}: No such resource class {unknown[0]}.")
    if in_use := sorted(fleet.use(node).keys() - new, key=fleet.classes.position):
        message = f"Inventory for '{', '.join(in_use)}' on resource provider '{node.uuid}' in use."
        raise errors.coded(Refused(message), errors.INVENTORY_IN_USE)
    fleet.classes.use(added)
    node.inventory = new
    node.generation += 1


def _check_capacity(call: Call, new: dict[str, Inventory], failure: str) -> None:
    least, too_much = (0, "greater than") if call.version >= 26 else (1, "greater than or equal to")
    for resource, each in new.items():
        if each.capacity < least:
            raise BadInput(f"{failure}: the reserved {resource} is {too_much} total.")


def _reply_one(call: Call, node: Node, resource: str, status: int = 200) -> webob.Response:
    view = msgspec.structs.asdict(node.inventory[resource])
    return call.reply(view | {"resource_provider_generation": node.generation}, status)


def _reply_all(call: Call, node: Node) -> webob.Response:
    views = {resource: msgspec.structs.asdict(each) for resource, each in node.inventory.items()}
    return call.reply({"resource_provider_generation": node.generation, "inventories": views})

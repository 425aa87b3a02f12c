"""The known resource classes."""

from typing import Any, TypeVar

import webob

from reserver.errors import BadInput, NotFound, Refused
from reserver.placement import schemas
from reserver.placement.call import Call, decision, no_content
from reserver.worker.external.fleet import ExternalFleet

T = TypeVar("T")


@decision
def index(call: Call, fleet: ExternalFleet) -> webob.Response:
    return call.reply({"resource_classes": [_view(call, each) for each in fleet.classes.all()]})


@decision
def show(call: Call, fleet: ExternalFleet, name: str) -> webob.Response:
    _must_exist(fleet, name)
    return call.reply(_view(call, name))


@decision
def create(call: Call, fleet: ExternalFleet) -> webob.Response:
    name = call.body(schemas.resource_class)["name"]
    if not fleet.classes.add(name):
        raise Refused(f"Conflicting resource class already exists: {name}")
    return no_content(201, call.url("resource_classes", name))


@decision
def ensure(call: Call, fleet: ExternalFleet, name: str) -> webob.Response:
    call.checked(name, schemas.custom_name, "JSON does not validate")
    return no_content(201 if fleet.classes.add(name) else 204, call.url("resource_classes", name))


@decision
def rename(call: Call, fleet: ExternalFleet, name: str) -> webob.Response:
    new = call.body(schemas.resource_class)["name"]
    _must_exist(fleet, name)
    if not name.startswith("CUSTOM_"):
        raise BadInput(f"Cannot update standard resource class {name}")
    if new != name:
        if not fleet.classes.add(new):
            raise Refused(f"Resource class already exists: {new}")
        fleet.classes.remove(name)
        _rename_uses(fleet, name, new)
    return call.reply(_view(call, new))


@decision
def delete(call: Call, fleet: ExternalFleet, name: str) -> webob.Response:
    _must_exist(fleet, name)
    failure = "Error in delete resource class"
    if not name.startswith("CUSTOM_"):
        raise BadInput(f"{failure}: Cannot delete standard resource class {name}.")
    if any(name in each.inventory for each in fleet.distinct_providers(name)):
        raise Refused(f"{failure} {name}: Class is in use in inventory.")
    fleet.classes.remove(name)
    return no_content()


def _rename_uses(fleet: ExternalFleet, old: str, new: str) -> None:
    def renamed(by_class: dict[str, T]) -> dict[str, T]:
        return {new if name == old else name: each for name, each in by_class.items()}

    hosts = fleet.reader.external_hosts(mentioning=old)
    fleet.trees.read_hosts(hosts)
    fleet.consumers.read_on(hosts)
    for node in fleet.trees.nodes.values():
        node.inventory = renamed(node.inventory)
    for consumer in fleet.consumers.open.values():
        consumer.held = {uuid: renamed(each) for uuid, each in consumer.held.items()}
    fleet.record_as_is()


def _must_exist(fleet: ExternalFleet, name: str) -> None:
    if name not in fleet.classes:
        raise NotFound(f"No such resource class {name}.")


def _view(call: Call, name: str) -> dict[str, Any]:
    return {"name": name, "links": [{"rel": "self", "href": call.url("resource_classes", name)}]}

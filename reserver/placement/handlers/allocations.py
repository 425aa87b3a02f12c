"""What consumers hold, and the reshaper, which changes that together with inventories."""

import uuid as uuids
from typing import Any

import webob
from oslo_utils import uuidutils

from reserver.errors import BadInput, NotFound, Refused
from reserver.placement import schemas
from reserver.placement.call import Call, decide, decision, no_content
from reserver.placement.handlers import inventories
from reserver.placement.handlers.providers import check_generation
from reserver.placement.handlers.usages import NO_TYPE
from reserver.worker.external import allocations, errors, groups
from reserver.worker.external.allocations import Wanted
from reserver.worker.external.fleet import ExternalFleet

# The project and user of a write in a version that does not name them.
_NOBODY = str(uuids.UUID(int=0))
_REFUSED = "Unable to allocate inventory: "


@decision
def show(call: Call, fleet: ExternalFleet, consumer: str) -> webob.Response:
    if (found := fleet.consumers.find(consumer)) is None:
        return call.reply({"allocations": {}})
    nodes, details = fleet.trees.nodes, found.details
    held = {
        id: {"resources": r, "generation": nodes[id].generation} for id, r in found.held.items()
    }
    view: dict[str, Any] = {"allocations": held}
    if call.version >= 12:
        view |= {"project_id": details.project, "user_id": details.user}
    if call.version >= 28:
        view["consumer_generation"] = details.generation
    if call.version >= 38:
        view["consumer_type"] = details.type or NO_TYPE
    return call.reply(view, at=max(each.since for each in found.claims()))


@decision
def of_provider(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    node, views = fleet.trees.get(uuid), dict[str, dict[str, Any]]()
    fleet.consumers.read_on([node.root.step])
    for id, consumer in fleet.consumers.open.items():
        if uuid in consumer.held:
            views[id] = {"resources": consumer.held[uuid]}
            if call.version >= 28:
                views[id]["consumer_generation"] = consumer.details.generation
    return call.reply({"allocations": views, "resource_provider_generation": node.generation})


def replace_one(call: Call, consumer: str) -> webob.Response:
    if not uuidutils.is_uuid_like(consumer):
        raise BadInput(f"Malformed consumer_uuid: {consumer}")
    id = str(uuids.UUID(consumer))
    return _write(call, [_wanted(call, id, call.body(schemas.allocation))], f" for consumer {id}")


def replace_many(call: Call) -> webob.Response:
    body = call.body(schemas.allocations)
    return _write(call, [_wanted(call, id, each) for id, each in body.items()])


@decision
def delete(call: Call, fleet: ExternalFleet, consumer: str) -> webob.Response:
    if (found := fleet.consumers.find(consumer)) is None:
        raise NotFound(f"No allocations for consumer '{consumer}'")
    found.held = {}
    return no_content()


@decision
def reshape(call: Call, fleet: ExternalFleet) -> webob.Response:
    body, final = call.body(schemas.reshape), {}
    for uuid, given in body["inventories"].items():
        try:
            node = fleet.trees.get(uuid)
        except NotFound as error:
            message = f"Resource provider {uuid} in inventories not found: {error}"
            raise errors.coded(BadInput(message), errors.PROVIDER_NOT_FOUND) from None
        generations = f"actual: {node.generation}, given: {given['resource_provider_generation']}"
        check_generation(node, given, f"{inventories.STALE} for provider {uuid}: {generations}")
        final[node] = {name: inventories.parse(each) for name, each in given["inventories"].items()}
    # The allocations move while both the old and the new classes exist.
    for node, new in final.items():
        if new:
            inventories.put(fleet, node, node.inventory | new, "malformed reshaper data")
    _replace(call, fleet, [_wanted(call, id, each) for id, each in body["allocations"].items()])
    for node, new in final.items():
        inventories.put(fleet, node, new)
    return no_content()


def _write(call: Call, wanted: list[Wanted], whose: str = "") -> webob.Response:
    if any(each.stamp and each.stamp.members for each in wanted):
        # In a write of its own, since what it learns is true whether or not the claim succeeds.
        decide(call, lambda fleet: allocations.learn_members(fleet, wanted))
    try:
        decide(call, lambda fleet: _replace(call, fleet, wanted, whose))
    except Refused as error:
        claim = next((each for each in wanted if each.held), None)
        if claim and errors.code_of(error) != errors.CONCURRENT_UPDATE:
            call.failures.refused(call.origin, claim, str(error).removeprefix(_REFUSED))
        raise
    return no_content()


def _replace(call: Call, fleet: ExternalFleet, wanted: list[Wanted], whose: str = "") -> None:
    try:
        allocations.replace(fleet, wanted, call.origin)
    except BadInput as error:
        raise BadInput(f"Unable to allocate inventory{whose}: {error}") from None
    except Refused as error:
        raise errors.coded(Refused(f"{_REFUSED}{error}"), errors.code_of(error)) from None


def _wanted(call: Call, id: str, body: dict[str, Any]) -> Wanted:
    given = body["allocations"]
    if call.version < 12:
        given = {each["resource_provider"]["uuid"]: each for each in given}
    return Wanted(
        id,
        {at: {name: int(n) for name, n in each["resources"].items()} for at, each in given.items()},
        body.get("project_id", _NOBODY),
        body.get("user_id", _NOBODY),
        body.get("consumer_type"),
        "consumer_generation" in body,
        body.get("consumer_generation"),
        groups.read_stamp(body["mappings"]) if "mappings" in body else None,
    )

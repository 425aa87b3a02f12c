"""Resource providers: their names and their places in a tree."""

import uuid as uuids
from typing import Any

import webob

from reserver.errors import BadInput, NotFound, Refused
from reserver.model import ids
from reserver.placement import schemas
from reserver.placement.call import Call, decide, decision, no_content
from reserver.placement.handlers import candidates
from reserver.worker.external import errors
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.external.trees import Node, duplicate

# What a provider links to, and from which version.
_LINKS = {"inventories": 0, "usages": 0, "aggregates": 1, "traits": 6, "allocations": 11}


def index(call: Call) -> webob.Response:
    query, able = call.query(schemas.provider_query), candidates.able_providers(call)
    return decide(call, lambda fleet: _list(call, fleet, query, able))


def _list(
    call: Call, fleet: ExternalFleet, query: dict[str, str], able: set[str] | None
) -> webob.Response:
    trees = fleet.trees
    wanted = [query["uuid"]] if "uuid" in query else []
    if query.get("name"):
        wanted.append(fleet.reader.provider_named(query["name"]) or "")
    if "in_tree" in query:
        trees.read([query["in_tree"]])
    elif wanted:
        trees.read(wanted)
    elif able is not None:
        trees.read(able)
    else:
        trees.read_hosts(fleet.reader.external_hosts())
    found = [each for each in trees.nodes.values() if all(each.uuid == id for id in wanted)]
    found = [each for each in found if able is None or each.uuid in able]
    changed_at = max((each.changed_at or 0 for each in found), default=None)
    return call.reply({"resource_providers": [_view(call, each) for each in found]}, at=changed_at)


@decision
def show(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    node = fleet.trees.get(uuid)
    return call.reply(_view(call, node), at=node.changed_at)


@decision
def create(call: Call, fleet: ExternalFleet) -> webob.Response:
    body = call.body(schemas.new_provider)
    node = Node(str(uuids.UUID(body["uuid"])) if "uuid" in body else ids.new())
    failure = f'Unable to create resource provider "{body["name"]}", {node.uuid}'
    if not body["name"]:
        raise BadInput(f"{failure}: name is required")
    if body.get("parent_provider_uuid") == node.uuid:
        raise BadInput(f"{failure}: parent provider UUID cannot be same as UUID.")
    parent = _parent(fleet, body.get("parent_provider_uuid"), failure)
    if fleet.trees.find(node.uuid) or fleet.reader.hosts_by_uuid([node.uuid]):
        raise duplicate(f"uuid: {node.uuid}")
    fleet.trees.put(node, body["name"], parent)
    response = call.reply(_view(call, node)) if call.version >= 20 else no_content(201)
    response.location = call.url("resource_providers", node.uuid)
    return response


@decision
def update(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    node, failure = fleet.trees.get(uuid), f"Unable to save resource provider {uuid}"
    body, parent = call.body(schemas.provider), node.parent
    if "parent_provider_uuid" in body:
        parent = _parent(fleet, body["parent_provider_uuid"], failure)
    if node.parent not in (None, parent) and call.version < 37:
        change = "re-parenting" if parent else "un-parenting"
        raise BadInput(f"{failure}: {change} a provider is not currently allowed.")
    if parent and parent in node.walk():
        raise BadInput(f"{failure}: creating loop in the provider tree is not allowed.")
    fleet.trees.put(node, body["name"], parent)
    return call.reply(_view(call, node))


@decision
def delete(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    if (node := fleet.trees.find(uuid)) is None:
        raise NotFound(f"No resource provider with uuid {uuid} found for delete")
    if node.children:
        lead = f"Unable to delete parent resource provider {uuid}"
        error = Refused(f"{lead}: It has child resource providers.")
        raise errors.coded(error, errors.PROVIDER_IS_PARENT)
    if fleet.use(node):
        message = f"Unable to delete resource provider {uuid}: Resource provider has allocations."
        raise errors.coded(Refused(message), errors.PROVIDER_IN_USE)
    fleet.trees.remove(node)
    return no_content()


def check_generation(node: Node, body: dict[str, Any], message: str) -> None:
    if body["resource_provider_generation"] != node.generation:
        raise errors.coded(Refused(message), errors.CONCURRENT_UPDATE)


def _parent(fleet: ExternalFleet, uuid: str | None, failure: str) -> Node | None:
    if uuid is not None and fleet.trees.find(uuid) is None:
        raise BadInput(f"{failure}: parent provider UUID does not exist.")
    return fleet.trees.nodes.get(uuid or "")


def _view(call: Call, node: Node) -> dict[str, Any]:
    url = call.url("resource_providers", node.uuid)
    links = [{"rel": "self", "href": url}]
    links += ({"rel": to, "href": f"{url}/{to}"} for to, v in _LINKS.items() if call.version >= v)
    view = {"uuid": node.uuid, "name": node.name, "generation": node.generation, "links": links}
    if call.version >= 14:
        view["parent_provider_uuid"] = node.parent and node.parent.uuid
        view["root_provider_uuid"] = node.root.uuid
    return view

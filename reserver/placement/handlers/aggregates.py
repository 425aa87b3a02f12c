"""The aggregates that a provider is in."""

import webob

from reserver.placement import schemas
from reserver.placement.call import Call, decision
from reserver.placement.handlers.providers import check_generation
from reserver.placement.handlers.traits import STALE
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.external.trees import Node


@decision
def index(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    return _reply(call, fleet.trees.get(uuid))


@decision
def replace_all(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    node, body = fleet.trees.get(uuid), call.body(schemas.aggregates)
    if call.version >= 19:
        check_generation(node, body, STALE)
        node.generation += 1
    node.aggregates = tuple(body["aggregates"] if call.version >= 19 else body)
    return _reply(call, node)


def _reply(call: Call, node: Node) -> webob.Response:
    generation = {"resource_provider_generation": node.generation} if call.version >= 19 else {}
    return call.reply({"aggregates": node.aggregates, **generation})

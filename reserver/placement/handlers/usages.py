"""How much is in use on a provider, or by a project."""

import collections

import webob

from reserver.model import limits
from reserver.placement import schemas
from reserver.placement.call import Call, decision
from reserver.worker.external.fleet import ExternalFleet

NO_TYPE = "unknown"


@decision
def of_provider(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    node = fleet.trees.get(uuid)
    usages = dict.fromkeys(node.inventory, 0) | fleet.use(node)
    return call.reply({"resource_provider_generation": node.generation, "usages": usages})


@decision
def of_project(call: Call, fleet: ExternalFleet) -> webob.Response:
    query = call.query(schemas.usage_query)
    project, user = query["project_id"], query.get("user_id")
    wanted = query.get("consumer_type") if call.version >= 38 else "all"
    by_type: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for instance in fleet.reader.live_consumers(project[: limits.NAME_LENGTH]):
        consumer = instance.consumer
        assert consumer is not None
        kind = "all" if wanted == "all" else consumer.type or NO_TYPE
        if consumer.project == project and user in (None, consumer.user) and wanted in (None, kind):
            by_type[kind].update(instance.spec.resources)
            if call.version >= 38:
                by_type[kind]["consumer_count"] += 1
    return call.reply({"usages": by_type if call.version >= 38 else by_type["all"]})

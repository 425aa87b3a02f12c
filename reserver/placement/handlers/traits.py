"""The known traits, and those of a provider."""

import webob

from reserver.errors import BadInput, NotFound, Refused
from reserver.placement import schemas
from reserver.placement.call import Call, decision, no_content
from reserver.placement.handlers.providers import check_generation
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.external.trees import Node

STALE = (
    "Resource provider's generation already changed. Please update the generation and try again."
)
_INVALID = (
    "The trait is invalid. A valid trait must be no longer than 255 characters, start with the "
    'prefix "CUSTOM_" and use following characters: "A"-"Z", "0"-"9" and "_"'
)


@decision
def index(call: Call, fleet: ExternalFleet) -> webob.Response:
    query, names = call.query(schemas.trait_query), fleet.traits.all()
    if "name" in query:
        names = _named(names, query["name"])
    if "associated" in query:
        if (wanted := query["associated"].lower()) not in ("true", "false"):
            raise BadInput('The query parameter "associated" only accepts "true" or "false"')
        used = {name for each in fleet.distinct_providers() for name in each.traits}
        names = [each for each in names if (each in used) == (wanted == "true")]
    return call.reply({"traits": names})


@decision
def show(call: Call, fleet: ExternalFleet, name: str) -> webob.Response:
    _must_exist(fleet, name)
    return call.dated(no_content())


@decision
def ensure(call: Call, fleet: ExternalFleet, name: str) -> webob.Response:
    call.checked(name, schemas.custom_name, _INVALID)
    return call.dated(no_content(201 if fleet.traits.add(name) else 204, call.url("traits", name)))


@decision
def delete(call: Call, fleet: ExternalFleet, name: str) -> webob.Response:
    _must_exist(fleet, name)
    if not name.startswith("CUSTOM_"):
        raise BadInput(f"Cannot delete standard trait {name}.")
    if any(name in each.traits for each in fleet.distinct_providers(name)):
        raise Refused(f"The trait {name} is in use by a resource provider.")
    fleet.traits.remove(name)
    return no_content()


@decision
def of_provider(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    return _reply(call, fleet.trees.get(uuid))


@decision
def replace_of_provider(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    body, node = call.body(schemas.provider_traits), fleet.trees.get(uuid)
    check_generation(node, body, STALE)
    if unknown := fleet.traits.unknown(body["traits"]):
        raise BadInput(f"No such trait {', '.join(unknown)}")
    _put(fleet, node, set(body["traits"]))
    return _reply(call, node)


@decision
def delete_of_provider(call: Call, fleet: ExternalFleet, uuid: str) -> webob.Response:
    _put(fleet, fleet.trees.get(uuid), set())
    return no_content()


def _named(names: list[str], condition: str) -> list[str]:
    operator, colon, text = condition.partition(":")
    if not colon:
        raise BadInput(
            "Badly formatted name parameter. Expected name query string parameter in form: "
            f'?name=[in|startswith]:[name1,name2|prefix]. Got: "{condition}"'
        )
    if operator == "in":
        return sorted(set(text.split(",")).intersection(names))
    return [each for each in names if operator != "startswith" or each.startswith(text)]


def _must_exist(fleet: ExternalFleet, name: str) -> None:
    if name not in fleet.traits:
        raise NotFound(f"No such trait(s): {name}.")


def _put(fleet: ExternalFleet, node: Node, traits: set[str]) -> None:
    if traits != set(node.traits):
        fleet.traits.use(traits.difference(node.traits))
        node.traits = tuple(sorted(traits))
        node.generation += 1


def _reply(call: Call, node: Node) -> webob.Response:
    return call.reply({"traits": node.traits, "resource_provider_generation": node.generation})

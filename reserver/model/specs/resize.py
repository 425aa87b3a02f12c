"""The request that an instance has after a resize."""

import msgspec
from msgspec.structs import replace

from reserver.errors import BadInput
from reserver.model.specs import flavor as flavors
from reserver.model.specs.request import Request, Resources, parse_request


def with_flavor(spec: Request, flavor: Request, own_traits: tuple[str, ...]) -> Request:
    """The flavor gives the whole size. The traits that the boot itself asked for still hold."""
    size = {field: getattr(flavor, field) for field in flavors.FIELDS}
    return replace(spec, **size | {"traits": tuple(dict.fromkeys(flavor.traits + own_traits))})


def with_amounts(spec: Request, amounts: Resources) -> Request:
    """Each class changes where the request has it: at the top level, or in its one part."""
    resources, parts = dict(spec.resources), dict(spec.parts)
    for resource, amount in amounts.items():
        within = [name for name, part in parts.items() if resource in part.resources]
        if len(within) + (resource in resources) > 1:
            raise BadInput(f"resources.{resource}: the instance has it in more than one part")
        if within:
            part = parts[within[0]]
            if amount % part.count:
                raise BadInput(f"resources.{resource}: must divide among {part.count} providers")
            each = part.resources | {resource: amount // part.count}
            parts[within[0]] = replace(part, resources=each)
        else:
            resources[resource] = amount
    return parse_request(msgspec.to_builtins(replace(spec, resources=resources, parts=parts)))

"""A flavor: a name for the fields of a request that say how big an instance is."""

from typing import Any

import msgspec

from reserver.errors import BadInput
from reserver.model import validation
from reserver.model.specs.request import Request, Value, parse_request

FIELDS = ("resources", "traits", "parts", "same_subtree", "isolate", "allow_flat")


class _File(Value, frozen=True):
    flavors: list[dict[str, Any]]
    newer_names: list[str] = []


def parse_flavors(raw: object) -> dict[str, Request]:
    flavors: dict[str, Request] = {}
    for index, entry in enumerate(validation.convert(raw, _File, "flavors").flavors):
        where, fields = f"flavors[{index}]", dict(entry)
        name = validation.name(fields.pop("name", None), f"{where}.name")
        if name in flavors:
            raise BadInput(f"{where}: duplicate flavor {name!r}")
        if unknown := sorted(fields.keys() - set(FIELDS)):
            hint = validation.suggestion(unknown[0], FIELDS)
            raise BadInput(f"{where}: unknown field {validation.quoted(unknown[0])}{hint}")
        flavors[name] = parse_request(fields, where)
    return flavors


def declared_names(raw: object) -> set[str]:
    """The classes and traits that a flavor file says are no typing mistakes."""
    return validation.declared(validation.convert(raw, _File, "flavors").newer_names, "newer_names")


def apply(flavor: Request, request: Request, where: str) -> Request:
    """The request's own classes and parts replace the flavor's, and its traits add to them."""
    merged = msgspec.structs.replace(
        request,
        flavor=None,
        resources=flavor.resources | request.resources,
        traits=tuple(dict.fromkeys(flavor.traits + request.traits)),
        parts=flavor.parts | request.parts,
        same_subtree=flavor.same_subtree + request.same_subtree,
        isolate=flavor.isolate or request.isolate,
        allow_flat=flavor.allow_flat or request.allow_flat,
    )
    return parse_request(msgspec.to_builtins(merged), where)

"""Instances that another scheduler placed. They are counted, and no order is sent about them."""

import re
from typing import Any

from reserver.errors import BadInput
from reserver.model import limits, validation
from reserver.model.specs.host import Allocations, Host
from reserver.model.specs.request import DEFAULT_PROJECT, Value, parse_resources

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")


class ExternalInstance(Value, frozen=True):
    id: str
    allocations: dict[str, Any]
    name: str | None = None
    project: str = DEFAULT_PROJECT

    def by_host(self) -> dict[str, Allocations]:
        shares: dict[str, Allocations] = {}
        for path, resources in self.allocations.items():
            shares.setdefault(path.partition("/")[0], {})[path] = resources
        return shares


def parse_external_instances(fleet: Any, hosts: list[Host]) -> list[ExternalInstance] | None:
    """The `instances` of a fleet file whose hosts have been checked; None if it has no such key."""
    if fleet.get("instances") is None:
        return None
    capacity = {path: each for host in hosts for path, each in host.capacity().items()}
    externals: dict[str, ExternalInstance] = {}
    for index, raw in enumerate(fleet["instances"]):
        where = f"instances[{index}]"
        external = validation.convert(raw, ExternalInstance, where)
        if not _UUID.match(external.id):
            raise BadInput(
                f"{where}.id: expected a lower-case UUID, got {validation.quoted(external.id)}"
            )
        if externals.setdefault(external.id, external) is not external:
            raise BadInput(f"{where}: duplicate instance {external.id}")
        validation.name(external.id if external.name is None else external.name, f"{where}.name")
        validation.name(external.project, f"{where}.project")
        validation.at_most(len(external.allocations), f"{where}.allocations", limits.PROVIDERS)
        for path, resources in external.allocations.items():
            at = f"{where}.allocations[{validation.quoted(path)}]"
            if missing := parse_resources(resources, at).keys() - capacity.get(path, {}).keys():
                raise BadInput(f"{at}: no provider of that path in this file has {min(missing)}")
        if not external.allocations or not all(external.allocations.values()):
            raise BadInput(f"{where}.allocations: each provider needs some resource")
    return list(externals.values())

"""Instances that another scheduler placed. They are counted, and no order is sent about them."""

import re
from typing import Any

from reserver.errors import BadInput
from reserver.model import checks, limits
from reserver.model.host import Allocations, Host
from reserver.model.request import DEFAULT_PROJECT, Value, parse_resources

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")


class Tenant(Value, frozen=True):
    id: str
    allocations: dict[str, Any]
    name: str | None = None
    project: str = DEFAULT_PROJECT

    def by_host(self) -> dict[str, Allocations]:
        shares: dict[str, Allocations] = {}
        for path, resources in self.allocations.items():
            shares.setdefault(path.partition("/")[0], {})[path] = resources
        return shares


def parse_tenants(fleet: Any, hosts: list[Host]) -> list[Tenant] | None:
    """The `instances` of a fleet file whose hosts have been checked; None if it has no such key."""
    if fleet.get("instances") is None:
        return None
    capacity = {path: each for host in hosts for path, each in host.capacity().items()}
    tenants: dict[str, Tenant] = {}
    for index, raw in enumerate(fleet["instances"]):
        where = f"instances[{index}]"
        tenant = checks.convert(raw, Tenant, where)
        if not _UUID.match(tenant.id):
            raise BadInput(
                f"{where}.id: expected a lower-case UUID, got {checks.quoted(tenant.id)}"
            )
        if tenants.setdefault(tenant.id, tenant) is not tenant:
            raise BadInput(f"{where}: duplicate instance {tenant.id}")
        checks.name(tenant.id if tenant.name is None else tenant.name, f"{where}.name")
        checks.name(tenant.project, f"{where}.project")
        checks.at_most(len(tenant.allocations), f"{where}.allocations", limits.PROVIDERS)
        for path, resources in tenant.allocations.items():
            at = f"{where}.allocations[{checks.quoted(path)}]"
            if missing := parse_resources(resources, at).keys() - capacity.get(path, {}).keys():
                raise BadInput(f"{at}: no provider of that path in this file has {min(missing)}")
        if not tenant.allocations or not all(tenant.allocations.values()):
            raise BadInput(f"{where}.allocations: each provider needs some resource")
    return list(tenants.values())

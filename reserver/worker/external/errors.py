"""The codes by which a caller of Placement's API tells one error from another."""

from typing import TypeVar

from reserver.errors import ReserverError

E = TypeVar("E", bound=ReserverError)

UNDEFINED = "placement.undefined_code"
# Nova takes this one to mean that the same call may work if it is sent again.
CONCURRENT_UPDATE = "placement.concurrent_update"
DUPLICATE_NAME = "placement.duplicate_name"
INVENTORY_IN_USE = "placement.inventory.inuse"
PROVIDER_IN_USE = "placement.resource_provider.inuse"
PROVIDER_IS_PARENT = "placement.resource_provider.cannot_delete_parent"
PROVIDER_NOT_FOUND = "placement.resource_provider.not_found"
QUERY_BAD_VALUE = "placement.query.bad_value"
QUERY_DUPLICATE_KEY = "placement.query.duplicate_key"
QUERY_MISSING_VALUE = "placement.query.missing_value"


def coded(error: E, code: str) -> E:
    vars(error)["code"] = code
    return error


def code_of(error: ReserverError) -> str:
    return getattr(error, "code", UNDEFINED)

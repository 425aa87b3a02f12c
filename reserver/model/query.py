"""What the scheduler is asked, and what it answers."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from reserver.model.specs.host import Allocations, Mappings
from reserver.model.specs.request import Request


class PlacementQuery(msgspec.Struct, frozen=True):
    """Place up to `count` instances of `request`, and at least `least`.

    The request's own count and min_count are ignored: a second try asks for fewer.
    """

    request: Request
    count: int = 1
    least: int = 1
    # The members of the request's group, by `Host.domain`.
    members: Mapping[str, int] = {}
    # Hosts that must not be chosen, each with why, as in "was already tried".
    exclude: Mapping[str, str] = {}
    # A move's own cell, zone and aggregate, which hold as well as the request's.
    within: Request | None = None


class Placement(msgspec.Struct, frozen=True):
    host: str
    allocations: Allocations
    mappings: Mappings


class Rejection(msgspec.Struct, frozen=True):
    cause: Literal["no-capacity", "search-limit"]
    reason: str

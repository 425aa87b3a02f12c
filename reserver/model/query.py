"""The question of where instances should go, and its answers.

A flow writes the query, the host selector adds what the ledger knows, and the scheduler answers it.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import msgspec
from msgspec.structs import replace

from reserver.model.specs.host import Allocations, Mappings, own_and_pooled
from reserver.model.specs.request import PLACES, Request, Resources
from reserver.model.storage import charges
from reserver.model.storage.records import ClaimRecord, InstanceRecord, Route
from reserver.model.storage.write_set import WriteSet


class MovingInstance(msgspec.Struct, frozen=True):
    """An instance that is to move, and where it is now."""

    id: str
    spec: Request
    host: str
    allocations: Allocations
    domain: str | None
    planned: str | None = None  # the host to try first

    @classmethod
    def of(cls, instance: InstanceRecord, source: ClaimRecord, planned: str | None = None) -> Self:
        where = source.host, source.allocations, source.domain
        return cls(instance.id, instance.spec, *where, planned)

    @property
    def pools(self) -> dict[str, str]:
        """The pool of each class that it has in one."""
        pooled = own_and_pooled(self.host, self.allocations)[1]
        return {resource: pool for pool, each in pooled.items() for resource in each}


class PlacementQuery(msgspec.Struct, frozen=True):
    """Place up to `count` instances of `request`, and at least `least`.

    The request's own count and min_count are ignored, because a second try asks for fewer.
    """

    request: Request
    count: int = 1
    least: int = 1
    # How many members the request's group has in each domain (see `Host.domain`).
    members: Mapping[str, int] = {}
    # Hosts that must not be chosen, each with the reason, such as "was already tried".
    exclude: Mapping[str, str] = {}
    # The place that a move was asked to go to, which binds even if the request names none.
    within: Request | None = None
    quota: Resources = {}  # what each instance adds to its project's use
    moving: Sequence[MovingInstance] = ()  # the instances that must move together
    resize: bool = False  # the instance may stay on its host
    pools: Mapping[str, str] = {}  # by class: the pool that a moving instance has it in
    has_seed: bool = False

    @classmethod
    def for_boot(cls, request: Request) -> Self:
        """What has no bearing on the place is left out, so that like requests are equal."""
        has_seed, quota = request.seed is not None, charges.quota_share(request)
        if has_seed or request.tags:
            request = replace(request.without_seed(), tags={})
        return cls(request, request.count, request.least, quota=quota, has_seed=has_seed)

    @classmethod
    def for_move(
        cls, moving: list[MovingInstance], within: Request, exclude: Mapping[str, str]
    ) -> Self:
        """A move's own cell, zone or aggregate replaces the one that an instance has asked for."""
        moving = [replace(each, spec=_redirected(each.spec, within)) for each in moving]
        return cls(moving[0].spec, exclude=exclude, within=within, moving=moving)


def _redirected(spec: Request, within: Request) -> Request:
    both = (kind for kind in PLACES if getattr(spec, kind) and getattr(within, kind))
    return replace(spec, **{kind: getattr(within, kind) for kind in both})


class Hints(msgspec.Struct, frozen=True):
    """What the call that began a flow knew. A resumed flow does without."""

    # Select from a host cache that is known to be current, so that a batch is placed in its order.
    exact: bool = False
    planned: Mapping[str, str] = {}  # the host that a plan gave each instance


class Placement(msgspec.Struct, frozen=True):
    """One instance's host, and its share of the providers there."""

    host: str
    allocations: Allocations
    mappings: Mappings


class Selection(msgspec.Struct, frozen=True):
    """Placements that the host cache already counts, and the guards under which to store them."""

    placements: list[Placement]
    domains: list[str | None]  # where each counts in its group
    routes: dict[str, Route]
    guards: WriteSet
    pools: tuple[str, ...] = ()  # those that the placements draw on

    @property
    def charged(self) -> list[str]:
        """The hosts and the pools."""
        return [*self.routes, *self.pools]


class Rejection(msgspec.Struct, frozen=True):
    cause: str  # no-capacity, search-limit, quota or refused
    reason: str

"""The question of where instances should go, and its answers.

A flow writes the query, the host selector adds what the ledger knows, and the scheduler answers it.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Self

import msgspec
from msgspec.structs import replace

from reserver.model.specs.host import Allocations, Mappings, own_and_pooled
from reserver.model.specs.request import PLACES, Request, Resources
from reserver.model.specs.term import PERMANENT, Term
from reserver.model.storage import charges, timeline
from reserver.model.storage.records import (
    ClaimRecord,
    Earmark,
    InstanceRecord,
    IntervalRecord,
    MovePlan,
    Route,
    TakenSlot,
)
from reserver.model.storage.write_set import WriteSet


class MovingInstance(msgspec.Struct, frozen=True):
    """An instance that is to move, and where it is now."""

    id: str
    spec: Request
    host: str
    allocations: Allocations
    domain: str | None
    plan: MovePlan | None = None
    term: Term = PERMANENT
    slot: TakenSlot | None = None

    @classmethod
    def of(cls, instance: InstanceRecord, source: ClaimRecord) -> Self:
        where = source.host, source.allocations, source.domain
        plan = instance.move.plan if instance.move else None
        return cls(instance.id, instance.spec, *where, plan, instance.term, instance.slot)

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
    restart: bool = False  # and all that it has there is its disk
    pools: Mapping[str, str] = {}  # by class: the pool that a moving instance has it in
    has_seed: bool = False
    term: Term | None = None  # None for that of a hold which begins now
    is_booking: bool = False
    owner: str | None = None  # its reservation's id
    earmark: Earmark | None = None  # its own, which does not count against it
    replaced: Collection[str] = ()  # the slots whose places it is to take, by `intervals.slot_key`
    among: Collection[str] | None = None  # the only hosts that it may have
    avoid: Collection[str] = ()  # hosts to choose only if no other fits
    members_by_host: Mapping[str, int] = {}  # only of a group that `spreads_by_host_too`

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

    @property
    def follows_others(self) -> bool:
        """Whether guests leave for its sake, which an out-of-date host cache may not show."""
        return bool(self.earmark) or any(each.plan and each.plan.after for each in self.moving)

    def others(self, intervals: Sequence[IntervalRecord]) -> Sequence[IntervalRecord]:
        """The intervals that count against it."""
        if not (self.earmark or self.replaced):
            return intervals
        own_slots = (i for i in intervals if i.kind == timeline.SLOT and i.slot in self.replaced)
        own = {each.id for each in own_slots}
        return [each for each in intervals if each.owner != self.owner and each.id not in own]

    def term_at(self, deadline: int) -> Term:
        """`deadline` is that of a hold which begins now."""
        if self.term is None and self.moving and not self.restart:
            terms = {each.term for each in self.moving}
            return terms.pop() if len(terms) == 1 else PERMANENT
        return self.term or Term.of_hold(self.request, deadline)


def _redirected(spec: Request, within: Request) -> Request:
    both = (kind for kind in PLACES if getattr(spec, kind) and getattr(within, kind))
    return replace(spec, **{kind: getattr(within, kind) for kind in both})


class Hints(msgspec.Struct, frozen=True):
    """What the call that began a flow knew. A resumed flow does without."""

    # Select from a host cache that is known to be current, so that a batch is placed in its order.
    exact: bool = False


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
    slots: tuple[TakenSlot, ...] = ()  # one for each placement, if they are a booking's
    booked_until: int | None = None

    @property
    def charged(self) -> list[str]:
        """The hosts and the pools."""
        return [*self.routes, *self.pools]


class Rejection(msgspec.Struct, frozen=True):
    cause: str  # no-capacity, search-limit, quota or refused
    reason: str
    expected_at: int | None = None  # when the answer will change, if that is known


class Wait(msgspec.Struct, frozen=True):
    """The room is the request's, but guests have yet to leave it."""

    reason: str
    earmark: Earmark | None = None  # a new one, to be stored with the guards
    deadline: int = 0  # that the reservation then needs
    guards: WriteSet = msgspec.field(default_factory=WriteSet)  # They mark the victims.
    due: Mapping[str, set[str]] = {}  # for each victim, the claims to be ordered

"""The ledger's rows. Each field is a column. Times are milliseconds on the database's clock.

A field that holds a tuple or dict is replaced, never changed in place: a change is found by
comparing a record with a shallow copy of it.
"""

from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from reserver.model.backends import AGENT, BACKENDS, EXTERNAL, Backend
from reserver.model.messages.guests import GuestDetails
from reserver.model.messages.orders import EMBEDDED, Guest, Purpose
from reserver.model.specs.host import Allocations, ChildUuids, Host, Mappings, Provider
from reserver.model.specs.request import Group, Request, Resources
from reserver.model.specs.seed import Seed
from reserver.model.specs.term import Term

# Amounts by counter: {scope: {name: amount}}.
Charges = dict[str, dict[str, int]]


class Event(msgspec.Struct, frozen=True, array_like=True):
    at: int
    state: str
    by: str
    detail: str


class Record(msgspec.Struct, kw_only=True, gc=False):
    id: str

    if TYPE_CHECKING:

        def __copy__(self) -> Self: ...


class Earmark(msgspec.Struct, frozen=True):
    """Room that is kept for a reservation until it is really free."""

    kind: str  # see `timeline`
    charges: Charges
    term: Term
    hosts: tuple[str, ...]


class ReservationRecord(Record, kw_only=True):
    """It is also the logbook of the reservation's flow."""

    project: str
    key: str | None
    kind: str
    request_id: str | None = None  # from the context of the call that made it
    by_operator: bool = False  # a move or resize that its project's members may not change
    request: Request  # as it was sent
    flavored: Request | None = None  # with its flavor applied, or its host's new name
    goal: str
    serial: int  # its place in the order of arrival
    created_at: int
    since: int  # when it entered its state
    expires_at: int | None
    members: tuple[str, ...] = ()  # instance ids
    state: str = "pending"
    cause: str | None = None
    reason: str | None = None
    last_error: str | None = None
    history: tuple[Event, ...] = ()
    owner: str | None = None
    fencing_token: int = 0  # raised whenever the owner changes
    # When any daemon may take it up: the end of its lease, hold or wait. None once it has ended.
    due_at: int | None = None
    # Once it has ended: since when nothing is known to have happened. The archive goes by this.
    quiet_since: int | None = None
    priority: int = 0  # its request's, by which the queue is sorted
    earmark: Earmark | None = None
    expected_at: int | None = None  # while it is queued: when it will start, if that is known
    rev: int = 0

    @property
    def spec(self) -> Request:
        return self.flavored or self.request


class MovePlan(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the planner chose for a move."""

    host: str | None = None
    allocations: Allocations = {}
    is_fixed: bool = False  # No other host will do.
    ignores_group: bool = False
    after: tuple[str, ...] = ()  # the reservations of the moves that free its room


class Move(msgspec.Struct, frozen=True, omit_defaults=True):
    """An instance's one move or resize, from when it is accepted until it has one claim again."""

    reservation: str
    source: int  # the number of the claim that it leaves
    spec: Request | None = None  # the new size or place, once the move holds it
    returning: bool = False
    plan: MovePlan | None = None
    # The hosts on which the move throttle counts it as in flight.
    throttled_hosts: tuple[str, ...] = msgspec.field(default=(), name="lanes")
    # See rules.live_moves.
    live: bool = False
    target: str | None = None
    deadline: int = 0
    failure: str | None = None


class Consumer(msgspec.Struct, frozen=True, omit_defaults=True):
    """What Placement's API knows of an instance on external hosts, beside its allocations."""

    project: str  # whole, since it may be longer than the instance's own field allows
    user: str
    generation: int
    type: str | None = None
    # While Nova moves a server, a second consumer holds the source. Each names the other.
    server: str | None = None
    migrations: tuple[str, ...] = ()


class Lifetime(msgspec.Struct, frozen=True):
    ends_at: int
    grace_ms: int
    own_end: int  # It is later than `ends_at` if its booking ends first.

    @property
    def stop_at(self) -> int:
        return self.ends_at - self.grace_ms


class TakenSlot(msgspec.Struct, frozen=True):
    booking: str  # its id
    number: int


class Eviction(msgspec.Struct, frozen=True, omit_defaults=True):
    """From when an instance is marked until it is released or runs again."""

    cause: Literal["preempted", "lifetime", "cancelled"]
    reason: str
    deadline: int  # for its guest to shut down
    kept: int | None = None  # once it is evicted: the number of the claim whose disk it keeps
    restart: str | None = None  # the reservation that is placing it again


class Period(msgspec.Struct, frozen=True, array_like=True):
    """What an instance has had from this moment until its next period."""

    at: int
    size: Resources


class InstanceRecord(Record, kw_only=True):
    """Its `rev` guards its claims too: every write to one of them also writes this row."""

    name: str
    project: str
    reservation_id: str
    spec: Request  # without its seed, which may be large and never changes
    seed: Seed | None = None
    state: str = "held"
    desired_power: Literal["running", "stopped"] = "running"  # what its guest is ordered to be
    reason: str | None = None
    move: Move | None = None
    consumer: Consumer | None = None
    history: tuple[Event, ...] | None = None  # of its power state and its moves
    lifetime: Lifetime | None = None
    slot: TakenSlot | None = None
    eviction: Eviction | None = None
    due_at: int | None = None  # the next step of its lifetime or eviction
    usage: tuple[Period, ...] | None = None  # from its commit or adoption
    charges: Charges = {}
    serial: int
    rev: int = 0

    @property
    def live(self) -> bool:
        """Whether it has a guest, or is held in order to get one."""
        return self.state not in ("failed", "released", "evicted")

    @property
    def is_being_evicted(self) -> bool:
        return self.eviction is not None and self.live

    @property
    def is_timed(self) -> bool:
        """Whether its room may come back by itself. Only such an instance has intervals."""
        return bool(self.lifetime or self.eviction or self.slot or self.spec.preemptible)

    @property
    def term(self) -> Term:
        return Term.of(self.spec, self.lifetime.ends_at) if self.lifetime else Term.of(self.spec)


class ClaimRecord(Record, kw_only=True):
    instance_id: str
    reservation_id: str
    awaited_by: str  # the reservation that waits for it: its own, or a move that has stopped it
    number: int  # among its instance's claims
    host: str
    allocations: Allocations
    mappings: Mappings
    domain: str | None  # where it counts in the instance's group
    disk: str
    inherit: bool = False  # the disk holds the instance's data
    erase: bool = False
    replaces: str | None = None  # the claim on the same host that a resize in place succeeds
    source: int | None = None  # the number of the claim that a move leaves for this one
    must_restart: bool = False  # a move or a restore came back to it, so a failed start is repeated
    drop_undelivered: bool = False  # it was dropped while its host was fenced, and was not told
    external: bool = False  # another scheduler placed it, possibly on the host of an agent
    quarantine: str | None = None  # see rules.quarantine
    # It was adopted, or after a restore another guest may have its disk. Only --erase removes it.
    keep_disk: bool = False
    reported_state: str | None = None  # of its guest after a restore; at first "unknown"
    started: bool = False  # its reservation was committed
    state: str = "held"
    version: int = 0  # of its order
    since: int
    # When its order is next sent, if one is unanswered. An offer has none: its flow repeats that.
    due_at: int | None = None
    resends: int = 0
    error: str | None = None
    purpose: Purpose | None = None  # of its order, until that is answered
    guest: GuestDetails | None = None  # as its host last answered

    @property
    def backend(self) -> Backend:
        return BACKENDS[EXTERNAL if self.external else AGENT]

    @property
    def is_foreign(self) -> bool:
        """Whether it counts a guest that its host's agent found, and that no import has listed."""
        return self.external and self.guest is not None and self.guest.uuid is not None


class VersionedRecord(Record, kw_only=True):
    """A row that writes depend on, such as a host: they are stored only if its version is the same.

    An edit renews `version`. A claim only raises `rev`, so two claims that both fit never conflict.
    """

    version: int
    # Starts at random, so that a row which is deleted and made again is seen to have changed.
    rev: int
    touched_at: int = 0


class HostRecord(VersionedRecord, kw_only=True):
    """Its id is the host's name."""

    tree: Provider
    cell: str | None
    zone: str | None
    rack: str | None
    aggregates: tuple[str, ...]
    epoch: str
    backend: str = AGENT
    agent: str | None = None
    fenced: bool = False
    disabled: bool = False
    disabled_reason: str | None = None
    refusals: int = 0
    refused_at: int | None = None
    refusal: str | None = None
    unreported: bool = False  # it has not reported since a restore, so it may have any guest
    unknown_guests: tuple[Guest, ...] = ()  # in its last report, but not in the ledger
    uuid: str | None = None  # its root provider's, in the Placement that it was imported from
    child_uuids: ChildUuids | None = None
    identity: str | None = None  # the digest of its agent's; see rules.identity
    location: str | None = None  # of its agent's state
    conflict: str | None = None  # why an agent that asks for it is refused
    conflict_until: int = 0  # it takes no new work until then
    former_name: str | None = None

    @property
    def is_pool(self) -> bool:
        return self.tree.shares

    def spec(self) -> Host:
        place = self.cell, self.zone, self.rack
        return Host(self.id, self.tree, *place, self.aggregates, self.uuid, self.child_uuids or ())

    def route(self) -> "Route":
        return Route(
            self.tree,
            self.cell,
            self.agent,
            self.epoch,
            self.version,
            self.fenced,
            self.disabled,
            self.backend,
            self.conflict_until,
            self.location,
        )


class GroupRecord(VersionedRecord, kw_only=True):
    project: str
    rule: Group


class Slot(msgspec.Struct, frozen=True, array_like=True):
    """Where one of a booking's instances has its room."""

    host: str
    allocations: Allocations
    domain: str | None


class WindowRecord(VersionedRecord, kw_only=True):
    """A booking or a maintenance window."""

    name: str
    live_name: str | None  # It keeps the name unique, and is None once the window is over.
    opens_at: int  # from when its room is cleared for it
    starts_at: int
    ends_at: int
    state: str = "upcoming"
    due_at: int | None  # when it is next looked at
    created_at: int


class BookingRecord(WindowRecord, kw_only=True):
    project: str
    spec: Request
    slots: tuple[Slot, ...] = ()
    reason: str | None = None

    @property
    def term(self) -> Term:
        return Term.of(self.spec, self.ends_at, self.starts_at)


class MaintenanceRecord(WindowRecord, kw_only=True):
    hosts: tuple[str, ...]
    stuck: dict[str, str] = {}  # the instances that could not be moved, and why


class IntervalRecord(Record, kw_only=True):
    """What an instance, booking, earmark or maintenance window has of one scope's counters.

    It follows from its owner's row, and is written with it. See `timeline`.
    """

    scope: str
    kind: str
    owner: str
    term: Term
    amounts: dict[str, int] = {}  # by counter name
    times: int = 1  # A booking has one row for the quota of all its slots.
    slot: str | None = None  # which slot it is, or which slot the instance is in
    opens_at: int = 0  # from when nothing else may take its room, even for a while
    leaving: bool = False  # the instance is being evicted from here, or dropped


class ProviderRecord(VersionedRecord, kw_only=True):
    """A node of an external host's tree. Its id is the UUID, which the host maps to a path."""

    name: str  # unique in the whole cloud, unlike its name in the tree
    host: str
    uncounted: int  # the part of `rev` that did not raise the generation

    @property
    def generation(self) -> int:
        """It follows `rev`, so that a claim raises it without being guarded on it."""
        return self.rev - self.uncounted


class RegisteredNameRecord(VersionedRecord, kw_only=True):
    """A trait or class that Placement's API has beside the standard ones: "trait:CUSTOM_X"."""


class FlavorRecord(Record, kw_only=True):
    """Its id is the flavor's name."""

    size: Request
    rev: int


class NewerNameRecord(Record, kw_only=True):
    """Its id is a trait or resource class that an import brought, and that our libraries lacked."""


class ArchiveRecord(Record, kw_only=True):
    """Its id is the reservation's, and the document is what `show` last gave.

    A row with no project is instead the receipt of a call (see `worker.api.receipts`).
    """

    project: str
    at: int
    document: dict[str, Any]


class UsageRecord(Record, kw_only=True):
    """What is kept for ever of an instance that has been archived."""

    project: str
    ended_at: int
    usage: tuple[Period, ...]


class NotificationRecord(Record, kw_only=True):
    """A notification that is still to be sent. Its id is the message's."""

    serial: int
    event: str
    payload: dict[str, Any]
    due_at: int = 0  # later while a daemon is sending it
    rev: int = 1


class ChunkRecord(Record, kw_only=True):
    """Some of a call's arguments, or of its reply, which are too large for one message."""

    text: str = ""
    expires_at: int = 0


class DaemonRecord(Record, kw_only=True):
    """The heartbeat of a worker or cleanup daemon. Only people read it."""

    role: str
    seen_at: int


class RepairRecord(Record, kw_only=True):
    """One row, which every `audit --fix` raises, so that two cannot both repair one drift."""

    rev: int


class SwitchRecord(Record, kw_only=True):
    """One row, by which an import with --external knows that it undoes nothing of Nova's."""

    digest: str  # of the external hosts and consumers, when a Placement last had the same
    # Once Nova has gone back: the only Placement that is up to date, and since when.
    url: str | None
    since: int
    rev: int


class AgentRecord(Record, kw_only=True):
    """One heartbeat for all the hosts that an agent serves."""

    seen_at: int
    load: float | None
    location: str | None = None


class Route(msgspec.Struct, frozen=True, gc=False):
    """Where and how to send a host's orders. It is read no later than the claims to be ordered."""

    tree: Provider
    cell: str | None
    agent: str | None
    epoch: str
    version: int
    fenced: bool
    disabled: bool = False
    backend: str = AGENT
    conflict_until: int = 0
    location: str | None = None
    # When its agent last reported, or 0 if it never has. None for a host that has just been chosen.
    seen_at: int | None = None

    @property
    def has_old_agent(self) -> bool:
        """Whether it is of release 0.1.0. An embedded one is always this program's own."""
        return self.location is None and not (self.agent or EMBEDDED).startswith(EMBEDDED)


class Counter(msgspec.Struct, gc=False):
    used: int
    ceiling: int


# Counters by scope, then by name.
Counters = dict[str, dict[str, Counter]]

"""The ledger's rows. Each field is a column. Times are milliseconds on the database's clock.

A field that holds a tuple or dict is replaced, never changed in place: a change is found by
comparing a record with a shallow copy of it.
"""

from typing import TYPE_CHECKING, Any, Self

import msgspec

from reserver.model.messages.orders import Guest
from reserver.model.specs.host import Allocations, Host, Mappings, Provider
from reserver.model.specs.request import Group, Request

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


class ReservationRecord(Record, kw_only=True):
    """Also the logbook of the reservation's flow."""

    project: str
    key: str | None
    kind: str
    request_id: str | None = None  # from the context of the call that made it
    request: Request  # as it was sent
    flavored: Request | None = None  # with its flavor applied, if it names one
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
    fencing_token: int = 0  # the fencing token: raised whenever the owner changes
    # When anyone may take it: the end of the lease, or of its parking. None once it has ended.
    due_at: int | None = None
    # Once it has ended: since when nothing is known to have happened. The archive goes by this.
    quiet_since: int | None = None
    rev: int = 0

    @property
    def spec(self) -> Request:
        return self.flavored or self.request


class Move(msgspec.Struct, frozen=True, omit_defaults=True):
    """An instance's one move or resize, from when it is accepted until the guest has one home."""

    reservation: str
    source: int  # the number of the claim that it leaves
    spec: Request | None = None  # the new size, once a resize holds it
    returning: bool = False
    throttled_hosts: tuple[str, ...] = msgspec.field(
        default=(), name="lanes"
    )  # the hosts on which it counts as in flight


class InstanceRecord(Record, kw_only=True):
    """Its `rev` guards its claims too: every write to one of them also writes this row."""

    name: str
    project: str
    reservation_id: str
    spec: Request
    state: str = "held"
    reason: str | None = None
    move: Move | None = None
    charges: Charges = {}
    serial: int
    rev: int = 0

    @property
    def live(self) -> bool:
        return self.state not in ("failed", "released")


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
    must_restart: bool = False  # a move or a restore came back to it: start it until that works
    drop_undelivered: bool = False  # dropped on a fence's word: its host has still to be told
    imported: bool = False  # another scheduler's: counted, and never the subject of an order
    quarantine: str | None = None  # see model.doubt
    keep_disk: bool = False  # it was in doubt, so another guest may have its disk: never erase that
    reported_state: str | None = (
        None  # its guest's state after a restore, or "unknown" until reported
    )
    started: bool = False  # its reservation was committed
    state: str = "held"
    version: int = 0  # of its order
    since: int
    # When cleanup is to send its order again. An offer has none: the flow's owner repeats that.
    due_at: int | None = None
    resends: int = 0
    error: str | None = None


class VersionedRecord(Record, kw_only=True):
    """A row that claims pass through without colliding with each other.

    A claim checks `shape` and raises `rev`. An edit checks `shape` (and `rev`, if it depends on
    the claims), and renews `shape`.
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
    agent: str | None = None
    fenced: bool = False
    disabled: bool = False
    disabled_reason: str | None = None
    refusals: int = 0
    refused_at: int | None = None
    refusal: str | None = None
    unreported: bool = False  # since a restore: it may have guests that nobody has heard of
    unknown_guests: tuple[
        Guest, ...
    ] = ()  # guests in its last report that the ledger does not know

    def spec(self) -> Host:
        return Host(self.id, self.tree, self.cell, self.zone, self.rack, self.aggregates)

    def route(self) -> "Route":
        return Route(self.cell, self.agent, self.epoch, self.version, self.fenced)


class GroupRecord(VersionedRecord, kw_only=True):
    project: str
    rule: Group


class FlavorRecord(Record, kw_only=True):
    """Its id is the flavor's name."""

    size: Request
    rev: int


class ArchiveRecord(Record, kw_only=True):
    """Its id is the reservation's, and the document is what `show` last gave."""

    project: str
    at: int
    document: dict[str, Any]


class NotificationRecord(Record, kw_only=True):
    """A notification that is still to be sent. Its id is the message's."""

    serial: int
    event: str
    payload: dict[str, Any]
    due_at: int = 0  # later while a daemon is sending it
    rev: int = 1


class DaemonRecord(Record, kw_only=True):
    """The heartbeat of a worker or cleanup daemon. Only people read it."""

    role: str
    seen_at: int


class RepairRecord(Record, kw_only=True):
    """One row, which every `audit --fix` raises, so that two cannot both mend one drift."""

    rev: int


class AgentRecord(Record, kw_only=True):
    """One heartbeat for all the hosts that an agent serves."""

    seen_at: int
    load: float | None


class Route(msgspec.Struct, frozen=True, gc=False):
    """How to give a host an order. It is read no later than the claim that the order is about."""

    cell: str | None
    agent: str | None
    epoch: str
    version: int
    fenced: bool


class Counter(msgspec.Struct, gc=False):
    used: int
    ceiling: int


# Counters by scope, then by name.
Counters = dict[str, dict[str, Counter]]

"""The ledger's rows. Each field is a column. Times are milliseconds on the database's clock.

A field that holds a tuple or dict is replaced, never changed in place: a change is found by
comparing a record with a shallow copy of it.
"""

from typing import TYPE_CHECKING, Self

import msgspec

from reserver.model.host import Allocations, Host, Mappings, Provider
from reserver.model.orders import Guest
from reserver.model.request import Group, Request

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
    token: int = 0  # the fencing token: raised by each new owner
    # When anyone may take it: the end of the lease, or of its parking. None once it has ended.
    due_at: int | None = None
    rev: int = 0

    @property
    def spec(self) -> Request:
        return self.flavored or self.request


class InstanceRecord(Record, kw_only=True):
    """Its `rev` guards its claims too: every write to one of them also writes this row."""

    name: str
    project: str
    reservation_id: str
    spec: Request
    state: str = "held"
    reason: str | None = None
    charges: Charges = {}
    serial: int
    rev: int = 0

    @property
    def live(self) -> bool:
        return self.state not in ("failed", "released")


class ClaimRecord(Record, kw_only=True):
    instance_id: str
    reservation_id: str
    number: int  # among its instance's claims
    host: str
    allocations: Allocations
    mappings: Mappings
    domain: str | None  # where it counts in the instance's group
    disk: str
    erase: bool = False
    started: bool = False  # its reservation was committed
    state: str = "held"
    version: int = 0  # of its order
    since: int
    # When cleanup is to send its order again. An offer has none: the flow's owner repeats that.
    due_at: int | None = None
    resends: int = 0
    error: str | None = None


class Gate(Record, kw_only=True):
    """A row that claims pass through without colliding with each other.

    A claim checks `shape` and raises `rev`. An edit checks `shape` (and `rev`, if it depends on
    the claims), and renews `shape`.
    """

    shape: int
    # Starts at random, so that a row which is deleted and made again is seen to have changed.
    rev: int
    touched_at: int = 0


class HostRecord(Gate, kw_only=True):
    """Its id is the host's name."""

    tree: Provider
    cell: str | None
    zone: str | None
    rack: str | None
    aggregates: tuple[str, ...]
    epoch: str
    agent: str | None = None
    disabled: bool = False
    disabled_reason: str | None = None
    refusals: int = 0
    refused_at: int | None = None
    refusal: str | None = None
    strangers: tuple[Guest, ...] = ()  # guests in its last report that the ledger does not know

    def spec(self) -> Host:
        return Host(self.id, self.tree, self.cell, self.zone, self.rack, self.aggregates)

    def route(self) -> "Route":
        return Route(self.cell, self.agent, self.epoch, self.shape)


class GroupRecord(Gate, kw_only=True):
    project: str
    rule: Group


class FlavorRecord(Record, kw_only=True):
    """Its id is the flavor's name."""

    size: Request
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
    shape: int


class Counter(msgspec.Struct, gc=False):
    used: int
    ceiling: int


# Counters by scope, then by name.
Counters = dict[str, dict[str, Counter]]

"""What workers and compute agents say to each other."""

from typing import Literal

from reserver.model.messages.ceilings import Ceilings
from reserver.model.messages.guests import (
    Description,
    ForeignGuest,
    GuestDetails,
    GuestState,
    Message,
)
from reserver.model.specs.host import Allocations, Host
from reserver.model.specs.seed import Seed

Wanted = Literal[
    "checked",  # It changes nothing: could the host take the claim, and reach its disk?
    "prepared",
    "running",
    "stopped",
    "dropped",
    # An agent of release 0.1.0 is sent none of the rest.
    "migrated",  # to the order's target, without being stopped
    "located",  # End any migration, and only then say whether the guest is here.
    "described",  # It changes nothing, and has no version.
]
NEEDS_ROOM = ("checked", "prepared", "running")
# Why an order is sent. Without one, as from a worker of release 0.1.0, it is simply obeyed.
Purpose = Literal[
    "start",  # These three are somebody's decision, and overrule what the guest's owner did.
    "stop",
    "reboot",
    "look",  # Change nothing, and say what state the guest is in.
    "mend",  # Start it, unless it was stopped or paused on purpose.
    "resume",  # As mend, but what a failed migration has left paused may go on.
    "move",  # Stop it, unless it was paused on purpose.
    "adopt",  # Take over the foreign guest that has the order's UUID.
    "receive",  # It will arrive by migration, so make no guest.
    "sent",  # Its source no longer runs it.
]
DECISIONS = ("start", "stop", "reboot")

EMBEDDED = "embedded"  # the name of the agent that simulates every host in embedded mode


class Order(Message, frozen=True):
    """The state that a claim's guest should be in. It is complete, so it may arrive alone."""

    claim: str
    host: str
    epoch: str
    version: int
    state: Wanted
    instance: str
    name: str  # the instance's name, which is a user's text
    allocations: Allocations
    disk: str  # a name that is safe in a path
    image: str | None = None
    # The disk already holds the instance's data, so it must never be created afresh.
    inherit: bool = False
    # With `dropped`: remove the disk too.
    erase: bool = False
    # In a resize in place, this is the stopped claim whose resources this one may reuse.
    replaces: str | None = None
    # The ledger's figures for the allocations. A worker of release 0.1.0 sends none.
    ceilings: Ceilings = {}
    # The classes that come from a pool, which only the ledger counts. `allocations` has them on the
    # host's root, where an agent of release 0.1.0 looks for the size of the disk.
    pooled: tuple[str, ...] = ()
    purpose: Purpose | None = None
    # The same in each repeat of an order, of which only the first may switch the guest on or off.
    decision: str | None = None
    seed: Seed | None = None  # only while the disk may have to be made
    # Only for a guest whose own do not follow from its instance's id.
    uuid: str | None = None
    mac: str | None = None
    target: str | None = None  # with `migrated`: what the destination's agent answered
    # With `stopped`. An evicted guest has its grace to shut down, and the drop then ends it.
    may_power_off: bool = True


class Answer(Message, frozen=True):
    claim: str
    version: int  # of the order that it answers
    # `stale` is not a refusal. The order is out of date, or the agent cannot finish it yet.
    outcome: Literal["done", "refused", "stale"]
    reason: str | None = None
    # The request was at fault (its image, say), so the refusal says nothing about the host.
    blameless: bool = False
    # An agent of release 0.1.0 sends none of the fields below.
    in_progress: bool = False  # it is `stale` only because the work takes time
    guest: GuestDetails | None = None  # as it is after the order
    target: str | None = None  # how a migration reaches this host; only drivers read it
    description: Description | None = None


class Guest(Message, frozen=True):
    """A claim that the agent knows of, and the state of its guest in the hypervisor."""

    claim: str
    instance: str
    state: GuestState
    version: int | None = None  # of the last order that the agent carried out for it
    details: GuestDetails | None = None  # An agent of release 0.1.0 sends none.


class Report(Message, frozen=True):
    host: str
    epoch: str | None
    guests: tuple[Guest, ...] = ()
    load: float | None = None  # 0 is idle, 1 is every CPU busy
    # A registration describes the host, in case the ledger does not have it yet.
    spec: Host | None = None
    # See rules.identity. An agent of release 0.1.0 sends none of the fields below.
    identity: str | None = None
    location: str | None = None
    foreign: tuple[ForeignGuest, ...] = ()
    # These three are only in a registration.
    next_identity: str | None = None
    challenge: str | None = None  # from the reply to the last try
    other_claims: tuple[str, ...] = ()  # of some guests that its hypervisor has for other hosts

    def __repr__(self) -> str:
        return f"<report of {self.host!r}>"  # without the identities


class ReportReply(Message, frozen=True):
    """The ledger's reply to a host's report."""

    host: str
    epoch: str | None  # None if the ledger has no such host, or the agent does not serve it
    fenced: bool = False
    # These drops and stops must be carried out before any other order.
    orders: tuple[Order, ...] = ()
    # Claims that the ledger does not know, and whose guests someone has removed.
    forget: tuple[str, ...] = ()
    report_again: bool = False  # the ledger is waiting for another report, so send one at once
    former_name: str | None = None  # if it was renamed, and no agent has registered it since
    # These three are only in the reply to a registration that gets no epoch.
    refusal: str | None = None
    challenge: str | None = None  # register again at once, and quote this
    renamed: tuple[str, ...] = ()  # the host's claims, whose guests may have its former name

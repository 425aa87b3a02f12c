"""What workers and compute agents say to each other."""

from typing import Literal

import msgspec

from reserver.model.messages.ceilings import Ceilings
from reserver.model.specs.host import Allocations, Host

# `checked` changes nothing: it asks whether the host could take the claim and reach its disk.
Wanted = Literal["checked", "prepared", "running", "stopped", "dropped"]
NEEDS_ROOM = ("checked", "prepared", "running")
GuestState = Literal["prepared", "running", "stopped", "missing"]

EMBEDDED = "embedded"  # the name of the agent that simulates every host in embedded mode


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """Unknown fields are ignored, so that workers and agents can be upgraded in any order."""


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


class Answer(Message, frozen=True):
    claim: str
    version: int  # of the order that it answers
    # `stale` is not a refusal. The order is out of date, or the agent cannot finish it yet.
    outcome: Literal["done", "refused", "stale"]
    reason: str | None = None
    # The request was at fault (its image, say), so the refusal says nothing about the host.
    blameless: bool = False


class Guest(Message, frozen=True):
    """A claim that the agent knows of, and the state of its guest in the hypervisor."""

    claim: str
    instance: str
    state: GuestState
    version: int | None = None  # of the last order that the agent carried out for it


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

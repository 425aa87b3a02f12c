"""What workers and compute agents say to each other."""

from typing import Literal

import msgspec

from reserver.model.specs.host import Allocations, Host

# `checked` changes nothing: it asks whether the host could take the claim and reach its disk.
Wanted = Literal["checked", "prepared", "running", "stopped", "dropped"]
GuestState = Literal["prepared", "running", "stopped", "missing"]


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
    name: str  # the instance's: a user's text
    allocations: Allocations
    disk: str  # a name that is safe in a path
    image: str | None = None
    # The disk already holds the instance's data: never make it anew.
    inherit: bool = False
    # With `dropped`: remove the disk too.
    erase: bool = False
    # A resize in place: the stopped claim on this host whose room this one may use too.
    replaces: str | None = None


class Answer(Message, frozen=True):
    claim: str
    version: int  # of the order that it answers
    # stale: of another epoch, or older than one already seen. That is no refusal.
    outcome: Literal["done", "refused", "stale"]
    reason: str | None = None
    # The request was at fault (its image, say), so the refusal says nothing about the host.
    blameless: bool = False


class Guest(Message, frozen=True):
    """A claim on the agent's books, and what the hypervisor shows for it."""

    claim: str
    instance: str
    state: GuestState
    version: int | None = None  # of the last order that the agent carried out for it


class Report(Message, frozen=True):
    host: str
    epoch: str | None
    guests: tuple[Guest, ...] = ()
    load: float | None = None  # 0 is idle, 1 is every CPU busy
    # When registering: what the host is, in case the ledger lacks it.
    spec: Host | None = None


class ReportReply(Message, frozen=True):
    """The ledger's reply to a host's report."""

    host: str
    epoch: str | None  # None: the ledger has no such host
    fenced: bool = False
    # Drops and stops, to obey before serving anything else.
    orders: tuple[Order, ...] = ()
    # Claims that the ledger does not know, and whose guests someone has removed.
    forget: tuple[str, ...] = ()
    report_again: bool = False  # at once: the ledger waits for it

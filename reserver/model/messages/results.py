"""What callers get back. The Python client, RPC and `-f json` all use these.

Times are UTC, as in 2027-01-04T10:00:00.120Z.
"""

from typing import Any

import msgspec

from reserver.model.specs.host import Allocations, Mappings
from reserver.model.specs.request import Resources


class View(msgspec.Struct, frozen=True):
    """Unknown fields are ignored, so that an older client can read a newer worker's reply."""


class Event(View, frozen=True):
    at: str
    state: str
    by: str
    detail: str


class Consumer(View, frozen=True):
    """What Placement's API knows of an instance on external hosts."""

    user: str
    type: str | None
    generation: int
    group: str | None  # the UUID of its server group, if a stamp has named one
    policy: str | None
    server: str | None  # for a migration, the server that it moves
    migrations: tuple[str, ...]  # for a server, those that hold a host for it


# `Waiting.waits_for`, where cancelling or retrying the reservation would overrule a host.
CONFLICT = "an operator to resolve a conflict between the restored ledger and a host's report"


class Waiting(View, frozen=True):
    """Why a reservation or an instance has not settled, in plain words."""

    waits_for: str
    since: str
    owner: str | None
    last_error: str | None
    next: str  # what will happen by itself
    help: str | None  # the command that would help
    stuck: bool
    position: int | None = None  # in the queue, from 1
    expected_at: str | None = None


class Instance(View, frozen=True):
    id: str
    name: str
    project: str
    reservation: str
    state: str  # held, starting, running, stopped, paused, moving, evicted, failed or released
    reason: str | None
    host: str | None
    cell: str | None
    allocations: Allocations
    mappings: Mappings
    host_status: str | None = None  # unless it is up, `state` may be out of date
    consumer: Consumer | None = None  # if it is one, `running` means only that it holds room
    tags: dict[str, str] = {}
    addresses: tuple[str, ...] = ()
    waiting: Waiting | None = None  # while its host has yet to stop, start or adopt it
    ends_at: str | None = None
    preemptible: bool = False
    booking: str | None = None  # the name of the one whose slot it has


class Console(View, frozen=True):
    instance: str
    text: str  # the end of what the guest has written to its serial console


class Claim(View, frozen=True):
    """One try to put an instance on a host."""

    id: str
    instance: str
    host: str
    state: str
    since: str
    error: str | None
    turned_back: bool = False  # its move was committed, but the guest did not start here


class Reservation(View, frozen=True):
    id: str
    key: str | None
    project: str
    kind: str
    state: str
    goal: str
    cause: str | None
    reason: str | None
    created_at: str
    expires_at: str | None
    instances: tuple[Instance, ...]
    claims: tuple[Claim, ...]
    history: tuple[Event, ...]
    waiting: Waiting | None
    name: str | None = None  # that a boot asked for
    warnings: tuple[str, ...] = ()
    request_id: str | None = None  # of the call that made it; under Nova, the global one
    related: tuple[str, ...] = ()  # where `show` was given a request id: its other reservations


class Provider(View, frozen=True):
    path: str
    traits: tuple[str, ...]
    used: Resources
    capacity: Resources
    uuid: str | None = None
    name: str | None = None  # in Placement's API, if its host is external
    aggregates: tuple[str, ...] = ()  # its own, beside its host's
    counted_only: tuple[str, ...] = ()  # its classes for which a guest gets no device


class _LaterHostFields(View, frozen=True, kw_only=True):
    """Keyword-only fields come last in every subclass, so CSV columns keep their places."""

    maintenance: str | None = None  # emptying or active; `reason` names the window


class Host(_LaterHostFields, frozen=True):
    name: str
    cell: str | None
    zone: str | None
    rack: str | None
    aggregates: tuple[str, ...]
    status: str  # up, silent, disabled or fenced
    reason: str | None  # why it is not up, is avoided, or has maintenance
    avoided: bool
    reported_at: str | None
    used: Resources
    capacity: Resources
    # `host show` fills in these two; parents come before their children.
    providers: tuple[Provider, ...] = ()
    instances: tuple[Instance, ...] = ()
    is_pool: bool = False
    pools: dict[str, str] = {}  # by class: the pool that it is taken from, and is counted on
    shared_by: tuple[str, ...] = ()  # a pool's hosts, which `host show` fills in
    backend: str = "agent"  # or external
    uuid: str | None = None  # its root provider's


class ChangedHost(Host, frozen=True):
    """A host after `host set`."""

    warnings: tuple[str, ...] = ()  # those of the whole call, as an import would give them


class Imported(View, frozen=True):
    added: tuple[str, ...]
    changed: tuple[str, ...]
    unchanged: int
    dry_run: bool
    warnings: tuple[str, ...] = ()
    instances: int = 0  # imported ones that were added, changed or released
    pools: tuple[str, ...] = ()  # those of `added` and `changed` that are pools


class ImportedExternal(Imported, frozen=True):
    """An import with --external. The hosts that it converted are among the changed ones."""

    removed: tuple[str, ...] = ()  # hosts
    converted: tuple[str, ...] = ()  # hosts of a plain import, which are now external
    freed: tuple[str, ...] = ()  # consumers
    names: int = 0  # traits and classes that were registered or removed


class Exported(View, frozen=True):
    url: str
    providers: int
    consumers: int
    warnings: tuple[str, ...]  # what Placement could not keep


class Replayed(View, frozen=True):
    requests: int
    committed: int
    reverted: int


class Removed(View, frozen=True):
    constraint: str
    hosts: int


class Explanation(View, frozen=True):
    fits: bool
    reason: str
    cause: str | None = None
    hosts: tuple[str, ...] = ()  # where it would go now, one for each instance
    removed: tuple[Removed, ...] = ()  # each host is counted once, by the first that removes it
    nearest: str | None = None
    would_fit: dict[str, Any] | None = None  # the request, made small enough to fit


class Capacity(View, frozen=True):
    count: int
    exact: bool  # if not, `count` is a lower bound
    by: str | None = None
    # How many would fit in each cell, zone or rack, if all went there. "" is for those with none.
    domains: dict[str, int] = {}
    reason: str | None = None  # what limits it, if that is not the hosts' room


class Moved(View, frozen=True):
    instance: str
    from_: str = msgspec.field(name="from")
    to: str


class NotMoved(View, frozen=True):
    instance: str
    reason: str


class Step(View, frozen=True):
    op: str  # reserve, check, stop, confirm, commit, start, migrate or drop
    instance: str
    host: str


class Moves(View, frozen=True):
    """`moved` and `failed` together are exactly the instances that were asked for."""

    moved: tuple[Moved, ...]
    failed: tuple[NotMoved, ...]
    jobs: tuple[tuple[Step, ...], ...]  # each is one whole move, of one instance or affinity group
    reservations: tuple[str, ...]  # one for each job, in the same order; none for a plan
    shuffled: tuple[Moved, ...] = ()  # the others that move, to make room


class Loss(View, frozen=True):
    """What would happen if one host, rack or zone were lost."""

    name: str  # It is empty for the hosts that name no rack or zone.
    survivable: bool
    stranded: tuple[str, ...]  # instance ids
    exact: bool  # whether it is proved that no plan strands fewer


class Quota(View, frozen=True):
    project: str
    limits: Resources  # a class that is not here has no limit
    used: Resources
    warnings: tuple[str, ...] = ()  # about the limits that `quota set` was just given
    by_default: tuple[str, ...] = ()  # the classes whose limits are those of the default quota


class Flavor(View, frozen=True):
    name: str
    request: dict[str, Any]  # the fields that it gives a request


class Cell(View, frozen=True):
    name: str | None
    hosts: dict[str, int]  # by status
    used: Resources
    capacity: Resources


class Pool(View, frozen=True):
    name: str
    used: Resources
    capacity: Resources


class Daemon(View, frozen=True):
    name: str
    role: str  # worker or cleanup
    seen_at: str
    alive: bool


class External(View, frozen=True):
    """Nova's part of the fleet."""

    hosts: int
    servers: int
    migrations: int
    # In the last minute:
    new_servers: int
    failed_requests: int


BOOKING_STATES = ("upcoming", "active", "degraded", "ended", "cancelled", "refused")
MAINTENANCE_STATES = ("upcoming", "emptying", "active", "stuck", "ended", "cancelled")


class Overview(View, frozen=True):
    at: str
    reservations: dict[str, int]  # by state
    last_minute: dict[str, int]  # those that ended in it, by state
    stuck: int  # counted up to 1,000
    oldest_stuck: tuple[Reservation, ...]  # at most 50
    cells: tuple[Cell, ...]
    silent_hosts: tuple[str, ...]  # at most 50; `cells` counts them all
    daemons: tuple[Daemon, ...]
    unsent_notifications: int
    # `cells` counts each of them once too: in the cell of its hosts, or in none if they differ.
    pools: tuple[Pool, ...] = ()
    external: External | None = None  # None if no host is external
    bookings: dict[str, int] = {}  # by state
    maintenance: dict[str, int] = {}  # the windows, by state
    queued: int = 0
    queue_head: Reservation | None = None
    evicted: int = 0  # instances that keep their disks, counted up to 1,000


class Restored(View, frozen=True):
    hosts: int
    claims: int  # in quarantine until their hosts report
    fenced: tuple[str, ...]  # the hosts whose fence is to be given again, or lifted
    external: int = 0  # how many of the hosts are


class Finding(View, frozen=True):
    kind: str
    subject: str
    detail: str
    fixed: bool = False
    help: str | None = None  # the command that repairs it, or says what would


class Audit(View, frozen=True):
    findings: tuple[Finding, ...]

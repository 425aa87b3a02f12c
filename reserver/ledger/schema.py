"""The tables, as the newest migration leaves them.

`model.storage.records` says what the columns mean. Where a field has another name than its column,
`key` gives the field's.
"""

from typing import Any

import sqlalchemy as sa

from reserver.model.storage import records

REVISION = "0010"

metadata = sa.MetaData()

_ID, _NAME, _WORD = sa.String(36), sa.String(200), sa.String(20)
_LONG_TEXT = sa.Text(2**24 - 1).with_variant(sa.Text(), "postgresql", "sqlite")
_JSON = _LONG_TEXT.copy()  # `holds_json` tells the two apart


def _needs(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _versioned() -> list[sa.Column[Any]]:
    version = _needs("shape", sa.BigInteger, key="version")
    return [version, _needs("rev", sa.BigInteger), _needs("touched_at", sa.BigInteger)]


def _window(table: str) -> list[sa.schema.SchemaItem]:
    times = ("opens_at", "starts_at", "ends_at", "created_at")
    return [
        sa.Column("id", _ID, primary_key=True),
        *_versioned(),
        _needs("name", _NAME),
        sa.Column("live_name", _ID),
        *(_needs(each, sa.BigInteger) for each in times),
        _needs("state", _WORD),
        sa.Column("due_at", sa.BigInteger),
        sa.UniqueConstraint("live_name", name=f"{table}_live_name"),
        sa.Index(f"{table}_due_at", "due_at"),
        sa.Index(f"{table}_name", "name"),
    ]


reservations = sa.Table(
    "reservations",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    _needs("project", _NAME),
    sa.Column("key", _NAME),
    _needs("kind", _WORD),
    sa.Column("request_id", _NAME),
    _needs("request", _JSON),
    sa.Column("flavored", _JSON),
    _needs("goal", _WORD),
    _needs("serial", sa.BigInteger),
    _needs("created_at", sa.BigInteger),
    _needs("since", sa.BigInteger),
    sa.Column("expires_at", sa.BigInteger),
    _needs("members", _JSON),
    _needs("state", _WORD),
    sa.Column("cause", _WORD),
    sa.Column("reason", sa.Text),
    sa.Column("last_error", sa.Text),
    _needs("history", _JSON),
    sa.Column("owner", sa.String(255)),
    _needs("token", sa.BigInteger, key="fencing_token"),
    sa.Column("due_at", sa.BigInteger),
    sa.Column("quiet_since", sa.BigInteger),
    _needs("rev", sa.BigInteger),
    _needs("by_operator", sa.Boolean, server_default=sa.false()),
    _needs("priority", sa.Integer, server_default="0"),
    sa.Column("earmark", _JSON),
    sa.Column("expected_at", sa.BigInteger),
    sa.UniqueConstraint("key", "project", name="reservations_key"),
    # Whatever has not ended is due some time, so cleanup cannot overlook it.
    sa.CheckConstraint(
        "(due_at IS NULL) = (state IN ('committed', 'reverted'))", name="reservations_due"
    ),
    sa.Index("reservations_due_at", "due_at"),
    sa.Index("reservations_quiet_since", "quiet_since"),
    sa.Index("reservations_serial", "serial", "id"),
    sa.Index("reservations_request_id", "request_id"),
)

instances = sa.Table(
    "instances",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    _needs("name", sa.String(210)),
    _needs("project", _NAME),
    _needs("reservation_id", _ID),
    _needs("spec", _JSON),
    _needs("state", _WORD),
    sa.Column("reason", sa.Text),
    sa.Column("move", _JSON),
    _needs("charges", _JSON),
    _needs("serial", sa.BigInteger),
    _needs("rev", sa.BigInteger),
    _needs("desired_power", _WORD, server_default="running"),
    sa.Column("consumer", _JSON),
    sa.Column("seed", _JSON),
    sa.Column("history", _JSON),
    sa.Column("lifetime", _JSON),
    sa.Column("slot", _JSON),
    sa.Column("eviction", _JSON),
    sa.Column("due_at", sa.BigInteger),
    sa.Column("usage", _JSON),
    sa.Index("instances_due_at", "due_at"),
    sa.Index("instances_name", "name"),
    sa.Index("instances_project", "project"),
    sa.Index("instances_serial", "serial", "id"),
)

claims = sa.Table(
    "claims",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    _needs("instance_id", _ID),
    _needs("reservation_id", _ID),
    _needs("steward_id", _ID, key="awaited_by"),
    _needs("number", sa.Integer),
    _needs("host", _NAME),
    _needs("allocations", _JSON),
    _needs("mappings", _JSON),
    sa.Column("domain", _NAME),
    _needs("disk", _ID),
    _needs("inherit", sa.Boolean),
    _needs("erase", sa.Boolean),
    sa.Column("replaces", _ID),
    sa.Column("source", sa.Integer),
    _needs("returned", sa.Boolean, key="must_restart"),
    _needs("unheard", sa.Boolean, key="drop_undelivered"),
    _needs("imported", sa.Boolean, key="external"),
    sa.Column("doubt", _WORD, key="quarantine"),
    _needs("keep", sa.Boolean, key="keep_disk"),
    sa.Column("found", _WORD, key="reported_state"),
    _needs("started", sa.Boolean),
    _needs("state", _WORD),
    _needs("version", sa.Integer),
    _needs("since", sa.BigInteger),
    sa.Column("due_at", sa.BigInteger),
    _needs("resends", sa.Integer),
    sa.Column("error", sa.Text),
    sa.Column("purpose", _WORD),
    sa.Column("guest", _JSON),
    sa.UniqueConstraint("instance_id", "number", name="claims_number"),
    sa.Index("claims_host", "host"),
    sa.Index("claims_due_at", "due_at"),
)

hosts = sa.Table(
    "hosts",
    metadata,
    sa.Column("id", _NAME, primary_key=True),
    *_versioned(),
    _needs("tree", _JSON),
    sa.Column("cell", _NAME),
    sa.Column("zone", _NAME),
    sa.Column("rack", _NAME),
    _needs("aggregates", _JSON),
    _needs("epoch", _ID),
    sa.Column("agent", sa.String(255)),
    _needs("fenced", sa.Boolean),
    _needs("disabled", sa.Boolean),
    sa.Column("disabled_reason", sa.Text),
    _needs("refusals", sa.Integer),
    sa.Column("refused_at", sa.BigInteger),
    sa.Column("refusal", sa.Text),
    _needs("unreported", sa.Boolean),
    _needs("strangers", _JSON, key="unknown_guests"),
    _needs("backend", _WORD, server_default="agent"),
    sa.Column("uuid", _ID),
    sa.Column("child_uuids", _JSON),
    sa.Index("hosts_uuid", "uuid"),
    sa.Column("identity_digest", sa.String(64), key="identity"),
    sa.Column("location", _ID),
    sa.Column("conflict", sa.Text),
    _needs("conflict_until", sa.BigInteger, server_default="0"),
    sa.Column("former_name", _NAME),
    sa.Index("hosts_former_name", "former_name"),
)

groups = sa.Table(
    "instance_groups",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    *_versioned(),
    _needs("project", _NAME),
    _needs("rule", _JSON),
)

bookings = sa.Table(
    "bookings",
    metadata,
    *_window("bookings"),
    _needs("project", _NAME),
    _needs("spec", _JSON),
    _needs("slots", _JSON),
    sa.Column("reason", sa.Text),
)

maintenance = sa.Table(
    "maintenance", metadata, *_window("maintenance"), _needs("hosts", _JSON), _needs("stuck", _JSON)
)

intervals = sa.Table(
    "intervals",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    _needs("scope", sa.String(210)),
    _needs("kind", _WORD),
    _needs("owner", _ID),
    _needs("term", _JSON),
    _needs("amounts", _JSON),
    _needs("times", sa.Integer),
    sa.Column("slot", sa.String(50)),
    _needs("opens_at", sa.BigInteger),
    _needs("leaving", sa.Boolean),
    sa.Index("intervals_scope", "scope", "kind"),
    sa.Index("intervals_slot", "slot"),
)

providers = sa.Table(
    "providers",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    *_versioned(),
    _needs("name", _NAME),
    _needs("host", _NAME),
    _needs("uncounted", sa.BigInteger),
    sa.UniqueConstraint("name", name="providers_name"),
    sa.Index("providers_host", "host"),
)

registered_names = sa.Table(
    "registered_names",
    metadata,
    sa.Column("id", sa.String(261), primary_key=True),
    *_versioned(),
)

flavors = sa.Table(
    "flavors",
    metadata,
    sa.Column("id", _NAME, primary_key=True),
    _needs("size", _JSON),
    _needs("rev", sa.BigInteger),
)

newer_names = sa.Table("newer_names", metadata, sa.Column("id", sa.String(255), primary_key=True))

archive = sa.Table(
    "archive",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    _needs("project", _NAME),
    _needs("at", sa.BigInteger),
    _needs("document", _JSON),
)

past_usage = sa.Table(
    "past_usage",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    _needs("project", _NAME),
    _needs("ended_at", sa.BigInteger),
    _needs("usage", _JSON),
    sa.Index("past_usage_ended_at", "ended_at"),
)

notifications = sa.Table(
    "notices",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    _needs("serial", sa.BigInteger),
    _needs("event", _WORD),
    _needs("payload", _JSON),
    _needs("due_at", sa.BigInteger),
    _needs("rev", sa.BigInteger),
    sa.Index("notices_serial", "serial"),
)

daemons = sa.Table(
    "daemons",
    metadata,
    sa.Column("id", sa.String(255), primary_key=True),
    _needs("role", _WORD),
    _needs("seen_at", sa.BigInteger),
)

agents = sa.Table(
    "agents",
    metadata,
    sa.Column("id", sa.String(255), primary_key=True),
    _needs("seen_at", sa.BigInteger),
    sa.Column("load", sa.Double),
    sa.Column("location", _ID),
)

repairs = sa.Table(
    "mends",
    metadata,
    sa.Column("id", _WORD, primary_key=True),
    _needs("rev", sa.BigInteger),
)

switches = sa.Table(
    "switches",
    metadata,
    sa.Column("id", _WORD, primary_key=True),
    _needs("digest", sa.String(64)),
    sa.Column("url", sa.Text),
    _needs("since", sa.BigInteger),
    _needs("rev", sa.BigInteger),
)

chunks = sa.Table(
    "chunks",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    _needs("text", _LONG_TEXT),
    _needs("expires_at", sa.BigInteger),
)

counters = sa.Table(
    "counters",
    metadata,
    sa.Column("scope", sa.String(210), primary_key=True),
    sa.Column("name", sa.String(520), primary_key=True),
    _needs("used", sa.BigInteger),
    _needs("ceiling", sa.BigInteger),
)

# In the order that every transaction writes them.
TABLES: dict[type[records.Record], sa.Table] = {
    records.ReservationRecord: reservations,
    records.InstanceRecord: instances,
    records.ClaimRecord: claims,
    records.HostRecord: hosts,
    records.ProviderRecord: providers,
    records.RegisteredNameRecord: registered_names,
    records.GroupRecord: groups,
    records.BookingRecord: bookings,
    records.MaintenanceRecord: maintenance,
    records.IntervalRecord: intervals,
    records.FlavorRecord: flavors,
    records.NewerNameRecord: newer_names,
    records.ArchiveRecord: archive,
    records.UsageRecord: past_usage,
    records.NotificationRecord: notifications,
    records.DaemonRecord: daemons,
    records.AgentRecord: agents,
    records.RepairRecord: repairs,
    records.SwitchRecord: switches,
    records.ChunkRecord: chunks,
}


def holds_json(column: sa.Column[Any]) -> bool:
    return column.type is _JSON

"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

JSON = sa.Text(2**24 - 1).with_variant(sa.Text(), "postgresql", "sqlite")


def _table(name: str, *parts: Any) -> None:
    options: dict[str, Any] = {}
    dialect = op.get_bind().dialect
    if dialect.name == "mysql":
        # The default collations would take "Web " and "web" for one name.
        mariadb = getattr(dialect, "is_mariadb", False)
        collation = "utf8mb4_nopad_bin" if mariadb else "utf8mb4_0900_bin"
        options = {"mysql_engine": "InnoDB", "mysql_charset": "utf8mb4", "mysql_collate": collation}
    op.create_table(name, *parts, **options)
    if dialect.name == "postgresql" and name != "archive":
        # Room on each page lets a row be rewritten there, without touching its indexes.
        op.execute(f"ALTER TABLE {name} SET (fillfactor = 45)")


def upgrade() -> None:
    _table(
        "reservations",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("project", sa.String(200), nullable=False),
        sa.Column("key", sa.String(200)),
        sa.Column("kind", sa.String(20), nullable=False),
        sa.Column("request_id", sa.String(200)),
        sa.Column("request", JSON, nullable=False),
        sa.Column("flavored", JSON),
        sa.Column("goal", sa.String(20), nullable=False),
        sa.Column("serial", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("since", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("members", JSON, nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("cause", sa.String(20)),
        sa.Column("reason", sa.Text),
        sa.Column("last_error", sa.Text),
        sa.Column("history", JSON, nullable=False),
        sa.Column("owner", sa.String(255)),
        sa.Column("token", sa.BigInteger, nullable=False),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("quiet_since", sa.BigInteger),
        sa.Column("rev", sa.BigInteger, nullable=False),
        sa.CheckConstraint(
            "(due_at IS NULL) = (state IN ('committed', 'reverted'))", name="reservations_due"
        ),
        sa.UniqueConstraint("key", "project", name="reservations_key"),
        sa.Index("reservations_due_at", "due_at"),
        sa.Index("reservations_quiet_since", "quiet_since"),
        sa.Index("reservations_serial", "serial", "id"),
    )
    _table(
        "instances",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("name", sa.String(210), nullable=False),
        sa.Column("project", sa.String(200), nullable=False),
        sa.Column("reservation_id", sa.String(36), nullable=False),
        sa.Column("spec", JSON, nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("move", JSON),
        sa.Column("charges", JSON, nullable=False),
        sa.Column("serial", sa.BigInteger, nullable=False),
        sa.Column("rev", sa.BigInteger, nullable=False),
        sa.Index("instances_name", "name"),
        sa.Index("instances_serial", "serial", "id"),
    )
    _table(
        "claims",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("instance_id", sa.String(36), nullable=False),
        sa.Column("reservation_id", sa.String(36), nullable=False),
        sa.Column("steward_id", sa.String(36), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("host", sa.String(200), nullable=False),
        sa.Column("allocations", JSON, nullable=False),
        sa.Column("mappings", JSON, nullable=False),
        sa.Column("domain", sa.String(200)),
        sa.Column("disk", sa.String(36), nullable=False),
        sa.Column("inherit", sa.Boolean, nullable=False),
        sa.Column("erase", sa.Boolean, nullable=False),
        sa.Column("replaces", sa.String(36)),
        sa.Column("source", sa.Integer),
        sa.Column("returned", sa.Boolean, nullable=False),
        sa.Column("unheard", sa.Boolean, nullable=False),
        sa.Column("imported", sa.Boolean, nullable=False),
        sa.Column("doubt", sa.String(20)),
        sa.Column("keep", sa.Boolean, nullable=False),
        sa.Column("found", sa.String(20)),
        sa.Column("started", sa.Boolean, nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("since", sa.BigInteger, nullable=False),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("resends", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
        sa.UniqueConstraint("instance_id", "number", name="claims_number"),
        sa.Index("claims_due_at", "due_at"),
        sa.Index("claims_host", "host"),
    )
    _table(
        "hosts",
        sa.Column("id", sa.String(200), primary_key=True),
        sa.Column("shape", sa.BigInteger, nullable=False),
        sa.Column("rev", sa.BigInteger, nullable=False),
        sa.Column("touched_at", sa.BigInteger, nullable=False),
        sa.Column("tree", JSON, nullable=False),
        sa.Column("cell", sa.String(200)),
        sa.Column("zone", sa.String(200)),
        sa.Column("rack", sa.String(200)),
        sa.Column("aggregates", JSON, nullable=False),
        sa.Column("epoch", sa.String(36), nullable=False),
        sa.Column("agent", sa.String(255)),
        sa.Column("fenced", sa.Boolean, nullable=False),
        sa.Column("disabled", sa.Boolean, nullable=False),
        sa.Column("disabled_reason", sa.Text),
        sa.Column("refusals", sa.Integer, nullable=False),
        sa.Column("refused_at", sa.BigInteger),
        sa.Column("refusal", sa.Text),
        sa.Column("unreported", sa.Boolean, nullable=False),
        sa.Column("strangers", JSON, nullable=False),
    )
    _table(
        "instance_groups",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("shape", sa.BigInteger, nullable=False),
        sa.Column("rev", sa.BigInteger, nullable=False),
        sa.Column("touched_at", sa.BigInteger, nullable=False),
        sa.Column("project", sa.String(200), nullable=False),
        sa.Column("rule", JSON, nullable=False),
    )
    _table(
        "flavors",
        sa.Column("id", sa.String(200), primary_key=True),
        sa.Column("size", JSON, nullable=False),
        sa.Column("rev", sa.BigInteger, nullable=False),
    )
    _table(
        "archive",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("project", sa.String(200), nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("document", JSON, nullable=False),
    )
    _table(
        "notices",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("serial", sa.BigInteger, nullable=False),
        sa.Column("event", sa.String(20), nullable=False),
        sa.Column("payload", JSON, nullable=False),
        sa.Column("due_at", sa.BigInteger, nullable=False),
        sa.Column("rev", sa.BigInteger, nullable=False),
        sa.Index("notices_serial", "serial"),
    )
    _table(
        "daemons",
        sa.Column("id", sa.String(255), primary_key=True),
        sa.Column("role", sa.String(20), nullable=False),
        sa.Column("seen_at", sa.BigInteger, nullable=False),
    )
    _table(
        "agents",
        sa.Column("id", sa.String(255), primary_key=True),
        sa.Column("seen_at", sa.BigInteger, nullable=False),
        sa.Column("load", sa.Double),
    )
    _table(
        "mends",
        sa.Column("id", sa.String(20), primary_key=True),
        sa.Column("rev", sa.BigInteger, nullable=False),
    )
    _table(
        "counters",
        sa.Column("scope", sa.String(210), primary_key=True),
        sa.Column("name", sa.String(520), primary_key=True),
        sa.Column("used", sa.BigInteger, nullable=False),
        sa.Column("ceiling", sa.BigInteger, nullable=False),
    )

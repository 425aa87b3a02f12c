"""Bookings, maintenance windows, lifetimes, evictions and earmarks, their intervals, and usage."""

import collections
import json

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_TEXT = sa.Text(2**24 - 1).with_variant(sa.Text(), "postgresql", "sqlite")


def upgrade() -> None:
    # MySQL commits each change of schema by itself, so an upgrade may have been cut short.
    for table, column in (
        ("reservations", sa.Column("priority", sa.Integer, nullable=False, server_default="0")),
        ("reservations", sa.Column("earmark", _TEXT)),
        ("reservations", sa.Column("expected_at", sa.BigInteger)),
        ("instances", sa.Column("lifetime", _TEXT)),
        ("instances", sa.Column("slot", _TEXT)),
        ("instances", sa.Column("eviction", _TEXT)),
        ("instances", sa.Column("due_at", sa.BigInteger)),
        ("instances", sa.Column("usage", _TEXT)),
    ):
        if column.name not in {each["name"] for each in _schema().get_columns(table)}:
            op.add_column(table, column)
    _windows(
        "bookings",
        sa.Column("project", sa.String(200), nullable=False),
        sa.Column("spec", _TEXT, nullable=False),
        sa.Column("slots", _TEXT, nullable=False),
        sa.Column("reason", sa.Text),
    )
    _windows(
        "maintenance",
        sa.Column("hosts", _TEXT, nullable=False),
        sa.Column("stuck", _TEXT, nullable=False),
    )
    _table(
        "intervals",
        sa.Column("scope", sa.String(210), nullable=False),
        sa.Column("kind", sa.String(20), nullable=False),
        sa.Column("owner", sa.String(36), nullable=False),
        sa.Column("term", _TEXT, nullable=False),
        sa.Column("amounts", _TEXT, nullable=False),
        sa.Column("times", sa.Integer, nullable=False),
        sa.Column("slot", sa.String(50)),
        sa.Column("opens_at", sa.BigInteger, nullable=False),
        sa.Column("leaving", sa.Boolean, nullable=False),
    )
    _index("intervals", "scope", "kind")
    _index("intervals", "slot")
    _index("instances", "due_at")
    _table(
        "past_usage",
        sa.Column("project", sa.String(200), nullable=False),
        sa.Column("ended_at", sa.BigInteger, nullable=False),
        sa.Column("usage", _TEXT, nullable=False),
    )
    _index("past_usage", "ended_at")
    _fill_in_usage()


def _fill_in_usage() -> None:
    """An instance is taken to have had its present size since it was placed."""
    instances = sa.table("instances", *map(sa.column, ("id", "serial", "spec", "state", "usage")))
    claims = sa.table("claims", *map(sa.column, ("instance_id", "since", "started", "imported")))
    i, c = instances.c, claims.c
    own = c.instance_id == i.id, c.started == sa.true(), c.imported == sa.false()
    last_change = sa.select(sa.func.max(c.since)).where(*own).scalar_subquery()
    query = sa.select(i.id, i.serial, i.spec, i.state, last_change).where(i.usage.is_(None))
    rows = []
    for id, serial, text, state, changed_at in op.get_bind().execute(query).all():
        if changed_at is not None:
            spec = json.loads(text)
            size = collections.Counter(spec.get("resources", {}))
            for part in spec.get("parts", {}).values():
                size.update(
                    {r: n * part.get("count", 1) for r, n in part.get("resources", {}).items()}
                )
            end: list[object] = [[changed_at, {}]] if state in ("failed", "released") else []
            rows.append({"which": id, "periods": json.dumps([[serial // 1000, size], *end])})
    if rows:
        update = instances.update().where(i.id == sa.bindparam("which"))
        op.get_bind().execute(update.values(usage=sa.bindparam("periods")), rows)


def _schema() -> sa.Inspector:
    return sa.inspect(op.get_bind())


def _index(table: str, *columns: str) -> None:
    name = f"{table}_{columns[0]}"
    if name not in {each["name"] for each in _schema().get_indexes(table)}:
        op.create_index(name, table, list(columns))


def _table(name: str, *parts: sa.schema.SchemaItem) -> None:
    if _schema().has_table(name):
        return
    mariadb = getattr(op.get_bind().dialect, "is_mariadb", False)
    op.create_table(
        name,
        sa.Column("id", sa.String(36), primary_key=True),
        *parts,
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_nopad_bin" if mariadb else "utf8mb4_0900_bin",
    )


def _windows(name: str, *parts: sa.schema.SchemaItem) -> None:
    numbers = ("shape", "rev", "touched_at", "opens_at", "starts_at", "ends_at", "created_at")
    _table(
        name,
        *(sa.Column(each, sa.BigInteger, nullable=False) for each in numbers),
        sa.Column("name", sa.String(200), nullable=False),
        sa.Column("live_name", sa.String(36)),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("due_at", sa.BigInteger),
        *parts,
        sa.UniqueConstraint("live_name", name=f"{name}_live_name"),
    )
    _index(name, "due_at")
    _index(name, "name")

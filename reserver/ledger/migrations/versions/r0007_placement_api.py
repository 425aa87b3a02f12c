"""What Placement's API needs: providers by UUID, registered names, and consumers."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    # MySQL commits each change of schema by itself, so an upgrade may have been cut short.
    _versioned_table(
        "providers",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("name", sa.String(200), nullable=False),
        sa.Column("host", sa.String(200), nullable=False),
        sa.Column("uncounted", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("name", name="providers_name"),
    )
    _versioned_table("registered_names", sa.Column("id", sa.String(261), primary_key=True))
    _table(
        "switches",
        sa.Column("id", sa.String(20), primary_key=True),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("url", sa.Text),
        sa.Column("since", sa.BigInteger, nullable=False),
        sa.Column("rev", sa.BigInteger, nullable=False),
    )
    if "consumer" not in {each["name"] for each in _schema().get_columns("instances")}:
        text = sa.Text(2**24 - 1).with_variant(sa.Text(), "postgresql", "sqlite")
        op.add_column("instances", sa.Column("consumer", text))
    indexed = (("providers", "host"), ("instances", "project"), ("reservations", "request_id"))
    for table, column in indexed:
        if f"{table}_{column}" not in {each["name"] for each in _schema().get_indexes(table)}:
            op.create_index(f"{table}_{column}", table, [column])


def _schema() -> sa.Inspector:
    return sa.inspect(op.get_bind())


def _table(name: str, *parts: sa.schema.SchemaItem) -> None:
    if _schema().has_table(name):
        return
    mariadb = getattr(op.get_bind().dialect, "is_mariadb", False)
    op.create_table(
        name,
        *parts,
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_nopad_bin" if mariadb else "utf8mb4_0900_bin",
    )


def _versioned_table(name: str, *parts: sa.schema.SchemaItem) -> None:
    names = ("shape", "rev", "touched_at")
    _table(name, *parts, *(sa.Column(each, sa.BigInteger, nullable=False) for each in names))
    if op.get_bind().dialect.name == "postgresql":
        # Room on each page lets a row be rewritten there, without touching its indexes.
        op.execute(f"ALTER TABLE {name} SET (fillfactor = 45)")

"""The chunks of calls and replies that are too large for one message."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    # MySQL commits each change of schema by itself, so an upgrade may have been cut short.
    if not sa.inspect(op.get_bind()).has_table("chunks"):
        text = sa.Text(2**24 - 1).with_variant(sa.Text(), "postgresql", "sqlite")
        op.create_table(
            "chunks",
            sa.Column("id", sa.String(36), primary_key=True),
            sa.Column("text", text, nullable=False),
            sa.Column("expires_at", sa.BigInteger, nullable=False),
            mysql_engine="InnoDB",
            mysql_charset="utf8mb4",
        )

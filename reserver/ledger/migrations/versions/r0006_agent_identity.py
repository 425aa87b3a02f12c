"""The identity of each host's agent, conflicts between agents, and a host's former name."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    # MySQL commits each change of schema by itself, so an upgrade may have been cut short.
    for table, column in (
        ("hosts", sa.Column("identity_digest", sa.String(64))),
        ("hosts", sa.Column("location", sa.String(36))),
        ("hosts", sa.Column("conflict", sa.Text)),
        ("hosts", sa.Column("conflict_until", sa.BigInteger, nullable=False, server_default="0")),
        ("hosts", sa.Column("former_name", sa.String(200))),
        ("agents", sa.Column("location", sa.String(36))),
    ):
        columns = sa.inspect(op.get_bind()).get_columns(table)
        if column.name not in {each["name"] for each in columns}:
            op.add_column(table, column)
    indexes = sa.inspect(op.get_bind()).get_indexes("hosts")
    if "hosts_former_name" not in {each["name"] for each in indexes}:
        op.create_index("hosts_former_name", "hosts", ["former_name"])

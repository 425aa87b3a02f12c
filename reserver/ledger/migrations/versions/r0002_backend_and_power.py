"""A host's backend, and an instance's desired power state."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for table, name, default in (
        ("hosts", "backend", "agent"),
        ("instances", "desired_power", "running"),
    ):
        # MySQL commits each change of schema by itself, so an upgrade may have been cut short.
        if name not in {each["name"] for each in sa.inspect(op.get_bind()).get_columns(table)}:
            column = sa.Column(name, sa.String(20), nullable=False, server_default=default)
            op.add_column(table, column)

"""An instance's seed and power history, and what each claim's host last said of its guest."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    text = sa.Text(2**24 - 1).with_variant(sa.Text(), "postgresql", "sqlite")
    # MySQL commits each change of schema by itself, so an upgrade may have been cut short.
    for table, column in (
        ("instances", sa.Column("seed", text)),
        ("instances", sa.Column("history", text)),
        ("claims", sa.Column("purpose", sa.String(20))),
        ("claims", sa.Column("guest", text)),
    ):
        columns = sa.inspect(op.get_bind()).get_columns(table)
        if column.name not in {each["name"] for each in columns}:
            op.add_column(table, column)

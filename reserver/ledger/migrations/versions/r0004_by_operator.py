"""Whether an operator made a move or a resize."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    columns = {each["name"] for each in sa.inspect(op.get_bind()).get_columns("reservations")}
    # MySQL commits each change of schema by itself, so an upgrade may have been cut short.
    if "by_operator" not in columns:
        column = sa.Column("by_operator", sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column("reservations", column)
    # Who made an earlier move was not stored, but by default only an operator could.
    op.execute("UPDATE reservations SET by_operator = TRUE WHERE kind = 'move'")

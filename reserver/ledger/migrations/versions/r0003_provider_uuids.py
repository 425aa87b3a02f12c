"""The UUIDs of imported providers, and the names that are newer than our libraries."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_JSON = sa.Text(2**24 - 1).with_variant(sa.Text(), "postgresql", "sqlite")


def upgrade() -> None:
    # MySQL commits each change of schema by itself, so an upgrade may have been cut short.
    found = sa.inspect(op.get_bind())
    columns = {each["name"] for each in found.get_columns("hosts")}
    for name, kind in (("uuid", sa.String(36)), ("child_uuids", _JSON)):
        if name not in columns:
            op.add_column("hosts", sa.Column(name, kind))
    if not found.has_index("hosts", "hosts_uuid"):
        op.create_index("hosts_uuid", "hosts", ["uuid"])
    if not found.has_table("newer_names"):
        op.create_table("newer_names", sa.Column("id", sa.String(255), primary_key=True))

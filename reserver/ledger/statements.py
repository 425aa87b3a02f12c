"""The SQL that writes the ledger. Each update or delete has its guard in its WHERE clause."""

from typing import Any

import msgspec
import sqlalchemy as sa

from reserver.ledger import schema
from reserver.ledger.bulk import BulkStatement, Given
from reserver.ledger.database import Database
from reserver.model.rules import host_status
from reserver.model.storage.records import (
    AgentRecord,
    HostRecord,
    Record,
    ReservationRecord,
    VersionedRecord,
)

_NEVER_UPDATED = {"id", "key", "kind", "request", "seed", "serial", "created_at", "number"}
_BIG = sa.BigInteger()


def update_row(record: Record, skipped_revs: int) -> dict[str, Any]:
    """The row for `Statements.update`. It leaves out a request or seed, which may be large."""
    row = msgspec.structs.asdict(record)
    row.pop("request", None)
    row.pop("seed", None)
    if "rev" in row:
        row["was_rev"] = row["rev"] - 1 - skipped_revs
    return row


class Statements:
    def __init__(self, database: Database) -> None:
        self._database = database
        kinds = schema.TABLES
        versioned = [kind for kind in kinds if issubclass(kind, VersionedRecord)]
        self.insert = {kind: self._insert(kinds[kind]) for kind in kinds}
        self.update = {kind: self._update(kind) for kind in kinds if kind not in versioned}
        self.delete = {kind: self._delete(kinds[kind]) for kind in kinds}
        self.edit = {kind: self._edit(kinds[kind]) for kind in versioned}
        self.check_version = {kind: self._check_version(kind) for kind in versioned}
        self.ensure_reservation = self._insert(schema.reservations, if_absent=True)
        self.ensure_reservation.report_left_out()
        self.ensure_counter = self._insert(schema.counters, if_absent=True)
        self.ensure_agent = self._insert(schema.agents, if_absent=True)
        self.count = self._count()

    def _insert(self, table: sa.Table, if_absent: bool = False) -> BulkStatement:
        dialect = self._database.dialect

        def build(given: Given) -> Any:
            if "touched_at" in given:
                given = given | {"touched_at": self._database.now_ms}
            insert: Any = getattr(sa.dialects, dialect).insert(table)
            if dialect == "postgresql":
                insert = insert.from_select(list(given), sa.select(*given.values()))
            else:
                insert = insert.values(given)
            if not if_absent:
                return insert
            if dialect != "mysql":
                return insert.on_conflict_do_nothing()
            # INSERT IGNORE would take a shared lock, on which two writers then deadlock.
            return insert.on_duplicate_key_update({c.name: c for c in table.primary_key})

        return BulkStatement(self._database, table, build)

    def _update(self, kind: type[Record]) -> BulkStatement:
        table = schema.TABLES[kind]
        columns = [name for name in table.c.keys() if name not in _NEVER_UPDATED]  # noqa: SIM118

        def build(given: Given) -> sa.Update:
            update = table.update().where(table.c.id == given["id"])
            if "rev" in given:
                update = update.where(table.c.rev == given["was_rev"])
            if kind is ReservationRecord:
                # The commit checks the deadline itself, on the database's clock.
                commits = sa.and_(given["state"] == "committed", table.c.state != "committed")
                update = update.where(~commits | (table.c.expires_at > self._database.now_ms))
            if kind is AgentRecord:
                given = given | {"seen_at": self._database.now_ms}
            return update.values({name: given[name] for name in columns})

        extra = {"was_rev": _BIG} if "rev" in table.c else {}
        return BulkStatement(self._database, table, build, ["id", *columns], **extra)

    def _delete(self, table: sa.Table) -> BulkStatement:
        names = [name for name in ("id", "rev") if name in table.c]

        def build(given: Given) -> sa.Delete:
            return table.delete().where(*(table.c[name] == given[name] for name in names))

        return BulkStatement(self._database, table, build, names)

    def _edit(self, table: sa.Table) -> BulkStatement:
        def build(given: Given) -> sa.Update:
            values = {name: given[name] for name in table.c.keys() if name != "id"}  # noqa: SIM118
            return (
                table.update()
                .where(table.c.id == given["id"], table.c.version == given["was_version"])
                .where(table.c.rev == sa.func.coalesce(given["was_rev"], table.c.rev))
                .values(values | {"rev": table.c.rev + 1, "touched_at": self._database.now_ms})
            )

        return BulkStatement(self._database, table, build, was_version=_BIG, was_rev=_BIG)

    def _check_version(self, kind: type[Record]) -> BulkStatement:
        """Check a host's or group's version. For a host, also record its refusals and timeouts."""
        table, now = schema.TABLES[kind], self._database.now_ms
        c = table.c

        def build(given: Given) -> sa.Update:
            values = [(c.rev, c.rev + given["times"]), (c.touched_at, now)]
            if kind is HostRecord:
                no_failure = given["failures"] == 0
                lately = c.refused_at > now - host_status.AVOID_WINDOW_MS
                earlier = sa.case((no_failure | lately, c.refusals), else_=0)
                # In this order: MySQL lets a later assignment see an earlier one's result.
                values += [
                    (c.refusals, earlier + given["failures"]),
                    (c.refused_at, sa.case((no_failure, c.refused_at), else_=now)),
                    (c.refusal, sa.func.coalesce(given["reason"], c.refusal)),
                ]
            unchanged = c.version == sa.func.coalesce(given["version"], c.version)
            return table.update().where(c.id == given["id"], unchanged).ordered_values(*values)

        extra = {"times": _BIG, "failures": sa.Integer(), "reason": sa.Text()}
        return BulkStatement(self._database, table, build, ["id", "version"], **extra)

    def _count(self) -> BulkStatement:
        table, c = schema.counters, schema.counters.c

        def build(given: Given) -> sa.Update:
            ceiling = sa.func.coalesce(given["ceiling"], c.ceiling)
            used = c.used + given["delta"]
            return (
                table.update()
                .where(c.scope == given["scope"], c.name == given["name"])
                .where((given["guards"] == 0) | (used <= ceiling))
                .values(used=used, ceiling=ceiling)
            )

        columns = ["scope", "name", "ceiling"]
        return BulkStatement(self._database, table, build, columns, delta=_BIG, guards=_BIG)

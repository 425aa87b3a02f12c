"""A statement that writes many rows, and reports which of them failed their guard.

A database server is given the rows as one JSON text. A round trip for each would hold the
transaction's locks for far longer. Rows that would make that text too long go in further
statements of the same transaction.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from reserver.ledger import codec, schema
from reserver.ledger.database import Database
from reserver.model import limits, sizes

Row = dict[str, Any] | msgspec.Struct
Given = dict[str, sa.ColumnElement[Any]]


class UnidentifiedFailure(Exception):
    """A row failed its guard. Running the statement again with `identify` finds which one."""


class BulkStatement:
    def __init__(
        self,
        database: Database,
        table: sa.Table,
        build: Callable[[Given], Any],
        columns: Sequence[str] | None = None,
        **extra: Any,
    ) -> None:
        kinds = {name: table.c[name].type for name in columns or table.c.keys()} | extra
        self._names = list(kinds)
        self._json = [c.key for c in table.c if c.key in kinds and schema.holds_json(c)]
        self._key = [each.name for each in table.primary_key]
        self._each = build({n: sa.bindparam(f"given_{n}", type_=kinds[n]) for n in kinds})
        self._guarded = not isinstance(self._each, sa.Insert)
        self._run = self._run_each
        if database.dialect == "postgresql":
            self._all, self._run = build(_json_recordset(kinds)), self._run_returning
            if self._guarded:
                self._all = self._all.returning(*table.primary_key)
        elif database.dialect == "mysql" and isinstance(self._each, sa.Update):
            self._all = build(_json_table(kinds))
            self._passing = sa.select(*table.primary_key).where(self._all.whereclause)
            self._run = self._run_joined

    def report_left_out(self) -> None:
        """On PostgreSQL, let an insert give the rows that it skips as having failed their guard."""
        if self._run == self._run_returning:
            self._all, self._guarded = self._all.returning(*self._all.table.primary_key), True

    def run(self, connection: sa.Connection, rows: Sequence[Row], identify: bool) -> set[Any]:
        """Return the keys, as tuples, of the rows whose guard failed."""
        batches = sizes.split(rows, limits.STATEMENT_BYTES) if rows else ()
        return {key for batch in batches for key in self._run(connection, batch, identify)}

    def _run_returning(
        self, connection: sa.Connection, rows: Sequence[Row], identify: bool
    ) -> set[Any]:
        with connection.execute(self._all, {"rows": codec.text(rows)}) as result:
            if not self._guarded or result.rowcount == len(rows):
                return set()
            return {self._key_of(row) for row in rows} - {tuple(each) for each in result}

    def _run_joined(
        self, connection: sa.Connection, rows: Sequence[Row], identify: bool
    ) -> set[Any]:
        if len(rows) == 1:
            return self._run_each(connection, rows, identify=True)
        values = (self._parameters(row).values() for row in rows)
        numbered = [[int(v) if isinstance(v, bool) else v for v in row] for row in values]
        given = {"rows": codec.text(numbered)}
        failed = set()
        if identify:  # MySQL's UPDATE only counts its rows, so ask beforehand which would pass
            passing = {tuple(each) for each in connection.execute(self._passing, given)}
            failed = {self._key_of(row) for row in rows} - passing
        if connection.execute(self._all, given).rowcount != len(rows) - len(failed):
            raise UnidentifiedFailure
        return failed

    def _run_each(self, connection: sa.Connection, rows: Sequence[Row], identify: bool) -> set[Any]:
        if identify and self._guarded:
            return {
                self._key_of(row)
                for row in rows
                if not connection.execute(self._each, self._parameters(row)).rowcount
            }
        result = connection.execute(self._each, [self._parameters(row) for row in rows])
        if self._guarded and result.rowcount != len(rows):
            raise UnidentifiedFailure
        return set()

    def _key_of(self, row: Row) -> tuple[Any, ...]:
        return tuple(_values(row)[name] for name in self._key)

    def _parameters(self, row: Row) -> dict[str, Any]:
        values = _values(row)
        parameters = {f"given_{name}": values[name] for name in self._names}
        for name in self._json:
            if values[name] is not None:
                parameters[f"given_{name}"] = codec.text(values[name])
        return parameters


def _values(row: Row) -> dict[str, Any]:
    return row if isinstance(row, dict) else msgspec.structs.asdict(row)


def _json_recordset(kinds: dict[str, Any]) -> Given:
    rows = sa.func.json_to_recordset(sa.text("CAST(:rows AS json)"))
    source = rows.table_valued(*(sa.column(name, kind) for name, kind in kinds.items()))
    return dict(source.render_derived("given", with_types=True).c.items())


def _json_table(kinds: dict[str, Any]) -> Given:
    def sql(kind: Any) -> str:
        if not isinstance(kind, sa.String):
            return "DOUBLE" if isinstance(kind, sa.Float) else "BIGINT"
        text = "LONGTEXT" if isinstance(kind, sa.Text) else f"VARCHAR({kind.length})"
        return f"{text} CHARACTER SET utf8mb4"

    columns = ", ".join(f"`{n}` {sql(kinds[n])} PATH '$[{i}]'" for i, n in enumerate(kinds))
    rows = sa.text(f"SELECT * FROM JSON_TABLE(:rows, '$[*]' COLUMNS ({columns})) AS given")
    return dict(rows.columns(**kinds).subquery("given").c.items())

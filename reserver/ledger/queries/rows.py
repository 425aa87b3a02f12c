"""Reads records and counters by their keys. Every other query is built on this."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import sqlalchemy as sa

from reserver.ledger import codec, schema
from reserver.model.storage.records import Counter, Counters, Record

R = TypeVar("R", bound=Record)

PAGE = 2000
ALL = {kind: codec.select(kind) for kind in schema.TABLES}
_COUNTERS = sa.select(schema.counters)
_COUNTERS_IN_USE = _COUNTERS.where(schema.counters.c.used != 0)


@functools.cache
def _among(query: sa.Select[Any], column: sa.Column[Any], dialect: str) -> sa.Select[Any]:
    if dialect == "postgresql":
        # One array, so that the statement's text is the same however many values there are. The
        # subquery hides its length, which would make the server plan the statement at every call.
        values = sa.select(sa.bindparam("values", type_=sa.ARRAY(sa.Text))).scalar_subquery()
        return query.where(column == sa.any_(sa.cast(values, sa.ARRAY(sa.Text))))
    return query.where(column.in_(sa.bindparam("values", expanding=True)))


_select = functools.lru_cache(8)(sa.select)


class Rows:
    def __init__(self, connection: sa.Connection, now_ms: sa.ColumnElement[int]) -> None:
        self._connection, self._now_ms = connection, now_ms

    def now(self) -> int:
        return int(self._connection.execute(_select(self._now_ms)).scalar_one())

    def records(self, kind: type[R], ids: Iterable[str]) -> dict[str, R]:
        rows = self._where(ALL[kind], schema.TABLES[kind].c.id, ids)
        return {each.id: each for each in codec.decode(kind, rows)}

    def scan(self, kind: type[R]) -> Iterator[list[R]]:
        """The whole table, in pages."""
        id, page = schema.TABLES[kind].c.id, self._page(kind)
        while page:
            yield page
            page = self._page(kind, id > page[-1].id) if len(page) == PAGE else []

    def counters(self, scopes: Iterable[str] | None = None, only_used: bool = False) -> Counters:
        found: Counters = collections.defaultdict(dict)
        query = _COUNTERS_IN_USE if only_used else _COUNTERS
        if scopes is None:
            rows = self._connection.execute(query).all()
        else:
            rows = self._where(query, schema.counters.c.scope, scopes)
        for scope, name, used, ceiling in rows:
            found[scope][name] = Counter(used, ceiling)
        return found

    def _page(self, kind: type[R], *where: Any, limit: int = PAGE) -> list[R]:
        query = ALL[kind].where(*where).order_by(schema.TABLES[kind].c.id).limit(limit)
        return codec.decode(kind, self._connection.execute(query))

    def _ids(self, query: sa.Select[Any]) -> list[str]:
        return list(self._connection.execute(query).scalars())

    def _where(
        self, query: sa.Select[Any], column: Any, values: Iterable[str], **given: str
    ) -> Any:
        statement, wanted = _among(query, column, self._connection.dialect.name), list(values)
        rows: list[Any] = []
        for start in range(0, len(wanted), PAGE):
            page = {"values": wanted[start : start + PAGE], **given}
            rows += self._connection.execute(statement, page).all()  # iterating fetches row by row
        return rows

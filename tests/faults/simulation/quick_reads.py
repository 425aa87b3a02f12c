"""Sends the ledger's reads to SQLite by a shorter way, since they were half of a seed's time.

The SQL is still what SQLAlchemy makes of the product's statements. All runs in one thread, so a
read needs no pool and no transaction to see one moment.
"""

import functools
import weakref


class _Rows(list):
    """As much of SQLAlchemy's result as the ledger uses."""

    def all(self):
        return self

    def scalars(self):
        return [row[0] for row in self]

    def scalar(self):
        return self[0][0] if self else None

    def scalar_one(self):
        ((value,),) = self
        return value


class _Given(tuple):
    """Stands for a parameter: its name, and its index if it is one of a list."""


class _Connection:
    def __init__(self, database):
        self._slow = database.reader.connect()
        self._raw, self.dialect = self._slow.connection.driver_connection, self._slow.dialect
        self._plans = weakref.WeakKeyDictionary()

    def execute(self, statement, given=None):
        plans, given = self._plans.get(statement), given or {}
        if plans is None:  # Most that come once are built for the occasion, and never come again.
            self._plans[statement] = {}
            rows = _Rows(self._slow.execute(statement, given).all())
            self._slow.rollback()
            return rows
        lengths = tuple(len(each) for each in given.values() if type(each) is list)
        if lengths not in plans:
            plans[lengths] = self._plan(statement, given)
        sql, places, decoders = plans[lengths]
        values = [_value(given, *each) if type(each) is _Given else each for each in places]
        rows = self._raw.execute(sql, values).fetchall()
        return _Rows([_decoded(each, decoders) for each in rows] if decoders else rows)

    def _plan(self, statement, given):
        marks = {
            name: [_Given((name, n)) for n in range(len(value))]
            if type(value) is list
            else _Given((name, None))
            for name, value in given.items()
        }
        expanded = statement.compile(dialect=self.dialect).construct_expanded_state(marks)
        types = (each.type.dialect_impl(self.dialect) for each in statement.selected_columns)
        decoders = enumerate(each.result_processor(self.dialect, None) for each in types)
        return expanded.statement, expanded.positional_parameters, [d for d in decoders if d[1]]


def _value(given, name, index):
    return given[name] if index is None else given[name][index]


def _decoded(row, decoders):
    row = list(row)
    for index, decode in decoders:
        row[index] = decode(row[index])
    return tuple(row)


_connection = functools.cache(_Connection)


def read(database, work):
    """In the place of `Database.read`."""
    return work(_connection(database))

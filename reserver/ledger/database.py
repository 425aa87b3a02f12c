"""Connections, transactions and the clock, on SQLite, PostgreSQL and MariaDB/MySQL."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from reserver.errors import BadInput, Unavailable

T = TypeVar("T")

_DRIVERS = {
    "sqlite": "sqlite",
    "postgresql": "postgresql+psycopg",
    "postgres": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
}
_NOW_MS = {
    "sqlite": "now_ms()",
    "postgresql": "CAST(floor(extract(epoch FROM clock_timestamp()) * 1000) AS bigint)",
    "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)",
}
_CONNECT_SECONDS, _LOCK_SECONDS = 4, 60
_DEADLOCKS = {"40001", "40P01", 1213}
_TRIES = 20


class Database:
    """A read sees one snapshot. A write relies on its guards, so it needs only READ COMMITTED."""

    def __init__(
        self, url: str, idle_seconds: int = 5, clock: Callable[[], float] = time.time
    ) -> None:
        """A stalled writer loses its locks after `idle_seconds`. Only SQLite uses `clock`."""
        self.url = _parse(url)
        self.dialect = self.url.get_backend_name()
        self.now_ms = sa.literal_column(_NOW_MS[self.dialect], sa.BigInteger)
        self._idle_seconds, self._clock = idle_seconds, clock
        self.reader = self._engine("REPEATABLE READ")
        self.writer = self._engine("READ COMMITTED")

    @property
    def name(self) -> str:
        """The name for messages. It leaves out the URL's query, which may hold a password."""
        url = self.url
        if self.dialect == "sqlite":
            return str(url.database)
        port = f":{url.port}" if url.port else ""
        return f"{self.dialect}://{url.host or ''}{port}/{url.database}"

    @property
    def file(self) -> Path | None:
        return Path(self.url.database or "") if self.dialect == "sqlite" else None

    def close(self) -> None:
        self.reader.dispose()
        self.writer.dispose()

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._run(self.reader, work)

    def write(self, work: Callable[[sa.Connection], T]) -> T:
        """`work` must be guarded: if the connection breaks at the commit, it may run twice."""
        return self._run(self.writer, work)

    def _run(self, engine: sa.Engine, work: Callable[[sa.Connection], T]) -> T:
        # This does not use tenacity, whose import would slow the start of every command.
        reconnected = False
        for _ in range(_TRIES):
            connection = None
            try:
                with engine.begin() as connection:
                    return work(connection)
            except sa.exc.IntegrityError:
                raise
            except sa.exc.TimeoutError:
                raise Unavailable("every connection to the ledger is busy") from None
            except sa.exc.DBAPIError as error:
                if connection is not None and error.connection_invalidated and not reconnected:
                    reconnected = True
                elif _code(error) not in _DEADLOCKS:
                    problem = (str(error.orig).strip() or type(error.orig).__name__).splitlines()[0]
                    raise Unavailable(f"cannot use the ledger at {self.name}: {problem}") from error
        raise Unavailable(f"the ledger at {self.name} keeps deadlocking")

    def _engine(self, isolation: str) -> sa.Engine:
        options: dict[str, Any] = {"pool_size": 4, "max_overflow": 4, "hide_parameters": True}
        if self.dialect == "sqlite":
            options["connect_args"] = {"timeout": _LOCK_SECONDS, "isolation_level": None}
        else:
            options["isolation_level"] = isolation
            if "connect_timeout" not in self.url.query:
                options["connect_args"] = {"connect_timeout": _CONNECT_SECONDS}
                if self.url.get_driver_name() == "pymysql":
                    # connect_timeout does not cover the server's greeting. `_set_up` lifts this.
                    options["connect_args"]["read_timeout"] = _CONNECT_SECONDS
        try:
            engine = sa.create_engine(self.url, **options)
        except ImportError as error:
            raise BadInput(
                f"[database] connection: needs {error.name}; "
                f"install Reserver with its `{self.dialect}` extra"
            ) from None
        except (sa.exc.ArgumentError, ValueError):
            raise BadInput("[database] connection: SQLAlchemy cannot use this URL") from None
        if self.dialect == "mysql":
            _join_by_key(engine.dialect)
        writes = isolation == "READ COMMITTED"
        sa.event.listen(engine, "connect", lambda raw, _: self._set_up(raw, writes))
        if self.dialect == "sqlite":
            # Taking the write lock first means that a writer waits, and never fails half way.
            begin = "BEGIN IMMEDIATE" if writes else "BEGIN"
            sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
        return engine

    def _set_up(self, raw: Any, writes: bool) -> None:
        settings = []
        if self.url.get_driver_name() == "pymysql":
            raw._read_timeout = float(str(self.url.query.get("read_timeout", 0))) or None
        if self.dialect == "sqlite":
            raw.create_function("now_ms", 0, lambda: int(self._clock() * 1000))
            settings.append("PRAGMA synchronous = FULL")
        elif self.dialect == "postgresql":
            # A batch is joined to its table by key. Left to choose, the planner scans a table that
            # was small when last analysed, and locks its rows in an order that deadlocks.
            off = ("enable_seqscan", "enable_hashjoin", "enable_mergejoin", "jit")
            settings += [f"SET {each} = off" for each in off]
            settings.append(f"SET lock_timeout = '{_LOCK_SECONDS}s'")
            if writes:
                timeout = "idle_in_transaction_session_timeout"
                settings.append(f"SET {timeout} = '{self._idle_seconds}s'")
        elif writes:
            # MySQL can only time out the whole connection, which is then made again.
            mariadb = "mariadb" in raw.get_server_info().lower()
            timeout = "idle_transaction_timeout" if mariadb else "wait_timeout"
            settings.append(f"SET SESSION {timeout} = {self._idle_seconds}")
        cursor = raw.cursor()
        for each in settings:
            cursor.execute(each)
        cursor.close()
        raw.commit()


def _join_by_key(dialect: Any) -> None:
    """Left to choose, MySQL may scan a small table, and wait for rows not in the batch."""

    class Compiler(dialect.statement_compiler):
        def update_tables_clause(
            self, update: Any, table: Any, batches: Any, **options: Any
        ) -> str:
            options["asfrom"] = True
            joined = " STRAIGHT_JOIN ".join(self.process(t, **options) for t in (*batches, table))
            return f"{joined} FORCE INDEX (PRIMARY)"

    dialect.statement_compiler = Compiler


def _parse(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise BadInput("[database] connection: is not a SQLAlchemy URL") from None
    if "@" in (url.host or ""):
        raise BadInput("[database] connection: write an @ in the password as %40")
    backend, _, driver = url.drivername.partition("+")
    if backend not in _DRIVERS:
        raise BadInput("[database] connection: must begin with sqlite, postgresql or mysql")
    if backend == "sqlite" and url.database in (None, "", ":memory:"):
        raise BadInput("[database] connection: a SQLite ledger needs a file")
    dialect = _DRIVERS[backend].partition("+")[0]
    return url.set(drivername=f"{dialect}+{driver}" if driver else _DRIVERS[backend])


def _code(error: sa.exc.DBAPIError) -> object:
    original = error.orig
    state = getattr(original, "pgcode", None) or getattr(original, "sqlstate", None)
    return state or next(iter(original.args if original else ()), None)

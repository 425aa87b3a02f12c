"""Connections, transactions and the clock, on SQLite, PostgreSQL and MariaDB/MySQL."""

import contextlib
import functools
import math
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.pool import ConnectionPoolEntry

from reserver.errors import BadInput, Unavailable
from reserver.ledger.watchdog import UNCONFIRMED_SECONDS, Session, Watchdog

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
_CONNECT_SECONDS, LOCK_SECONDS = 4, 60
_BRIEF_LOCK_SECONDS = 0.1  # MariaDB and MySQL round it up to a whole second
# A reader may think for long between statements, but one that is gone must not keep its snapshot.
_READER_IDLE_SECONDS = 600
_LONGEST_PATIENCE_SECONDS = 2  # so that a reconnection fits into the time that a caller waits
_DEADLOCKS = {"40001", "40P01", 1213}
_LOCK_TIMEOUTS = {"55P03", 1205}
_READ_ONLY = {"25006", 1290, 1792, 1836, "SQLITE_READONLY"}
_SESSION, _LOCAL_SETTINGS = "session", "local settings"  # keys in a connection's `info`
_TRIES = 20


class LockTimeout(Exception):
    """A write that was not to wait long for a lock has been rolled back."""


class Database:
    """A read sees one snapshot. A write relies on its guards, so it needs only READ COMMITTED."""

    def __init__(
        self, url: str, idle_seconds: int = 5, clock: Callable[[], float] = time.time
    ) -> None:
        """Only SQLite uses `clock`.

        Within `idle_seconds`, a stalled writer loses its locks and a silent connection is replaced.
        """
        self.url = _parse(url)
        self.dialect = self.url.get_backend_name()
        self.now_ms = sa.literal_column(_NOW_MS[self.dialect], sa.BigInteger)
        self._clock, self._patience = clock, min(_LONGEST_PATIENCE_SECONDS, idle_seconds / 2)
        self._watchdog: Watchdog | None = None
        if self.dialect != "sqlite":
            # Its connections are never set up, so the deadline for opening covers their whole life.
            asking = self._server_engine(poolclass=sa.NullPool)
            self._watchdog = Watchdog(asking, self._patience / 3)
        self.reader = self._pool("REPEATABLE READ", _READER_IDLE_SECONDS)
        self.writer = self._impatient = self._pool("READ COMMITTED", idle_seconds)
        if self.dialect != "sqlite":  # which has one lock for everything
            self._impatient = self._pool("READ COMMITTED", idle_seconds, _BRIEF_LOCK_SECONDS)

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
        self._forget_connections()
        if self._watchdog:
            self._watchdog.close()

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._run(self.reader, work)

    def write(self, work: Callable[[sa.Connection], T], patient: bool = True) -> T:
        """`work` must be guarded: if the connection breaks at the commit, it may run twice."""
        return self._run(self.writer if patient else self._impatient, work)

    def _run(self, engine: sa.Engine, work: Callable[[sa.Connection], T]) -> T:
        # This does not use tenacity, whose import would slow the start of every command.
        reconnected, patience = False, self._patience
        for _ in range(_TRIES):
            connection = session = None
            try:
                with engine.begin() as connection:
                    if session := connection.info.get(_SESSION):
                        session.patience = patience
                        _apply_local_settings(connection, session)
                    return work(connection)
            except sa.exc.IntegrityError:
                raise
            except sa.exc.TimeoutError:
                raise Unavailable("every connection to the ledger is busy") from None
            except sa.exc.DBAPIError as error:
                if session and session.was_cut:
                    self._forget_connections()  # whatever silenced one has probably silenced all
                    # If it was only slow in a way that the server could not see, it gets through.
                    patience = UNCONFIRMED_SECONDS
                if connection is not None and error.connection_invalidated and not reconnected:
                    reconnected = True
                elif engine is self._impatient and _codes(error) & _LOCK_TIMEOUTS:
                    raise LockTimeout from None
                elif _codes(error).isdisjoint(_DEADLOCKS):
                    raise self._unavailable(error, session) from error
        raise Unavailable(f"the ledger at {self.name} keeps deadlocking")

    def _unavailable(self, error: sa.exc.DBAPIError, session: Session | None) -> Unavailable:
        problem = (str(error.orig).strip() or type(error.orig).__name__).splitlines()[0]
        if session and session.was_cut:
            problem = "the server stopped answering"
        elif not _codes(error).isdisjoint(_READ_ONLY):
            self._forget_connections()  # after a failover, a new one may reach the new primary
            return Unavailable(f"the ledger at {self.name} is read-only: {problem}")
        return Unavailable(f"cannot use the ledger at {self.name}: {problem}")

    def _forget_connections(self) -> None:
        for pool in self.reader, self.writer, self._impatient:
            pool.dispose()

    def _pool(
        self, isolation: str, idle_seconds: int, lock_seconds: float = LOCK_SECONDS
    ) -> sa.Engine:
        size = {"pool_size": 4, "max_overflow": 4}
        if self._watchdog is None:
            options = {"timeout": LOCK_SECONDS, "isolation_level": None}
            engine = self._engine(connect_args=options, **size)
            sa.event.listen(engine, "connect", self._set_up_sqlite)
            # Taking the write lock first means that a writer waits, and never fails half way.
            begin = "BEGIN IMMEDIATE" if isolation == "READ COMMITTED" else "BEGIN"
            sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
            return engine
        engine = self._server_engine(isolation_level=isolation, **size)
        self._watchdog.time_calls_of(engine.dialect)
        set_up = functools.partial(self._set_up_server, idle_seconds, lock_seconds)
        sa.event.listen(engine, "connect", set_up)
        if self.dialect == "mysql":
            _join_by_key(engine.dialect)
        return engine

    def _server_engine(self, **options: Any) -> sa.Engine:
        arguments: dict[str, Any] = {}
        if "connect_timeout" not in self.url.query:
            arguments["connect_timeout"] = _CONNECT_SECONDS
        if self.dialect == "postgresql":
            arguments["client_encoding"] = "utf8"  # by default it is the database's own
        engine = self._engine(connect_args=arguments, **options)
        sa.event.listen(engine, "do_connect", _connect)
        sa.event.listen(engine, "close", _close_session)
        return engine

    def _engine(self, **options: Any) -> sa.Engine:
        try:
            return sa.create_engine(self.url, hide_parameters=True, **options)
        except ImportError as error:
            raise BadInput(
                f"[database] connection: needs {error.name}; "
                f"install Reserver with its `{self.dialect}` extra"
            ) from None
        except (sa.exc.ArgumentError, ValueError):
            raise BadInput("[database] connection: SQLAlchemy cannot use this URL") from None

    def _set_up_sqlite(self, raw: Any, _: ConnectionPoolEntry) -> None:
        raw.create_function("now_ms", 0, lambda: int(self._clock() * 1000))
        raw.execute("PRAGMA synchronous = FULL")

    def _set_up_server(
        self, idle_seconds: int, lock_seconds: float, raw: Any, entry: ConnectionPoolEntry
    ) -> None:
        with contextlib.closing(raw.cursor()) as cursor:
            if self.dialect == "postgresql":
                cursor.execute("SELECT pg_backend_pid()")
                (server_id,) = cursor.fetchone()
                # A pooler such as PgBouncer makes up the process id that it sends at log-in. Each
                # transaction may then run in another server session, shared with other programs.
                pooled = server_id != raw.info.backend_pid
                settings = _postgresql_settings(idle_seconds, lock_seconds, local=pooled)
                if not pooled:
                    cursor.execute(settings)
                else:
                    entry.info[_LOCAL_SETTINGS] = settings
                    if self.url.get_driver_name() == "psycopg":
                        raw.prepare_threshold = None
            else:
                cursor.execute("SELECT CONNECTION_ID(), VERSION()")
                server_id, version = cursor.fetchone()
                # MySQL can only time out the whole connection, which is then made again.
                idle = "idle_transaction_timeout" if "MariaDB" in version else "wait_timeout"
                cursor.execute(
                    f"SET {idle} = {idle_seconds}, lock_wait_timeout = {LOCK_SECONDS}, "
                    f"innodb_lock_wait_timeout = {math.ceil(lock_seconds)}"
                )
        raw.commit()
        if self._watchdog and (session := entry.info.get(_SESSION)):
            session.opened(server_id)
            self._watchdog.watch(raw, session)


def _postgresql_settings(idle_seconds: int, lock_seconds: float, *, local: bool) -> str:
    """A query that gives the server session's id, and sets it up: if `local`, until the commit."""
    # A batch is joined to its table by key. Left to choose, the planner scans a table that was
    # small when last analysed, and locks its rows in an order that deadlocks.
    settings = dict.fromkeys(
        ("enable_seqscan", "enable_hashjoin", "enable_mergejoin", "jit"), "off"
    )
    settings["lock_timeout"] = f"{round(lock_seconds * 1000)}ms"
    settings["idle_in_transaction_session_timeout"] = f"{idle_seconds}s"
    calls = (f"set_config('{name}', '{value}', {local})" for name, value in settings.items())
    return f"SELECT pg_backend_pid(), {', '.join(calls)}"


def _apply_local_settings(connection: sa.Connection, session: Session) -> None:
    if settings := connection.info.get(_LOCAL_SETTINGS):
        session.server_id = None  # the last transaction's server session may serve another by now
        session.server_id = connection.exec_driver_sql(settings).scalar()


def _connect(dialect: Any, entry: ConnectionPoolEntry, args: Any, options: dict[str, Any]) -> Any:
    """Connect, and keep hold of the socket so that the connection can be cut."""
    seconds = float(options["connect_timeout"]) or threading.TIMEOUT_MAX
    if dialect.name == "postgresql":
        raw = dialect.connect(*args, **options)
        entry.info[_SESSION] = Session(raw.fileno(), seconds)
        return raw
    # PyMySQL takes a socket that it is given for a TCP one, and so logs in as over a network.
    if dialect.driver != "pymysql" or options.get("unix_socket"):
        return dialect.connect(*args, **options)
    raw, failure = (
        dialect.connect(*args, **options, defer_connect=True),
        dialect.dbapi.OperationalError,
    )
    source = (raw.bind_address, 0) if raw.bind_address else None
    try:
        own = socket.create_connection((raw.host, raw.port), seconds, source)
    except OSError as error:
        raise failure(f"cannot connect: {error.strerror or error}") from None
    own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    entry.info[_SESSION] = session = Session(own.fileno(), seconds)
    try:
        raw.connect(own)
    except Exception as error:
        session.close()
        if session.was_cut:
            raise failure(f"the server did not answer within {seconds:g} s") from None
        if isinstance(error, RuntimeError):  # without TLS, MySQL 8's log-in needs `cryptography`
            raise failure(f"{error}; install Reserver with its `mysql` extra") from None
        raise
    return raw


def _close_session(_: Any, entry: ConnectionPoolEntry) -> None:
    if session := entry.info.get(_SESSION):
        session.close()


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


def _codes(error: sa.exc.DBAPIError) -> set[object]:
    """Each driver has its own place for an error's code."""
    named = (getattr(error.orig, name, None) for name in ("pgcode", "sqlstate", "sqlite_errorname"))
    return {*named, *(error.orig.args[:1] if error.orig else ())}

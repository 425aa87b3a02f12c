"""Makes the schema, upgrades it, and refuses a ledger that this program does not fit."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from reserver.errors import Unavailable
from reserver.ledger import schema
from reserver.ledger.database import Database

VERSION_TABLE = "alembic_version"


def check(database: Database) -> None:
    """A SQLite ledger is made on first use. Any other change waits for `reserver db upgrade`."""
    found = _revision(database)
    if found is None and database.file:
        found = _upgrade(database)[1]
    if found != schema.REVISION:
        _refuse_newer(database, found)
        has = f"is at schema {found}" if found else "has no tables"
        raise Unavailable(f"the ledger at {database.name} {has}: run `reserver db upgrade`")


def upgrade(url: str) -> tuple[str | None, str]:
    """The schema's revision before and after."""
    with contextlib.closing(Database(url, idle_seconds=3600)) as database:
        return _upgrade(database)


def _upgrade(database: Database) -> tuple[str | None, str]:
    from alembic import command, config

    def run(connection: sa.Connection) -> None:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "reserver.ledger:migrations")
        command.upgrade(settings, "head")

    with _file_ready(database.file) if database.file else contextlib.nullcontext():
        before = _revision(database)
        _refuse_newer(database, before)
        if before != schema.REVISION:
            if database.file:
                database.file.touch(mode=0o660)  # A new one will hold user data.
                _use_wal(database.file)
            database.write(run)
    return before, schema.REVISION


def _revision(database: Database) -> str | None:
    def read(connection: sa.Connection) -> str | None:
        if not connection.dialect.has_table(connection, VERSION_TABLE):
            _require_utf8(database, connection)
            return None
        return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()

    if database.file and not database.file.exists():
        return None
    return database.read(read)


def _require_utf8(database: Database, connection: sa.Connection) -> None:
    """Only a new ledger is refused, since Reserver 0.1.0 made its tables in any encoding."""
    if database.dialect == "postgresql":
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise Unavailable(
                f"the database at {database.name} has the encoding {encoding}, but a ledger needs "
                "UTF8: create it with `createdb --encoding UTF8 --template template0`"
            )


def _refuse_newer(database: Database, found: str | None) -> None:
    if found and not (found.isdigit() and int(found) <= int(schema.REVISION)):
        raise Unavailable(
            f"the ledger at {database.name} has schema {found!r}, newer than this program's "
            f"{schema.REVISION}: upgrade Reserver"
        )


@contextlib.contextmanager
def _file_ready(file: Path) -> Iterator[None]:
    """Many commands may be the first at once."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{file}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except (OSError, sqlite3.Error) as error:
        raise Unavailable(f"cannot make the ledger at {file}: {error}") from error


def _use_wal(file: Path) -> None:
    """In WAL mode, readers and the writer do not wait for each other."""
    import tenacity

    # SQLite does not wait for readers when it changes the mode.
    patience = tenacity.Retrying(
        retry=tenacity.retry_if_exception_message(match="database is locked"),
        stop=tenacity.stop_after_delay(10),
        wait=tenacity.wait_random(0, 0.05),
        reraise=True,
    )
    with contextlib.closing(sqlite3.connect(file)) as connection:
        patience(connection.execute, "PRAGMA journal_mode = WAL")

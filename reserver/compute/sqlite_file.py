"""A SQLite file that threads and processes use in turn."""

import contextlib
import fcntl
import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from reserver.errors import Unavailable
from reserver.model.specs.host import Allocations

LOG = logging.getLogger(__name__)

_FORMAT = 1
_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_WILL_BE_REBUILT = "the next try sets it aside and rebuilds it"
_decode = msgspec.json.Decoder(Allocations).decode


def _naming_the_file(method: Callable[..., Any]) -> Any:
    def call(cursor: Any, *arguments: Any) -> Any:
        try:
            return method(cursor, *arguments)
        except sqlite3.DatabaseError as error:
            # The low byte of an extended result code is its primary code.
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPT:
                raise cursor.connection.corrupt(str(error)) from error
            raise Unavailable(f"{cursor.connection.name}: {error}") from error

    return call


class _Cursor(sqlite3.Cursor):
    """Errors are named where they arise, because one file is used inside another's transaction."""

    execute = _naming_the_file(sqlite3.Cursor.execute)
    executemany = _naming_the_file(sqlite3.Cursor.executemany)
    fetchone = _naming_the_file(sqlite3.Cursor.fetchone)
    fetchall = _naming_the_file(sqlite3.Cursor.fetchall)
    __next__ = _naming_the_file(sqlite3.Cursor.__next__)


class _Connection(sqlite3.Connection):
    name: str
    remedy: str
    damage: str | None = None

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        # Only `cursor` makes the connection forget the cursors that are gone.
        return self.cursor(_Cursor).execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Any:
        return self.cursor(_Cursor).executemany(sql, parameters)

    def corrupt(self, damage: str) -> Unavailable:
        self.damage = " ".join(damage.split())
        return Unavailable(f"{self.name} is corrupt ({self.damage}); {self.remedy}")


class SqliteFile:
    """With no path, the database is in memory. A `durable` commit also survives a power cut."""

    # Whether its user can rebuild the content. A corrupt file is then replaced with an empty one.
    rebuildable = False

    def __init__(self, path: Path | None, schema: Sequence[str], *, durable: bool) -> None:
        self._path, self._schema, self._durable = path, schema, durable
        self._name = str(path or ":memory:")
        self._threads = threading.RLock()
        self._depth = 0
        self._lock_file: BinaryIO | None = None
        self._inode: int | None = None  # of the file that `db` has open
        self.db = self._connect(":memory:")
        try:
            if path:
                with self._opening():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    self._lock_file = path.with_suffix(".lock").open("ab")
            with self.locked():  # which opens the file
                if not path:
                    self._set_up()
        except Unavailable:
            self.close()
            raise

    @property
    def is_corrupt(self) -> bool:
        return self.db.damage is not None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out. Calls may be nested."""
        with self._threads:
            file = None if self._depth else self._lock_file
            self._depth += 1
            try:
                if file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    self._keep_open()
                yield
            finally:
                self._depth -= 1
                if file:
                    fcntl.flock(file, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Take the lock, and commit all or nothing. A nested transaction joins the outer one."""
        with self.locked():
            if self.db.in_transaction:
                yield
                return
            self.db.execute("BEGIN")
            try:
                yield
                self.db.execute("COMMIT")
            finally:
                if self.db.in_transaction:
                    self.db.execute("ROLLBACK")

    def allocations(self, stored: bytes | str) -> Allocations:
        """Decode a stored value. SQLite does not notice damage inside one."""
        try:
            return _decode(stored)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.db.corrupt(str(error)) from error

    def close(self) -> None:
        with self._threads:
            self.db.close()
            if self._lock_file:
                self._lock_file.close()

    def _keep_open(self) -> None:
        """Have `db` on the file that is at the path now, since any process may have replaced it."""
        try:
            if self._inode is None or self._inode != self._inode_at_path():
                self._open()
        except Unavailable:
            if not (self.rebuildable and self.is_corrupt):
                raise
        if self.rebuildable and self.is_corrupt:
            self._set_aside()
            self._open()

    def _inode_at_path(self) -> int | None:
        try:
            return os.stat(self._name).st_ino
        except OSError:
            return None

    def _open(self) -> None:
        self._inode = None
        self.db.close()
        self.db = self._connect(self._name)
        self._set_up()
        self._inode = self._inode_at_path()

    def _connect(self, name: str) -> _Connection:
        with self._opening():
            db = _Connection(name, timeout=60, isolation_level=None, check_same_thread=False)
        db.name = self._name
        db.remedy = _WILL_BE_REBUILT if self.rebuildable else "delete it to start with an empty one"
        return db

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(f"cannot open {self._name}: {error}") from None

    def _set_up(self) -> None:
        """This needs the lock, because the switch to WAL fails rather than waits."""
        (found,) = self.db.execute("PRAGMA user_version").fetchone()
        if found > _FORMAT:
            raise Unavailable(f"{self._name} was written by a newer Reserver")
        if self.rebuildable:
            (verdict,) = self.db.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise self.db.corrupt(verdict.splitlines()[-1])
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'NORMAL'}")
        # A batch touches pages all over the file, so cache many and checkpoint seldom.
        self.db.execute("PRAGMA cache_size = -16000")  # KiB
        self.db.execute("PRAGMA wal_autocheckpoint = 8000")  # pages
        with self.transaction():
            for statement in self._schema:
                self.db.execute(statement)
            if not found:
                self.db.execute(f"PRAGMA user_version = {_FORMAT}")

    def _set_aside(self) -> None:
        """Only the latest corrupt file is kept, so that a failing disk does not fill with them."""
        aside = f"{self._name}.corrupt"
        with self._opening():
            # The database goes first. Without its log it could pass for a sound, older one.
            os.replace(self._name, aside)
            for suffix in ("-wal", "-shm"):
                Path(aside + suffix).unlink(missing_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    os.replace(self._name + suffix, aside + suffix)
        LOG.warning(
            "%s is corrupt (%s), so it is kept as %s and is rebuilt from the hypervisor's guests",
            *(self._name, self.db.damage, aside),
        )

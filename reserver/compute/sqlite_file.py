"""A SQLite file that threads and processes use in turn."""

import contextlib
import fcntl
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from reserver.errors import Unavailable

_FORMAT = 1


class SqliteFile:
    """With no path, the database is in memory. A `durable` commit also survives a power cut."""

    def __init__(self, path: Path | None, schema: Sequence[str], *, durable: bool) -> None:
        self._name = str(path or ":memory:")
        self._threads = threading.RLock()
        self._depth = 0
        self._lock_file: BinaryIO | None = None
        with contextlib.ExitStack() as opened:
            try:
                if path:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    self._lock_file = opened.enter_context(path.with_suffix(".lock").open("ab"))
                self.db = sqlite3.connect(
                    self._name, timeout=60, isolation_level=None, check_same_thread=False
                )
            except (OSError, sqlite3.Error) as error:
                raise Unavailable(f"cannot open {self._name}: {error}") from None
            opened.callback(self.db.close)
            self._set_up(schema, durable)
            self._opened = opened.pop_all()

    def _set_up(self, schema: Sequence[str], durable: bool) -> None:
        # Under the lock, because the switch to WAL fails rather than waits for another process.
        with self.locked():
            (found,) = self.db.execute("PRAGMA user_version").fetchone()
            if found > _FORMAT:
                raise Unavailable(f"{self._name} was written by a newer Reserver")
            self.db.execute("PRAGMA journal_mode = WAL")
            self.db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            # A batch touches pages all over the file, so cache many and checkpoint seldom.
            self.db.execute("PRAGMA cache_size = -16000")  # KiB
            self.db.execute("PRAGMA wal_autocheckpoint = 8000")  # pages
            with self.transaction():
                for statement in schema:
                    self.db.execute(statement)
                if not found:
                    self.db.execute(f"PRAGMA user_version = {_FORMAT}")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out. Calls may be nested."""
        with self._threads:
            file = None if self._depth else self._lock_file
            self._depth += 1
            try:
                if file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield
            except sqlite3.DatabaseError as error:
                raise Unavailable(f"{self._name}: {error}") from error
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
            with self.db:
                self.db.execute("BEGIN")
                yield

    def close(self) -> None:
        with self._threads:
            self._opened.close()

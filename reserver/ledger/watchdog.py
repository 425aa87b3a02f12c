"""Cuts connections to the database server that have gone silent, and spares those that are slow.

A firewall or a proxy may drop a connection without telling either end, and may even go on
acknowledging its packets. No timeout can tell that from a long statement, so the watchdog asks the
server, on a new connection, whether it is still working for the one that waits.
"""

import contextlib
import logging
import math
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection
from typing import Any

import sqlalchemy as sa

LOG = logging.getLogger(__name__)

# How long a statement may wait when the server has not confirmed that it is running.
UNCONFIRMED_SECONDS = 60

# The sessions that are running a statement, or were a moment ago.
_BUSY = {
    "postgresql": f"""
        SELECT pid FROM pg_stat_activity WHERE CASE wait_event
            WHEN 'ClientRead' THEN state_change > clock_timestamp() - interval '1 s'
            WHEN 'ClientWrite'
                THEN state_change > clock_timestamp() - interval '{UNCONFIRMED_SECONDS} s'
            ELSE true END""",
    "mysql": "SELECT id FROM information_schema.processlist WHERE command != 'Sleep' OR time < 1",
}


class Session:
    """One connection. It is cut unless `opened` is called within `opening_seconds`."""

    def __init__(self, fileno: int, opening_seconds: float) -> None:
        self.server_id: int | None = None  # the server's number for it
        self.patience = math.inf  # how long a statement waits before the server is asked
        self.confirmed_at = -math.inf
        self.was_cut = False
        # A copy, because the driver may close its descriptor, and another file may then get it.
        self._socket = socket.socket(fileno=os.dup(fileno))
        self._lock = threading.Lock()
        self._opening = threading.Timer(opening_seconds, self.cut)
        self._opening.daemon = True
        self._opening.start()

    def opened(self, server_id: int) -> None:
        self._opening.cancel()
        self.server_id = server_id

    def has_unread_data(self) -> bool:
        with self._lock, contextlib.suppress(ValueError):
            poll = select.poll()
            poll.register(self._socket, select.POLLIN)
            return bool(poll.poll(0))
        return False

    def cut(self) -> None:
        """The driver, on whichever thread it waits, then finds its connection closed."""
        self.was_cut = True
        with self._lock, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        self._opening.cancel()
        with self._lock:
            self._socket.close()


class Watchdog:
    """`engine` must make a new connection each time. The thread starts with the first session."""

    def __init__(self, engine: sa.Engine, every_seconds: float) -> None:
        self._engine, self._every_seconds = engine, every_seconds
        self._sessions: weakref.WeakKeyDictionary[Any, Session] = weakref.WeakKeyDictionary()
        self._waiting_since: dict[Session, float] = {}
        self._lock = threading.Lock()
        self._stop: threading.Event | None = None

    def time_calls_of(self, dialect: sa.Dialect) -> None:
        """SQLAlchemy's events would cost more, and none of them follows a commit."""
        for name in ("do_execute", "do_executemany", "do_execute_no_params"):
            setattr(dialect, name, self._timed(getattr(dialect, name), "connection"))
        for name in ("do_commit", "do_rollback"):
            setattr(dialect, name, self._timed(getattr(dialect, name), "dbapi_connection"))

    def watch(self, raw: Any, session: Session) -> None:
        with self._lock:
            self._sessions[raw] = session
            if self._stop is None:
                self._stop = threading.Event()
                name, arguments = "ledger watchdog", (self._stop,)
                threading.Thread(target=self._run, args=arguments, name=name, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            if self._stop:
                self._stop.set()
            self._stop = None

    def _timed(self, call: Callable[..., None], raw_attribute: str) -> Callable[..., None]:
        def timed(target: Any, *arguments: Any, **options: Any) -> None:
            session = self._sessions.get(getattr(target, raw_attribute, target))
            if session is None:
                return call(target, *arguments, **options)
            self._waiting_since[session] = time.monotonic()
            try:
                return call(target, *arguments, **options)
            finally:
                del self._waiting_since[session]

        return timed

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(self._every_seconds):
            now, waiting = time.monotonic(), self._waiting_since.copy()
            if late := {s: since for s, since in waiting.items() if now - since > s.patience}:
                self._cut_the_silent(late)

    def _cut_the_silent(self, late: dict[Session, float]) -> None:
        busy, now = self._busy(), time.monotonic()
        for session, since in late.items():
            if session.has_unread_data() or session.server_id in (busy or ()):
                session.confirmed_at = now
            elif busy is None and now - max(since, session.confirmed_at) < UNCONFIRMED_SECONDS:
                continue  # the server may only have no connection to spare
            elif self._waiting_since.get(session) == since:
                LOG.warning("cutting a connection to the ledger, silent for %.1f s", now - since)
                session.cut()

    def _busy(self) -> Collection[int] | None:
        """None if the server cannot be asked."""
        try:
            with self._engine.connect() as connection:
                return set(connection.exec_driver_sql(_BUSY[connection.dialect.name]).scalars())
        except sa.exc.DBAPIError:
            return None

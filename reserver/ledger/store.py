"""The ledger, as the rest of Reserver uses it: read at one moment, write guarded changes."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import sqlalchemy as sa

from reserver.errors import Unavailable
from reserver.ledger import migrate
from reserver.ledger.database import Database
from reserver.ledger.reader import Reader
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import AgentRecord
from reserver.model.storage.write_set import WriteSet

if TYPE_CHECKING:
    from reserver.ledger.statements import Statements

T = TypeVar("T")

_CLOCK_SYNC_SECONDS = 5
_TRIES = 30


class Ledger:
    """Safe to share between threads. It connects when first used."""

    def __init__(self, database: Database, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.database = database
        self.monotonic = monotonic
        self.notifies = False  # store a notification with each change of state
        # Each is told, on the writer's thread, the news of every change that has been committed.
        self.watchers: list[Callable[[StateChange], None]] = []
        self._checked = False
        self._synced: tuple[float, int] | None = None

    def close(self) -> None:
        self.database.close()

    def now(self) -> int:
        """The database's time, in milliseconds: never ahead of it, and at most a query behind."""
        if self._synced is None:
            self.read(lambda _: None)
            assert self._synced is not None
        at, then = self._synced
        return then + int((self.monotonic() - at) * 1000)

    def read(self, query: Callable[[Reader], T]) -> T:
        def run(connection: sa.Connection) -> T:
            reader = Reader(connection, self.database.now_ms)
            if self._synced is None or self.monotonic() - self._synced[0] > _CLOCK_SYNC_SECONDS:
                then = reader.now()
                self._synced = (self.monotonic(), then)
            return query(reader)

        self._check()
        return self.database.read(run)

    def write(self, write_sets: Sequence[WriteSet]) -> list[bool]:
        """Whether each change held. They share a transaction where they can."""
        from reserver.ledger.commit import commit

        self._check()
        for writes in write_sets if self.notifies else ():
            writes.inserts += [each.notification(self.now()) for each in writes.state_changes]
        written = commit(self.database, self._statements, write_sets)
        for watcher in self.watchers:
            for writes in itertools.compress(write_sets, written):
                for news in writes.state_changes:
                    watcher(news)
        return written

    def decide(self, decision: Callable[[Reader], tuple[WriteSet, T]]) -> T:
        """Read, decide and write; and again, for as long as another writer comes between."""
        for _ in range(_TRIES):
            writes, result = self.read(decision)
            if not writes or self.write([writes])[0]:
                return result
        raise Unavailable("other work keeps changing the same records; nothing changed, try again")

    def heartbeat(self, agent: str, load: float | None) -> None:
        statements, rows = self._statements, [AgentRecord(id=agent, seen_at=0, load=load)]

        def beat(connection: sa.Connection) -> None:
            statements.ensure_agent.run(connection, rows, identify=True)
            statements.update[AgentRecord].run(connection, rows, identify=True)

        self._check()
        self.database.write(beat)

    @functools.cached_property
    def _statements(self) -> "Statements":
        from reserver.ledger.statements import Statements

        return Statements(self.database)

    def _check(self) -> None:
        if not self._checked:
            migrate.check(self.database)
            self._checked = True

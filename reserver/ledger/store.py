"""The ledger, as the rest of Reserver uses it: read at one moment, and write under guards."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from reserver.errors import Unavailable
from reserver.ledger import migrate, schema
from reserver.ledger.database import Database
from reserver.ledger.reader import Reader
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import AgentRecord
from reserver.model.storage.write_set import WriteSet

if TYPE_CHECKING:
    from reserver.ledger.statements import Statements

P = ParamSpec("P")
T = TypeVar("T")

_CLOCK_SYNC_SECONDS = 5
_TRIES = 30


class Ledger:
    """Safe to share between threads. It connects when first used."""

    def __init__(self, database: Database, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.database = database
        self.monotonic = monotonic
        self.notifies = False  # store a notification with each change of state
        # Each is called, on the writer's thread, with every change of state that has been stored.
        self.watchers: list[Callable[[StateChange], None]] = []
        # It is called, on the writer's thread, with the error that a write is about to raise.
        self.on_failed_write: Callable[[Unavailable], None] = lambda error: None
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

    def read(
        self, query: Callable[Concatenate[Reader, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def run(connection: sa.Connection) -> T:
            reader = Reader(connection, self.database.now_ms)
            if self._synced is None or self.monotonic() - self._synced[0] > _CLOCK_SYNC_SECONDS:
                then = reader.now()
                self._synced = (self.monotonic(), then)
            return query(reader, *args, **kwargs)

        self._check()
        return self.database.read(run)

    def write(self, write_sets: Sequence[WriteSet], locked: set[str] | None = None) -> list[bool]:
        """Whether each was stored. They share a transaction where they can: see `commit`."""
        from reserver.ledger.commit import commit

        self._check()
        for writes in write_sets if self.notifies else ():
            writes.inserts += [each.notification(self.now()) for each in writes.state_changes]
        try:
            written = commit(self.database, self._statements, write_sets, locked)
        except Unavailable as error:
            self.on_failed_write(error)
            raise
        for watcher in self.watchers:
            for writes in itertools.compress(write_sets, written):
                for state_change in writes.state_changes:
                    watcher(state_change)
        return written

    def decide(
        self,
        decision: Callable[Concatenate[Reader, P], tuple[WriteSet, T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Read, decide and write. If another writer comes in between, do it all again."""
        for _ in range(_TRIES):
            writes, result = self.read(decision, *args, **kwargs)
            if not writes or self.write([writes])[0]:
                return result
        raise Unavailable(
            "other work keeps changing the same records; nothing was changed, so try again"
        )

    def heartbeat(self, agents: Iterable[AgentRecord]) -> None:
        """Store them as seen now."""
        statements, rows = self._statements, sorted(agents, key=lambda each: each.id)

        def beat(connection: sa.Connection) -> None:
            statements.ensure_agent.run(connection, rows, identify=True)
            statements.update[AgentRecord].run(connection, rows, identify=True)

        self._check()
        self.database.write(beat)

    def check_writable(self) -> None:
        """Raise what a write would if the database is read-only. It changes and locks no row."""
        nothing = schema.daemons.update().where(sa.false()).values(seen_at=0)
        self._check()
        self.database.write(lambda connection: connection.execute(nothing).close())

    @functools.cached_property
    def _statements(self) -> "Statements":
        from reserver.ledger.statements import Statements

        return Statements(self.database)

    def _check(self) -> None:
        if not self._checked:
            migrate.check(self.database)
            self._checked = True

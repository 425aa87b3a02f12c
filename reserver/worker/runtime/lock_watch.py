"""Lets a flow wait for rows that another transaction keeps locked, while the loop goes on."""

from reserver.ledger import locks
from reserver.ledger.store import Ledger
from reserver.model.storage.write_set import WriteSet
from reserver.worker.runtime.loop import Loop, Signal

_POLL_SECONDS = 0.05


class LockWatch:
    def __init__(self, ledger: Ledger, loop: Loop) -> None:
        self._ledger, self._loop = ledger, loop
        self._unlocked: dict[str, Signal] = {}  # by scope

    def write(self, write_sets: list[WriteSet]) -> list[bool]:
        """Those that need such rows are not stored."""
        locked = set(self._unlocked)
        written = self._ledger.write(write_sets, locked)
        if locked and not self._unlocked:
            self._loop.spawn(self._watch)
        self._unlocked |= {scope: Signal(self._loop) for scope in locked - self._unlocked.keys()}
        return written

    def blocking(self, writes: WriteSet) -> Signal | None:
        """If the write set needs a locked row, a signal that is set when that lock has gone."""
        scopes = writes.scopes() & self._unlocked.keys()
        return self._unlocked[min(scopes)] if scopes else None

    def _watch(self) -> None:
        while self._unlocked:
            self._loop.sleep(_POLL_SECONDS)
            still: set[str] = set()
            try:
                still = locks.among(self._ledger.database, self._unlocked)
            finally:  # After an error, each flow meets it for itself.
                for scope in self._unlocked.keys() - still:
                    self._unlocked.pop(scope).set()

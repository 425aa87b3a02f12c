"""The ledger as the loop's greenlets use it: their reads and writes share transactions."""

import functools
from collections.abc import Callable
from typing import TypeVar

from flows import protocols
from flows.exceptions import Locked, Suspended
from reserver.errors import NotFound, Refused, Unavailable
from reserver.ledger.database import LOCK_SECONDS
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.storage.unit_of_work import Conflict, Rule, UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.worker.runtime.lock_watch import LockWatch
from reserver.worker.runtime.loop import Batch, Loop, Signal, Stage

T = TypeVar("T")


class OpenRecord:
    """A reservation or an instance that has been read from the ledger, to be changed."""

    is_stored = True

    def __init__(self, ledger: "BatchedLedger", unit: UnitOfWork) -> None:
        self.ledger, self.unit = ledger, unit

    def write(self, rule: Rule[T], *, retry: bool = True) -> T:
        """The one way to change it: apply the rule, and store what the rule changed.

        If another writer came first, the record is read again and the rule is applied again.
        Without `retry`, `Conflict` is raised instead, and the caller must `reload`. With it,
        `Refused` is raised if the rule asks for room that is promised to others.
        """
        while True:
            try:
                result = rule(self.unit, self.ledger.now())
            except Exception:
                self.reload()  # or a later write would store half of the rule's work
                raise
            writes = self.unit.write_set()
            if not writes or self._store(writes):
                return result
            unlocked = self.ledger.locks.blocking(writes)
            if not retry:
                raise Locked(unlocked) if unlocked else Conflict
            if unlocked and not unlocked.wait(LOCK_SECONDS):
                raise Unavailable(f"another transaction has locked the ledger for {LOCK_SECONDS} s")
            self.reload()
            if writes.refusal:
                raise Refused(writes.refusal)

    def reload(self) -> None:
        if id := self.unit.reservation_id:
            self.unit = self.ledger.open(id).unit
        else:
            self.unit = self.ledger.open_instance(next(iter(self.unit.instances))).unit

    def wait(self, seconds: float, signal: protocols.Signal | None = None) -> None:
        (signal.wait if signal else self.ledger.loop.sleep)(seconds)

    def _store(self, writes: WriteSet) -> bool:
        return self.ledger.write(writes)


class NewReservation(OpenRecord):
    """One that has only been accepted. Its flow's first write stores it.

    If that write fails, the reservation is stored alone, and the flow goes on as any other.
    """

    def __init__(self, ledger: "BatchedLedger", unit: UnitOfWork) -> None:
        self.ledger, self._accepted, self._tried = ledger, unit, False
        self.is_stored, self.is_repeat = False, False
        self.stored_or_ended = Signal(ledger.loop)
        self.reload()

    def reload(self) -> None:
        if self.is_stored:
            super().reload()
        elif not self._tried:
            self.unit = self._accepted.copy()
            self.unit.pass_state()
        elif record := self.ledger.insert([self._accepted.copy()])[0]:
            self.unit, self.is_stored = record.unit, True
            self.stored_or_ended.set()
        else:
            self.is_repeat = True  # another worker has stored a request with its id or key
            raise Suspended

    def _store(self, writes: WriteSet) -> bool:
        self._tried = True
        if written := super()._store(writes):
            self.is_stored = True
            self.stored_or_ended.set()
        return written


class BatchedLedger:
    def __init__(self, ledger: Ledger, loop: Loop) -> None:
        self.now, self.loop, self._ledger = ledger.now, loop, ledger
        self.write_ms = 0  # how long a batch of writes has lately taken
        self.locks = LockWatch(ledger, loop)
        self.write = Batch(loop, Stage.WRITE, self._write)
        self.reservations = Batch(loop, Stage.READ, functools.partial(self._read, Reader.units))
        self.instances = Batch(
            loop, Stage.READ, functools.partial(self._read, Reader.instance_units)
        )

    def open(self, reservation_id: str) -> OpenRecord:
        return self._open(self.reservations(reservation_id), reservation_id)

    def open_instance(self, instance_id: str) -> OpenRecord:
        return self._open(self.instances(instance_id), instance_id)

    def insert(self, units: list[UnitOfWork]) -> list[OpenRecord | None]:
        """Store new reservations. One that lost a race gives None."""
        written = self.write.many([unit.write_set() for unit in units])
        # A write that was repeated on a new connection may have collided with its own first run.
        lost = [unit.reservation.id for unit, ok in zip(units, written, strict=True) if not ok]
        found = dict(zip(lost, self.reservations.many(lost), strict=True))
        stored = (found.get(unit.reservation.id, unit) for unit in units)
        return [
            OpenRecord(self, there) if there and _is_same(own, there) else None
            for own, there in zip(units, stored, strict=True)
        ]

    def _open(self, unit: UnitOfWork | None, id: str) -> OpenRecord:
        if unit is None:
            raise NotFound(f"{id} is not in the ledger")
        return OpenRecord(self, unit)

    def _write(self, write_sets: list[WriteSet]) -> list[bool]:
        began = self._ledger.monotonic()
        written = self.locks.write(write_sets)
        took = round((self._ledger.monotonic() - began) * 1000)
        self.write_ms = max(took, self.write_ms * 3 // 4)
        return written

    def _read(
        self, query: Callable[[Reader, list[str]], dict[str, UnitOfWork]], ids: list[str]
    ) -> list[UnitOfWork | None]:
        units = self._ledger.read(query, ids)
        if len(set(ids)) == len(ids):
            return [units.get(id) for id in ids]
        # Two greenlets that ask for the same id must each get a copy of their own.
        return [units[id].copy() if id in units else None for id in ids]


def _is_same(own: UnitOfWork, stored: UnitOfWork) -> bool:
    mine, found = own.reservation, stored.reservation
    return (mine.serial, mine.history[0]) == (found.serial, found.history[0])

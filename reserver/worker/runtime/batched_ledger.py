"""The ledger as the loop's greenlets use it: their reads and writes share transactions."""

import functools
from collections.abc import Callable
from typing import TypeVar

from flows.protocols import Signal
from reserver.errors import NotFound
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.storage.unit_of_work import Conflict, Rule, UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.worker.runtime.loop import Batch, Loop, Stage

T = TypeVar("T")


class OpenRecord:
    """A reservation or an instance that has been read from the ledger, to be changed."""

    def __init__(self, ledger: "BatchedLedger", unit: UnitOfWork) -> None:
        self.ledger, self.unit = ledger, unit

    def write(self, rule: Rule[T], *, retry: bool = True) -> T:
        """The one way to change it: apply the rule, and store what the rule changed.

        If another writer came first, the record is read again and the rule is applied again.
        Without `retry`, it is read again and `Conflict` is raised.
        """
        while True:
            try:
                result = rule(self.unit, self.ledger.now())
            except Exception:
                self.reload()  # or a later write would store half of the rule's work
                raise
            writes = self.unit.write_set()
            if not writes or self.ledger.write(writes):
                return result
            self.reload()
            if not retry:
                raise Conflict

    def reload(self) -> None:
        if id := self.unit.reservation_id:
            self.unit = self.ledger.open(id).unit
        else:
            self.unit = self.ledger.open_instance(next(iter(self.unit.instances))).unit

    def wait(self, seconds: float, signal: Signal | None = None) -> None:
        (signal.wait if signal else self.ledger.loop.sleep)(seconds)


class BatchedLedger:
    def __init__(self, ledger: Ledger, loop: Loop) -> None:
        self.now, self.loop, self._ledger = ledger.now, loop, ledger
        self.write_ms = 0  # how long a batch of writes has lately taken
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
        return [
            OpenRecord(self, unit) if ok or _is_same(unit, found[unit.reservation.id]) else None
            for unit, ok in zip(units, written, strict=True)
        ]

    def _open(self, unit: UnitOfWork | None, id: str) -> OpenRecord:
        if unit is None:
            raise NotFound(f"{id} is not in the ledger")
        return OpenRecord(self, unit)

    def _write(self, write_sets: list[WriteSet]) -> list[bool]:
        began = self._ledger.monotonic()
        written = self._ledger.write(write_sets)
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


def _is_same(own: UnitOfWork, stored: UnitOfWork | None) -> bool:
    if stored is None:
        return False
    mine, found = own.reservation, stored.reservation
    return (mine.serial, mine.history[0]) == (found.serial, found.history[0])

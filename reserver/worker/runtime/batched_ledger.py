"""The ledger as a flow sees it: reads and writes that are shared with the other flows."""

from collections.abc import Callable
from typing import TypeVar

from reserver.errors import NotFound
from reserver.ledger.store import Ledger
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.worker.runtime.loop import Loop

T = TypeVar("T")


class BatchedLedger:
    def __init__(self, ledger: Ledger, loop: Loop) -> None:
        self.now = ledger.now
        self._ledger = ledger
        self.write_ms = 0  # how long a batch of writes has lately taken
        self.write = loop.batch(self._write)
        self.reservations = loop.batch(self._reservations)
        self.instances = loop.batch(self._instances)

    def open(self, reservation_id: str) -> "OpenRecord":
        return OpenRecord(self, _found(self.reservations(reservation_id), reservation_id))

    def open_instance(self, instance_id: str) -> "OpenRecord":
        return OpenRecord(self, _found(self.instances(instance_id), instance_id))

    def begin(self, units: list[UnitOfWork]) -> list[bool]:
        """Store new reservations, and say which are now in the ledger."""
        written = self.write.many([unit.write_set() for unit in units])
        # A write that was repeated on a new connection may have collided with its own first run.
        lost = {
            unit.reservation.id: unit for unit, ok in zip(units, written, strict=True) if not ok
        }
        found = dict(zip(lost, self.reservations.many([*lost]), strict=True))
        return [
            ok or _same_try(unit, found[unit.reservation.id])
            for unit, ok in zip(units, written, strict=True)
        ]

    def _write(self, write_sets: list[WriteSet]) -> list[bool]:
        began = self._ledger.monotonic()
        written = self._ledger.write(write_sets)
        took = round((self._ledger.monotonic() - began) * 1000)
        self.write_ms = max(took, self.write_ms * 3 // 4)
        return written

    def _reservations(self, ids: list[str]) -> list[UnitOfWork | None]:
        return self._ledger.read(lambda reader: _each(ids, reader.units))

    def _instances(self, ids: list[str]) -> list[UnitOfWork | None]:
        return self._ledger.read(lambda reader: _each(ids, reader.instance_units))


class OpenRecord:
    """A case that one job is working on."""

    def __init__(self, desk: BatchedLedger, unit: UnitOfWork) -> None:
        self._desk = desk
        self.unit = unit

    def reload(self) -> None:
        if id := self.unit.reservation_id:
            self.unit = self._desk.open(id).unit
        else:
            self.unit = self._desk.open_instance(next(iter(self.unit.instances))).unit

    def save(self, *, fenced: bool = False) -> bool:
        """Write what has changed. If another writer came first, read the case again instead."""
        writes = self.unit.write_set(fenced=fenced)
        if not writes or self._desk.write(writes):
            return True
        self.reload()
        return False

    def edit(self, rule: Callable[[UnitOfWork, int], T]) -> T:
        """Apply a rule, given the time, until its result is stored."""
        while True:
            result = rule(self.unit, self._desk.now())
            if self.save():
                return result


def _same_try(own: UnitOfWork, stored: UnitOfWork | None) -> bool:
    if stored is None:
        return False
    mine, found = own.reservation, stored.reservation
    return (mine.serial, mine.history[0]) == (found.serial, found.history[0])


def _found(unit: UnitOfWork | None, id: str) -> UnitOfWork:
    if unit is None:
        raise NotFound(f"{id} is not in the ledger")
    return unit


def _each(
    ids: list[str], read: Callable[[list[str]], dict[str, UnitOfWork]]
) -> list[UnitOfWork | None]:
    """Two jobs that ask for one id each get a case of their own."""
    units = read(ids)
    if len(set(ids)) == len(ids):
        return [units.get(id) for id in ids]
    return [units[id].copy() if id in units else None for id in ids]

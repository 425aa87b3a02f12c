"""The ledger as a flow sees it: reads and writes that are shared with the other flows."""

from collections.abc import Callable
from typing import TypeVar

from reserver.errors import NotFound
from reserver.ledger.store import Ledger
from reserver.model.case import Case
from reserver.model.change import Change
from reserver.worker.loop import Loop

T = TypeVar("T")


class Desk:
    def __init__(self, ledger: Ledger, loop: Loop) -> None:
        self.now = ledger.now
        self._ledger = ledger
        self.write_ms = 0  # how long a batch of writes has lately taken
        self.write = loop.batch(self._write)
        self.reservations = loop.batch(self._reservations)
        self.instances = loop.batch(self._instances)

    def open(self, reservation_id: str) -> "File":
        return File(self, _found(self.reservations(reservation_id), reservation_id))

    def open_instance(self, instance_id: str) -> "File":
        return File(self, _found(self.instances(instance_id), instance_id))

    def begin(self, cases: list[Case]) -> list[bool]:
        """Store new reservations, and say which are now in the ledger."""
        written = self.write.many([case.change() for case in cases])
        # A write that was repeated on a new connection may have collided with its own first run.
        lost = {
            case.reservation.id: case for case, ok in zip(cases, written, strict=True) if not ok
        }
        found = dict(zip(lost, self.reservations.many([*lost]), strict=True))
        return [
            ok or _same_try(case, found[case.reservation.id])
            for case, ok in zip(cases, written, strict=True)
        ]

    def _write(self, changes: list[Change]) -> list[bool]:
        began = self._ledger.monotonic()
        written = self._ledger.write(changes)
        took = round((self._ledger.monotonic() - began) * 1000)
        self.write_ms = max(took, self.write_ms * 3 // 4)
        return written

    def _reservations(self, ids: list[str]) -> list[Case | None]:
        return self._ledger.read(lambda reader: _each(ids, reader.cases))

    def _instances(self, ids: list[str]) -> list[Case | None]:
        return self._ledger.read(lambda reader: _each(ids, reader.instance_cases))


class File:
    """A case that one job is working on."""

    def __init__(self, desk: Desk, case: Case) -> None:
        self._desk = desk
        self.case = case

    def reload(self) -> None:
        if id := self.case.reservation_id:
            self.case = self._desk.open(id).case
        else:
            self.case = self._desk.open_instance(next(iter(self.case.instances))).case

    def save(self, *, fenced: bool = False) -> bool:
        """Write what has changed. If another writer came first, read the case again instead."""
        change = self.case.change(fenced=fenced)
        if not change or self._desk.write(change):
            return True
        self.reload()
        return False

    def edit(self, rule: Callable[[Case, int], T]) -> T:
        """Apply a rule, given the time, until its result is stored."""
        while True:
            result = rule(self.case, self._desk.now())
            if self.save():
                return result


def _same_try(own: Case, stored: Case | None) -> bool:
    if stored is None:
        return False
    mine, found = own.reservation, stored.reservation
    return (mine.serial, mine.history[0]) == (found.serial, found.history[0])


def _found(case: Case | None, id: str) -> Case:
    if case is None:
        raise NotFound(f"{id} is not in the ledger")
    return case


def _each(ids: list[str], read: Callable[[list[str]], dict[str, Case]]) -> list[Case | None]:
    """Two jobs that ask for one id each get a case of their own."""
    cases = read(ids)
    if len(set(ids)) == len(ids):
        return [cases.get(id) for id in ids]
    return [cases[id].copy() if id in cases else None for id in ids]

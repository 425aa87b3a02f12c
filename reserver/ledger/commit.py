"""Group commit: many changes in one transaction, each of them still all or nothing."""

import collections
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from reserver.ledger import schema
from reserver.ledger.batch import Unsure
from reserver.ledger.database import Database
from reserver.ledger.statements import Statements
from reserver.model import charges
from reserver.model.change import Change, CounterKey, GateKey
from reserver.model.records import Gate, Record

_by_id = operator.attrgetter("id")


class _Failed(Exception):
    """These changes, by index, failed a guard. Raising it rolls the transaction back."""

    def __init__(self, culprits: set[int]) -> None:
        self.culprits = culprits


def commit(database: Database, statements: Statements, changes: Sequence[Change]) -> list[bool]:
    """Whether each change was written. One that was not lost a race, and may be decided again."""
    written = [False] * len(changes)
    batches = _without_overlap(changes)
    careful = False
    while batches:
        batch = batches.pop(0)
        try:
            database.write(_Transaction(statements, {i: changes[i] for i in batch}, careful).run)
        except Unsure:
            careful = True
            batches.insert(0, batch)
        except _Failed as failed:
            if rest := [i for i in batch if i not in failed.culprits]:
                batches.insert(0, rest)
        except sa.exc.IntegrityError as error:
            if "reservations_due" in str(error.orig):
                raise
            # A duplicate key: halve the batch to find whose.
            if len(batch) > 1:
                batches[:0] = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        else:
            for i in batch:
                written[i] = True
    return written


def _without_overlap(changes: Sequence[Change]) -> list[list[int]]:
    """One statement writes a row once, under one guard. A change that needs more goes alone."""
    together: list[int] = []
    alone: list[list[int]] = []
    taken: set[str] = set()
    shapes: dict[GateKey, int] = {}
    for index, change in enumerate(changes):
        rows = [each.id for each in (*change.updates, *change.deletes)]
        other_shape = any(
            each.shape is not None and shapes.setdefault(key, each.shape) != each.shape
            for key, each in change.passages.items()
        )
        if change.edits or other_shape or not taken.isdisjoint(rows):
            alone.append([index])
        else:
            together.append(index)
            taken.update(rows)
    return [together, *alone] if together else alone


class _Transaction:
    """Writes the tables in one fixed order, and each table's rows by key, against deadlocks."""

    def __init__(self, statements: Statements, changes: dict[int, Change], careful: bool) -> None:
        self._statements, self._changes, self._careful = statements, changes, careful

    def run(self, connection: sa.Connection) -> None:
        changes = self._changes.values()
        inserts = _by_kind(record for change in changes for record in change.inserts)
        updates = _by_kind(record for change in changes for record in change.updates)
        deletes = _by_kind(record for change in changes for record in change.deletes)
        for kind in schema.TABLES:
            self._statements.insert[kind].run(connection, inserts[kind], self._careful)
            if issubclass(kind, Gate):
                self._edit(connection, kind)
                self._pass(connection, kind)
            elif failed := self._statements.update[kind].run(
                connection, sorted(updates[kind], key=_by_id), self._careful
            ):
                self._fail(lambda change, f=failed: any((r.id,) in f for r in change.updates))
            doomed = sorted(deletes[kind], key=_by_id)
            if failed := self._statements.delete[kind].run(connection, doomed, self._careful):
                self._fail(lambda change, f=failed: any((r.id,) in f for r in change.deletes))
        self._count(connection)

    def _fail(self, is_culprit: Callable[..., object]) -> None:
        culprits = {index for index, change in self._changes.items() if is_culprit(change)}
        assert culprits
        raise _Failed(culprits)

    def _edit(self, connection: sa.Connection, kind: type[Gate]) -> None:
        rows = [
            msgspec.structs.asdict(edit.gate)
            | {"was_shape": edit.was_shape, "was_rev": edit.was_rev}
            for change in self._changes.values()
            for edit in change.edits
            if type(edit.gate) is kind
        ]
        rows.sort(key=operator.itemgetter("id"))
        if self._statements.edit[kind].run(connection, rows, self._careful):
            self._fail(lambda change: change.edits)

    def _pass(self, connection: sa.Connection, kind: type[Gate]) -> None:
        rows: dict[str, dict[str, Any]] = {}
        for change in self._changes.values():
            for (of, id), passage in change.passages.items():
                if of is not kind:
                    continue
                row = rows.get(id)
                if row is None:
                    row = rows[id] = {
                        "id": id,
                        "shape": None,
                        "times": 0,
                        "blames": 0,
                        "blame": None,
                    }
                row["times"] += 1
                if passage.shape is not None:
                    row["shape"] = passage.shape
                if passage.blame is not None:
                    row["blames"] += 1
                    row["blame"] = passage.blame
        ordered = [rows[id] for id in sorted(rows)]
        failed = self._statements.passage[kind].run(connection, ordered, self._careful)
        # With no shape to check, only a deleted gate fails, and nobody needs to hear of that.
        if closed := {(kind, id) for (id,) in failed if rows[id]["shape"] is not None}:
            self._fail(
                lambda change: any(
                    key in closed and each.shape is not None
                    for key, each in change.passages.items()
                )
            )

    def _count(self, connection: sa.Connection) -> None:
        deltas: dict[CounterKey, int] = collections.defaultdict(int)
        ceilings: dict[CounterKey, int] = {}
        guarded: set[CounterKey] = set()
        for change in self._changes.values():
            ceilings |= change.ceilings
            guarded.update(_guarded(change))
            for key, delta in change.deltas.items():
                deltas[key] += delta
        keys = sorted(deltas.keys() | ceilings.keys())
        # A host's counters come from its inventory. The others are made when first needed.
        new = [
            {"scope": key[0], "name": key[1], "used": 0, "ceiling": charges.UNLIMITED}
            for key in keys
            if key in ceilings or not key[0].startswith(charges.HOST)
        ]
        self._statements.ensure_counter.run(connection, new, self._careful)
        rows = [
            {
                "scope": key[0],
                "name": key[1],
                "delta": deltas[key],
                "ceiling": ceilings.get(key),
                "guards": int(key in guarded),
            }
            for key in keys
        ]
        failed = self._statements.count.run(connection, rows, self._careful)
        if full := failed & guarded:
            if culprits := self._without_room(connection, full, ceilings):
                raise _Failed(culprits)
            # Another writer has made room since, so let them all decide again.
            self._fail(lambda change: not full.isdisjoint(_guarded(change)))
        c = schema.counters.c
        for scope, name in (key for change in self._changes.values() for key in change.spent):
            unused = (c.scope == scope, c.name == name, c.used == 0)
            connection.execute(schema.counters.delete().where(*unused))

    def _without_room(
        self, connection: sa.Connection, full: set[CounterKey], ceilings: dict[CounterKey, int]
    ) -> set[int]:
        """First come, first served. It only picks whom to leave out: the rest are guarded again."""
        room = dict.fromkeys(full, 0)
        there = schema.counters.c.scope.in_({scope for scope, _ in full})
        for scope, name, used, ceiling in connection.execute(schema.counters.select().where(there)):
            room[scope, name] = ceilings.get((scope, name), ceiling) - used
        culprits = set()
        for index, change in self._changes.items():
            if any(change.deltas[key] > room[key] for key in full.intersection(_guarded(change))):
                culprits.add(index)
            else:
                for key in full.intersection(change.deltas):
                    room[key] -= change.deltas[key]
        return culprits


def _guarded(change: Change) -> list[CounterKey]:
    return [k for k, n in change.deltas.items() if n > 0 and not k[0].startswith(change.unguarded)]


def _by_kind(records: Iterable[Record]) -> dict[type[Record], list[Record]]:
    found = collections.defaultdict(list)
    for record in records:
        found[type(record)].append(record)
    return found

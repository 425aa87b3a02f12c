"""Group commit: many changes in one transaction, each of them still all or nothing."""

import collections
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from reserver.ledger import schema
from reserver.ledger.bulk import UnidentifiedFailure
from reserver.ledger.database import Database
from reserver.ledger.statements import Statements
from reserver.model.storage import charges
from reserver.model.storage.records import Record, VersionedRecord
from reserver.model.storage.write_set import CounterKey, RecordKey, WriteSet

_by_id = operator.attrgetter("id")


class _Failed(Exception):
    """These changes, by index, failed a guard. Raising it rolls the transaction back."""

    def __init__(self, culprits: set[int]) -> None:
        self.culprits = culprits


def commit(
    database: Database, statements: Statements, write_sets: Sequence[WriteSet]
) -> list[bool]:
    """Whether each change was written. One that was not lost a race, and may be decided again."""
    written = [False] * len(write_sets)
    batches = _without_overlap(write_sets)
    identify = False
    while batches:
        batch = batches.pop(0)
        try:
            database.write(
                _Transaction(statements, {i: write_sets[i] for i in batch}, identify).run
            )
        except UnidentifiedFailure:
            identify = True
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


def _without_overlap(write_sets: Sequence[WriteSet]) -> list[list[int]]:
    """One statement writes a row once, under one guard. A change that needs more goes alone."""
    together: list[int] = []
    alone: list[list[int]] = []
    taken: set[str] = set()
    versions: dict[RecordKey, int] = {}
    for index, writes in enumerate(write_sets):
        rows = [each.id for each in (*writes.updates, *writes.deletes)]
        other_version = any(
            each.version is not None and versions.setdefault(key, each.version) != each.version
            for key, each in writes.version_checks.items()
        )
        if writes.edits or other_version or not taken.isdisjoint(rows):
            alone.append([index])
        else:
            together.append(index)
            taken.update(rows)
    return [together, *alone] if together else alone


class _Transaction:
    """Writes the tables in one fixed order, and each table's rows by key, against deadlocks."""

    def __init__(
        self, statements: Statements, write_sets: dict[int, WriteSet], identify: bool
    ) -> None:
        self._statements, self._changes, self._identify = statements, write_sets, identify

    def run(self, connection: sa.Connection) -> None:
        write_sets = self._changes.values()
        inserts = _by_kind(record for writes in write_sets for record in writes.inserts)
        updates = _by_kind(record for writes in write_sets for record in writes.updates)
        deletes = _by_kind(record for writes in write_sets for record in writes.deletes)
        for kind in schema.TABLES:
            self._statements.insert[kind].run(connection, inserts[kind], self._identify)
            if issubclass(kind, VersionedRecord):
                self._edit(connection, kind)
                self._pass(connection, kind)
            elif failed := self._statements.update[kind].run(
                connection, sorted(updates[kind], key=_by_id), self._identify
            ):
                self._fail(lambda writes, f=failed: any((r.id,) in f for r in writes.updates))
            doomed = sorted(deletes[kind], key=_by_id)
            if failed := self._statements.delete[kind].run(connection, doomed, self._identify):
                self._fail(lambda writes, f=failed: any((r.id,) in f for r in writes.deletes))
        self._count(connection)

    def _fail(self, is_culprit: Callable[..., object]) -> None:
        culprits = {index for index, writes in self._changes.items() if is_culprit(writes)}
        assert culprits
        raise _Failed(culprits)

    def _edit(self, connection: sa.Connection, kind: type[VersionedRecord]) -> None:
        rows = [
            msgspec.structs.asdict(edit.record)
            | {"was_version": edit.was_version, "was_rev": edit.was_rev}
            for writes in self._changes.values()
            for edit in writes.edits
            if type(edit.record) is kind
        ]
        rows.sort(key=operator.itemgetter("id"))
        if self._statements.edit[kind].run(connection, rows, self._identify):
            self._fail(lambda writes: writes.edits)

    def _pass(self, connection: sa.Connection, kind: type[VersionedRecord]) -> None:
        rows: dict[str, dict[str, Any]] = {}
        for writes in self._changes.values():
            for (of, id), check_version in writes.version_checks.items():
                if of is not kind:
                    continue
                row = rows.get(id)
                if row is None:
                    row = rows[id] = {
                        "id": id,
                        "version": None,
                        "times": 0,
                        "blames": 0,
                        "blame": None,
                    }
                row["times"] += 1
                if check_version.version is not None:
                    row["version"] = check_version.version
                if check_version.blame is not None:
                    row["blames"] += 1
                    row["blame"] = check_version.blame
        ordered = [rows[id] for id in sorted(rows)]
        failed = self._statements.check_version[kind].run(connection, ordered, self._identify)
        # With no shape to check, only a deleted gate fails, and nobody needs to hear of that.
        if closed := {(kind, id) for (id,) in failed if rows[id]["version"] is not None}:
            self._fail(
                lambda writes: any(
                    key in closed and each.version is not None
                    for key, each in writes.version_checks.items()
                )
            )

    def _count(self, connection: sa.Connection) -> None:
        deltas: dict[CounterKey, int] = collections.defaultdict(int)
        ceilings: dict[CounterKey, int] = {}
        guarded: set[CounterKey] = set()
        for writes in self._changes.values():
            ceilings |= writes.ceilings
            guarded.update(_guarded(writes))
            for key, delta in writes.deltas.items():
                deltas[key] += delta
        keys = sorted(deltas.keys() | ceilings.keys())
        # A host's counters come from its inventory. The others are made when first needed.
        new = [
            {"scope": key[0], "name": key[1], "used": 0, "ceiling": charges.UNLIMITED}
            for key in keys
            if key in ceilings or not key[0].startswith(charges.HOST)
        ]
        self._statements.ensure_counter.run(connection, new, self._identify)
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
        failed = self._statements.count.run(connection, rows, self._identify)
        if full := failed & guarded:
            if culprits := self._without_room(connection, full, ceilings):
                raise _Failed(culprits)
            # Another writer has made room since, so let them all decide again.
            self._fail(lambda writes: not full.isdisjoint(_guarded(writes)))
        c = schema.counters.c
        for scope, name in (
            key for writes in self._changes.values() for key in writes.unused_counters
        ):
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
        for index, writes in self._changes.items():
            if any(writes.deltas[key] > room[key] for key in full.intersection(_guarded(writes))):
                culprits.add(index)
            else:
                for key in full.intersection(writes.deltas):
                    room[key] -= writes.deltas[key]
        return culprits


def _guarded(writes: WriteSet) -> list[CounterKey]:
    return [k for k, n in writes.deltas.items() if n > 0 and not k[0].startswith(writes.unguarded)]


def _by_kind(records: Iterable[Record]) -> dict[type[Record], list[Record]]:
    found = collections.defaultdict(list)
    for record in records:
        found[type(record)].append(record)
    return found

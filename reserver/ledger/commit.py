"""Group commit: many write sets share one transaction, and each is still all or nothing."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from reserver.ledger import codec, demands, locks, schema
from reserver.ledger.bulk import UnidentifiedFailure
from reserver.ledger.database import Database, LockTimeout
from reserver.ledger.queries.rows import PAGE
from reserver.ledger.reader import Reader
from reserver.ledger.statements import Statements, update_row
from reserver.model.storage import charges
from reserver.model.storage.records import (
    InstanceRecord,
    IntervalRecord,
    ProviderRecord,
    Record,
    ReservationRecord,
    VersionedRecord,
)
from reserver.model.storage.write_set import CounterKey, RecordKey, WriteSet

_by_id = operator.attrgetter("id")


class _GuardFailed(Exception):
    """The write sets at these indexes failed a guard. Raising this rolls the transaction back."""

    def __init__(self, indexes: set[int]) -> None:
        self.indexes = indexes


def commit(
    database: Database,
    statements: Statements,
    write_sets: Sequence[WriteSet],
    locked: set[str] | None = None,
) -> list[bool]:
    """Return whether each write set was written. If not, it lost a race and may be redone.

    With `locked`, a write set does not wait for counters that another transaction keeps locked.
    It is left out, and so is any other that needs a scope in that set, to which these are added.
    """
    written = [False] * len(write_sets)
    batches = _without_overlap(write_sets)
    identify = False  # whether to use the slower statements that say which row failed
    patient = locked is None
    taken: set[tuple[str, int]] = set()  # a second update to one of these is sure to fail its guard
    while batches:
        batch = {
            i: write_sets[i]
            for i in batches.pop(0)
            if not (taken and taken.intersection(_old_revs(write_sets[i])))
            if not (locked and locked & write_sets[i].scopes())
        }
        if not batch:
            continue
        try:
            work = functools.partial(_write, database, statements, batch, identify)
            stored = database.write(work, patient)
        except UnidentifiedFailure:
            identify = True
            batches.insert(0, [*batch])
        except LockTimeout:
            assert locked is not None
            found = locks.among(database, {s for writes in batch.values() for s in writes.scopes()})
            locked |= found
            patient = not found  # then it is some other row, or a whole table
            batches.insert(0, [*batch])
        except _GuardFailed as failed:
            batches.insert(0, [i for i in batch if i not in failed.indexes])
        except sa.exc.IntegrityError as error:
            if "reservations_due" in str(error.orig):
                raise  # that CHECK fails only through a bug, never through a lost race
            # A duplicate key: halve the batch to find the write set that has it.
            if len(batch) > 1:
                batches[:0] = [[*batch][: len(batch) // 2], [*batch][len(batch) // 2 :]]
        else:
            for i in stored:
                written[i] = True
                taken.update(_old_revs(batch[i]) if batches else ())
    return written


def _old_revs(writes: WriteSet) -> list[tuple[str, int]]:
    rows = (r for r in writes.updates if isinstance(r, ReservationRecord | InstanceRecord))
    return [(each.id, each.rev - 1 - writes.skipped_revs.get(each.id, 0)) for each in rows]


def _write(
    database: Database,
    statements: Statements,
    write_sets: dict[int, WriteSet],
    identify: bool,
    connection: sa.Connection,
) -> list[int]:
    """Return the indexes of the write sets that were stored.

    A call and its repeat may reach two workers, which then insert the same id or key. The loser
    is left out here, where a duplicate key would have rolled the whole batch back.
    """
    reader = Reader(connection, database.now_ms)
    new = {i: record for i, writes in write_sets.items() if (record := _new_boot(writes))}
    rows = sorted(new.values(), key=lambda each: (each.project, each.key or each.id))
    repeats = {id for (id,) in statements.ensure_reservation.run(connection, rows, identify)}
    if database.dialect != "postgresql":  # which alone says what it has left out
        found = reader.authors(each.id for each in rows)
        repeats = {
            r.id for r in rows if found.get(r.id) != (r.serial, r.owner, codec.text(r.history))
        }
    rest = {
        i: msgspec.structs.replace(writes, inserts=[r for r in writes.inserts if r is not new[i]])
        if i in new
        else writes
        for i, writes in write_sets.items()
        if i not in new or new[i].id not in repeats
    }
    _Transaction(statements, reader, rest, identify).run(connection)
    if unmet := demands.unmet(reader, {i: write_sets[i] for i in rest}):
        raise _GuardFailed(unmet)
    return list(rest)


def _new_boot(writes: WriteSet) -> ReservationRecord | None:
    new = (each for each in writes.inserts if isinstance(each, ReservationRecord))
    return next((each for each in new if each.kind == "boot"), None)


def _without_overlap(write_sets: Sequence[WriteSet]) -> list[list[int]]:
    """A statement writes each row once under one guard, so overlapping write sets go alone."""
    together: list[int] = []
    alone: list[list[int]] = []
    taken: set[str] = set()
    versions: dict[RecordKey, int] = {}
    for index, writes in enumerate(write_sets):
        new = _new_boot(writes)
        rows = [each.id for each in (*writes.updates, *writes.deletes, *([new] if new else ()))]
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
    """Writes the tables in a fixed order, and each table's rows by key, to avoid deadlocks."""

    def __init__(
        self,
        statements: Statements,
        reader: Reader,
        write_sets: dict[int, WriteSet],
        identify: bool,
    ) -> None:
        self._reader = reader
        self._statements, self._write_sets, self._identify = statements, write_sets, identify

    def run(self, connection: sa.Connection) -> None:
        statements, write_sets = self._statements, self._write_sets.values()
        inserts = _by_kind(record for writes in write_sets for record in writes.inserts)
        updates = _by_kind(record for writes in write_sets for record in writes.updates)
        deletes = _by_kind(record for writes in write_sets for record in writes.deletes)
        skipped = {id: n for writes in write_sets for id, n in writes.skipped_revs.items()}
        kinds = {*inserts, *updates, *deletes}
        for writes in write_sets:
            kinds.update(type(each.record) for each in writes.edits)
            kinds.update(kind for kind, _ in writes.version_checks)
        for kind in filter(kinds.__contains__, schema.TABLES):
            if kind is ProviderRecord:  # Its name is unique, and may pass to another in this write.
                self._delete(connection, kind, deletes.pop(kind, []))
            statements.insert[kind].run(connection, inserts[kind], self._identify)
            if issubclass(kind, VersionedRecord):
                self._edit(connection, kind)
                self._check_versions(connection, kind)
            else:
                records = sorted(updates[kind], key=_by_id)
                rows = [update_row(each, skipped.get(each.id, 0)) for each in records]
                if failed := statements.update[kind].run(connection, rows, self._identify):
                    self._fail(lambda writes, f=failed: any((r.id,) in f for r in writes.updates))
            self._delete(connection, kind, deletes[kind])
        self._replace_intervals(connection)
        self._update_counters(connection)

    def _replace_intervals(self, connection: sa.Connection) -> None:
        """They need no guard of their own, since their owner's row has one."""
        rows = {id: row for each in self._write_sets.values() for id, row in each.intervals.items()}
        ids = sorted(rows)
        for start in range(0, len(ids), PAGE):
            among = schema.intervals.c.id.in_(ids[start : start + PAGE])
            connection.execute(schema.intervals.delete().where(among))
        new = [row for id in ids if (row := rows[id])]
        self._statements.insert[IntervalRecord].run(connection, new, self._identify)

    def _delete(self, connection: sa.Connection, kind: type[Record], rows: list[Record]) -> None:
        rows = sorted(rows, key=_by_id)
        if failed := self._statements.delete[kind].run(connection, rows, self._identify):
            self._fail(lambda writes: any((each.id,) in failed for each in writes.deletes))

    def _fail(self, has_failed: Callable[..., object]) -> None:
        indexes = {index for index, writes in self._write_sets.items() if has_failed(writes)}
        assert indexes
        raise _GuardFailed(indexes)

    def _edit(self, connection: sa.Connection, kind: type[VersionedRecord]) -> None:
        rows = [
            msgspec.structs.asdict(edit.record)
            | {"was_version": edit.was_version, "was_rev": edit.was_rev}
            for writes in self._write_sets.values()
            for edit in writes.edits
            if type(edit.record) is kind
        ]
        rows.sort(key=operator.itemgetter("id"))
        if self._statements.edit[kind].run(connection, rows, self._identify):
            self._fail(lambda writes: writes.edits)

    def _check_versions(self, connection: sa.Connection, kind: type[VersionedRecord]) -> None:
        rows: dict[str, dict[str, Any]] = {}
        for writes in self._write_sets.values():
            for (of, id), check in writes.version_checks.items():
                if of is not kind:
                    continue
                empty = {"id": id, "version": None, "times": 0, "failures": 0, "reason": None}
                row = rows.setdefault(id, empty)
                row["times"] += 1
                if check.version is not None:
                    row["version"] = check.version
                if check.blame is not None:
                    row["failures"] += 1
                    row["reason"] = check.blame
        ordered = [rows[id] for id in sorted(rows)]
        failed = self._statements.check_version[kind].run(connection, ordered, self._identify)
        # With no version to check, the update fails only if the row is gone, which is harmless.
        if changed := {(kind, id) for (id,) in failed if rows[id]["version"] is not None}:
            self._fail(
                lambda writes: any(
                    key in changed and each.version is not None
                    for key, each in writes.version_checks.items()
                )
            )

    def _update_counters(self, connection: sa.Connection) -> None:
        deltas: dict[CounterKey, int] = collections.defaultdict(int)
        ceilings: dict[CounterKey, int] = {}
        guarded: set[CounterKey] = set()
        for writes in self._write_sets.values():
            ceilings |= writes.ceilings
            guarded.update(_guarded(writes))
            for key, delta in writes.deltas.items():
                deltas[key] += delta
            for demand in writes.demands:  # Writing these counters locks them.
                for name in demand.names:
                    deltas[demand.scope, name] += 0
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
            if indexes := self._without_room(full, ceilings):
                raise _GuardFailed(indexes)
            # Another writer has made room since, so let them all decide again.
            self._fail(lambda writes: not full.isdisjoint(_guarded(writes)))
        c = schema.counters.c
        for writes in self._write_sets.values():
            for scope, name in writes.unused_counters:
                unused = (c.scope == scope, c.name == name, c.used == 0)
                connection.execute(schema.counters.delete().where(*unused))

    def _without_room(self, full: set[CounterKey], ceilings: dict[CounterKey, int]) -> set[int]:
        """Pick the write sets to leave out, first come, first served. The rest are retried."""
        room = dict.fromkeys(full, 0)
        for scope, counters in self._reader.counters({scope for scope, _ in full}).items():
            for name, each in counters.items():
                room[scope, name] = ceilings.get((scope, name), each.ceiling) - each.used
        indexes = set()
        for index, writes in self._write_sets.items():
            if any(writes.deltas[key] > room[key] for key in full.intersection(_guarded(writes))):
                indexes.add(index)
            else:
                for key in full.intersection(writes.deltas):
                    room[key] -= writes.deltas[key]
        return indexes


def _guarded(writes: WriteSet) -> list[CounterKey]:
    return [k for k, n in writes.deltas.items() if n > 0 and not k[0].startswith(writes.unguarded)]


def _by_kind(records: Iterable[Record]) -> dict[type[Record], list[Record]]:
    found = collections.defaultdict(list)
    for record in records:
        found[type(record)].append(record)
    return found

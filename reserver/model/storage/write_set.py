"""One atomic write to the ledger: rows, and the guards under which they may be written."""

import msgspec

from reserver.model import ids
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import Charges, Record, VersionedRecord

CounterKey = tuple[str, str]  # scope and name
RecordKey = tuple[type[VersionedRecord], str]


class VersionCheck(msgspec.Struct, gc=False):
    """A claim's way through a gate."""

    version: int | None = None  # what the gate's must be; None to free something
    blame: str | None = None  # a host's refusal or silence


class Edit(msgspec.Struct, gc=False):
    record: VersionedRecord
    was_version: int
    was_rev: int | None


class WriteSet(msgspec.Struct):
    """Every write is a Change, and many can share a transaction.

    An update of a reservation or instance holds only if the row's `rev` is one less than the new.
    """

    inserts: list[Record] = []
    updates: list[Record] = []
    deletes: list[Record] = []  # each only if its `rev` is still the same
    edits: list[Edit] = []
    version_checks: dict[RecordKey, VersionCheck] = {}
    deltas: dict[CounterKey, int] = {}
    ceilings: dict[CounterKey, int] = {}
    unused_counters: list[CounterKey] = []  # counters to delete, unless in use
    state_changes: list[StateChange] = []
    # Prefixes of the scopes whose counters this change may raise past their ceilings.
    unguarded: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(
            self.inserts
            or self.updates
            or self.deletes
            or self.edits
            or self.version_checks
            or self.ceilings
            or self.deltas
        )

    def charge(self, charges: Charges, sign: int) -> None:
        deltas = self.deltas
        for scope, counters in charges.items():
            for name, amount in counters.items():
                key = (scope, name)
                if total := deltas.get(key, 0) + sign * amount:
                    deltas[key] = total
                else:
                    deltas.pop(key, None)

    def check_version(self, kind: type[VersionedRecord], id: str) -> VersionCheck:
        return self.version_checks.setdefault((kind, id), VersionCheck())

    def edit(self, record: VersionedRecord, *, alone: bool = False) -> None:
        """Write the gate, and turn back the claims chosen before. `alone`: fail if any passed."""
        self.edits.append(Edit(record, record.version, record.rev if alone else None))
        record.version = ids.number()

"""One atomic write to the ledger: rows, and the guards under which they may be written."""

import msgspec

from reserver.model import ids
from reserver.model.specs.term import PERMANENT, Term
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import Charges, IntervalRecord, Record, VersionedRecord

CounterKey = tuple[str, str]  # scope and name
RecordKey = tuple[type[VersionedRecord], str]


class VersionCheck(msgspec.Struct, gc=False):
    """Raises the `rev` of a host or group, provided that it still has this version."""

    version: int | None = None  # None passes any version, as when room is freed
    blame: str | None = None  # a refusal or silence to count against the host


class Edit(msgspec.Struct, gc=False):
    record: VersionedRecord
    was_version: int
    was_rev: int | None


class Demand(msgspec.Struct, gc=False):
    """These counters must stay within their ceilings for the whole term."""

    scope: str
    names: tuple[str, ...]
    term: Term
    kind: str | None = None  # of the interval that asks, or None if the counters grow now


class WriteSet(msgspec.Struct):
    """It is stored whole or not at all, and many can share a transaction.

    An update of a reservation or instance holds only if the row has the `rev` that was read.
    """

    inserts: list[Record] = []
    updates: list[Record] = []
    skipped_revs: dict[str, int] = {}  # by id; any other update raises `rev` by exactly one
    deletes: list[Record] = []  # each only if its `rev` is still the same
    edits: list[Edit] = []
    version_checks: dict[RecordKey, VersionCheck] = {}
    deltas: dict[CounterKey, int] = {}
    ceilings: dict[CounterKey, int] = {}
    unused_counters: list[CounterKey] = []  # counters to delete, unless in use
    state_changes: list[StateChange] = []
    # Prefixes of the scopes whose counters this write may raise past their ceilings.
    unguarded: tuple[str, ...] = ()
    intervals: dict[str, IntervalRecord | None] = {}  # by id; None removes one
    demands: list[Demand] = []
    # For how long the positive deltas need their room. None if a booking has already got it.
    term: Term | None = PERMANENT
    refusal: str | None = None  # The ledger sets this if a demand was certainly not met.

    def __bool__(self) -> bool:
        return bool(
            self.inserts
            or self.updates
            or self.deletes
            or self.edits
            or self.version_checks
            or self.ceilings
            or self.deltas
            or self.intervals
        )

    def scopes(self) -> set[str]:
        """Those of the counters that it writes."""
        demanded = (each.scope for each in self.demands)
        return {scope for scope, _ in (*self.deltas, *self.ceilings)}.union(demanded)

    def charge(self, charges: Charges, sign: int) -> None:
        deltas = self.deltas
        for scope, counters in charges.items():
            for name, amount in counters.items():
                key = (scope, name)
                if total := deltas.get(key, 0) + sign * amount:
                    deltas[key] = total
                else:
                    deltas.pop(key, None)

    def check_version(
        self, kind: type[VersionedRecord], id: str, version: int | None = None
    ) -> VersionCheck:
        check = self.version_checks.setdefault((kind, id), VersionCheck())
        check.version = check.version if version is None else version
        return check

    def edit(self, record: VersionedRecord, *, alone: bool = False) -> None:
        """Write the record under a new version, so that claims chosen before it are not stored.

        With `alone`, the edit itself fails if any claim has been stored since the record was read.
        """
        self.edits.append(Edit(record, record.version, record.rev if alone else None))
        record.version = ids.number()

"""One atomic write to the ledger: rows, and the guards under which they may be written."""

import msgspec

from reserver.model import ids
from reserver.model.news import News
from reserver.model.records import Charges, Gate, Record

CounterKey = tuple[str, str]  # scope and name
GateKey = tuple[type[Gate], str]


class Passage(msgspec.Struct, gc=False):
    """A claim's way through a gate."""

    shape: int | None = None  # what the gate's must be; None to free something
    blame: str | None = None  # a host's refusal or silence


class Edit(msgspec.Struct, gc=False):
    gate: Gate
    was_shape: int
    was_rev: int | None


class Change(msgspec.Struct):
    """Every write is a Change, and many can share a transaction.

    An update of a reservation or instance holds only if the row's `rev` is one less than the new.
    """

    inserts: list[Record] = []
    updates: list[Record] = []
    deletes: list[Record] = []  # each only if its `rev` is still the same
    edits: list[Edit] = []
    passages: dict[GateKey, Passage] = {}
    deltas: dict[CounterKey, int] = {}
    ceilings: dict[CounterKey, int] = {}
    spent: list[CounterKey] = []  # counters to delete, unless in use
    news: list[News] = []
    # Prefixes of the scopes whose counters this change may raise past their ceilings.
    unguarded: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(
            self.inserts
            or self.updates
            or self.deletes
            or self.edits
            or self.passages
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

    def passage(self, kind: type[Gate], id: str) -> Passage:
        return self.passages.setdefault((kind, id), Passage())

    def edit(self, gate: Gate, *, alone: bool = False) -> None:
        """Write the gate, and turn back the claims chosen before. `alone`: fail if any passed."""
        self.edits.append(Edit(gate, gate.shape, gate.rev if alone else None))
        gate.shape = ids.number()

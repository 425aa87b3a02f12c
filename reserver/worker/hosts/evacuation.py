"""Disables the hosts of an evacuation, and takes that back if the evacuation cannot begin."""

import contextlib
from collections.abc import Iterator

from reserver.errors import Unavailable
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import validation
from reserver.model.storage.records import HostRecord, InstanceRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.queries import lookup


@contextlib.contextmanager
def disabled(ledger: Ledger, names: list[str]) -> Iterator[None]:
    """The hosts are disabled before the plan is made, so that nothing arrives after it."""
    versions, residents = ledger.decide(_disable, names)
    try:
        yield
    except Exception as error:
        undone = False
        with contextlib.suppress(Unavailable):
            undone = ledger.decide(_undo, names, versions, residents)
        if undone:
            raise
        raise Unavailable(
            f"{validation.storable(str(error))}; the hosts stay disabled and some moves may have "
            "begun, so run the command again to finish"
        ) from error


def _disable(reader: Reader, names: list[str]) -> tuple[WriteSet, tuple[dict[str, int], list[str]]]:
    writes = WriteSet()
    for record in lookup.host_records(reader, names):
        if not record.disabled:
            record.disabled = True
            record.disabled_reason = "an operator disabled it in order to evacuate it"
            writes.edit(record)
    versions = {each.record.id: each.record.version for each in writes.edits}
    return writes, (versions, lookup.residents(reader, names))


def _undo(
    reader: Reader, names: list[str], versions: dict[str, int], residents: list[str]
) -> tuple[WriteSet, bool]:
    """Only if nothing is leaving the hosts or has left, and nobody else has edited them since."""
    writes, records = WriteSet(), reader.records(HostRecord, versions)
    if (
        {name: record.version for name, record in records.items()} != versions
        or not set(residents) <= set(lookup.residents(reader, names))
        or any(each.move for each in reader.records(InstanceRecord, residents).values())
    ):
        return writes, False
    for record in records.values():
        record.disabled, record.disabled_reason = False, None
        writes.edit(record)
    return writes, True

"""The traits and resource classes that imports have brought, and that our own libraries lack."""

from collections.abc import Collection, Iterable

from reserver.ledger.reader import Reader
from reserver.model import validation
from reserver.model.specs.host import Host, newer_names
from reserver.model.storage.records import NewerNameRecord


def among(reader: Reader, names: Iterable[str]) -> Collection[str]:
    """Those of the names that an import has brought. Ordinary names cost no query."""
    unknown = validation.newer(names)
    return reader.records(NewerNameRecord, unknown).keys() if unknown else ()


def to_record(reader: Reader, hosts: Iterable[Host]) -> list[NewerNameRecord]:
    names = {name for host in hosts for name in newer_names(host.tree)}
    return [NewerNameRecord(id=each) for each in sorted(names.difference(among(reader, names)))]

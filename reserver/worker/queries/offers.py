"""What the fleet has to offer, whatever is in use."""

from collections.abc import Iterator

from reserver.ledger import codec
from reserver.ledger.reader import Reader
from reserver.model.specs.host import Host, Provider
from reserver.model.storage.records import HostRecord


def distinct_hosts(reader: Reader) -> Iterator[Host]:
    """One host for each different tree."""
    seen: set[str] = set()
    last: Provider | None = None
    for page in reader.scan(HostRecord):
        for record in page:
            # Like hosts share one tree object, and mostly follow each other.
            if record.tree is not last and (text := codec.text(record.tree)) not in seen:
                seen.add(text)
                yield Host(record.id, record.tree)
            last = record.tree

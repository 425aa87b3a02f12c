"""What the fleet has to offer, whatever is in use."""

from collections.abc import Iterator

from reserver.ledger import codec
from reserver.ledger.reader import Reader
from reserver.model.specs.host import Host, Provider
from reserver.model.storage.records import HostRecord
from reserver.worker.queries import pools


def distinct_hosts(reader: Reader) -> Iterator[Host]:
    """Every pool, and then one host for each different tree and choice of pools."""
    known = pools.stored(reader)
    yield from known.by_name.values()
    seen: set[tuple[str, ...]] = set()
    last: Provider | None = None
    text = ""
    for page in reader.scan(HostRecord):
        for record in (each for each in page if not each.is_pool):
            # Like hosts share one tree object, and mostly follow each other.
            if record.tree is not last:
                last, text = record.tree, codec.text(record.tree)
            if (key := (text, *pools.shared_with(known, record))) not in seen:
                seen.add(key)
                yield Host(record.id, record.tree, aggregates=record.aggregates)

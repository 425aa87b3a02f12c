"""Makes a call safe to repeat if a second run would fail, or would say that it did nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import ids
from reserver.model.storage.records import ArchiveRecord
from reserver.model.storage.write_set import WriteSet

T = TypeVar("T")

# A database limits the size of a row. Only a huge import says more, and to repeat it is harmless.
_MOST_BYTES = 2**20


def decide_once(
    ledger: Ledger,
    token: str | None,
    kind: type[T],
    decision: Callable[..., tuple[WriteSet, T]],
    *arguments: Any,
    **settings: Any,
) -> T:
    """Like `Ledger.decide`, but a repeat with the same token only gives the first result again.

    The result is stored in the archive by the same write as the change. That helps even a call
    with no token, whose write is sent again if the database's connection breaks at the commit.
    `settings` are passed on too, but may differ on the worker that gets the repeat.
    """
    id = ids.derived(decision.__name__, token, repr(arguments)) if token else ids.new()

    def decide(reader: Reader) -> tuple[WriteSet, T]:
        if receipt := reader.records(ArchiveRecord, [id]).get(id):
            return WriteSet(), msgspec.convert(receipt.document["result"], kind)
        writes, result = decision(reader, *arguments, **settings)
        document = {"result": msgspec.to_builtins(result)}
        if writes and len(msgspec.json.encode(document)) <= _MOST_BYTES:
            receipt = ArchiveRecord(id=id, project="", at=reader.now(), document=document)
            writes.inserts.append(receipt)
        return writes, result

    return ledger.decide(decide)

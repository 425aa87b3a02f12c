"""Keeps the chunks of large calls and replies in the ledger, until their caller has done."""

from reserver.errors import Unavailable
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import ids
from reserver.model.storage.records import ChunkRecord
from reserver.model.storage.write_set import WriteSet

# Longer than the slowest call with all its repeats. Cleanup then deletes what a caller has left.
_KEPT_MINUTES = 60


class ChunkStore:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def put(self, id: str, number: int, text: str) -> None:
        def put(reader: Reader) -> tuple[WriteSet, None]:
            expires_at = reader.now() + _KEPT_MINUTES * 60_000
            chunk = ChunkRecord(id=ids.derived(id, number), text=text, expires_at=expires_at)
            return WriteSet(inserts=[] if reader.chunks([chunk.id]) else [chunk]), None

        self._ledger.decide(put)

    def get(self, id: str, number: int) -> str:
        found = self._ledger.read(lambda r: r.records(ChunkRecord, [ids.derived(id, number)]))
        for chunk in found.values():
            return chunk.text
        raise Unavailable(
            "some of a large call or of its reply is no longer in the ledger, which keeps it "
            f"for {_KEPT_MINUTES} minutes; make the call again"
        )

    def drop(self, id: str, count: int) -> None:
        own = [ids.derived(id, number) for number in range(count)]
        self._ledger.decide(lambda reader: (WriteSet(deletes=[*reader.chunks(own)]), None))

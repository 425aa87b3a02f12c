"""The agent's memory: each host's epoch and use, and the newest order seen for each claim."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import msgspec

from reserver.compute.store import Store
from reserver.model.specs.host import Allocations

NO_VERSION = -1  # older than every order

_SCHEMA = (
    """CREATE TABLE hosts (
        host TEXT PRIMARY KEY, epoch TEXT, fenced INTEGER NOT NULL,
        used BLOB NOT NULL, tombstones INTEGER NOT NULL
    ) WITHOUT ROWID""",
    # `counted` is in the key, so that listing a host's claims never reads its tombstones.
    # Rows lie in order of arrival, so that a batch of orders writes few pages.
    """CREATE TABLE claims (
        host TEXT, counted INTEGER, claim TEXT, version INTEGER NOT NULL,
        instance TEXT NOT NULL, share BLOB, UNIQUE (host, counted, claim)
    )""",
)
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Allocations).decode


class Entry(msgspec.Struct, frozen=True):
    claim: str
    version: int
    instance: str
    # What the books count for it. None makes it a tombstone, which only turns older orders away.
    share: Allocations | None


@dataclasses.dataclass(slots=True)
class Account:
    """A host's line in the journal. It is true only while the lock that it was read under lasts."""

    host: str
    epoch: str | None = None  # None: not registered, so it serves nothing
    fenced: bool = False
    # The sum of its entries' shares, kept so that admitting a claim reads no other claim.
    used: Allocations = dataclasses.field(default_factory=dict)
    tombstones: int = 0

    def count(self, entry: Entry, sign: int) -> None:
        if entry.share is None:
            self.tombstones += sign
            return
        for path, resources in entry.share.items():
            used = self.used.setdefault(path, {})
            for resource, amount in resources.items():
                used[resource] = used.get(resource, 0) + sign * amount


class Journal:
    """Read under `locked()` and write under `transaction()`. Nothing is cached."""

    def __init__(self, folder: Path | None) -> None:
        self._store = Store(folder / "journal.sqlite" if folder else None, _SCHEMA, durable=True)
        self._db = self._store.db
        self.locked = self._store.locked
        self.transaction = self._store.transaction

    def account(self, host: str) -> Account:
        row = self._db.execute(
            "SELECT epoch, fenced, used, tombstones FROM hosts WHERE host = ?", (host,)
        ).fetchone()
        if row is None:
            return Account(host)
        return Account(host, row[0], bool(row[1]), _decode(row[2]), row[3])

    def hosts(self) -> list[str]:
        with self.transaction():
            return [host for (host,) in self._db.execute("SELECT host FROM hosts")]

    def save(self, accounts: Iterable[Account]) -> None:
        self._db.executemany(
            "INSERT OR REPLACE INTO hosts VALUES (?, ?, ?, ?, ?)",
            [(a.host, a.epoch, int(a.fenced), _encode(a.used), a.tombstones) for a in accounts],
        )

    def entry(self, host: str, claim: str) -> Entry | None:
        row = self._db.execute(
            "SELECT version, instance, share FROM claims"
            " WHERE host = ? AND counted IN (0, 1) AND claim = ?",
            (host, claim),
        ).fetchone()
        return row and Entry(claim, row[0], row[1], row[2] and _decode(row[2]))

    def counted(self, host: str) -> list[Entry]:
        rows = self._db.execute(
            "SELECT claim, version, instance, share FROM claims WHERE host = ? AND counted = 1",
            (host,),
        )
        return [Entry(row[0], row[1], row[2], _decode(row[3])) for row in rows]

    def write(self, account: Account, old: Entry | None, new: Entry) -> bool:
        """Put `new` in the place of `old`. True: the account changed, so `save` it."""
        host, counted = account.host, int(new.share is not None)
        if old and old.share == new.share:
            if old != new:
                self._db.execute(
                    "UPDATE claims SET version = ?, instance = ?"
                    " WHERE host = ? AND counted = ? AND claim = ?",
                    (new.version, new.instance, host, counted, new.claim),
                )
            return False
        if old:
            self._db.execute(
                "DELETE FROM claims WHERE host = ? AND counted = ? AND claim = ?",
                (host, int(old.share is not None), old.claim),
            )
            account.count(old, -1)
        share = _encode(new.share) if counted else None
        self._db.execute(
            "INSERT INTO claims VALUES (?, ?, ?, ?, ?, ?)",
            (host, counted, new.claim, new.version, new.instance, share),
        )
        account.count(new, +1)
        return True

    def reset(self, host: str, entries: Iterable[Entry]) -> None:
        """Leave the host with no epoch, and with these entries alone."""
        self._db.execute("DELETE FROM claims WHERE host = ?", (host,))
        account = Account(host)
        for entry in entries:
            self.write(account, None, entry)
        self.save([account])

    def close(self) -> None:
        self._store.close()

"""What the agent stores: each host's identity, epoch and usage, and each claim's newest order."""

import dataclasses
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from reserver.compute.sqlite_file import SqliteFile
from reserver.model import ids
from reserver.model.specs.host import Allocations

NO_VERSION = -1  # older than every order

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS hosts (
        host TEXT PRIMARY KEY, epoch TEXT, fenced INTEGER NOT NULL,
        used BLOB NOT NULL, tombstones INTEGER NOT NULL
    ) WITHOUT ROWID""",
    # `counted` is in the key, so that listing a host's claims never reads its tombstones.
    # Rows are stored in order of arrival, so that a batch of orders writes few pages.
    """CREATE TABLE IF NOT EXISTS claims (
        host TEXT, counted INTEGER, claim TEXT, version INTEGER NOT NULL,
        instance TEXT NOT NULL, share BLOB, UNIQUE (host, counted, claim)
    )""",
    # Release 0.1.0 ignores the tables below, so the file's format has not changed.
    """CREATE TABLE IF NOT EXISTS identities (
        host TEXT PRIMARY KEY, identity TEXT, next TEXT
    ) WITHOUT ROWID""",
    "CREATE TABLE IF NOT EXISTS power (claim TEXT UNIQUE, decision TEXT, asked TEXT, cause TEXT)",
)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_encode = msgspec.json.Encoder().encode


class Entry(msgspec.Struct, frozen=True):
    """What the agent remembers of one claim."""

    claim: str
    version: int
    instance: str
    # The resources counted for it. With None it is a tombstone, kept only to reject older orders.
    share: Allocations | None


class PowerMemory(msgspec.Struct, frozen=True):
    """What the agent knows of a guest's power state that its hypervisor does not, or forgets."""

    decision: str | None = None  # the last that was carried out
    asked: str | None = None  # why the agent is stopping it
    cause: str | None = None  # why it is stopped


@dataclasses.dataclass(slots=True)
class HostState:
    """A host's row in the journal. It is valid only until the journal's lock is released."""

    host: str
    epoch: str | None = None  # None while the host is not registered, and so takes no orders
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


class Journal(SqliteFile):
    """Read under `locked()` and write under `transaction()`. Nothing is cached."""

    rebuildable = True  # a host that has no epoch registers, and counts its guests again

    def __init__(self, folder: Path | None) -> None:
        super().__init__(folder / "journal.sqlite" if folder else None, _SCHEMA, durable=True)
        self.location = _location(folder) if folder else ids.new()

    def identity(self, host: str) -> str | None:
        """In a journal of release 0.1.0, the host's epoch stands for it."""
        row = self.db.execute("SELECT identity FROM identities WHERE host = ?", (host,)).fetchone()
        return row[0] if row else self.host_state(host).epoch

    def next_identity(self, host: str) -> str:
        """It stays the same until the ledger is known to have it, as any try may have got there."""
        rows = self.db.execute(
            "INSERT INTO identities VALUES (?, ?, ?)"
            " ON CONFLICT (host) DO UPDATE SET next = coalesce(next, excluded.next)",
            (host, self.identity(host), ids.new()),
        ).execute("SELECT next FROM identities WHERE host = ?", (host,))
        return rows.fetchone()[0]

    def take_next_identity(self, host: str) -> None:
        self.db.execute(
            "UPDATE identities SET identity = next, next = NULL WHERE host = ?", (host,)
        )

    def host_state(self, host: str) -> HostState:
        row = self.db.execute(
            "SELECT epoch, fenced, used, tombstones FROM hosts WHERE host = ?", (host,)
        ).fetchone()
        if row is None:
            return HostState(host)
        return HostState(host, row[0], bool(row[1]), self.allocations(row[2]), row[3])

    def hosts(self) -> list[str]:
        with self.transaction():
            return [host for (host,) in self.db.execute("SELECT host FROM hosts")]

    def save(self, host_states: Iterable[HostState]) -> None:
        self.db.executemany(
            "INSERT OR REPLACE INTO hosts VALUES (?, ?, ?, ?, ?)",
            [(a.host, a.epoch, int(a.fenced), _encode(a.used), a.tombstones) for a in host_states],
        )

    def entry(self, host: str, claim: str) -> Entry | None:
        row = self.db.execute(
            "SELECT version, instance, share FROM claims"
            " WHERE host = ? AND counted IN (0, 1) AND claim = ?",
            (host, claim),
        ).fetchone()
        return row and Entry(claim, row[0], row[1], row[2] and self.allocations(row[2]))

    def counted(self, host: str) -> list[Entry]:
        """The host's entries that are not tombstones."""
        rows = self.db.execute(
            "SELECT claim, version, instance, share FROM claims WHERE host = ? AND counted = 1",
            (host,),
        )
        return [Entry(row[0], row[1], row[2], self.allocations(row[3])) for row in rows]

    def write(self, host_state: HostState, old: Entry | None, new: Entry) -> bool:
        """Replace `old` with `new`. Return True if `host_state` changed and so must be saved."""
        host, counted = host_state.host, int(new.share is not None)
        if old and old.share == new.share:
            if old != new:
                self.db.execute(
                    "UPDATE claims SET version = ?, instance = ?"
                    " WHERE host = ? AND counted = ? AND claim = ?",
                    (new.version, new.instance, host, counted, new.claim),
                )
            return False
        if old:
            self.db.execute(
                "DELETE FROM claims WHERE host = ? AND counted = ? AND claim = ?",
                (host, int(old.share is not None), old.claim),
            )
            host_state.count(old, -1)
        share = _encode(new.share) if counted else None
        self.db.execute(
            "INSERT INTO claims VALUES (?, ?, ?, ?, ?, ?)",
            (host, counted, new.claim, new.version, new.instance, share),
        )
        host_state.count(new, +1)
        return True

    def power(self, claim: str) -> PowerMemory:
        query = "SELECT decision, asked, cause FROM power WHERE claim = ?"
        return PowerMemory(*self.db.execute(query, (claim,)).fetchone() or ())

    def remember(self, claim: str, memory: PowerMemory) -> None:
        row = (claim, memory.decision, memory.asked, memory.cause)
        self.db.execute("INSERT OR REPLACE INTO power VALUES (?, ?, ?, ?)", row)

    def forget_power(self, claim: str) -> None:
        self.db.execute("DELETE FROM power WHERE claim = ?", (claim,))

    def reset(self, host: str, entries: Iterable[Entry]) -> None:
        """Clear the host's epoch, and replace all its entries with these."""
        self.db.execute("DELETE FROM claims WHERE host = ?", (host,))
        host_state = HostState(host)
        for entry in entries:
            self.write(host_state, None, entry)
        self.save([host_state])


def _location(folder: Path) -> str:
    """This folder until the machine next boots. A copy of either has another location."""
    found = folder.stat()
    boot = _BOOT_ID.read_text() if sys.platform == "linux" else ""
    return ids.derived(boot, found.st_dev, found.st_ino)

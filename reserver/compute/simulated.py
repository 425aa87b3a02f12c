"""A hypervisor for any number of hosts, whose guests and disks are rows in a SQLite file."""

from pathlib import Path

import msgspec

from reserver.compute.driver import GuestInfo, Refusal, cannot_shrink, missing_disk
from reserver.compute.sqlite_file import SqliteFile
from reserver.model.messages.orders import GuestState, Order
from reserver.model.specs.host import renamed_allocations, totals

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS guests (
        host TEXT, claim TEXT, instance TEXT NOT NULL,
        state TEXT NOT NULL, disk TEXT NOT NULL, allocations TEXT NOT NULL,
        UNIQUE (host, claim)
    )""",
    "CREATE TABLE IF NOT EXISTS disks (disk TEXT PRIMARY KEY, image TEXT) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS disk_sizes (disk TEXT PRIMARY KEY, gb INTEGER) WITHOUT ROWID",
    """CREATE TRIGGER IF NOT EXISTS forget_size AFTER DELETE ON disks
    BEGIN DELETE FROM disk_sizes WHERE disk = old.disk; END""",
    "CREATE INDEX IF NOT EXISTS guests_by_disk ON guests (disk)",
    # The disks of the latest drops, oldest first.
    """CREATE TABLE IF NOT EXISTS dropped (
        number INTEGER PRIMARY KEY, disk TEXT NOT NULL UNIQUE, erased INTEGER NOT NULL
    )""",
)
DROPS_REMEMBERED = 10_000
_encode = msgspec.json.Encoder().encode


class SimulatedDriver(SqliteFile):
    """It accepts any load and locks no disk, so a test can see an overbooking or a double start.

    All simulated hosts share their disks. If a guest inherits a disk that this file has never
    held, the disk is assumed to come from another simulator.
    """

    def __init__(self, folder: Path | None) -> None:
        super().__init__(folder / "guests.sqlite" if folder else None, _SCHEMA, durable=False)

    batch = SqliteFile.transaction

    def check(self, order: Order) -> None:
        with self.locked():
            self._require_disk(order)
            larger = self.db.execute(
                "SELECT gb FROM disk_sizes WHERE disk = ? AND gb > ?", (order.disk, _disk_gb(order))
            ).fetchone()
        if larger:
            raise cannot_shrink(larger[0])

    def prepare(self, order: Order) -> None:
        state = self.state(order.host, order.claim)
        if state in ("missing", "stopped"):
            self._boot(order, state, "prepared")

    def start(self, order: Order) -> None:
        resumed = self.db.execute(
            "UPDATE guests SET state = 'running'"
            " WHERE host = ? AND claim = ? AND state != 'stopped'",
            (order.host, order.claim),
        )
        if not resumed.rowcount:
            self._boot(order, self.state(order.host, order.claim), "running")
        if order.inherit:
            self._grow_disk(order)

    def stop(self, order: Order) -> None:
        self.db.execute(
            "UPDATE guests SET state = 'stopped' WHERE host = ? AND claim = ?",
            (order.host, order.claim),
        )

    def drop(self, order: Order) -> None:
        self._remove(order)
        if order.erase:
            self.db.execute("DELETE FROM disks WHERE disk = ?", (order.disk,))
        self._record_drop(order)

    def state(self, host: str, claim: str) -> GuestState:
        row = self.db.execute(
            "SELECT state FROM guests WHERE host = ? AND claim = ?", (host, claim)
        ).fetchone()
        return row[0] if row else "missing"

    def guests(self, host: str) -> list[GuestInfo]:
        rows = self.db.execute(
            "SELECT claim, instance, state, allocations, disk FROM guests WHERE host = ?", (host,)
        )
        return [GuestInfo(row[0], row[1], row[2], self.allocations(row[3]), row[4]) for row in rows]

    def hosts(self) -> list[str]:
        return [host for (host,) in self.db.execute("SELECT DISTINCT host FROM guests")]

    def rename(self, host: str, claim: str, new_name: str) -> None:
        where = "WHERE host = ? AND claim = ?"
        (text,) = self.db.execute(
            f"SELECT allocations FROM guests {where}", (host, claim)
        ).fetchone()
        allocations = _encode(renamed_allocations(self.allocations(text), new_name)).decode()
        self.db.execute(
            f"UPDATE guests SET host = ?, allocations = ? {where}",
            (new_name, allocations, host, claim),
        )

    def load(self, host: str) -> float | None:
        return None

    def reboot(self, host: str) -> None:
        """Simulate a power cut, after which the host's guests are still defined but stopped."""
        with self.batch():
            self.db.execute("UPDATE guests SET state = 'stopped' WHERE host = ?", (host,))

    def _boot(self, order: Order, before: GuestState, state: GuestState) -> None:
        try:
            if before != "missing" or order.inherit:
                self._require_disk(order)
        except Refusal:
            if state == "prepared":
                self._remove(order)
            raise
        self.db.execute("INSERT OR IGNORE INTO disks VALUES (?, ?)", (order.disk, order.image))
        if not order.inherit:
            self._grow_disk(order)
        allocations = _encode(order.allocations).decode()
        self.db.execute(
            "INSERT INTO guests VALUES (?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (host, claim) DO UPDATE SET state = excluded.state",
            (order.host, order.claim, order.instance, state, order.disk, allocations),
        )

    def _grow_disk(self, order: Order) -> None:
        if size_gb := _disk_gb(order):
            self.db.execute(
                "INSERT INTO disk_sizes VALUES (?, ?)"
                " ON CONFLICT (disk) DO UPDATE SET gb = max(gb, excluded.gb)",
                (order.disk, size_gb),
            )

    def _require_disk(self, order: Order) -> None:
        exists, erased = self.db.execute(
            "SELECT EXISTS (SELECT 1 FROM disks WHERE disk = :disk),"
            " EXISTS (SELECT 1 FROM dropped WHERE disk = :disk AND erased)",
            {"disk": order.disk},
        ).fetchone()
        if not exists and (erased or not order.inherit):
            raise missing_disk(order.disk)

    def _record_drop(self, order: Order) -> None:
        """Also delete old drops and their unused disks, which may have left this simulator."""
        added = self.db.execute(
            "INSERT OR REPLACE INTO dropped (disk, erased) VALUES (:disk,"
            " :erase OR EXISTS (SELECT 1 FROM dropped WHERE disk = :disk AND erased))",
            {"disk": order.disk, "erase": order.erase},
        )
        old = ((added.lastrowid or 0) - DROPS_REMEMBERED,)
        self.db.execute(
            "DELETE FROM disks WHERE disk IN (SELECT disk FROM dropped WHERE number <= ?)"
            " AND NOT EXISTS (SELECT 1 FROM guests WHERE guests.disk = disks.disk)",
            old,
        )
        self.db.execute("DELETE FROM dropped WHERE number <= ?", old)

    def _remove(self, order: Order) -> None:
        self.db.execute(
            "DELETE FROM guests WHERE host = ? AND claim = ?", (order.host, order.claim)
        )


def _disk_gb(order: Order) -> int | None:
    return totals(order.allocations).get("DISK_GB")

"""A hypervisor for any number of hosts, whose guests and disks are rows in a SQLite file."""

from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from reserver.compute.driver import Found, Refusal
from reserver.compute.store import Store
from reserver.model.messages.orders import GuestState, Order
from reserver.model.specs.host import Allocations

_SCHEMA = (
    """CREATE TABLE guests (
        host TEXT, claim TEXT, instance TEXT NOT NULL,
        state TEXT NOT NULL, disk TEXT NOT NULL, allocations TEXT NOT NULL,
        UNIQUE (host, claim)
    )""",
    "CREATE TABLE disks (disk TEXT PRIMARY KEY, image TEXT) WITHOUT ROWID",
)
_ADDITIONS = (
    "CREATE INDEX IF NOT EXISTS guests_by_disk ON guests (disk)",
    # The disks of the latest drops, oldest first.
    """CREATE TABLE IF NOT EXISTS dropped (
        number INTEGER PRIMARY KEY, disk TEXT NOT NULL UNIQUE, erased INTEGER NOT NULL
    )""",
)
DROPS_REMEMBERED = 10_000
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Allocations).decode


class SimulatedDriver:
    """It takes any load and locks no disk, so an overbooking or a double start stays there to see.

    All simulated hosts share their disks, so an inherited disk that it has never seen is taken to
    be another simulator's.
    """

    def __init__(self, folder: Path | None) -> None:
        self._store = Store(folder / "guests.sqlite" if folder else None, _SCHEMA, durable=False)
        self._db = self._store.db
        with self.batch():
            for statement in _ADDITIONS:
                self._db.execute(statement)

    def batch(self) -> AbstractContextManager[None]:
        return self._store.transaction()

    def check(self, order: Order) -> None:
        with self._store.locked():
            self._reach(order)

    def prepare(self, order: Order) -> None:
        state = self.state(order.host, order.claim)
        if state in ("missing", "stopped"):
            self._boot(order, state, "prepared")

    def start(self, order: Order) -> None:
        resumed = self._db.execute(
            "UPDATE guests SET state = 'running'"
            " WHERE host = ? AND claim = ? AND state != 'stopped'",
            (order.host, order.claim),
        )
        if not resumed.rowcount:
            self._boot(order, self.state(order.host, order.claim), "running")

    def stop(self, order: Order) -> None:
        self._db.execute(
            "UPDATE guests SET state = 'stopped' WHERE host = ? AND claim = ?",
            (order.host, order.claim),
        )

    def drop(self, order: Order) -> None:
        self._remove(order)
        if order.erase:
            self._db.execute("DELETE FROM disks WHERE disk = ?", (order.disk,))
        self._remember(order)

    def state(self, host: str, claim: str) -> GuestState:
        row = self._db.execute(
            "SELECT state FROM guests WHERE host = ? AND claim = ?", (host, claim)
        ).fetchone()
        return row[0] if row else "missing"

    def guests(self, host: str) -> list[Found]:
        rows = self._db.execute(
            "SELECT claim, instance, state, allocations, disk FROM guests WHERE host = ?", (host,)
        )
        return [Found(row[0], row[1], row[2], _decode(row[3]), row[4]) for row in rows]

    def load(self, host: str) -> float | None:
        return None

    def reboot(self, host: str) -> None:
        """As after a power cut: the host's guests are still defined, and all are stopped."""
        with self.batch():
            self._db.execute("UPDATE guests SET state = 'stopped' WHERE host = ?", (host,))

    def close(self) -> None:
        self._store.close()

    def _boot(self, order: Order, before: GuestState, state: GuestState) -> None:
        try:
            if before != "missing" or order.inherit:
                self._reach(order)
        except Refusal:
            if state == "prepared":
                self._remove(order)
            raise
        self._db.execute("INSERT OR IGNORE INTO disks VALUES (?, ?)", (order.disk, order.image))
        allocations = _encode(order.allocations).decode()
        self._db.execute(
            "INSERT OR REPLACE INTO guests VALUES (?, ?, ?, ?, ?, ?)",
            (order.host, order.claim, order.instance, state, order.disk, allocations),
        )

    def _reach(self, order: Order) -> None:
        there, erased = self._db.execute(
            "SELECT EXISTS (SELECT 1 FROM disks WHERE disk = :disk),"
            " EXISTS (SELECT 1 FROM dropped WHERE disk = :disk AND erased)",
            {"disk": order.disk},
        ).fetchone()
        if not there and (erased or not order.inherit):
            raise Refusal(f"the instance's disk {order.disk} is missing", blameless=True)

    def _remember(self, order: Order) -> None:
        """Forget old drops too: a disk that moved to another simulator is erased only there."""
        added = self._db.execute(
            "INSERT OR REPLACE INTO dropped (disk, erased) VALUES (:disk,"
            " :erase OR EXISTS (SELECT 1 FROM dropped WHERE disk = :disk AND erased))",
            {"disk": order.disk, "erase": order.erase},
        )
        old = ((added.lastrowid or 0) - DROPS_REMEMBERED,)
        self._db.execute(
            "DELETE FROM disks WHERE disk IN (SELECT disk FROM dropped WHERE number <= ?)"
            " AND NOT EXISTS (SELECT 1 FROM guests WHERE guests.disk = disks.disk)",
            old,
        )
        self._db.execute("DELETE FROM dropped WHERE number <= ?", old)

    def _remove(self, order: Order) -> None:
        self._db.execute(
            "DELETE FROM guests WHERE host = ? AND claim = ?", (order.host, order.claim)
        )

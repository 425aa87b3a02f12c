"""A hypervisor for any number of hosts, whose guests and disks are rows in a SQLite file."""

import zlib
from pathlib import Path
from typing import Any

import msgspec

from reserver.compute.driver import GuestInfo, Refusal, cannot_shrink, missing_disk
from reserver.compute.sqlite_file import SqliteFile
from reserver.model import ids
from reserver.model.messages.guests import (
    MIGRATION,
    MISSING,
    Description,
    ForeignGuest,
    GuestDetails,
    GuestState,
)
from reserver.model.messages.orders import Order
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
    # Release 0.1.0 ignores the tables below. Few guests have a row in the first two.
    "CREATE TABLE IF NOT EXISTS causes (claim TEXT PRIMARY KEY, cause TEXT) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS uuids (claim TEXT PRIMARY KEY, uuid TEXT) WITHOUT ROWID",
    """CREATE TRIGGER IF NOT EXISTS forget_guest AFTER DELETE ON guests BEGIN
        DELETE FROM causes WHERE claim = old.claim; DELETE FROM uuids WHERE claim = old.claim;
    END""",
    # The guests that may arrive by migration, each with the order that announced it.
    "CREATE TABLE IF NOT EXISTS incoming (claim TEXT PRIMARY KEY, host TEXT, announced BLOB)",
    """CREATE TABLE IF NOT EXISTS foreign_guests (
        host TEXT, uuid TEXT, name TEXT, state TEXT, allocations TEXT, UNIQUE (host, uuid)
    )""",
    "CREATE TABLE IF NOT EXISTS file (id TEXT)",
)
_GUESTS = """SELECT claim, instance, state, cause, uuid, allocations, disk
    FROM guests LEFT JOIN causes USING (claim) LEFT JOIN uuids USING (claim) WHERE host = ?"""
DROPS_REMEMBERED = 10_000
_encode = msgspec.json.Encoder().encode


class SimulatedDriver(SqliteFile):
    """It accepts any load and locks no disk, so a test can see an overbooking or a double start.

    All simulated hosts share their disks. If a guest inherits a disk that this file has never
    held, the disk is assumed to come from another simulator. So is a guest whose source says
    that it has sent it.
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
        state = self._state(order)
        if state in ("missing", "stopped"):
            self._boot(order, state, "prepared")

    def start(self, order: Order) -> None:
        if (state := self._state(order)) in ("missing", "stopped"):
            self._boot(order, state, "running")
        else:
            self.set_state(order.host, order.claim, "running")
        if order.inherit:
            self._grow_disk(order)

    def stop(self, order: Order) -> None:
        if self._state(order) in ("prepared", "running"):
            self.set_state(order.host, order.claim, "stopped", "destroyed")

    def drop(self, order: Order) -> None:
        self._remove(order)
        self.db.execute("DELETE FROM incoming WHERE claim = ?", (order.claim,))
        if order.erase:
            self.db.execute("DELETE FROM disks WHERE disk = ?", (order.disk,))
        self._record_drop(order)

    def receive(self, order: Order) -> str:
        row = (order.claim, order.host, _encode(order))
        self.db.execute("INSERT OR REPLACE INTO incoming VALUES (?, ?, ?)", row)
        return f"{self._file_id()} {order.claim}"

    def migrate(self, order: Order) -> None:
        guest = self.details(order.host, order.claim)
        if guest.state == "missing":
            return
        if not guest.is_alive:
            raise Refusal("the guest is not running")
        file, _, claim = (order.target or "").partition(" ")
        if file != self._file_id():  # another simulator's, which may never take it up
            self.set_state(order.host, order.claim, "prepared", MIGRATION)
        elif self._arrive(claim, guest):
            self._remove(order)
        else:
            raise Refusal("the destination does not expect the guest")

    def end_migration(self, order: Order) -> None:
        if order.purpose == "sent" and not self._is_in_use(order):
            self._arrive(order.claim, GuestDetails())
        self.db.execute("DELETE FROM incoming WHERE claim = ?", (order.claim,))

    def adopt(self, order: Order) -> None:
        key = (order.host, order.uuid or order.instance)
        where = "FROM foreign_guests WHERE host = ? AND uuid = ?"
        if found := self.db.execute(f"SELECT state {where}", key).fetchone():
            self.db.execute(f"DELETE {where}", key)
            self._boot(order, "missing", found[0])
        elif self._state(order) == "missing":
            raise Refusal(f"the host has no guest with the UUID {key[1]}")

    def details(self, host: str, claim: str) -> GuestDetails:
        row = self.db.execute(f"{_GUESTS} AND claim = ?", (host, claim)).fetchone()
        return _details(*row[1:5]) if row else MISSING

    def describe(self, host: str, claim: str) -> Description:
        for guest in self.guests(host):
            if guest.claim == claim:
                console = f"This guest on {host} is simulated, so nothing runs in it.\n"
                return Description(f"vm-{claim[:8]}", guest.allocations, guest.disk, console)
        raise Refusal("the guest is missing")

    def guests(self, host: str) -> list[GuestInfo]:
        return [
            GuestInfo(row[0], row[1], _details(*row[1:5]), self.allocations(row[5]), row[6])
            for row in self.db.execute(_GUESTS, (host,))
        ]

    def foreign(self, host: str) -> list[ForeignGuest]:
        query = "SELECT name, state, uuid, allocations FROM foreign_guests WHERE host = ?"
        return [
            ForeignGuest(name, GuestDetails(state, uuid=uuid, size=self.allocations(size)))
            for name, state, uuid, size in self.db.execute(query, (host,))
        ]

    def has_changed(self) -> bool:
        return False  # only orders change its guests

    def set_state(self, host: str, claim: str, state: GuestState, cause: str | None = None) -> None:
        update = "UPDATE guests SET state = ? WHERE host = ? AND claim = ?"
        if self.db.execute(update, (state, host, claim)).rowcount and cause:
            self.db.execute("INSERT OR REPLACE INTO causes VALUES (?, ?)", (claim, cause))
        else:
            self.db.execute("DELETE FROM causes WHERE claim = ?", (claim,))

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
            for guest in self.guests(host):
                self.set_state(host, guest.claim, "stopped")
            self.db.execute("DELETE FROM incoming WHERE host = ?", (host,))

    def _state(self, order: Order) -> GuestState:
        query = "SELECT state FROM guests WHERE host = ? AND claim = ?"
        row = self.db.execute(query, (order.host, order.claim)).fetchone()
        return row[0] if row else "missing"

    def _file_id(self) -> str:
        self.db.execute(
            "INSERT INTO file SELECT ? WHERE NOT EXISTS (SELECT 1 FROM file)", (ids.new(),)
        )
        return self.db.execute("SELECT id FROM file").fetchone()[0]

    def _arrive(self, claim: str, guest: GuestDetails) -> bool:
        row = self.db.execute("SELECT announced FROM incoming WHERE claim = ?", (claim,)).fetchone()
        if row:
            order = msgspec.json.decode(row[0], type=Order)
            self._boot(order, "missing", guest.state)
            self.set_state(order.host, claim, guest.state, guest.cause)
        return bool(row)

    def _is_in_use(self, order: Order) -> bool:
        """Whether a guest here has the disk. Then no other simulator can have sent one."""
        query = "SELECT 1 FROM guests WHERE disk = ?"
        return bool(self.db.execute(query, (order.disk,)).fetchone())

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
        if before != "missing":
            self.set_state(order.host, order.claim, state)
        elif order.uuid not in (None, order.instance):
            self.db.execute("INSERT OR REPLACE INTO uuids VALUES (?, ?)", (order.claim, order.uuid))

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


def _details(instance: str, state: Any, cause: str | None, uuid: str | None) -> GuestDetails:
    number = zlib.crc32(instance.encode())
    address = f"10.{number >> 16 & 255}.{number >> 8 & 255}.{number % 254 + 1}"
    return GuestDetails(state, cause, (address,) if state == "running" else (), uuid)

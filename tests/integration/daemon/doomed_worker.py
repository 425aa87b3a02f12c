"""reserver-worker, but it dies by SIGKILL just after storing state S of the key `die-in-S`."""

import os
import signal

from reserver.cmd import daemons
from reserver.ledger.store import Ledger
from reserver.model.storage.records import ReservationRecord

_write = Ledger.write


def write(self, changes, *others):
    # A boot is stored as `pending` only if its first write loses a race.
    new = [
        row for change in changes for row in change.inserts if isinstance(row, ReservationRecord)
    ]
    if any(row.key == "die-in-pending" and row.state != "pending" for row in new):
        return [False] * len(changes)
    written = _write(self, changes, *others)
    for change, held in zip(changes, written, strict=True):
        for row in (*change.inserts, *change.updates):
            if held and isinstance(row, ReservationRecord) and row.key == f"die-in-{row.state}":
                os.kill(os.getpid(), signal.SIGKILL)
    return written


if __name__ == "__main__":
    Ledger.write = write
    daemons.worker()

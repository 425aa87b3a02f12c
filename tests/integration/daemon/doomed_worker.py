"""reserver-worker, but it dies by SIGKILL just after storing state S of the key `die-in-S`."""

import os
import signal

from reserver.cmd import daemons
from reserver.ledger.store import Ledger
from reserver.model.storage.records import ReservationRecord

_write = Ledger.write


def write(self, changes):
    written = _write(self, changes)
    for change, held in zip(changes, written, strict=True):
        for row in (*change.inserts, *change.updates):
            if held and isinstance(row, ReservationRecord) and row.key == f"die-in-{row.state}":
                os.kill(os.getpid(), signal.SIGKILL)
    return written


if __name__ == "__main__":
    Ledger.write = write
    daemons.worker()

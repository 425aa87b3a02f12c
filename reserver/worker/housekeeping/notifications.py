"""Sends notifications. Each was stored in the same transaction as the change that it announces."""

import functools
from collections.abc import Callable

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.storage.records import NotificationRecord
from reserver.model.storage.write_set import WriteSet

BATCH = 200


def send_some(ledger: Ledger, send: Callable[[NotificationRecord], None], lease_ms: int) -> bool:
    """Returns whether more may be left. Rows are deleted after sending, so a crash loses none."""
    leased = ledger.decide(functools.partial(_lease_batch, lease_ms))
    sent = 0
    try:
        for notification in leased:
            send(notification)
            sent += 1
            # Stop before the lease ends, or slow senders would keep taking each other's batch.
            if ledger.now() >= notification.due_at - lease_ms // 2:
                break
    finally:
        for notification in leased[sent:]:
            notification.due_at, notification.rev = 0, notification.rev + 1
        if leased:
            ledger.write([WriteSet(deletes=[*leased[:sent]], updates=[*leased[sent:]])])
    return len(leased) == BATCH or sent < len(leased)


def _lease_batch(lease_ms: int, reader: Reader) -> tuple[WriteSet, list[NotificationRecord]]:
    now = reader.now()
    leased = reader.due_notifications(now, BATCH)
    for notification in leased:
        notification.due_at, notification.rev = now + lease_ms, notification.rev + 1
    return WriteSet(updates=[*leased]), leased

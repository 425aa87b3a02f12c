"""Sends the notifications that were stored together with their changes."""

import functools
from collections.abc import Callable

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.storage.records import NotificationRecord
from reserver.model.storage.write_set import WriteSet

BATCH = 200


def send_some(ledger: Ledger, send: Callable[[NotificationRecord], None], lease_ms: int) -> bool:
    """Whether there may be more. A row goes once it is sent, so a crash can only repeat one."""
    taken = ledger.decide(functools.partial(_take, lease_ms))
    sent = 0
    try:
        for notification in taken:
            send(notification)
            sent += 1
            # Senders that outstay their leases would take a batch from each other for ever.
            if ledger.now() >= notification.due_at - lease_ms // 2:
                break
    finally:
        for notification in taken[sent:]:
            notification.due_at, notification.rev = 0, notification.rev + 1
        if taken:
            ledger.write([WriteSet(deletes=[*taken[:sent]], updates=[*taken[sent:]])])
    return len(taken) == BATCH or sent < len(taken)


def _take(lease_ms: int, reader: Reader) -> tuple[WriteSet, list[NotificationRecord]]:
    now = reader.now()
    taken = reader.due_notifications(now, BATCH)
    for notification in taken:
        notification.due_at, notification.rev = now + lease_ms, notification.rev + 1
    return WriteSet(updates=[*taken]), taken

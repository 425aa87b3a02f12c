"""Sends the notifications that were stored together with their changes."""

import functools
from collections.abc import Callable

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.change import Change
from reserver.model.records import NoticeRecord

BATCH = 200


def send_some(ledger: Ledger, send: Callable[[NoticeRecord], None], lease_ms: int) -> bool:
    """Whether there may be more. A row goes once it is sent, so a crash can only repeat one."""
    taken = ledger.decide(functools.partial(_take, lease_ms))
    sent = 0
    try:
        for notice in taken:
            send(notice)
            sent += 1
            # Senders that outstay their leases would take a batch from each other for ever.
            if ledger.now() >= notice.due_at - lease_ms // 2:
                break
    finally:
        for notice in taken[sent:]:
            notice.due_at, notice.rev = 0, notice.rev + 1
        if taken:
            ledger.write([Change(deletes=[*taken[:sent]], updates=[*taken[sent:]])])
    return len(taken) == BATCH or sent < len(taken)


def _take(lease_ms: int, reader: Reader) -> tuple[Change, list[NoticeRecord]]:
    now = reader.now()
    taken = reader.due_notices(now, BATCH)
    for notice in taken:
        notice.due_at, notice.rev = now + lease_ms, notice.rev + 1
    return Change(updates=[*taken]), taken

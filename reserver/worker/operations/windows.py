"""What the operations on bookings and on maintenance windows have in common."""

from collections.abc import Callable
from typing import TypeVar

from reserver.errors import Refused, Unavailable
from reserver.ledger.database import LOCK_SECONDS
from reserver.model.query import PlacementQuery
from reserver.model.storage.records import HostRecord, WindowRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.execution.runner import Runner
from reserver.worker.scheduling.selection_batch import SelectionBatch

T = TypeVar("T")

_TRIES = 100


def decide(
    runner: Runner,
    queries: list[PlacementQuery],
    decision: Callable[[SelectionBatch], tuple[WriteSet, T]],
    may_be_refused: bool = False,
) -> T:
    """As `Ledger.decide`, on an exact host cache.

    With `may_be_refused`, the decision leaves it to the ledger to say whether there is room.
    """
    for tried in range(_TRIES):
        writes, result = runner.selector.rehearse(queries, decision)
        if not writes:
            return result
        stored = runner.records.write(writes)
        runner.selector.invalidate(id for kind, id in writes.version_checks if kind is HostRecord)
        if stored:
            return result
        if writes.refusal and may_be_refused:
            raise Refused(writes.refusal)
        if (unlocked := runner.records.locks.blocking(writes)) and not unlocked.wait(LOCK_SECONDS):
            break
        runner.loop.sleep(tried / 1000)
    raise Unavailable(
        "other work keeps changing the same records; nothing was changed, so try again"
    )


def close(window: WindowRecord, state: str) -> None:
    window.state, window.live_name, window.due_at = state, None, None

"""What the operations on bookings and on maintenance windows have in common."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from reserver.errors import NotFound, Refused, Unavailable
from reserver.ledger.database import LOCK_SECONDS
from reserver.ledger.reader import Reader
from reserver.model.query import PlacementQuery
from reserver.model.storage.records import HostRecord, WindowRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.execution.runner import Runner
from reserver.worker.scheduling.selection_batch import SelectionBatch

T = TypeVar("T")
W = TypeVar("W", bound=WindowRecord)

TRIES = 100
KEEPS_CHANGING = "other work keeps changing the same records; nothing was changed, so try again"


def decide(
    runner: Runner,
    queries: list[PlacementQuery],
    decision: Callable[[SelectionBatch], tuple[WriteSet, T]],
    may_be_refused: bool = False,
) -> T:
    """As `Ledger.decide`, on an exact host cache.

    With `may_be_refused`, the decision leaves it to the ledger to say whether there is room.
    """
    for tried in range(TRIES):
        writes, result = runner.selector.rehearse(queries, decision)
        if not writes:
            return result
        if write(runner, [writes])[0]:
            return result
        if writes.refusal and may_be_refused:
            raise Refused(writes.refusal)
        if (unlocked := runner.records.locks.blocking(writes)) and not unlocked.wait(LOCK_SECONDS):
            break
        runner.loop.sleep(tried / 1000)
    raise Unavailable(KEEPS_CHANGING)


def read(reader: Reader, kind: type[W], id: str) -> W:
    if (found := reader.records(kind, [id]).get(id)) is None:
        raise NotFound(f"{id} is no longer in the ledger, since it was over and has been archived")
    return found


def write(runner: Runner, write_sets: list[WriteSet]) -> Sequence[bool]:
    written = runner.records.write.many(write_sets)
    checked = (key for each in write_sets for key in each.version_checks)
    runner.selector.invalidate(id for kind, id in checked if kind is HostRecord)
    return written


def close(window: WindowRecord, state: str) -> None:
    window.state, window.live_name, window.due_at = state, None, None

"""A batch on a host cache of its own, so that a long plan holds up none of the worker's loops."""

from collections.abc import Collection, Mapping

from reserver.conf import Settings
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling.host_cache import HostCache
from reserver.worker.scheduling.selection_batch import SelectionBatch


def private_batch(
    ledger: Ledger,
    timeouts: Timeouts,
    settings: Settings,
    strategy: str,
    weighers: Mapping[str, float],
    projects: Collection[str] = (),
) -> SelectionBatch:
    """The operator's filters apply, whatever the strategy. It knows these projects' quotas."""
    cache = HostCache(timeouts)
    cache.timelines.catch_up(ledger.now())
    ledger.read(cache.refresh, True)
    scheduler = Scheduler(cache.snapshot, strategy, settings.filters, weighers)
    quotas = ledger.read(Reader.quotas, projects)
    intervals = ledger.read(Reader.intervals, list(quotas), False)
    return SelectionBatch(scheduler, cache, ledger, timeouts, {}, quotas, intervals)

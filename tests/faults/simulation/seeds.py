"""Runs one seed, with every source of chance in its hands."""

import contextlib
import functools
import logging
import random
from unittest import mock

from flows.engine import Engines
from reserver.ledger.database import Database
from reserver.model import ids
from tests.faults.simulation import quick_reads
from tests.faults.simulation.broken import Broken, require
from tests.faults.simulation.clones import ClonedStorm
from tests.faults.simulation.guests import GuestStorm, RestoredGuestStorm
from tests.faults.simulation.nova import NovaStorm
from tests.faults.simulation.pools import PooledStorm
from tests.faults.simulation.restore import RestoredStorm
from tests.faults.simulation.storm import Storm

_KINDS = {2: NovaStorm, 4: ClonedStorm, 7: PooledStorm, 9: RestoredStorm, 8: RestoredGuestStorm}
_KINDS |= dict.fromkeys((1, 5), GuestStorm)
# Compiling a flow takes longer than running a dozen, and an idle engine keeps nothing.
_engines = functools.cache(Engines)


class _Complaints(logging.Handler):
    """A fault that the product only logs must still fail the run."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.errors = []

    def emit(self, record):
        if (record.exc_info and record.exc_info[1]) or record.levelno >= logging.ERROR:
            self.errors.append(self.format(record))


def simulate(seed):
    """A count of what happened in the run."""
    complaints, log = _Complaints(), logging.getLogger("reserver")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(ids, "urandom", random.Random(seed).randbytes))
        stack.enter_context(mock.patch.object(ids, "serial", type(ids.serial)()))
        stack.enter_context(mock.patch("reserver.worker.execution.runner.Engines", _engines))
        stack.enter_context(mock.patch.object(Database, "read", quick_reads.read))
        stack.enter_context(mock.patch.multiple(log, handlers=[complaints], propagate=False))
        try:
            storm = stack.enter_context(_KINDS.get(seed % 10, Storm)(seed))
            storm.rage()
            storm.calm()
            require(not complaints.errors, "\n".join(complaints.errors[:1]))
        except (Broken, Exception) as error:
            replay = f"python -m tests.faults.simulation {seed}"
            raise AssertionError(f"seed {seed}: {error!r}\nto replay it: {replay}") from error
        return storm.seen

"""One process's snapshot of the external hosts, which its threads take turns to search."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from reserver.errors import ReserverError, Unavailable
from reserver.ledger.store import Ledger
from reserver.model.backends import EXTERNAL
from reserver.scheduler.layouts.trees import Trees
from reserver.worker.scheduling.host_cache import HostCache

_TURN_SECONDS = 30
_SPARE_TOPOLOGIES = 1000


class FleetCache:
    """Use `rng` only inside `current`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._lock = ledger, threading.Lock()
        self._begun = self._finished = 0  # the number of the last refresh that has
        self.rng = np.random.default_rng()
        self._start_afresh()

    @contextlib.contextmanager
    def current(self) -> Iterator[Trees]:
        """The trees, with every write that any process had stored when this was called."""
        begun = self._begun
        if not self._lock.acquire(timeout=_TURN_SECONDS):
            raise Unavailable("the service is too busy to search the providers")
        try:
            # A refresh that began while this thread waited is as good as one of its own.
            if self._finished <= begun:
                self._refresh()
            yield self._trees
        finally:
            self._lock.release()

    def fill(self) -> None:
        """Read the hosts now, so that the first call need not. That call reports any error."""
        with contextlib.suppress(ReserverError), self.current():
            pass

    def _refresh(self) -> None:
        # A snapshot never forgets a topology, and every new provider may bring one.
        if len(self._hosts.snapshot.topologies) > 2 * len(self._hosts.snapshot) + _SPARE_TOPOLOGIES:
            self._start_afresh()
        self._begun += 1
        self._ledger.read(lambda reader: self._hosts.refresh(reader, True, self._ledger.now()))
        self._trees.follow()
        self._finished = self._begun

    def _start_afresh(self) -> None:
        self._hosts = HostCache(None, EXTERNAL)
        self._trees = Trees(self._hosts.snapshot)

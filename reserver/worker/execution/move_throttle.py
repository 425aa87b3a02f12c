"""Lets a worker's moves take turns on each host, first come first served.

The limit itself is a counter in the ledger. This only keeps a thousand moves from all trying it.
"""

import collections

from reserver.worker.runtime.loop import Loop, Signal


class MoveThrottle:
    def __init__(self, loop: Loop, per_host: int) -> None:
        self.per_host = per_host
        self._loop = loop
        self._busy: collections.Counter[str] = collections.Counter()
        self._waiting: dict[Signal, set[str]] = {}
        self._holding: dict[Signal, set[str]] = {}

    def enter(self, hosts: set[str]) -> Signal:
        """The signal is set when every one of the hosts has a lane for this move."""
        turn = Signal()
        if not self._grant(turn, hosts):
            self._waiting[turn] = hosts
        return turn

    def leave(self, turn: Signal) -> None:
        self._waiting.pop(turn, None)
        freed = self._holding.pop(turn, set())
        self._busy.subtract(freed)
        for other, hosts in list(self._waiting.items()) if freed else ():
            if not freed.isdisjoint(hosts) and self._grant(other, hosts):
                del self._waiting[other]

    def _grant(self, turn: Signal, hosts: set[str]) -> bool:
        if any(self._busy[each] >= self.per_host for each in hosts):
            return False
        self._busy.update(hosts)
        self._holding[turn] = hosts
        self._loop.set(turn)
        return True

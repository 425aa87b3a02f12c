"""Lets a worker's moves take turns on each host, first come first served.

The limit itself is a counter in the ledger. This only keeps a thousand moves from all trying it.
"""

import collections

from reserver.worker.runtime.loop import Loop, Signal


class MoveThrottle:
    def __init__(self, loop: Loop, per_host: int) -> None:
        self.per_host, self._loop = per_host, loop
        self._in_flight: collections.Counter[str] = collections.Counter()
        self._waiting: dict[object, tuple[set[str], Signal]] = {}
        self._admitted: dict[object, set[str]] = {}

    def enter(self, move: object, hosts: set[str]) -> Signal:
        """The signal is set when every one of the hosts can take this move."""
        self._waiting[move] = hosts, (turn := Signal(self._loop))
        self._admit(move)
        return turn

    def leave(self, move: object) -> None:
        self._waiting.pop(move, None)
        if freed := self._admitted.pop(move, None):
            self._in_flight.subtract(freed)
            for other, (hosts, _) in list(self._waiting.items()):
                if not freed.isdisjoint(hosts):
                    self._admit(other)

    def _admit(self, move: object) -> None:
        hosts, turn = self._waiting[move]
        if all(self._in_flight[each] < self.per_host for each in hosts):
            del self._waiting[move]
            self._in_flight.update(hosts)
            self._admitted[move] = hosts
            turn.set()

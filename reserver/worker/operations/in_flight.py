"""Has a repeated call wait for its first run, which it would otherwise race and lose to."""

import contextlib
from collections.abc import Hashable, Iterator, Set

from reserver.worker.runtime.loop import Loop, Signal


class InFlight:
    """The calls that this worker is storing now, by their tokens and keys."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._calls: dict[Hashable, Signal] = {}

    def wait_for(self, names: Set[Hashable]) -> bool:
        """Wait for one call that has any of these names, and say whether there was one."""
        earlier = next((self._calls[each] for each in names if each in self._calls), None)
        return earlier is not None and earlier.wait()

    @contextlib.contextmanager
    def alone(self, names: Set[Hashable]) -> Iterator[None]:
        """Enter once no other call that has any of these names is inside."""
        while self.wait_for(names):
            pass
        stored = Signal(self._loop)
        self._calls.update(dict.fromkeys(names, stored))
        try:
            yield
        finally:
            for each in names:
                del self._calls[each]
            stored.set()

"""Runs many flows on one thread, so that their reads, writes and orders travel together.

Each flow is a greenlet, written as plain blocking code. Where it would block, it hands its item to
a `Batch` and gives way. Once no flow can go on, each batch does all its items in one call. A lone
flow waits for nobody, a thousand share a transaction, and a run is repeatable.
"""

import collections
import functools
import heapq
import itertools
import logging
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from greenlet import getcurrent, greenlet

from reserver.errors import NotFound, Unavailable

LOG = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


class Signal:
    """Set once, on the loop's thread."""

    __slots__ = ("is_set", "sleepers")

    def __init__(self) -> None:
        self.is_set = False
        self.sleepers: list[list[greenlet]] = []


class Batch(Generic[T, R]):
    def __init__(self, loop: "Loop", work: Callable[[list[T]], Sequence[R]]) -> None:
        self._loop, self._work = loop, work
        self.waiting: list[tuple[greenlet, Sequence[T]]] = []

    def __call__(self, item: T) -> R:
        return self.many([item])[0]

    def many(self, items: Sequence[T]) -> Sequence[R]:
        if not items:
            return []
        self.waiting.append((getcurrent(), items))
        results = self._loop.give_way()
        if isinstance(results, Exception):
            raise results
        return results

    def run(self) -> None:
        waiting, self.waiting = self.waiting, []
        try:
            results = self._work([item for _, items in waiting for item in items])
        except Exception as error:
            self._loop.ready.extend((flow, error) for flow, _ in waiting)
            return
        start = 0
        for flow, items in waiting:
            self._loop.ready.append((flow, results[start : start + len(items)]))
            start += len(items)


class Loop:
    """Only `submit` and `post` may be called from other threads."""

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self.monotonic = monotonic
        self.ready: collections.deque[tuple[Any, Any]] = collections.deque()
        self.jobs = 0
        self._live: set[Any] = set()
        self._batches: list[Batch[Any, Any]] = []
        self._timers: list[tuple[float, int, list[greenlet]]] = []
        self._order = itertools.count()
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._hub: Any = None

    def batch(self, work: Callable[[list[T]], Sequence[R]]) -> Batch[T, R]:
        """Batches run in the order in which they were made."""
        self._batches.append(batch := Batch(self, work))
        return batch

    def spawn(self, job: Callable[[], object]) -> Signal:
        """Start a job. The signal is set when it ends."""
        ended = Signal()

        def run(_: None) -> None:
            try:
                job()
            except (Unavailable, NotFound) as error:  # the latter, if it was archived meanwhile
                LOG.warning("%s", error)
            except Exception:
                LOG.exception("a job failed")
            finally:
                self.jobs -= 1
                self._live.discard(getcurrent())
                self.set(ended)

        self.jobs += 1
        self.ready.append((run, None))
        return ended

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

        self.post(functools.partial(self.spawn, run))
        return future

    def post(self, callback: Callable[[], object]) -> None:
        self._posted.put(callback)

    def give_way(self) -> Any:
        return self._hub.switch()

    def wait(self, signal: Signal, seconds: float) -> bool:
        if not signal.is_set and seconds > 0:
            # Whichever comes first, the signal or the timer, empties this list.
            sleeper = [getcurrent()]
            signal.sleepers = [each for each in signal.sleepers if each] + [sleeper]
            heapq.heappush(self._timers, (self.monotonic() + seconds, next(self._order), sleeper))
            self.give_way()
        return signal.is_set

    def join(self, signal: Signal) -> None:
        if not signal.is_set:
            signal.sleepers.append([getcurrent()])
            self.give_way()

    def sleep(self, seconds: float) -> None:
        self.wait(Signal(), seconds)

    def set(self, signal: Signal) -> None:
        signal.is_set = True
        self.ready.extend((each.pop(), None) for each in signal.sleepers if each)

    def turn(self) -> None:
        """Take what has arrived, and run each batch once."""
        self._hub = getcurrent()
        for _ in range(self._posted.qsize()):
            self._posted.get()()
        now = self.monotonic()
        while self._timers and self._timers[0][0] <= now:
            if sleeper := heapq.heappop(self._timers)[2]:
                self.ready.append((sleeper.pop(), None))
        self._resume()
        for batch in self._batches:
            if batch.waiting:
                batch.run()
                self._resume()

    def idle_seconds(self) -> float | None:
        """How long until there is work for a turn; None if only a `post` can bring any."""
        if self.ready or not self._posted.empty() or any(each.waiting for each in self._batches):
            return 0
        while self._timers and not self._timers[0][2]:
            heapq.heappop(self._timers)
        return max(0, self._timers[0][0] - self.monotonic()) if self._timers else None

    def run_until(self, done: Callable[[], bool]) -> None:
        while not done():
            if (idle := self.idle_seconds()) != 0:
                try:
                    callback = self._posted.get(timeout=idle)
                except queue.Empty:
                    pass
                else:
                    callback()
            self.turn()

    def abandon(self) -> None:
        """End every job where it stands, as the end of the process would. Nothing is written."""
        while self._live:
            self._live.pop().throw()

    def _resume(self) -> None:
        ready = self.ready
        while ready:
            flow, value = ready.popleft()
            if not isinstance(flow, greenlet):
                self._live.add(flow := greenlet(flow))
            flow.switch(value)

"""Runs many flows on one thread, so that their reads, writes and orders travel together.

Each flow is a greenlet, written as plain blocking code. Where it would block, it hands its item to
a `Batch` and gives way. Once no flow can go on, each batch does all its items in one call. A lone
flow waits for nobody, a thousand share a transaction, and a run is repeatable.
"""

import collections
import contextlib
import enum
import functools
import heapq
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from greenlet import getcurrent, greenlet

from reserver.errors import NotFound, Unavailable

LOG = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


class Stage(enum.IntEnum):
    """The order in which the batches run in each turn of the loop.

    Correctness depends on WRITE coming before REHEARSE and SELECT. The host cache counts a
    selection before it is stored. By the time that hosts are next selected, each earlier
    selection has been stored, or its flow has lost the race and told the cache.
    """

    WRITE = enum.auto()
    READ = enum.auto()
    REHEARSE = enum.auto()
    SELECT = enum.auto()
    SEND = enum.auto()
    ADMIT = enum.auto()


class Signal:
    """Like a `threading.Event`, for the greenlets of one loop. It is set once."""

    __slots__ = ("_loop", "_sleepers", "is_set")

    def __init__(self, loop: "Loop") -> None:
        self.is_set, self._loop = False, loop
        self._sleepers: list[list[greenlet]] = []

    def set(self) -> None:
        self.is_set = True
        self._loop.ready.extend((each.pop(), None) for each in self._sleepers if each)

    def wait(self, seconds: float | None = None) -> bool:
        if not self.is_set and (seconds is None or seconds > 0):
            # Whichever comes first, the signal or the timer, empties this list.
            sleeper = [getcurrent()]
            self._sleepers = [each for each in self._sleepers if each] + [sleeper]
            if seconds is not None:
                self._loop.wake_after(seconds, sleeper)
            self._loop.give_way()
        return self.is_set


class Batch(Generic[T, R]):
    """`work` gets the items of all the greenlets that wait, and gives one result for each."""

    def __init__(self, loop: "Loop", stage: Stage, work: Callable[[list[T]], Sequence[R]]) -> None:
        self._loop, self.stage, self._work = loop, stage, work
        self.waiting: list[tuple[greenlet, Sequence[T]]] = []
        loop.batches = sorted([*loop.batches, self], key=lambda batch: batch.stage)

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


def on_loop(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Let any thread call the method. It runs on its object's `loop`, and the caller waits."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.loop.call(functools.partial(method, self, *args, **kwargs))

    return call


class Loop:
    """Other threads may use only `start`, `stop`, `abort`, `call`, `submit` and `post`."""

    def __init__(self, monotonic: Callable[[], float], name: str = "loop") -> None:
        self.monotonic = monotonic
        self.ready: collections.deque[tuple[Any, Any]] = collections.deque()
        self.batches: list[Batch[Any, Any]] = []
        self.spawned = 0  # the greenlets that have not ended
        self.failure: str | None = None  # why it was aborted
        self._live: set[Any] = set()
        self._timers: list[tuple[float, int, list[greenlet]]] = []
        self._order = itertools.count()
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._hub: Any = None
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self.post(functools.partial(setattr, self, "_stopped", True))
        self._thread.join()

    def abort(self, why: str) -> None:
        """End as a crash would. Every call, whether it waits now or comes later, is told why."""
        self.failure = self.failure or why
        self.post(functools.partial(setattr, self, "_stopped", True))

    def call(self, work: Callable[[], T]) -> T:
        return work() if getcurrent() in self._live else self.result_of(self.submit(work))

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self.post(functools.partial(self.spawn, _fulfil, future, work))
        return future

    def result_of(self, future: "Future[T]") -> T:
        while not future.done():
            if not self._thread.is_alive() and not future.done():
                raise Unavailable(self.failure or "the worker has stopped")
            with contextlib.suppress(TimeoutError):
                future.exception(timeout=1)  # `result` could raise the work's own TimeoutError
        return future.result()

    def post(self, callback: Callable[[], object]) -> None:
        self._posted.put(callback)

    def spawn(self, work: Callable[..., object], *arguments: object) -> Signal:
        """Start a greenlet. The signal is set when it ends."""
        ended = Signal(self)

        def run(_: None) -> None:
            try:
                work(*arguments)
            except (Unavailable, NotFound) as error:  # the latter, if it was archived meanwhile
                LOG.warning("%s", error)
            except Exception:
                LOG.exception("some work on the flow loop failed")
            finally:
                self.spawned -= 1
                self._live.discard(getcurrent())
                ended.set()

        self.spawned += 1
        self.ready.append((run, None))
        return ended

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Give each item a greenlet, so that they share batches. Raise the first one's error."""
        futures: list[Future[R]] = [Future() for _ in items]
        pairs = zip(futures, items, strict=True)
        for ended in [self.spawn(_fulfil, future, work, item) for future, item in pairs]:
            ended.wait()
        return [each.result() for each in futures]

    def give_way(self) -> Any:
        return self._hub.switch()

    def wake_after(self, seconds: float, sleeper: list[greenlet]) -> None:
        heapq.heappush(self._timers, (self.monotonic() + seconds, next(self._order), sleeper))

    def sleep(self, seconds: float) -> None:
        Signal(self).wait(seconds)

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
        for batch in self.batches:
            if batch.waiting:
                batch.run()
                self._resume()

    def idle_seconds(self) -> float | None:
        """How long until there is work for a turn; None if only a `post` can bring any."""
        if self.ready or not self._posted.empty() or any(each.waiting for each in self.batches):
            return 0
        while self._timers and not self._timers[0][2]:
            heapq.heappop(self._timers)
        return max(0, self._timers[0][0] - self.monotonic()) if self._timers else None

    def abandon(self) -> None:
        """End every greenlet where it stands, as a crash would. Nothing is written."""
        while self._live:
            self._live.pop().throw()

    def _run(self) -> None:
        while not self._stopped:
            if (idle := self.idle_seconds()) != 0:
                with contextlib.suppress(queue.Empty):
                    self._posted.get(timeout=idle)()
            self.turn()
        self.abandon()

    def _resume(self) -> None:
        ready = self.ready
        while ready:
            flow, value = ready.popleft()
            if not isinstance(flow, greenlet):
                self._live.add(flow := greenlet(flow))
            flow.switch(value)


def _fulfil(future: "Future[T]", work: Callable[..., T], *arguments: object) -> None:
    try:
        future.set_result(work(*arguments))
    except Exception as error:
        future.set_exception(error)

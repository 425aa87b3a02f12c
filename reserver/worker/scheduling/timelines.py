"""The hosts' intervals, and what they withhold, which the snapshot counts as if it were in use.

Between queries that is what they withhold from work with no end. No other work gets less room, so
the scheduler needs no notion of time, and most queries change nothing here.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from reserver.model.specs.host import Allocations, totals
from reserver.model.specs.term import PERMANENT
from reserver.model.storage import timeline
from reserver.model.storage.records import IntervalRecord
from reserver.scheduler.state.snapshot import Snapshot

# It makes the snapshot count these amounts, and no others, on top of a host's or pool's use.
Withhold = Callable[[str, timeline.Amounts], None]


class Timelines:
    def __init__(self, snapshot: Snapshot) -> None:
        self.now = 0
        self.by_host: dict[str, Sequence[IntervalRecord]] = {}  # and by pool
        self.promised: set[str] = set()  # the hosts that have more than instances' intervals
        self.earmarked: set[str] = set()
        self.maintained: set[str] = set()
        self.yielding: set[str] = set()  # those where some work may get room that looks taken
        self.withheld: dict[str, timeline.Amounts] = {}
        self.is_adjusted = False
        self._snapshot = snapshot
        self._changes: list[tuple[int, str]] = []  # a heap
        self._next_change: dict[str, int] = {}

    def of(self, host: str) -> Sequence[IntervalRecord]:
        return self.by_host.get(host, ())

    def put(self, host: str, intervals: Sequence[IntervalRecord]) -> None:
        """The snapshot has just been given the host's stored use."""
        if not intervals and host not in self.by_host:
            return
        self.forget(host)
        self._snapshot.note_gain(host)
        kinds = {each.kind for each in intervals}
        for hosts, is_among in (
            (self.promised, kinds - {timeline.INSTANCE}),
            (self.earmarked, kinds & {timeline.EARMARK, timeline.HEAD}),
            (self.maintained, timeline.MAINTENANCE in kinds),
            (
                self.yielding,
                timeline.INSTANCE in kinds or any(i.term.preemptible for i in intervals),
            ),
        ):
            if is_among:
                hosts.add(host)
        if intervals:
            self.by_host[host] = intervals
        if host in self.promised:
            self._update(host)

    def forget(self, host: str) -> None:
        if self.by_host.pop(host, None):
            for hosts in (self.promised, self.earmarked, self.maintained, self.yielding):
                hosts.discard(host)
            self.withheld.pop(host, None)
            self._next_change.pop(host, None)

    def catch_up(self, now: int) -> None:
        self.now = max(self.now, now)
        while self._changes and self._changes[0][0] <= self.now:
            at, host = heapq.heappop(self._changes)
            if self._next_change.get(host) == at:
                self._update(host)
                self._snapshot.note_gain(host)

    @contextlib.contextmanager
    def adjusted(self) -> Iterator[Withhold]:
        """Withhold other amounts for a while. What is charged meanwhile stays charged."""
        before: dict[str, timeline.Amounts] = {}

        def withhold(host: str, amounts: timeline.Amounts) -> None:
            before.setdefault(host, self.withheld.get(host, {}))
            self._withhold(host, amounts)

        was_adjusted, self.is_adjusted = self.is_adjusted, True
        try:
            yield withhold
        finally:
            self.is_adjusted = was_adjusted
            for host, amounts in before.items():
                self._withhold(host, amounts)

    def is_overbooked(self, host: str, allocations: Allocations) -> bool:
        """An agent also goes by its host's total, of which a foreign guest may take too much."""
        snapshot, withheld = self._snapshot, self.withheld.get(host, {})
        if snapshot.is_overbooked(host, allocations):
            return True
        row, left = snapshot.rows[host], dict.fromkeys(totals(allocations), 0)
        free = snapshot.free(row)
        for (below, resource), slot in snapshot.topology_of(row).slots.items():
            if resource in left:  # What is only promised on another provider overfills nothing.
                promised = max(0, withheld.get(f"{below}:{resource}", 0))
                left[resource] += max(free[slot], min(0, free[slot] + promised))
        return min(left.values(), default=0) < 0

    def keeping_back(self, classes: Iterable[str]) -> str | None:
        """Some host that has any of these classes withheld."""
        endings = tuple(f":{each}" for each in classes)
        for host, amounts in self.withheld.items():
            if any(n > 0 and name.endswith(endings) for name, n in amounts.items()):
                return host
        return None

    def _update(self, host: str) -> None:
        rows = self.by_host[host]
        # An earmark that work with no end may take still binds other work.
        firm = [i if i.kind == timeline.INSTANCE else replace(i, term=i.term.firm()) for i in rows]
        self._withhold(host, timeline.withheld(firm, PERMANENT, self.now))
        times = (at for each in rows for at in (each.opens_at, each.term.start, each.term.end))
        if at := min((each for each in times if each > self.now), default=None):
            self._next_change[host] = at
            heapq.heappush(self._changes, (at, host))
        if len(self._changes) > 2 * len(self._next_change) + 100:  # Most are out of date.
            self._changes = sorted((at, host) for host, at in self._next_change.items())

    def _withhold(self, host: str, amounts: timeline.Amounts) -> None:
        old, change = self.withheld.get(host, {}), Allocations()
        for name in old.keys() | amounts.keys():
            if difference := amounts.get(name, 0) - old.get(name, 0):
                below, _, resource = name.rpartition(":")
                change.setdefault(host + below, {})[resource] = difference
        if change and host in self._snapshot:
            self._snapshot.charge(host, change)
        elif change:
            self._snapshot.pools.charge(host, change.get(host, {}), 1)
        if any(amounts.values()):
            self.withheld[host] = amounts
        else:
            self.withheld.pop(host, None)

"""Chooses the instances to evict: the least important, and of those as few as it can find."""

import collections
from collections.abc import Callable, Iterable, Sequence

from reserver.model.query import Placement, PlacementQuery
from reserver.model.specs.host import Allocations
from reserver.model.specs.request import Resources
from reserver.model.storage import timeline
from reserver.model.storage.records import IntervalRecord
from reserver.worker.scheduling.selection_batch import SelectionBatch
from reserver.worker.scheduling.timelines import Withhold

Fit = Callable[[], list[Placement]]


class Victims:
    """Makes the snapshot show the room that a query would have once some instances have left.

    Those that are already leaving count as gone, unless their host is late.
    """

    def __init__(
        self,
        query: PlacementQuery,
        batch: SelectionBatch,
        withhold: Withhold,
        hosts: Iterable[str],
        counted: Callable[[str], timeline.Intervals] | None = None,
    ) -> None:
        self._batch, self._withhold, self._term = batch, withhold, batch.term(query)
        self._size, now = query.request.size(), batch.now
        counted = counted or (lambda host: query.others(batch.timelines.of(host)))
        self._intervals = {host: counted(host) for host in sorted(hosts)}
        self._gone: dict[str, set[str]] = {}
        self._hosts_of: dict[str, list[str]] = collections.defaultdict(list)
        self.evictable: dict[str, list[IntervalRecord]] = {}
        self.chosen: dict[str, IntervalRecord] = {}
        for host, intervals in self._intervals.items():
            self._gone[host] = timeline.leaving(intervals, now, batch.timeouts.confirm_ms)
            if found := timeline.evictable(intervals, self._term, now):
                self.evictable[host] = found
                for each in found:
                    self._hosts_of[each.owner].append(host)
            if self._gone[host] or host in batch.timelines.promised:
                self._show(host)

    @property
    def any_leaving(self) -> bool:
        return any(self._gone.values())

    def choose_until(self, fit: Fit) -> list[Placement]:
        """Try the cheapest sets first. The placements are left charged."""
        options, tried, step = sorted(self._options(), key=lambda each: each[0]), 0, 1
        while tried < len(options):
            self.choose(each for _, victims in options[tried : tried + step] for each in victims)
            if placed := fit():
                return placed
            tried, step = tried + step, step + (tried + step) // 2
        return []

    def choose(self, victims: Iterable[IntervalRecord]) -> None:
        new = {each.owner: each for each in victims if each.owner not in self.chosen}
        self.chosen |= new
        for host in {host for id in new for host in self._hosts_of[id]}:
            self._show(host)

    def choose_all(self) -> None:
        self.choose(each for found in self.evictable.values() for each in found)

    def spare_those_not_needed(self, needs: Sequence[tuple[str, Allocations]]) -> None:
        """`needs` are already counted on their hosts. The most important is spared first."""
        timelines, by_host = self._batch.timelines, collections.defaultdict(list)
        for host, allocations in needs:
            for name in {host, *(path.partition("/")[0] for path in allocations)}:
                by_host[name].append((host, allocations))

        def importance(each: IntervalRecord) -> tuple[int, float, str]:
            return -each.term.priority, _share(_totals(each), self._size), each.owner

        for victim in sorted(self.chosen.values(), key=importance):
            hosts = [host for host in self._hosts_of[victim.owner] if host in by_host]
            del self.chosen[victim.owner]
            for host in hosts:
                self._show(host)
            if any(timelines.is_overbooked(*need) for host in hosts for need in by_host[host]):
                self.choose([victim])

    def _options(self) -> Iterable[tuple[tuple[bool, int, int, str], list[IntervalRecord]]]:
        """Each host's victims in growing sets, with a cost that goes by the host's totals alone."""
        snapshot = self._batch.snapshot
        for host, found in self.evictable.items():
            if snapshot.status_of(host) != "up":
                continue
            free = snapshot.free_by_class(snapshot.rows[host])
            lacking = {r: n - free.get(r, 0) for r, n in self._size.items() if n > free.get(r, 0)}
            victims, wanted = list[IntervalRecord](), lacking or self._size
            ranked = sorted(found, key=lambda i: (i.term.priority, -_share(_totals(i), wanted)))
            helpful = 0
            for each in ranked:
                freed = _totals(each)
                victims.append(each)
                helpful += not lacking or not freed.keys().isdisjoint(lacking)
                lacking = {r: left for r, n in lacking.items() if (left := n - freed.get(r, 0)) > 0}
                if not lacking or each is ranked[-1]:
                    yield (bool(lacking), each.term.priority, helpful, host), victims
                    victims = []

    def _show(self, host: str) -> None:
        intervals = self._intervals[host]
        gone = self._gone[host].union(i.owner for i in intervals if i.owner in self.chosen)
        self._withhold(host, timeline.withheld(intervals, self._term, self._batch.now, gone))


def _totals(instance: IntervalRecord) -> Resources:
    totals = collections.Counter[str]()
    for name, amount in timeline.freed_by(instance).items():
        totals[name.rpartition(":")[2]] += amount
    return totals


def _share(freed: Resources, wanted: Resources) -> float:
    return sum(min(1, freed.get(resource, 0) / amount) for resource, amount in wanted.items())

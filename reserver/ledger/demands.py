"""The guard on time: whether write sets have taken room that is promised to others.

It runs last in their transaction, which has by then locked every counter that they demand. Any
other write that promises or takes more of those counters has therefore committed, or has yet to
make this same check. A write that gives room back needs no check.
"""

import collections
from collections.abc import Iterator

from reserver.ledger.reader import Reader
from reserver.model.storage import charges, intervals, timeline
from reserver.model.storage.records import Counter
from reserver.model.storage.write_set import Demand, WriteSet
from reserver.model.text import timestamp

_CHECKED = (charges.HOST, charges.PROJECT, charges.GROUP)


def unmet(reader: Reader, write_sets: dict[int, WriteSet]) -> set[int]:
    """The write sets to leave out. Where several share a scope, the earlier half is tried again."""
    scopes = {scope for writes in write_sets.values() for scope in _scopes(writes)}
    if not (counters := reader.counters_to_check(scopes)):
        return set()
    rows, now = reader.intervals(counters), reader.now()
    askers, short = collections.defaultdict(list), {}
    for index, writes in write_sets.items():
        for scope in counters.keys() & _scopes(writes):
            askers[scope].append(index)
            for demand in _demands(writes, scope):
                if why := _shortage(demand, counters[scope], rows[scope], now):
                    short[scope, index] = why
    failed = set()
    for scope, indexes in askers.items():
        refused = [index for index in indexes if (scope, index) in short]
        if refused and len(indexes) == 1:
            write_sets[refused[0]].refusal = short[scope, refused[0]]
        failed.update(refused[len(refused) // 2 :])
    return failed


def _scopes(writes: WriteSet) -> set[str]:
    found = {each.scope for each in writes.demands}
    if writes.term:
        found.update(scope for (scope, _), delta in writes.deltas.items() if delta > 0)
    return {s for s in found if s.startswith(_CHECKED) and not s.startswith(writes.unguarded)}


def _demands(writes: WriteSet, scope: str) -> Iterator[Demand]:
    yield from (each for each in writes.demands if each.scope == scope)
    grown = tuple(name for (of, name), delta in writes.deltas.items() if of == scope and delta > 0)
    if grown and writes.term:
        yield Demand(scope, grown, intervals.term_in(scope, writes.term))


def _shortage(
    demand: Demand, counters: dict[str, Counter], rows: timeline.Intervals, now: int
) -> str | None:
    term, host = demand.term.from_time(now), demand.scope.removeprefix(charges.HOST)
    if demand.kind == timeline.MAINTENANCE:
        booked = any(each.kind == timeline.SLOT and each.term.overlaps(term) for each in rows)
        return f"{host} is booked during that time" if booked else None
    for each in timeline.maintenance(rows, term):
        if demand.kind == timeline.SLOT or each.opens_at <= now:
            return f"{host} is in maintenance from {timestamp(each.term.start)}"
    if demand.kind is None:
        more = timeline.withheld(rows, term, now)
    elif demand.kind == timeline.EARMARK:
        more = timeline.withheld(rows, term, now, timeline.leaving(rows, now))
    else:
        more = timeline.promised(rows, term)
    for name in demand.names:
        if (counter := counters.get(name)) and counter.used + more.get(name, 0) > counter.ceiling:
            if demand.scope.startswith(charges.PROJECT):
                needed = (
                    f"{counter.used + more.get(name, 0)} {name} at some time, bookings included"
                )
                return f"the project would have {needed}, but its quota is {counter.ceiling}"
            what = charges.label(demand.scope, name)
            return f"{what} has no room for that long, beside what is booked or earmarked"
    return None

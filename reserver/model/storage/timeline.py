"""How much room one scope's intervals keep from other work.

A counter holds what is in use now. An interval says that some of that will come back, or that more
is promised for later. Each function here gives amounts to add to the counters' use, by counter
name. They are negative where more comes back than is promised. Work with no end has no interval,
so the results stay right however much of it comes and goes.
"""

from collections import defaultdict
from collections.abc import Container, Sequence

from reserver.model.specs.term import FOREVER, Term
from reserver.model.storage.charges import DISK
from reserver.model.storage.records import IntervalRecord

# The kinds of interval. An earmark is for a request that evicts, or for the head of the queue.
INSTANCE, SLOT, EARMARK, HEAD, MAINTENANCE = "instance", "slot", "earmark", "head", "maintenance"
PROMISES = (SLOT, EARMARK, HEAD, MAINTENANCE)

Amounts = dict[str, int]
Intervals = Sequence[IntervalRecord]


def promised(intervals: Intervals, term: Term) -> Amounts:
    """At the fullest moment of the term, and without the instances that it may evict."""
    slots, firm = _slots(intervals), term.firm()
    steps: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for each in intervals:
        own = each.term
        for name, amount in each.amounts.items():
            is_disk = name.endswith(DISK)
            asker, lasts = firm if is_disk and term.keeps_disk else term, is_disk and own.keeps_disk
            end = FOREVER if lasts else own.end
            if each.kind == INSTANCE:
                in_slot = 0 if asker.preemptible else _in_slot(each, name, slots)
                yields = not lasts and (each.leaving or asker.may_evict(own))
                steps[name] += (0, -in_slot), (0 if yields else end, in_slot - amount)
            elif _binds(each, own.firm() if lasts else own, asker):
                steps[name] += (own.start, amount * each.times), (end, -amount * each.times)
    return {
        name: _peak(each, term.start, FOREVER if _lasts(name, term) else term.end)
        for name, each in steps.items()
    }


def kept_free(intervals: Intervals, term: Term, now: int, gone: Container[str] = ()) -> Amounts:
    """For the slots and earmarks that are open or about to be, less the instances in `gone`.

    Unlike a promise, this does not count on the eviction of anything that is not yet marked.
    """
    is_open = [
        each
        for each in intervals
        if each.kind != INSTANCE and each.opens_at <= now < each.term.end
        if each.term.overlaps(term) and (each.kind == SLOT or _binds(each, each.term, term))
    ]
    first, peaks = max(now, term.start), []
    for at in {first, *(each.term.start for each in is_open if each.term.start > first)}:
        amounts: defaultdict[str, int] = defaultdict(int)
        current = [each for each in is_open if each.term.start <= at < each.term.end]
        for each in current:
            for name, amount in each.amounts.items():
                amounts[name] += amount * each.times
        slots = _slots(current)
        for each in intervals if slots or gone else ():
            goes = each.owner in gone or now < each.term.end <= at
            for name, amount in each.amounts.items() if each.kind == INSTANCE else ():
                frees = goes and not _lasts(name, each.term)
                amounts[name] -= amount if frees else _in_slot(each, name, slots)
        peaks.append(amounts)
    return _highest(peaks)


def withheld(intervals: Intervals, term: Term, now: int, gone: Container[str] = ()) -> Amounts:
    """From work that is to begin now, or as soon as the instances in `gone` have left."""
    later = promised(intervals, term.from_time(now))
    return _highest([later, kept_free(intervals, term, now, gone)])


def added_use(intervals: Intervals, term: Term, now: int) -> Amounts:
    """Work whose term has a start needs only a promise. Any other needs its room at once."""
    return (
        promised(intervals, term.from_time(now)) if term.start else withheld(intervals, term, now)
    )


def leaving(intervals: Intervals, now: int, patience: int = FOREVER) -> set[str]:
    """The instances that are on their way out, unless they are later than the patience allows."""
    going = (i for i in intervals if i.kind == INSTANCE and (i.leaving or i.term.end <= now))
    return {each.owner for each in going if now < each.term.end + patience}


def evictable(intervals: Intervals, term: Term, now: int) -> list[IntervalRecord]:
    staying = (i for i in intervals if i.kind == INSTANCE and not i.leaving and now < i.term.end)
    return [each for each in staying if term.may_evict(each.term)]


def maintenance(intervals: Intervals, term: Term) -> list[IntervalRecord]:
    return [each for each in intervals if each.kind == MAINTENANCE and each.term.overlaps(term)]


def freed_by(instance: IntervalRecord) -> Amounts:
    return {name: n for name, n in instance.amounts.items() if not _lasts(name, instance.term)}


def _highest(options: Sequence[Amounts]) -> Amounts:
    names = {name for each in options for name in each}
    return {name: max(each.get(name, 0) for each in options) for name in names}


def _lasts(name: str, term: Term) -> bool:
    return term.keeps_disk and name.endswith(DISK)


def _binds(promise: IntervalRecord, own: Term, asker: Term) -> bool:
    if promise.kind == SLOT:
        return not asker.preemptible
    return not (asker.may_evict(own) or (promise.kind == HEAD and own.may_evict(asker)))


def _slots(intervals: Intervals) -> dict[str | None, Amounts]:
    return {each.slot: each.amounts for each in intervals if each.kind == SLOT}


def _in_slot(instance: IntervalRecord, name: str, slots: dict[str | None, Amounts]) -> int:
    """The part of its amount that its slot already counts."""
    slot = slots.get(instance.slot)
    return min(instance.amounts[name], slot.get(name, 0)) if slot else 0


def _peak(steps: list[tuple[int, int]], start: int, end: int) -> int:
    level, peak = 0, None
    for at, change in sorted(steps):  # What ends at a moment comes before what starts then.
        if at > start:
            peak = level if peak is None else max(peak, level)
            if at >= end:
                return peak
        level += change
    return level if peak is None else max(peak, level)

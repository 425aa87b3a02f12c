"""Puts steps in an order in which each fits, and says which must wait for which."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from reserver.scheduler.planning.problem import Step

Room = Callable[[Hashable], int]


def taken_by(step: Step) -> Counter[Hashable]:
    total = Counter[Hashable]()
    for option in step.options:
        total.update(option.takes)
    return total


def freed_by(step: Step) -> Counter[Hashable]:
    total = Counter[Hashable]()
    for option in step.options:
        total.update(option.frees)
    return total


def in_order(steps: Sequence[Step], room: Room) -> list[Step] | None:
    """Take whichever step fits next. That may miss an order that exists."""
    used, ordered = Counter[Hashable](), list[Step]()
    while steps:
        waiting = []
        for step in steps:
            if all(used[limit] + n <= room(limit) for limit, n in taken_by(step).items()):
                used.update(taken_by(step))
                used.subtract(freed_by(step))
                ordered.append(step)
            else:
                waiting.append(step)
        if len(waiting) == len(steps):
            return None
        steps = waiting
    return ordered


def dependencies(steps: Sequence[Step], room_at_end: Room) -> list[list[int]]:
    """For each step, the earlier ones that must have ended before it begins.

    A step counts all that earlier steps take, but only what those that it waits for free. So the
    steps fit however they overlap.
    """
    takes, frees = list(map(taken_by, steps)), list(map(freed_by, steps))
    room = Counter(
        {limit: room_at_end(limit) for limit in set().union(*takes) & set().union(*frees)}
    )
    for taken, freed in zip(takes, frees, strict=True):
        room.update(taken)
        room.subtract(freed)
    freeing: defaultdict[Hashable, list[int]] = defaultdict(list)
    found = []
    for number, (taken, freed) in enumerate(zip(takes, frees, strict=True)):
        room.subtract(taken)
        waits_for = set()
        for limit in taken.keys() & freeing.keys():
            lacking = -room[limit]
            for earlier in freeing[limit]:
                if lacking > 0:
                    waits_for.add(earlier)
                    lacking -= frees[earlier][limit]
        found.append(sorted(waits_for))
        for limit in freed:
            freeing[limit].append(number)
    return found

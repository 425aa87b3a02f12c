"""Use bars, trees and timelines: in line-drawing characters where a terminal has them."""

import datetime
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from reserver.cmd.output import humanize
from reserver.cmd.output.terminal import Column, Screen
from reserver.model.messages.results import Event, Provider, Reservation

_ENDED = ("committed", "reverted")


class Branch(NamedTuple):
    path: str
    line: str
    stem: str  # what stands in the drawing's place on the provider's further lines


def bar(screen: Screen, used: int, capacity: int, length: int) -> str:
    """With its percentage. Neither looks empty, or full, unless it is so."""

    def share(whole: int) -> int:
        if not 0 < used < capacity:
            return whole if used else 0
        return min(max(round(whole * used / capacity), 1), whole - 1)

    full, empty = screen.glyphs("■·", "#.")
    figure = "over" if used > capacity else f"{share(100)}%"
    return f"{(full * share(length)).ljust(length, empty)} {figure:>4}"


def branches(screen: Screen, paths: Sequence[str]) -> Iterator[Branch]:
    """Each path and its ancestors, parents first."""
    middle, last, upright = screen.glyphs(("├─ ", "└─ ", "│  "), ("|- ", "`- ", "|  "))
    roots: dict[str, Any] = {}
    for path in paths:
        level = roots
        for name in path.split("/"):
            level = level.setdefault(name, {})

    def draw(path: str, line: str, indent: str, children: dict[str, Any]) -> Iterator[Branch]:
        yield Branch(path, line, indent + (upright if children else " "))
        for number, (name, more) in enumerate(children.items(), 1):
            fork, stem = (last, "   ") if number == len(children) else (middle, upright)
            yield from draw(f"{path}/{name}", indent + fork + name, indent + stem, more)

    for root, children in roots.items():
        yield from draw(root, root, "", children)


def providers(screen: Screen, found: Sequence[Provider]) -> None:
    """A host's tree, with a line for each class of each provider."""
    by_path = {each.path: each for each in found}
    length = 30 if (screen.width or 0) >= 120 else 10
    rows = []
    for branch in branches(screen, list(by_path)):
        provider = by_path[branch.path]
        name, traits = branch.line, " ".join(provider.traits)
        if not provider.capacity:
            rows.append((name, "", "", "", traits))
        for resource, capacity in sorted(provider.capacity.items()):
            used = provider.used.get(resource, 0)
            rows.append(
                (name, resource, bar(screen, used, capacity, length), f"{used}/{capacity}", traits)
            )
            name, traits = branch.stem, traits and " "  # a dash would say that it has none
    columns = [Column("provider"), Column("class"), Column("use", "bar"), Column("used/capacity")]
    traits_column = Column("traits", "prose")
    if screen.fits([*columns, traits_column], rows):
        screen.table([*columns, traits_column], rows, "Providers")
        return
    # Wrapped beside the tree, traits would break its lines.
    screen.table(columns, [row[:-1] for row in rows], "Providers")
    listed = [(each.path, " ".join(each.traits)) for each in found if each.traits]
    screen.table([Column("provider"), traits_column], listed, "Traits")


def timeline(screen: Screen, one: Reservation) -> None:
    """How long each state took, on one axis from the first to the last, or to now."""
    entered = [next(events) for _, events in itertools.groupby(one.history, lambda e: e.state)]
    if not entered:
        return
    if entered[-1].state in _ENDED and one.waiting:
        # It has its outcome, and a host still owes an answer.
        entered.append(
            Event(one.waiting.since, "stuck" if one.waiting.stuck else "waiting", "", "")
        )
    first = datetime.datetime.fromisoformat(entered[0].at)
    moments = [datetime.datetime.fromisoformat(each.at) for each in entered]
    ended = entered[-1].state in _ENDED
    moments.append(moments[-1] if ended else datetime.datetime.now(datetime.UTC))
    # Each writer has its own idea of the database's clock, so a later event may look earlier.
    offsets = list(itertools.accumulate(((each - first).total_seconds() for each in moments), max))
    length = min(max((screen.width or 80) - 42, 10), 80)
    scale = (length - 1) / (offsets[-1] or 1)
    full, empty, end = screen.glyphs("■·●", "#.|")
    rows = []
    for event, (start, stop) in zip(entered, itertools.pairwise(offsets), strict=True):
        left, took = round(start * scale), humanize.span(stop - start)
        mark = full * max(round(stop * scale) - left, 1)
        if event.state in _ENDED:
            took, mark = "", end
        elif event is entered[-1]:
            took += " so far"
        drawn = (empty * left + mark).ljust(length, empty)
        rows.append((event.state, f"+{humanize.span(start)}", took, drawn))
    screen.table(
        [Column("state", "state"), Column("began"), Column("took"), Column("", "bar")],
        rows,
        "Timeline",
    )

"""Draws usage bars, trees and timelines, with line-drawing characters if the terminal has them."""

import datetime
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from reserver.cmd.output import humanize
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages.results import Event, Provider, Reservation
from reserver.model.states import ENDED


class TreeNode(NamedTuple):
    path: str
    label: str  # the node's name, after the lines that lead to it
    continuation: str  # replaces the label if the node takes more than one row


def usage_bar(out: TextOutput, used: int, capacity: int, length: int) -> str:
    """Return a bar and a percentage. Rounding never makes either look empty or full."""

    def share(scale: int) -> int:
        if not 0 < used < capacity:
            return scale if used else 0
        return min(max(round(scale * used / capacity), 1), scale - 1)

    full, empty = ("#", ".") if out.ascii_only else ("■", "·")
    percentage = "over" if used > capacity else f"{share(100)}%"
    return f"{(full * share(length)).ljust(length, empty)} {percentage:>4}"


def tree(out: TextOutput, paths: Sequence[str]) -> Iterator[TreeNode]:
    """Yield a node for each path and each of its ancestors, parents first."""
    middle, last, vertical = ("|- ", "`- ", "|  ") if out.ascii_only else ("├─ ", "└─ ", "│  ")
    roots: dict[str, Any] = {}
    for path in paths:
        level = roots
        for name in path.split("/"):
            level = level.setdefault(name, {})

    def walk(path: str, label: str, indent: str, children: dict[str, Any]) -> Iterator[TreeNode]:
        yield TreeNode(path, label, indent + (vertical if children else " "))
        for number, (name, below) in enumerate(children.items(), 1):
            fork, under_fork = (last, "   ") if number == len(children) else (middle, vertical)
            yield from walk(f"{path}/{name}", indent + fork + name, indent + under_fork, below)

    for root, children in roots.items():
        yield from walk(root, root, "", children)


def provider_tree(out: TextOutput, providers: Sequence[Provider]) -> None:
    """Draw a host's tree, with a row for each resource class of each provider."""
    by_path = {provider.path: provider for provider in providers}
    length = 30 if (out.width or 0) >= 120 else 10
    rows, with_traits = [], []
    for node in tree(out, list(by_path)):
        provider = by_path[node.path]
        label, traits = node.label, " ".join(provider.traits)
        # A provider that has no inventory still gets one row.
        for resource, capacity in sorted(provider.capacity.items()) or [("", 0)]:
            used = provider.used.get(resource, 0)
            bar = resource and usage_bar(out, used, capacity, length)
            amounts = resource and f"{used}/{capacity}"
            row = {"provider": label, "class": resource, "use": bar, "used/capacity": amounts}
            rows.append(row)
            with_traits.append(row | {"traits": traits})
            # An empty cell is printed as a dash, which would suggest that there are no traits.
            label, traits = node.continuation, traits and " "
    if out.fits(with_traits):
        out.table(with_traits, "Providers", bars=["use"], wrap=["traits"])
        return
    # Wrapping the traits would break the tree's lines, so they get a table of their own.
    out.table(rows, "Providers", bars=["use"])
    rows = [{"provider": p.path, "traits": " ".join(p.traits)} for p in providers if p.traits]
    out.table(rows, "Traits", wrap=["traits"])


def timeline(out: TextOutput, reservation: Reservation) -> None:
    """Draw how long the reservation spent in each state, until it ended or until now."""
    transitions = [
        next(run) for _, run in itertools.groupby(reservation.history, lambda e: e.state)
    ]
    if not transitions:
        return
    if transitions[-1].state in ENDED and (waiting := reservation.waiting):
        # The reservation has ended, but a host has not answered yet.
        transitions.append(Event(waiting.since, "stuck" if waiting.stuck else "waiting", "", ""))
    times = [datetime.datetime.fromisoformat(event.at) for event in transitions]
    ended = transitions[-1].state in ENDED
    times.append(times[-1] if ended else datetime.datetime.now(datetime.UTC))
    # Each process estimates the database's clock for itself, so a later event may look earlier.
    offsets = list(itertools.accumulate(((time - times[0]).total_seconds() for time in times), max))
    length = min(max((out.width or 80) - 42, 10), 80)
    scale = (length - 1) / (offsets[-1] or 1)
    full, empty, end = ("#", ".", "|") if out.ascii_only else ("■", "·", "●")
    rows = []
    for event, (start, stop) in zip(transitions, itertools.pairwise(offsets), strict=True):
        left = round(start * scale)
        began, took = f"+{humanize.duration(start)}", humanize.duration(stop - start)
        mark = full * max(round(stop * scale) - left, 1)
        if event.state in ENDED:
            took, mark = "", end
        elif event is transitions[-1]:
            took += " so far"
        bar = (empty * left + mark).ljust(length, empty)
        rows.append({"state": event.state, "began": began, "took": took, "": bar})
    out.table(rows, "Timeline", bars=[""])

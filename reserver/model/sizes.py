"""Keeps a message or a statement small, however many items there are and however large."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import msgspec

T = TypeVar("T")


def split(
    items: Sequence[T], most_bytes: int, content: Callable[[T], object] = lambda item: item
) -> Iterator[list[T]]:
    """Batches, in order, whose `content` is at most this long as JSON. A larger item goes alone."""
    if len(msgspec.json.encode([content(each) for each in items])) <= most_bytes:
        yield from [list(items)] if items else []  # as nearly always, and one call finds that out
        return
    batch: list[T] = []
    total = 0
    for item in items:
        size = len(msgspec.json.encode(content(item))) + 1
        if batch and total + size > most_bytes:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch

"""Tells from its name whether a resource class counts CPUs, devices, memory or disk."""

import functools
from typing import Literal, get_args

Category = Literal["cpu", "device", "memory", "disk"]
CATEGORIES: tuple[Category, ...] = get_args(Category)

_CPU_WORDS = frozenset(["CPU", "VCPU", "PCPU"])


@functools.lru_cache(maxsize=1024)
def category_of(resource: str) -> Category:
    """Whatever is not known to be something else is a device."""
    words = resource.split("_")
    if not _CPU_WORDS.isdisjoint(words):
        return "cpu"
    if resource == "MEMORY_MB" or "HUGEPAGES" in words:
        return "memory"
    return "disk" if resource == "DISK_GB" else "device"


def may_span(resource: str) -> bool:
    """Whether several NUMA nodes may share a request's top-level amount of it."""
    return category_of(resource) in ("cpu", "memory")

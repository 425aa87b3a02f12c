"""Tells from its name what sort of thing a resource class counts."""

import functools
from typing import Literal

Sort = Literal["cpu", "memory", "disk", "device"]

_CPU_WORDS = frozenset(["CPU", "VCPU", "PCPU"])


@functools.lru_cache(maxsize=1024)
def sort_of(resource: str) -> Sort:
    """Whatever is not known to be something else is a device."""
    words = resource.split("_")
    if not _CPU_WORDS.isdisjoint(words):
        return "cpu"
    if resource == "MEMORY_MB" or "HUGEPAGES" in words:
        return "memory"
    return "disk" if resource == "DISK_GB" else "device"

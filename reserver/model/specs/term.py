"""For how long some work needs its room, and to whom it yields that room."""

from typing import Self

from msgspec.structs import replace

from reserver.model.specs.request import Request, Value

FOREVER = 2**53


class Term(Value, frozen=True):
    """A half-open interval, in milliseconds. A start in the past means now."""

    start: int = 0
    end: int = FOREVER
    keeps_disk: bool = True  # then its disk has no end, and is never yielded
    preemptible: bool = False
    priority: int = 0

    @classmethod
    def of(cls, request: Request, end: int = FOREVER, start: int = 0) -> Self:
        return cls(start, end, request.keeps_disk, request.preemptible, request.priority)

    @classmethod
    def of_hold(cls, request: Request, deadline: int) -> Self:
        """Its lifetime begins at its commit, which may come as late as its deadline."""
        return cls.of(request, end_of_life(request, deadline))

    def may_evict(self, other: "Term") -> bool:
        return other.preemptible and (not self.preemptible or self.priority > other.priority)

    def overlaps(self, other: "Term") -> bool:
        return self.start < other.end and other.start < self.end

    def firm(self) -> "Term":
        return replace(self, preemptible=False) if self.preemptible else self

    def from_time(self, now: int) -> "Term":
        return replace(self, start=now) if self.start < now else self


PERMANENT = Term()


def end_of_life(request: Request, began: int) -> int:
    return began + max(1, round(request.lifetime * 1000)) if request.lifetime else FOREVER

"""What the planner needs to know of a fleet, and what it answers.

A move is any hashable value that the fleet knows. So is a limit, which stands for anything that
moves compete for, such as a provider's memory or a group's places in one rack.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

Move = Any
Amounts = Mapping[Hashable, int]  # by limit
Job = tuple[Move, ...]  # one move, or those of an affinity group


class Share(NamedTuple):
    """An amount that may be divided in any way among some limits."""

    amount: int
    limits: tuple[Hashable, ...]


class Option(NamedTuple):
    """One way to make a move."""

    host: str
    takes: Amounts  # from when the move begins; even an amount of 0 needs room of at least 0
    frees: Amounts = {}  # once it has ended
    value: Any = None  # the fleet's own
    cost: int = 0  # decides between plans that make equally many moves
    # If it is set, every move of the job must take an option with this domain, in one step.
    domain: Hashable = None
    shares: tuple[Share, ...] = ()  # In a chosen option, they are part of `takes`.


class Step(NamedTuple):
    """Moves that begin together, and the option of each."""

    moves: Job
    options: tuple[Option, ...]


class Fleet(Protocol):
    # It clears this if it leaves out any option, since the search then proves nothing.
    is_exact: bool

    def place(self, moves: Job, planned: Sequence[Option] = ()) -> Sequence[Option] | None:
        """Take the room for all the moves or none: just as planned, or where the scheduler says."""

    def finish(self, step: Step) -> None:
        """Free what the moves leave."""

    def mark(self) -> Any: ...

    def undo(self, mark: Any) -> None:
        """Take back all that was placed and finished since the mark."""

    def room(self, limit: Hashable) -> int:
        """What is left now. It is negative where the limit is exceeded."""

    def source(self, move: Move) -> str | None:
        """The host on which the move frees room."""

    def frees(self, move: Move) -> Amounts:
        """The most that any of its options frees."""

    def hosts(self, move: Move) -> Sequence[str]:
        """At least the hosts that have room for it now, the best first."""

    def options(self, move: Move, host: str, freed: Amounts) -> Iterable[Option]:
        """At least the ways to put it on the host that would fit if that much more were free."""

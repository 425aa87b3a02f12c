"""What the steps need from the worker. taskflow hands each to a step by its argument's name.

Each is implemented, and explained, by the class of the same name in `reserver.worker`.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Protocol, TypeVar

from reserver.model.messages.orders import Answer
from reserver.model.query import PlacementQuery, Rejection, Selection
from reserver.model.storage.records import ClaimRecord, ReservationRecord, Route
from reserver.model.storage.unit_of_work import Rule, UnitOfWork

T = TypeVar("T")


class Failure(NamedTuple):
    problem: str  # the rest of a sentence that begins with the host's name
    blame: bool  # whether it counts against the host


Failures = dict[str, Failure]  # by claim id
# The claims whose orders are to be sent next, and those that have failed.
Verdict = tuple[list[ClaimRecord], Failures]


class Signal(Protocol):
    is_set: bool

    def set(self) -> None: ...
    def wait(self, seconds: float) -> bool: ...


class Timeouts(Protocol):
    @property
    def lease_ms(self) -> int: ...
    @property
    def confirm_ms(self) -> int: ...
    @property
    def renew_seconds(self) -> float: ...
    def hold_ms(self, ttl: float | None) -> int: ...


class OpenRecord(Protocol):
    @property
    def unit(self) -> UnitOfWork: ...
    def write(self, rule: Rule[T], *, retry: bool = True) -> T: ...
    def reload(self) -> None: ...
    def wait(self, seconds: float, signal: Signal | None = None) -> None: ...


class Lease(OpenRecord, Protocol):
    worker: str
    due: set[str]

    @property
    def timeouts(self) -> Timeouts: ...
    @property
    def record(self) -> OpenRecord: ...
    @property
    def reservation(self) -> ReservationRecord: ...
    def check(self) -> None: ...
    def revert(self, undo: Rule[T]) -> T: ...
    def suspend(self, outage: Exception) -> BaseException: ...


class HostSelector(Protocol):
    optimistic: bool

    def select(self, query: PlacementQuery, exact: bool, again: bool) -> Selection | Rejection: ...
    def note_write(self, selection: Selection, stored: bool) -> None: ...
    def note_silence(self, route: Route) -> None: ...
    def invalidate(self, hosts: Iterable[str]) -> None: ...
    def drifted(self, hosts: Collection[str]) -> dict[str, str]: ...


class PendingOrders(Protocol):
    versions: dict[str, int]
    resends: int

    @property
    def stale(self) -> bool: ...
    def answer(self, claim: ClaimRecord) -> Answer | None: ...
    def reached(self, claim: ClaimRecord) -> bool: ...
    def problem(self, claim: ClaimRecord) -> str: ...


Judge = Callable[[PendingOrders, UnitOfWork, int], Verdict]


class OrderSender(Protocol):
    def send(self, record: OpenRecord, claims: list[ClaimRecord], judge: Judge) -> Failures: ...
    def deliver(self, record: OpenRecord, due: Collection[str]) -> None: ...
    def deliver_later(self, instance_id: str, due: Collection[str]) -> None: ...


class MoveThrottle(Protocol):
    per_host: int

    def enter(self, move: object, hosts: set[str]) -> Signal: ...
    def leave(self, move: object) -> None: ...

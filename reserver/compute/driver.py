"""What the agent asks of a hypervisor."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from reserver.errors import ReserverError
from reserver.model.messages.orders import GuestState, Order
from reserver.model.specs.host import Allocations


class Refusal(ReserverError):
    """The hypervisor would not or could not do it. `blameless`: the request was at fault."""

    def __init__(self, reason: str, *, blameless: bool = False) -> None:
        super().__init__(reason)
        self.blameless = blameless


class Underway(ReserverError):
    """It has begun and takes time. The same call, made again later, finishes it."""


class Found(NamedTuple):
    """A guest in the hypervisor. It carries enough to rebuild a lost journal."""

    claim: str
    instance: str
    state: GuestState
    allocations: Allocations
    disk: str


class Driver(Protocol):
    """Each verb is safe twice and from any state. Any call but `close` may raise Refusal.

    The agent makes one call at a time.
    """

    def batch(self) -> AbstractContextManager[object]:
        """Surrounds a run of calls, whose effects need only last once it has ended."""

    def check(self, order: Order) -> None:
        """Refuse unless this host could run a guest on the inherited disk. Change nothing."""

    def prepare(self, order: Order) -> None:
        """Do all that can fail short of running the guest; leave a running one alone.

        On a refusal, remove the guest if possible.
        """

    def start(self, order: Order) -> None:
        """Run the guest, making it first if it is missing. May raise Underway."""

    def stop(self, order: Order) -> None:
        """See that the guest, if there is one, neither runs nor locks its disk.

        May raise Underway.
        """

    def drop(self, order: Order) -> None:
        """Remove the guest, if there is one, and its disk if the order says `erase`."""

    def state(self, host: str, claim: str) -> GuestState: ...

    def guests(self, host: str) -> list[Found]: ...

    def load(self, host: str) -> float | None:
        """How busy the host's CPUs are, from 0 to 1, if that is known."""

    def close(self) -> None: ...

"""What the agent asks of a hypervisor, and the table of the drivers that exist."""

import pkgutil
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from reserver.conf import Settings
from reserver.errors import BadInput, ReserverError
from reserver.model.messages.guests import Description, ForeignGuest, GuestDetails, GuestState
from reserver.model.messages.orders import Order
from reserver.model.specs.host import Allocations, Host

# To add a hypervisor, write a HypervisorDriver and list it here under its name among the choices
# of `[compute] driver`. Its Python packages go in the extra of the same name, in setup.cfg.
HYPERVISORS = {"libvirt": "reserver.compute.libvirt.driver:LibvirtDriver"}


class Refusal(ReserverError):
    """The hypervisor refused or failed. The host is `blameless` if the request was at fault."""

    def __init__(self, reason: str, *, blameless: bool = False) -> None:
        super().__init__(reason)
        self.blameless = blameless


def cannot_shrink(size_gb: int) -> Refusal:
    return Refusal(f"a disk cannot shrink: DISK_GB must be at least {size_gb}", blameless=True)


def missing_disk(disk: object) -> Refusal:
    return Refusal(f"the instance's disk {disk} is missing", blameless=True)


class InProgress(ReserverError):
    """The action has begun and takes time. Making the same call again later finishes it."""


class GuestInfo(NamedTuple):
    """A guest in the hypervisor. It carries enough to rebuild a lost journal."""

    claim: str
    instance: str
    details: GuestDetails
    allocations: Allocations
    disk: str

    @property
    def state(self) -> GuestState:
        return self.details.state


class Driver(Protocol):
    """Each action may be repeated, from any state. Any call but `close` may raise Refusal.

    The agent makes one call at a time.
    """

    def batch(self) -> AbstractContextManager[object]:
        """Surround a series of calls. Their effects need not be durable until it ends."""

    def check(self, order: Order) -> None:
        """Refuse unless this host could run a guest on the inherited disk. Change nothing.

        With the purpose `receive`, it must also be able to take the guest by migration.
        """

    def prepare(self, order: Order) -> None:
        """Do all that can fail short of running the guest; leave a running one alone.

        On a refusal, remove the guest if possible.
        """

    def start(self, order: Order) -> None:
        """Run the guest, making it first if it is missing. May raise InProgress."""

    def stop(self, order: Order) -> None:
        """Make sure that the guest neither runs nor locks its disk. May raise InProgress."""

    def drop(self, order: Order) -> None:
        """Remove the guest, if there is one, and its disk if the order says `erase`.

        It first ends any migration from this host, and so may raise InProgress.
        """

    def receive(self, order: Order) -> str:
        """Get ready for the guest to migrate here, and give the target for its source's driver."""

    def migrate(self, order: Order) -> None:
        """Send the guest to the order's target. Raise InProgress until that has ended."""

    def end_migration(self, order: Order) -> None:
        """Abort the guest's migration, if it has one. Raise InProgress until that has ended."""

    def adopt(self, order: Order) -> None:
        """Make the foreign guest with the order's UUID this claim's, without disturbing it."""

    def details(self, host: str, claim: str) -> GuestDetails:
        """The cause is only what the hypervisor knows now."""

    def describe(self, host: str, claim: str) -> Description: ...

    def guests(self, host: str) -> list[GuestInfo]: ...

    def foreign(self, host: str) -> list[ForeignGuest]: ...

    def has_changed(self) -> bool:
        """Whether a guest has stopped or paused since the last call, or gone on. It is cheap."""

    def hosts(self) -> list[str]:
        """The names of all the hosts that it has guests of."""

    def rename(self, host: str, claim: str, new_name: str) -> None:
        """Record that the guest's host has a new name, and change nothing else about the guest."""

    def load(self, host: str) -> float | None:
        """How busy the host's CPUs are, from 0 to 1, if that is known."""

    def close(self) -> None: ...


class HypervisorDriver(Driver, Protocol):
    """A driver for the real guests of this machine. Its constructor takes the Settings."""

    def discover(self, name: str) -> Host:
        """Describe this machine as a host of that name."""


def hypervisor_name(settings: Settings) -> str | None:
    """The name of the configured hypervisor, or None if guests are simulated."""
    return settings.compute_driver if settings.compute_driver in HYPERVISORS else None


def open_hypervisor(settings: Settings) -> HypervisorDriver:
    if (name := hypervisor_name(settings)) is None:
        raise BadInput(
            f"[compute] driver: set it to {' or '.join(HYPERVISORS)}; "
            "simulated hosts need --simulate FLEET_FILE"
        )
    try:
        driver_class = pkgutil.resolve_name(HYPERVISORS[name])
    except ImportError:
        advice = f"pip install 'reserver[{name}]'"
        raise BadInput(f"[compute] driver: {name} needs the {name} extra: {advice}") from None
    return driver_class(settings)

"""What an agent says about a guest."""

from typing import Literal

import msgspec

from reserver.model.specs.host import Allocations

# A paused guest is `prepared`, whatever paused it, because release 0.1.0 knows only these four.
GuestState = Literal["prepared", "running", "stopped", "missing"]

# Why a guest does not run, with the rest of a sentence about it. These are left as they are.
ON_PURPOSE = {
    "stop": "was stopped with `instance stop`",
    "shutdown": "shut itself down",
    "destroyed": "was powered off on its host",
    "saved": "was saved to a file on its host",
    "paused": "was paused on its host",
    "io-error": "is paused by an I/O error, such as a full disk",
}
# The other causes are "crashed", "move" and "reboot", and this one. A running guest has it while
# it is being copied, and a paused one if a migration has left it behind.
MIGRATION = "migration"


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """Unknown fields are ignored, so that workers and agents can be upgraded in any order."""


class GuestDetails(Message, frozen=True):
    state: GuestState = "running"
    cause: str | None = None
    addresses: tuple[str, ...] = ()
    # Only if they do not follow from the instance's id, as for a guest of release 0.1.0.
    uuid: str | None = None
    mac: str | None = None
    size: Allocations = {}  # only of a foreign guest
    progress: str | None = None  # of its order, while that takes time

    @property
    def on_purpose(self) -> bool:
        return self.cause in ON_PURPOSE

    @property
    def is_paused(self) -> bool:
        return self.state == "prepared" and self.on_purpose

    @property
    def is_alive(self) -> bool:
        """Whether it has its memory and its disk, and can go on from where it is."""
        return self.state == "running" or self.is_paused


MISSING = GuestDetails("missing")


class ForeignGuest(Message, frozen=True):
    """A guest that Reserver did not make. Its details have its UUID and its size."""

    name: str
    details: GuestDetails


class Description(Message, frozen=True):
    """What is too large, or too seldom needed, for a report."""

    name: str
    allocations: Allocations
    disk: str
    console: str | None  # None if it has no log

    def __repr__(self) -> str:
        return f"<description of {self.name!r}>"  # A guest may have printed its user data.

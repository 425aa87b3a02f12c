"""Decides what an order to run or stop a guest must do, so that it undoes nothing done on purpose.

A hypervisor cannot tell the agent's stop from an owner's, and forgets either when it restarts. So
the journal has the cause. Every method here needs a transaction on the journal.
"""

from collections.abc import Callable

from msgspec.structs import replace

from reserver.compute.driver import Driver, Refusal
from reserver.compute.journal import Journal, PowerMemory
from reserver.model.messages.guests import MIGRATION, ON_PURPOSE, GuestDetails
from reserver.model.messages.orders import Order

Step = Callable[[Order], None]

_OWN_CAUSES = ("stop", "move", "reboot")


class PowerSwitch:
    def __init__(self, journal: Journal, driver: Driver) -> None:
        self._journal, self._driver = journal, driver

    def with_cause(self, claim: str, guest: GuestDetails) -> GuestDetails:
        """The guest as the hypervisor has just shown it, with the best cause that is known."""
        if guest.state == "missing":
            return guest
        memory = new = self._journal.power(claim)
        if guest.state == "stopped":
            is_own = memory.cause in _OWN_CAUSES and guest.cause != "crashed"
            cause = memory.asked or (memory.cause if is_own else guest.cause or memory.cause)
            guest, new = replace(guest, cause=cause), PowerMemory(memory.decision, None, cause)
        elif memory.cause:
            new = replace(memory, cause=None)
        if new != memory:
            self._journal.remember(claim, new)
        return guest

    def look(self, order: Order) -> GuestDetails:
        return self.with_cause(order.claim, self._driver.details(order.host, order.claim))

    def plan(self, order: Order) -> list[Step]:
        """The driver's calls for the order. The journal is ready for a crash among them."""
        is_repeat = order.decision and order.decision == self._journal.power(order.claim).decision
        if order.purpose == "look" or is_repeat:
            return []
        if order.purpose == "adopt":
            return [self._driver.adopt]
        return self._to_start(order) if order.state == "running" else self._to_stop(order)

    def note_done(self, order: Order, steps: list[Step]) -> None:
        if steps:
            memory = self._journal.power(order.claim)
            if order.state == "running":
                memory = PowerMemory(memory.decision)
            elif order.purpose == "stop":  # even if it was off already
                memory = replace(memory, asked=None, cause="stop")
            decision = order.decision or memory.decision
            self._journal.remember(order.claim, replace(memory, decision=decision))

    def _to_start(self, order: Order) -> list[Step]:
        driver = self._driver
        if not order.inherit and order.purpose in (None, "start"):
            return [driver.start]  # for the first time
        guest = self.look(order)
        if order.purpose in ("mend", "resume"):
            is_going_off = self._journal.power(order.claim).asked
            if guest.on_purpose or (guest.state == "running" and not is_going_off):
                return []
        # What a migration has left paused may be older than its disk.
        is_outdated = (guest.state, guest.cause) == ("prepared", MIGRATION)
        if order.purpose == "reboot" or (is_outdated and order.purpose != "resume"):
            self._note_asked(order, guest, "reboot")
            return [driver.stop, driver.start]
        return [driver.start]

    def _to_stop(self, order: Order) -> list[Step]:
        guest = self.look(order)
        if order.purpose in ("mend", "resume") and guest.cause != MIGRATION:
            return []
        if order.purpose == "move" and guest.is_paused:
            what = ON_PURPOSE[guest.cause or ""]
            raise Refusal(f"the guest {what}: start it or stop it first", blameless=True)
        self._note_asked(order, guest, "move" if order.purpose in (None, "move") else "stop")
        return [self._driver.stop]

    def _note_asked(self, order: Order, guest: GuestDetails, why: str) -> None:
        if guest.state in ("prepared", "running"):
            memory = self._journal.power(order.claim)
            self._journal.remember(order.claim, replace(memory, asked=why))

"""Carrying out orders: check them, journal them, act, and only then free what is gone."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from reserver.compute.capacity import by_instance, shortage
from reserver.compute.driver import Driver, InProgress, Refusal
from reserver.compute.journal import Entry, HostState, Journal
from reserver.model import validation
from reserver.model.messages.orders import NEEDS_ROOM, Answer, Order
from reserver.model.specs.host import Allocations, Host

_TAKES_ROOM = ("prepared", "running")
_Numbered = tuple[int, Order]
_Admitted = tuple[int, Order, Entry]


class OrderExecutor:
    """Carries out one list of orders. The caller holds the journal's lock while it is in use."""

    def __init__(self, specs: Mapping[str, Host], journal: Journal, driver: Driver) -> None:
        self._specs = specs
        self._journal = journal
        self._driver = driver
        self._answers: dict[int, Answer] = {}
        self.host_states: dict[str, HostState] = {}
        self.wrong_epoch: set[str] = set()  # hosts that were sent an order of another epoch

    def run(self, orders: Sequence[Order]) -> list[Answer]:
        waiting = list(enumerate(orders))
        while waiting:
            with self._journal.transaction():
                admitted, waiting = self._admit(waiting)
            if admitted:
                with self._driver.batch():
                    shares = [self._act(index, order, entry) for index, order, entry in admitted]
                self._update_shares(admitted, shares)
        return [self._answers[index] for index in range(len(orders))]

    def _admit(self, orders: list[_Numbered]) -> tuple[list[_Admitted], list[_Numbered]]:
        """Journal the orders to carry out now. Also return those that must wait for them."""
        admitted, later = [], []
        busy: set[tuple[str, str]] = set()
        freeing: set[str] = set()
        changed: dict[str, HostState] = {}
        for index, order in orders:
            host, claim = key = order.host, order.claim
            if key in busy:
                later.append((index, order))
                continue
            host_state = self.host_states.get(host)
            if host_state is None:
                host_state = self.host_states[host] = self._journal.host_state(host)
            old = self._journal.entry(host, claim)
            if reason := self._why_stale(order, host_state, old):
                self._answers[index] = Answer(claim, order.version, "stale", reason)
                continue
            busy.add(key)
            share = old.share if old else None
            reason = self._shortage(order, host_state, share)
            if reason and host in freeing:
                later.append((index, order))
                continue
            if reason:
                self._answers[index] = Answer(claim, order.version, "refused", reason)
            if order.state == "checked":  # a check is not journalled
                if not reason:
                    self._answers[index] = self._call_driver(order)
                continue
            if order.state == "dropped":
                freeing.add(host)  # it keeps its share until the drop has been carried out
            elif not reason:
                share = order.allocations
            entry = Entry(claim, order.version, order.instance, share)
            if self._journal.write(host_state, old, entry):
                changed[host] = host_state
            if not reason:
                admitted.append((index, order, entry))
        self._journal.save(changed.values())
        return admitted, later

    def _why_stale(self, order: Order, host_state: HostState, old: Entry | None) -> str | None:
        if order.epoch != host_state.epoch:
            self.wrong_epoch.add(order.host)
            if not host_state.epoch:
                return "the host has not registered"
            return "the order is from another epoch"
        if old and order.version < old.version:
            return "the agent has seen a newer order"
        if host_state.fenced and order.state in NEEDS_ROOM:
            return "the host is fenced"
        return None

    def _shortage(self, order: Order, host_state: HostState, own: Allocations | None) -> str | None:
        if order.state not in NEEDS_ROOM:
            return None
        if (host := self._specs.get(order.host)) is None:
            reason: str | None = f"the agent found no host named {order.host}"
        elif reason := shortage(host, order, host_state.used, own or {}):
            # The running sum counts both claims of a resize in place, so count by instance.
            used, shares = by_instance(self._journal.counted(order.host))
            mine = shares.get(order.instance, {}) if order.replaces or own is not None else {}
            reason = shortage(host, order, used, mine)
        # A guest that is already there takes no new room, even if the host has since shrunk.
        return None if reason and own is not None and self._may_exist(order) else reason

    def _call_driver(self, order: Order) -> Answer:
        calls = {
            "checked": self._driver.check,
            "prepared": self._driver.prepare,
            "running": self._driver.start,
            "stopped": self._driver.stop,
            "dropped": self._driver.drop,
        }
        try:
            calls[order.state](order)
        except InProgress as in_progress:
            return Answer(order.claim, order.version, "stale", str(in_progress))
        except Refusal as refusal:
            reason = validation.storable(str(refusal))
            return Answer(order.claim, order.version, "refused", reason, refusal.blameless)
        return Answer(order.claim, order.version, "done")

    def _act(self, index: int, order: Order, entry: Entry) -> Allocations | None:
        """Carry out the order, and return the share that its claim holds afterwards."""
        answer = self._answers[index] = self._call_driver(order)
        if answer.outcome == "refused" and (order.state in _TAKES_ROOM or entry.share is None):
            return order.allocations if self._may_exist(order) else None
        return None if answer.outcome == "done" and order.state == "dropped" else entry.share

    def _may_exist(self, order: Order) -> bool:
        try:
            return self._driver.state(order.host, order.claim) != "missing"
        except Refusal:
            return True

    def _update_shares(self, admitted: list[_Admitted], shares: list[Allocations | None]) -> None:
        changed = [
            (self.host_states[order.host], entry, share)
            for (_, order, entry), share in zip(admitted, shares, strict=True)
            if share is not entry.share
        ]
        if changed:
            with self._journal.transaction():
                for host_state, entry, share in changed:
                    self._journal.write(host_state, entry, replace(entry, share=share))
                self._journal.save({each.host: each for each, _, _ in changed}.values())

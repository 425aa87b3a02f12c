"""Carrying out orders: check them, journal them, act, and only then free what is gone."""

from collections.abc import Mapping, Sequence

from reserver.compute.books import by_instance, shortage
from reserver.compute.driver import Driver, Refusal, Underway
from reserver.compute.journal import Account, Entry, Journal
from reserver.model import validation
from reserver.model.messages.orders import Answer, Order
from reserver.model.specs.host import Allocations, Host

_TAKES_ROOM = ("prepared", "running")
_NEEDS_ROOM = ("checked", *_TAKES_ROOM)


class Batch:
    """One list of orders. The journal's lock must be held for as long as it is in use."""

    def __init__(self, books: Mapping[str, Host], journal: Journal, driver: Driver) -> None:
        self._books = books
        self._journal = journal
        self._driver = driver
        self._answers: dict[int, Answer] = {}
        self.accounts: dict[str, Account] = {}
        self.out_of_step: set[str] = set()  # hosts that saw an order of another epoch

    def run(self, orders: Sequence[Order]) -> list[Answer]:
        waiting = list(enumerate(orders))
        while waiting:
            with self._journal.transaction():
                admitted, waiting = self._admit(waiting)
            if admitted:
                with self._driver.batch():
                    settled = self._act(admitted)
                self._settle(settled)
        return [self._answers[index] for index in range(len(orders))]

    def _admit(
        self, orders: list[tuple[int, Order]]
    ) -> tuple[list[tuple[int, Order, Entry]], list[tuple[int, Order]]]:
        """Journal the orders to act on now. Those that depend on their outcome wait a round."""
        admitted, later = [], []
        busy: set[tuple[str, str]] = set()
        freeing: set[str] = set()
        changed: dict[str, Account] = {}
        for index, order in orders:
            host, claim = key = order.host, order.claim
            if key in busy:
                later.append((index, order))
                continue
            account = self.accounts.get(host)
            if account is None:
                account = self.accounts[host] = self._journal.account(host)
            old = self._journal.entry(host, claim)
            if reason := self._stale(order, account, old):
                self._answers[index] = Answer(claim, order.version, "stale", reason)
                continue
            busy.add(key)
            share = old.share if old else None
            reason = self._no_room(order, account, share)
            if reason and host in freeing:
                later.append((index, order))
                continue
            if order.state == "checked":
                self._answers[index] = self._check(order, reason)
                continue
            if order.state == "dropped":
                freeing.add(host)  # it keeps its share until the drop has been carried out
            elif not reason:
                share = order.allocations
            entry = Entry(claim, order.version, order.instance, share)
            if self._journal.write(account, old, entry):
                changed[host] = account
            if reason:
                self._answers[index] = Answer(claim, order.version, "refused", reason)
            else:
                admitted.append((index, order, entry))
        self._journal.save(changed.values())
        return admitted, later

    def _stale(self, order: Order, account: Account, old: Entry | None) -> str | None:
        if order.epoch != account.epoch:
            self.out_of_step.add(order.host)
            return "the order is of another epoch" if account.epoch else "it has not registered"
        if old and order.version < old.version:
            return "it has seen a newer order"
        if account.fenced and order.state in _NEEDS_ROOM:
            return "it is fenced"
        return None

    def _no_room(self, order: Order, account: Account, own: Allocations | None) -> str | None:
        if order.state not in _NEEDS_ROOM:
            return None
        host = self._books.get(order.host)
        reason = shortage(host, account.used, own or {}, order.allocations)
        if reason:
            # The running sum counts both claims of a resize in place, so look closer.
            used, shares = by_instance(self._journal.counted(order.host))
            mine = shares.get(order.instance, {}) if order.replaces or own is not None else {}
            reason = shortage(host, used, mine, order.allocations)
        # A guest that is already there takes no new room, even if the host has since shrunk.
        return None if reason and own is not None and self._may_exist(order) else reason

    def _check(self, order: Order, no_room: str | None) -> Answer:
        if no_room:
            return Answer(order.claim, order.version, "refused", no_room)
        try:
            self._driver.check(order)
        except Refusal as refusal:
            return _refused(order, refusal)
        return Answer(order.claim, order.version, "done")

    def _act(self, admitted: list[tuple[int, Order, Entry]]) -> list[tuple[str, Entry, Entry]]:
        """Drive the hypervisor. Returns the entries whose share changes as a result."""
        driver = self._driver
        verbs = {
            "prepared": driver.prepare,
            "running": driver.start,
            "stopped": driver.stop,
            "dropped": driver.drop,
        }
        settled = []
        for index, order, entry in admitted:
            share = entry.share
            try:
                verbs[order.state](order)
            except Underway as underway:
                answer = Answer(order.claim, order.version, "stale", str(underway))
            except Refusal as refusal:
                answer = _refused(order, refusal)
                if order.state in _TAKES_ROOM or share is None:
                    share = order.allocations if self._may_exist(order) else None
            else:
                answer = Answer(order.claim, order.version, "done")
                if order.state == "dropped":
                    share = None
            self._answers[index] = answer
            if share is not entry.share:
                after = Entry(entry.claim, entry.version, entry.instance, share)
                settled.append((order.host, entry, after))
        return settled

    def _may_exist(self, order: Order) -> bool:
        try:
            return self._driver.state(order.host, order.claim) != "missing"
        except Refusal:
            return True

    def _settle(self, settled: list[tuple[str, Entry, Entry]]) -> None:
        if not settled:
            return
        with self._journal.transaction():
            for host, old, new in settled:
                self._journal.write(self.accounts[host], old, new)
            self._journal.save(self.accounts[host] for host in {each[0] for each in settled})


def _refused(order: Order, refusal: Refusal) -> Answer:
    reason = validation.storable(str(refusal))
    return Answer(order.claim, order.version, "refused", reason, refusal.blameless)

"""Carrying out orders: check them, journal them, act, and only then free what is gone."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from reserver.compute.capacity import by_instance, shortage, summed
from reserver.compute.driver import Driver, InProgress, Refusal
from reserver.compute.journal import Entry, HostState, Journal
from reserver.compute.power import PowerSwitch, Step
from reserver.model import validation
from reserver.model.messages.orders import NEEDS_ROOM, Answer, Order
from reserver.model.specs.host import Allocations, Host

_TAKES_ROOM = ("prepared", "running")
_CHANGES_NOTHING = ("checked", "described")  # and so is not journalled
_ANSWERED_WITH_GUEST = ("running", "stopped", "located")
_Numbered = tuple[int, Order]


class _Admitted(NamedTuple):
    number: int
    order: Order
    entry: Entry
    steps: list[Step]


class OrderExecutor:
    """Carries out one list of orders. The caller holds the journal's lock while it is in use."""

    def __init__(self, specs: Mapping[str, Host], journal: Journal, driver: Driver) -> None:
        self._specs = specs
        self._journal = journal
        self._driver = driver
        self._power = PowerSwitch(journal, driver)
        self._foreign = functools.cache(self._foreign_use)
        self._answers: dict[int, Answer] = {}
        self._targets: dict[str, str] = {}  # by claim
        self.host_states: dict[str, HostState] = {}
        self.wrong_epoch: set[str] = set()  # hosts that were sent an order of another epoch

    def run(self, orders: Sequence[Order]) -> list[Answer]:
        waiting = list(enumerate(orders))
        while waiting:
            with self._journal.transaction():
                admitted, waiting = self._admit(waiting)
            if admitted:
                with self._driver.batch():
                    shares = [self._act(each) for each in admitted]
                with self._journal.transaction(), self._driver.batch():
                    for each in admitted:
                        self._finish(each)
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
            if order.state in _CHANGES_NOTHING:
                if not reason:
                    self._answer_question(index, order)
                continue
            if order.state == "dropped":
                freeing.add(host)  # it keeps its share until the drop has been carried out
            elif not reason:
                share = order.allocations
            entry = Entry(claim, order.version, order.instance, share)
            if self._journal.write(host_state, old, entry):
                changed[host] = host_state
            if not reason:
                with self._answering(index, order):
                    admitted.append(_Admitted(index, order, entry, self._steps(order)))
        self._journal.save(changed.values())
        return admitted, later

    def _why_stale(self, order: Order, host_state: HostState, old: Entry | None) -> str | None:
        if order.epoch != host_state.epoch:
            self.wrong_epoch.add(order.host)
            if not host_state.epoch:
                return "the host has not registered"
            return "the order is from another epoch"
        if old and order.version < old.version and order.state != "described":
            return "the agent has seen a newer order"
        if host_state.fenced and order.state in NEEDS_ROOM:
            return "the host is fenced"
        return None

    def _shortage(self, order: Order, host_state: HostState, own: Allocations | None) -> str | None:
        if order.state not in NEEDS_ROOM or order.purpose in ("look", "adopt"):
            return None
        foreign = self._foreign(order.host)
        if (host := self._specs.get(order.host)) is None:
            reason: str | None = f"the agent found no host named {order.host}"
        elif reason := shortage(host, order, summed(host_state.used, foreign), own or {}):
            # The running sum counts both claims of a resize in place, so count by instance.
            used, shares = by_instance(self._journal.counted(order.host))
            mine = shares.get(order.instance, {}) if order.replaces or own is not None else {}
            reason = shortage(host, order, summed(used, foreign), mine)
        # A guest that is already there takes no new room, even if the host has since shrunk.
        return None if reason and own is not None and self._may_exist(order) else reason

    def _foreign_use(self, host: str) -> Allocations:
        try:
            return summed(*(each.details.size for each in self._driver.foreign(host)))
        except Refusal:
            return {}  # the hypervisor will refuse the order too, and say why

    @contextlib.contextmanager
    def _answering(self, number: int, order: Order) -> Iterator[None]:
        """Turn the driver's errors into the order's answer."""
        try:
            yield
        except InProgress as why:
            answer = Answer(order.claim, order.version, "stale", str(why), in_progress=True)
            self._answers[number] = answer
        except Refusal as why:
            reason = validation.storable(str(why))
            answer = Answer(order.claim, order.version, "refused", reason, why.blameless)
            self._answers[number] = answer

    def _answer_question(self, number: int, order: Order) -> None:
        with self._answering(number, order):
            answer = Answer(order.claim, order.version, "done")
            if order.state == "checked":
                self._driver.check(order)
            else:
                description = self._driver.describe(order.host, order.claim)
                answer = replace(answer, guest=self._power.look(order), description=description)
            self._answers[number] = answer

    def _steps(self, order: Order) -> list[Step]:
        driver = self._driver
        if order.state in ("running", "stopped"):
            return self._power.plan(order)
        steps: dict[str, Step] = {
            "prepared": self._receive if order.purpose == "receive" else driver.prepare,
            "migrated": driver.migrate,
            "located": driver.end_migration,
            "dropped": driver.drop,
        }
        return [steps[order.state]]

    def _receive(self, order: Order) -> None:
        self._targets[order.claim] = self._driver.receive(order)

    def _act(self, admitted: _Admitted) -> Allocations | None:
        """Carry out the order, and return the share that its claim holds afterwards."""
        number, order, entry, steps = admitted
        with self._answering(number, order):
            for step in steps:
                step(order)
            target = self._targets.pop(order.claim, None)
            self._answers[number] = Answer(order.claim, order.version, "done", target=target)
        outcome = self._answers[number].outcome
        if outcome == "refused" and (order.state in _TAKES_ROOM or entry.share is None):
            return order.allocations if self._may_exist(order) else None
        return None if outcome == "done" and order.state == "dropped" else entry.share

    def _finish(self, admitted: _Admitted) -> None:
        """Remember what was done, and say how that has left the guest."""
        number, order, _, steps = admitted
        if (answer := self._answers[number]).outcome != "done":
            return
        if order.state == "dropped":
            self._journal.forget_power(order.claim)
        elif order.state in _ANSWERED_WITH_GUEST:
            if order.state != "located":
                self._power.note_done(order, steps)
            try:
                self._answers[number] = replace(answer, guest=self._power.look(order))
            except Refusal as why:  # It was obeyed, so this must not pass for a refusal.
                self._answers[number] = Answer(order.claim, order.version, "stale", str(why))

    def _may_exist(self, order: Order) -> bool:
        try:
            return self._driver.details(order.host, order.claim).state != "missing"
        except Refusal:
            return True

    def _update_shares(self, admitted: list[_Admitted], shares: list[Allocations | None]) -> None:
        for each, share in zip(admitted, shares, strict=True):
            if share is not each.entry.share:
                host_state = self.host_states[each.order.host]
                self._journal.write(host_state, each.entry, replace(each.entry, share=share))
                self._journal.save([host_state])

"""Carries orders to hosts, and repeats those of the outbox until they are answered."""

import collections
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Protocol

from reserver.model import validation
from reserver.model.messages.orders import Answer, Order
from reserver.model.rules import claims, quarantine, reconcile
from reserver.model.storage.records import ClaimRecord, Route
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.runtime.batched_ledger import BatchedLedger, OpenRecord
from reserver.worker.runtime.loop import Loop, Signal
from reserver.worker.runtime.timeouts import Timeouts

LOG = logging.getLogger(__name__)

_ORDERS_IN_A_MESSAGE = 500
_QUICK_RESENDS = 2  # an order of an old epoch is sent again at once, this many times


class AgentLink(Protocol):
    def send(
        self, route: Route, orders: list[Order], reply: Callable[[list[Answer] | str], None]
    ) -> None:
        """Never waits. From any thread, `reply` gets the answers or why there are none."""


class PendingOrders:
    """Some orders on their way, and what has come back."""

    def __init__(self, orders: list[Order]) -> None:
        self.orders = {each.claim: each for each in orders}
        self.replies: dict[str, Answer | str] = {}
        self.complete = Signal()

    def answer(self, claim: ClaimRecord) -> Answer | None:
        reply = self.replies.get(claim.id)
        return reply if isinstance(reply, Answer) and reply.outcome != "stale" else None

    def reached(self, claim: ClaimRecord) -> bool:
        return isinstance(self.replies.get(claim.id), Answer)

    def problem(self, claim: ClaimRecord) -> str:
        """Why there is no answer."""
        reply = self.replies.get(claim.id, "no answer")
        return validation.storable(reply if isinstance(reply, str) else reply.reason or "not yet")

    @property
    def stale(self) -> bool:
        return any(not isinstance(r, str) and r.outcome == "stale" for r in self.replies.values())


class OrderSender:
    def __init__(
        self, desk: BatchedLedger, loop: Loop, link: AgentLink, timeouts: Timeouts
    ) -> None:
        self._desk, self._loop, self._link, self._timeouts = desk, loop, link, timeouts
        self._unheard: set[str | None] = set()  # agents, so that an outage is logged once
        self._post = loop.batch(self._send_all)

    def send(self, unit: UnitOfWork, to_order: Iterable[ClaimRecord]) -> PendingOrders:
        orders = [claims.order(unit, each) for each in to_order]
        parcel = PendingOrders(orders)
        self._post.many([(unit.routes[each.host], each, parcel) for each in orders])
        if not orders:
            self._loop.set(parcel.complete)
        return parcel

    def book(self, unit: UnitOfWork, now: int) -> set[str]:
        """Take on the claims that are due. Cleanup sends them only if `deliver` never reports."""
        reconcile.settle(unit, now)
        due = [c for c in unit.all_claims() if c.due_at is not None and c.due_at <= now]
        for claim in due:
            claim.due_at = now + self._timeouts.lease_ms
        return {c.id for c in due if not quarantine.any_in(unit.claims[c.instance_id])}

    def deliver(self, file: OpenRecord, booked: set[str]) -> None:
        """Send these claims' orders, then any that the answers call for."""
        while due := [c for c in file.unit.all_claims() if c.id in booked and c.due_at is not None]:
            parcel = self.send(file.unit, due)
            self._loop.wait(parcel.complete, self._timeouts.order_seconds)
            booked = file.edit(functools.partial(self._record, parcel))
            if booked and parcel.stale:
                file.reload()  # for the new epoch

    def deliver_later(self, instance_id: str, booked: set[str]) -> None:
        self._loop.spawn(lambda: self.deliver(self._desk.open_instance(instance_id), booked))

    def resend(self, instance_id: str) -> None:
        file = self._desk.open_instance(instance_id)
        self.deliver(file, file.edit(self.book))

    def _record(self, parcel: PendingOrders, unit: UnitOfWork, now: int) -> set[str]:
        for claim in list(unit.all_claims()):
            order = parcel.orders.get(claim.id)
            if order is None or order.version != claim.version or claim.quarantine:
                continue
            if answer := parcel.answer(claim):
                claims.answered(unit, claim, answer, now)
            if claim.due_at is not None and order.version == claim.version:
                stale = answer is None and parcel.reached(claim)
                quick = stale and claim.resends < _QUICK_RESENDS
                claim.due_at = now if quick else now + self._timeouts.back_off_ms(claim.resends)
                claim.resends += 1
                if answer is None:
                    claim.error = parcel.problem(claim)
        return self.book(unit, now)

    def _send_all(self, items: list[tuple[Route, Order, PendingOrders]]) -> list[None]:
        """One message for all that is for one agent."""
        by_agent = collections.defaultdict(list)
        for item in items:
            by_agent[item[0].cell, item[0].agent].append(item)
        for same in by_agent.values():
            for start in range(0, len(same), _ORDERS_IN_A_MESSAGE):
                sent = same[start : start + _ORDERS_IN_A_MESSAGE]
                orders = [order for _, order, _ in sent]
                self._link.send(sent[0][0], orders, functools.partial(self._replied, sent))
        return [None] * len(items)

    def _replied(
        self, sent: list[tuple[Route, Order, PendingOrders]], reply: list[Answer] | str
    ) -> None:
        def hand_out() -> None:
            agent = sent[0][0].agent
            if not isinstance(reply, str):
                if agent in self._unheard:
                    self._unheard.remove(agent)
                    LOG.info("agent %s answers again", agent)
            elif agent not in self._unheard:
                self._unheard.add(agent)
                LOG.warning("orders for host %s go unanswered: %s", sent[0][1].host, reply)
            for index, (_, order, parcel) in enumerate(sent):
                parcel.replies[order.claim] = reply if isinstance(reply, str) else reply[index]
                if len(parcel.replies) == len(parcel.orders):
                    self._loop.set(parcel.complete)

        self._loop.post(hand_out)

"""Sends orders to the hosts' agents, and sends them again until they are answered."""

import collections
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Protocol

from flows import protocols
from flows.protocols import Failures, Judge, OpenRecord, Verdict
from reserver.errors import Unavailable
from reserver.model import limits, sizes, validation
from reserver.model.messages.orders import Answer, Order
from reserver.model.rules import outbox
from reserver.model.storage.records import ClaimRecord, Route
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.runtime.batched_ledger import BatchedLedger
from reserver.worker.runtime.loop import Batch, Signal, Stage
from reserver.worker.runtime.timeouts import Timeouts

LOG = logging.getLogger(__name__)

_ORDERS_IN_A_MESSAGE = 500
_QUICK_RESENDS = 2  # so many orders of an old epoch are sent again without waiting for cleanup
_PROGRESS_MS = 500  # until an agent that is at work on an order is asked again
_STOP_BACK_OFFS = 3  # the pause between orders to stop doubles only so often: the guest is down


class AgentLink(Protocol):
    def send(
        self, route: Route, orders: list[Order], reply: Callable[[list[Answer] | str], None]
    ) -> None:
        """It never waits. `reply` gets the answers, or why there are none, on any thread."""


class PendingOrders:
    """The orders that were sent together for one record, and the replies so far."""

    def __init__(self, claims: list[ClaimRecord], resends: int, complete: Signal) -> None:
        self.versions = {each.id: each.version for each in claims}
        self.resends, self.complete = resends, complete
        self.sent = 0  # the others' orders were held back
        self.replies: dict[str, Answer | str] = {}

    @property
    def stale(self) -> bool:
        return any(not isinstance(r, str) and r.outcome == "stale" for r in self.replies.values())

    def answer(self, claim: ClaimRecord) -> Answer | None:
        """The answer to the claim's current order."""
        reply = self.replies.get(claim.id)
        if isinstance(reply, Answer) and reply.version == claim.version:
            return None if reply.outcome == "stale" else reply
        return None

    def reached(self, claim: ClaimRecord) -> bool:
        return isinstance(self.replies.get(claim.id), Answer)

    def progress(self, claim: ClaimRecord) -> str | None:
        """How far the agent has come, if it is at work on the order."""
        reply = self.replies.get(claim.id)
        return self.problem(claim) if isinstance(reply, Answer) and reply.in_progress else None

    def problem(self, claim: ClaimRecord) -> str:
        """Why there is no answer."""
        reply = self.replies.get(claim.id, outbox.NO_ANSWER)
        return validation.storable(reply if isinstance(reply, str) else reply.reason or "not yet")


_Outgoing = tuple[Route, Order, PendingOrders]


def _messages(outgoing: list[_Outgoing]) -> Iterator[list[_Outgoing]]:
    for start in range(0, len(outgoing), _ORDERS_IN_A_MESSAGE):
        some = outgoing[start : start + _ORDERS_IN_A_MESSAGE]
        yield from sizes.split(some, limits.MESSAGE_BYTES, content=lambda each: each[1])


class OrderSender:
    def __init__(self, ledger: BatchedLedger, link: AgentLink, timeouts: Timeouts) -> None:
        self._ledger, self._loop, self._link, self._timeouts = ledger, ledger.loop, link, timeouts
        self._silent_agents: set[str | None] = set()  # so that an outage is logged once
        self._outgoing = Batch(self._loop, Stage.SEND, self._send_by_agent)

    def send(self, record: OpenRecord, claims: list[ClaimRecord], judge: Judge) -> Failures:
        """Send the claims' orders, wait for the answers, and store what `judge` makes of them.

        That is repeated for the claims that `judge` names, until it names none or finds a failure.
        """
        for resends in itertools.count():
            orders = self._post(record.unit, claims, resends)
            record.wait(self._timeouts.order_seconds, orders.complete)
            claims, failures = record.write(functools.partial(judge, orders))
            if failures or not claims:
                break
            if orders.stale or any(orders.versions.get(c.id) == c.version for c in claims):
                claims = self._back_off(record, orders, claims)
        return failures

    def deliver(self, record: OpenRecord, due: Collection[str]) -> None:
        """Send the orders that `outbox.take_due` gave, and any that follow from their answers.

        No flow waits for these. Those that go unanswered are left for cleanup to send again.
        """
        if claims := [c for c in record.unit.all_claims() if c.id in due and c.due_at is not None]:
            self.send(record, claims, self._record_answers)

    def deliver_later(self, instance_id: str, due: Collection[str]) -> None:
        self._loop.spawn(lambda: self.deliver(self._ledger.open_instance(instance_id), due))

    def resend(self, instance_id: str) -> None:
        record = self._ledger.open_instance(instance_id)
        self.deliver(record, record.write(self.take_due))

    def ask(self, route: Route, question: Order) -> Answer:
        """Send an order that changes nothing, once."""
        pending = PendingOrders([], 0, Signal(self._loop))
        pending.sent = 1
        self._outgoing((route, question, pending))
        pending.complete.wait(self._timeouts.order_seconds)
        if isinstance(reply := pending.replies.get(question.claim, outbox.NO_ANSWER), str):
            raise Unavailable(f"host {question.host} cannot be asked now: {reply}")
        return reply

    def take_due(self, unit: UnitOfWork, now: int) -> set[str]:
        return outbox.take_due(unit, now, self._timeouts.lease_ms)

    def _post(self, unit: UnitOfWork, claims: list[ClaimRecord], resends: int) -> PendingOrders:
        orders = outbox.issue(unit, (each for each in claims if not unit.routes[each.host].fenced))
        pending = PendingOrders(claims, resends, Signal(self._loop))
        pending.sent = len(orders)
        self._outgoing.many([(unit.routes[each.host], each, pending) for each in orders])
        if not orders:
            pending.complete.set()
        return pending

    def _back_off(
        self, record: OpenRecord, last: PendingOrders, claims: list[ClaimRecord]
    ) -> list[ClaimRecord]:
        """Pause before an order is repeated, and give the claims that still need it."""
        states, timeouts = {each.id: each.state for each in claims}, self._timeouts
        # There is no need to pause after a timeout, or after a first order of an old epoch.
        if last.complete.is_set and (last.resends or not last.stale):
            stops = "stopping" in states.values()
            doublings = min(last.resends, _STOP_BACK_OFFS) if stops else last.resends
            record.wait(min(timeouts.back_off_ms(doublings) / 1000 / 2, timeouts.order_seconds))
        record.reload()  # the host's epoch or agent may have changed
        return [each for each in record.unit.all_claims() if states.get(each.id) == each.state]

    def _record_answers(
        self, orders: protocols.PendingOrders, unit: UnitOfWork, now: int
    ) -> Verdict:
        for claim in list(unit.all_claims()):
            if orders.versions.get(claim.id) != claim.version or not outbox.may_order(unit, claim):
                continue
            version = claim.version
            if answer := orders.answer(claim):
                outbox.record_answer(unit, claim, answer, now)
            if claim.due_at is None or claim.version != version:
                continue
            outbox.note_progress(claim, progress := orders.progress(claim))
            if progress:
                claim.due_at, claim.resends, claim.error = now + _PROGRESS_MS, 0, None
            else:
                stale = answer is None and orders.reached(claim)
                quick = stale and claim.resends < _QUICK_RESENDS
                claim.due_at = now if quick else now + self._timeouts.back_off_ms(claim.resends)
                claim.resends += 1
                if answer is None:
                    claim.error = orders.problem(claim)
                    if not (stale or claim.error.startswith(outbox.NO_ANSWER)):
                        claim.error = f"{outbox.NO_ANSWER}: {claim.error}"
        due = self.take_due(unit, now)
        return [each for each in unit.all_claims() if each.id in due], {}

    def _send_by_agent(self, outgoing: list[_Outgoing]) -> list[None]:
        by_agent = collections.defaultdict(list)
        for each in outgoing:
            by_agent[each[0].cell, each[0].agent].append(each)
        for same in by_agent.values():
            for sent in _messages(same):
                orders = [order for _, order, _ in sent]
                self._link.send(sent[0][0], orders, functools.partial(self._post_reply, sent))
        return [None] * len(outgoing)

    def _post_reply(self, sent: list[_Outgoing], reply: list[Answer] | str) -> None:
        """This alone runs on the link's thread."""
        self._loop.post(functools.partial(self._take_reply, sent, reply))

    def _take_reply(self, sent: list[_Outgoing], reply: list[Answer] | str) -> None:
        asked = [(order.claim, order.version) for _, order, _ in sent]
        if not isinstance(reply, str) and [(each.claim, each.version) for each in reply] != asked:
            reply = "the agent's answers do not match the orders that it was sent"
        agent, unanswered = sent[0][0].agent, isinstance(reply, str)
        if unanswered and agent not in self._silent_agents:
            self._silent_agents.add(agent)
            LOG.warning("orders for host %s go unanswered: %s", sent[0][1].host, reply)
        elif not unanswered and agent in self._silent_agents:
            self._silent_agents.remove(agent)
            LOG.info("agent %s answers again", agent)
        for index, (_, order, pending) in enumerate(sent):
            pending.replies[order.claim] = reply if isinstance(reply, str) else reply[index]
            if len(pending.replies) == pending.sent:
                pending.complete.set()

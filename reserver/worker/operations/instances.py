"""What callers do to instances without a reservation: release them, or turn to their hosts."""

from reserver.errors import Forbidden, Refused, Unavailable
from reserver.model.messages.orders import Answer
from reserver.model.rules import instances, outbox, quarantine, reservations
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.execution.runner import Runner
from reserver.worker.operations.reservations import Reservations
from reserver.worker.operations.waiter import Waiter
from reserver.worker.queries import lookup
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.loop import on_loop

_POLL_SECONDS = 0.1
_QUESTIONS = 3  # The first may find that the agent has to register again.


class Instances:
    def __init__(self, runner: Runner, reservations: Reservations, waiter: Waiter) -> None:
        self.loop, self._records, self._sender = runner.loop, runner.records, runner.sender
        self._runner, self._reservations, self._waiter = runner, reservations, waiter

    @on_loop
    def release(
        self, ids: list[str], seconds: float, by_operator: bool = True, erase: bool = False
    ) -> dict[str, UnitOfWork]:
        """If one of them may not be released, none is."""
        records = self.loop.map(self._records.open_instance, ids)
        for id, record in zip(ids, records, strict=True):
            _check_release(id, record.unit.claims[id], by_operator, erase)
            self._refuse_if_held_with_others(record.unit.instances[id])
        units = self.loop.map(lambda record: self._release(record, seconds, erase), records)
        return dict(zip(ids, units, strict=True))

    @on_loop
    def send_orders(self, ids: list[str], seconds: float) -> dict[str, UnitOfWork]:
        """Send the orders that are due, and wait a while for their answers."""
        until = self.loop.monotonic() + seconds
        for ended in [self.loop.spawn(self._sender.resend, id) for id in ids]:
            ended.wait(until - self.loop.monotonic())
        while True:  # A guest takes time to shut down, and a sweep may have sent the order.
            units = [each.unit for each in self.loop.map(self._records.open_instance, ids)]
            asked = (c for unit in units for c in unit.all_claims() if c.purpose and c.due_at)
            if self.loop.monotonic() >= until or all(each.resends for each in asked):
                return dict(zip(ids, units, strict=True))
            self.loop.sleep(_POLL_SECONDS)

    @on_loop
    def describe(self, host: str, claim: str, instance: str) -> Answer:
        """Ask the host's agent about a guest, whether or not the ledger has its claim."""
        for _ in range(_QUESTIONS):
            route = self._runner.ledger.read(lookup.host_record, host).route()
            if route.has_old_agent:
                raise Refused(f"the agent on {host} is of release 0.1.0: upgrade it first")
            answer = self._sender.ask(route, outbox.question(host, route.epoch, claim, instance))
            if answer.outcome == "done":
                return answer
            if answer.outcome == "refused":
                raise Refused(f"{host} cannot describe the guest: {answer.reason}")
        raise Unavailable(f"{host} cannot be asked now: {answer.reason}")

    @on_loop
    def apply_fence(self, ids: list[str]) -> None:
        """Let a new fence answer for its host now. Cleanup would too, as each order fell due."""

        def apply(id: str) -> None:
            due = self._records.open_instance(id).write(self._sender.take_due)
            self._sender.deliver_later(id, due)

        for ended in [self.loop.spawn(apply, id) for id in ids]:
            ended.wait()

    def _release(self, record: OpenRecord, seconds: float, erase: bool) -> UnitOfWork:
        def release(unit: UnitOfWork, now: int) -> set[str] | None:
            if unit.instances[id].state == "held":
                return None
            if erase and unit.instances[id].state != "released":
                _check_release(id, unit.claims[id], True, erase)
                instances.allow_erasing(unit.claims[id])
            instances.release(unit, unit.instances[id], now)
            return self._sender.take_due(unit, now)

        ((id, instance),) = record.unit.instances.items()
        move = instance.move
        due = record.write(release)
        if move:  # its flow finds that there is nothing left to move
            parked = self._records.open(move.reservation)
            self._runner.take(parked, lambda unit, _: reservations.parked(unit.reservation))
        if due is None:
            self._reservations.cancel(instance.reservation_id)
            self._waiter.wait([instance.reservation_id], max(seconds, 0.05))
            return self._release(self._records.open_instance(id), seconds, erase)

        def drop() -> None:
            self._sender.deliver(record, due)
            delivered.append(record.unit)
            self._runner.queue.wake_soon()

        delivered: list[UnitOfWork] = []
        self.loop.spawn(drop).wait(seconds)
        return delivered[0] if delivered and due else self._records.open_instance(id).unit

    def _refuse_if_held_with_others(self, instance: InstanceRecord) -> None:
        if instance.state == "held":
            gang = self._records.open(instance.reservation_id).unit.instances.values()
            if (members := sum(each.live for each in gang)) > 1:
                raise Refused(
                    f"the instance is one of {members} that are held together: "
                    f"`reserver cancel {instance.reservation_id}` gives up all of them"
                )


def _check_release(id: str, own: list[ClaimRecord], by_operator: bool, erase: bool) -> None:
    # An external guest would go on running, in room that the ledger calls free.
    if own and own[-1].is_foreign and own[-1].state == "running":
        adopt = f"first run `reserver instance adopt {id}`"
        raise Refused(f"Reserver did not make this instance: {adopt}, or remove it on its host")
    if own and own[-1].external and not by_operator:
        raise Forbidden(f"instance {id} was imported: delete it with the scheduler that placed it")
    if erase and quarantine.any_in(own):
        raise Refused(f"instance {id} is in quarantine, so another guest may be using its disk")

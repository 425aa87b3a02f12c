"""What callers do to instances without a reservation: release them, or fence their host."""

from reserver.errors import Forbidden, Refused
from reserver.model.rules import instances, reservations
from reserver.model.storage.records import InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.execution.runner import Runner
from reserver.worker.operations.reservations import Reservations
from reserver.worker.operations.waiter import Waiter
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.runtime.loop import on_loop


class Instances:
    def __init__(self, runner: Runner, reservations: Reservations, waiter: Waiter) -> None:
        self.loop, self._records, self._sender = runner.loop, runner.records, runner.sender
        self._runner, self._reservations, self._waiter = runner, reservations, waiter

    @on_loop
    def release(
        self, ids: list[str], seconds: float, by_operator: bool = True
    ) -> dict[str, UnitOfWork]:
        """If one of them may not be released, none is."""
        records = self.loop.map(self._records.open_instance, ids)
        for id, record in zip(ids, records, strict=True):
            if not by_operator and not all(c.backend.takes_orders for c in record.unit.claims[id]):
                # Its guest would go on running, in room that the ledger calls free.
                raise Forbidden(
                    f"instance {id} was imported: delete it with the scheduler that placed it"
                )
            self._refuse_if_held_with_others(record.unit.instances[id])
        units = self.loop.map(lambda record: self._release(record, seconds), records)
        return dict(zip(ids, units, strict=True))

    @on_loop
    def apply_fence(self, ids: list[str]) -> None:
        """Let a new fence answer for its host now. Cleanup would too, as each order fell due."""

        def apply(id: str) -> None:
            due = self._records.open_instance(id).write(self._sender.take_due)
            self._sender.deliver_later(id, due)

        for ended in [self.loop.spawn(apply, id) for id in ids]:
            ended.wait()

    def _release(self, record: OpenRecord, seconds: float) -> UnitOfWork:
        def release(unit: UnitOfWork, now: int) -> set[str] | None:
            if unit.instances[id].state == "held":
                return None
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
            return self._release(self._records.open_instance(id), seconds)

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

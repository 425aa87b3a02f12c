"""What callers do to instances without a reservation: release them, or fence their host."""

from reserver.errors import Forbidden, Refused
from reserver.model.rules import instances, reservations
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.execution.runner import Runner
from reserver.worker.operations.reservations import Reservations
from reserver.worker.operations.waiter import Waiter
from reserver.worker.runtime.loop import on_loop


class Instances:
    def __init__(self, runner: Runner, reservations: Reservations, waiter: Waiter) -> None:
        self.loop, self._records, self._sender = runner.loop, runner.records, runner.sender
        self._runner, self._reservations, self._waiter = runner, reservations, waiter

    @on_loop
    def release(self, id: str, seconds: float, by_operator: bool = True) -> UnitOfWork:
        def release(unit: UnitOfWork, now: int) -> set[str] | None:
            if unit.instances[id].state == "held":
                return None
            instances.release(unit, unit.instances[id], now)
            return self._sender.take_due(unit, now)

        record = self._records.open_instance(id)
        if not by_operator and not all(c.backend.takes_orders for c in record.unit.claims[id]):
            # Its guest would go on running, in room that the ledger calls free.
            raise Forbidden(
                f"instance {id} was imported: delete it with the scheduler that placed it"
            )
        move = record.unit.instances[id].move
        due = record.write(release)
        if move:  # its flow finds that there is nothing left to move
            parked = self._records.open(move.reservation)
            self._runner.take(parked, lambda unit, _: reservations.parked(unit.reservation))
        if due is None:
            self._cancel_hold(record.unit.instances[id].reservation_id, seconds)
            return self.release(id, seconds, by_operator)

        def drop() -> None:
            self._sender.deliver(record, due)
            delivered.append(record.unit)
            self._runner.queue.wake_soon()

        delivered: list[UnitOfWork] = []
        self.loop.spawn(drop).wait(seconds)
        return delivered[0] if delivered and due else self._records.open_instance(id).unit

    @on_loop
    def apply_fence(self, ids: list[str]) -> None:
        """Let a new fence answer for its host now. Cleanup would too, as each order fell due."""

        def apply(id: str) -> None:
            due = self._records.open_instance(id).write(self._sender.take_due)
            self._sender.deliver_later(id, due)

        for ended in [self.loop.spawn(apply, id) for id in ids]:
            ended.wait()

    def _cancel_hold(self, reservation_id: str, seconds: float) -> None:
        members = sum(i.live for i in self._records.open(reservation_id).unit.instances.values())
        if members > 1:
            raise Refused(
                f"the instance is one of {members} that are held together: "
                f"`reserver cancel {reservation_id}` gives up all of them"
            )
        self._reservations.cancel(reservation_id)
        self._waiter.wait([reservation_id], max(seconds, 0.05))

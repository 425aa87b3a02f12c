"""Ends instances whose time is up, extends their lifetimes, and starts evicted ones again."""

from msgspec.structs import replace

from reserver.errors import BadInput, Refused
from reserver.ledger.reader import Reader
from reserver.model.rules import eviction, instances, quarantine, reservations
from reserver.model.storage.records import BookingRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import timestamp
from reserver.worker.execution.runner import Runner, Timer
from reserver.worker.guests import obstacles
from reserver.worker.hosts import restore
from reserver.worker.operations.reservations import Reservations
from reserver.worker.runtime.loop import on_loop
from reserver.worker.runtime.timeouts import ms


class Lifetimes:
    def __init__(self, runner: Runner, reservations: Reservations) -> None:
        self.loop, self._records, self._timeouts = runner.loop, runner.records, runner.timeouts
        self._runner, self._reservations = runner, reservations
        # It comes first, so that an order which is being repeated does not hold it up.
        runner.timers.insert(0, Timer(_due, self._take_due_step))

    @on_loop
    def extend(self, id: str, lifetime: float, by: str) -> UnitOfWork:
        """The new lifetime counts from now, and may be the shorter."""

        def extend(unit: UnitOfWork, now: int) -> None:
            instance, end = unit.instances[id], now + ms(lifetime)
            if reason := obstacles.to_extend(unit, instance):
                raise Refused(reason)
            if instance.slot:
                slot = instance.slot
                booking = self._runner.ledger.read(Reader.records, BookingRecord, [slot.booking])
                for each in booking.values():
                    if end > each.ends_at:
                        ends = f"the booking {each.name!r} ends at {timestamp(each.ends_at)}"
                        raise BadInput(f"lifetime: {ends}; extend the booking first")
            eviction.set_end(instance, end, None, self._timeouts.grace_ms, now)
            instances.note(instance, now, by, f"its time is now up at {timestamp(end)}")

        record = self._records.open_instance(id)
        try:
            record.write(extend)
        except Refused as why:
            name = record.unit.instances[id].name
            raise Refused(f"cannot extend instance {name!r}: {why}") from None
        return record.unit

    @on_loop
    def restart(self, instance_id: str, id: str, request_id: str | None) -> str | None:
        """Give the reservation that places it again, or None if it is no longer evicted."""
        runner = self._runner
        while not self._records.reservations(id):  # It is there if this call is a repeat.
            old = self._records.open_instance(instance_id).unit
            instance, now = old.instances[instance_id], self._records.now()
            if instance.state != "evicted" or instance.eviction is None:
                return None
            if instance.eviction.restart:
                return instance.eviction.restart
            if reason := runner.ledger.read(_why_not_to_restart, old):
                raise Refused(f"cannot start instance {instance.name!r}: {reason}")
            spec, ttl = replace(instance.spec, queue_for=None), self._timeouts.ttl_ms
            reservation = reservations.new(id, "restart", spec, "committed", now, ttl)
            reservation.key, reservation.members = None, (instance_id,)
            reservation.request_id = request_id
            reservations.accept(reservation, now, runner.name, runner.lease_ms())
            unit = UnitOfWork(reservation, [instance], old.all_claims(), old.routes)
            instance.eviction = replace(instance.eviction, restart=id)
            instances.note(instance, now, runner.name, f"reservation {id} starts it again")
            if record := self._records.insert([unit])[0]:
                runner.run(record)
                break
        return id

    def _take_due_step(self, id: str) -> None:
        def step(unit: UnitOfWork, now: int) -> set[str]:
            eviction.take_due_step(unit, unit.instances[id], now, self._runner.name)
            return self._runner.sender.take_due(unit, now)

        record = self._records.open_instance(id)
        due, instance = record.write(step), record.unit.instances[id]
        marked = instance.eviction if instance.state == "held" else None
        if marked and not quarantine.any_in(record.unit.all_claims()):
            self._reservations.cancel(instance.reservation_id, self._runner.name, marked.reason)
        self._runner.sender.deliver(record, due)


def _due(reader: Reader, now: int, limit: int) -> list[str]:
    return reader.due(InstanceRecord, now, limit)


def _why_not_to_restart(reader: Reader, unit: UnitOfWork) -> str | None:
    """After a restore, it may have been started again since the backup."""
    for host in reader.hosts_with_unknown_guests():
        if copy := next((g for g in host.unknown_guests if g.instance in unit.instances), None):
            return f"{host.id} has a guest of it: run `reserver instance adopt {copy.claim}`"
    return restore.why_not_to_start(reader)

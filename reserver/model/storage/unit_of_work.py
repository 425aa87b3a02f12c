"""A working copy of some of the ledger's records, which knows what has changed in it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from reserver.model.specs.term import PERMANENT
from reserver.model.states import GIVEN_UP
from reserver.model.storage import charges, intervals
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import (
    ClaimRecord,
    GroupRecord,
    HostRecord,
    InstanceRecord,
    IntervalRecord,
    Record,
    ReservationRecord,
    Route,
)
from reserver.model.storage.write_set import WriteSet

T = TypeVar("T")
# A function that changes a unit of work, given the time. After a conflict it is applied again.
Rule = Callable[["UnitOfWork", int], T]


class Conflict(Exception):
    """A write failed one of its guards, because another writer came first."""


class UnitOfWork:
    """Instances with all their claims, and perhaps the reservation that they belong to.

    Rules change the records freely. `write_set` turns the difference into one guarded write, so a
    decision made on a stale copy is never stored. After a failed write the unit must be read again.
    """

    def __init__(
        self,
        reservation: ReservationRecord | None = None,
        instances: Iterable[InstanceRecord] = (),
        claims: Iterable[ClaimRecord] = (),
        routes: dict[str, Route] | None = None,
    ) -> None:
        self._reservation = reservation
        self.instances = {each.id: each for each in instances}
        self.claims: dict[str, list[ClaimRecord]] = {id: [] for id in self.instances}
        self.routes = routes or {}
        self.extra_writes = WriteSet()  # guards and rows to go with the next write
        self.leased = False  # guard the next write on the reservation, even if that is unchanged
        self._stored: dict[str, Record] = {id: i.__copy__() for id, i in self.instances.items()}
        self._passed: dict[str, list[StateChange]] = {}  # by id, since the last write
        for claim in claims:
            self.claims[claim.instance_id].append(claim)
            self._stored[claim.id] = claim.__copy__()
        if reservation is not None and reservation.rev:
            self._stored[reservation.id] = reservation.__copy__()

    @property
    def reservation(self) -> ReservationRecord:
        assert self._reservation is not None
        return self._reservation

    @property
    def reservation_id(self) -> str | None:
        return self._reservation.id if self._reservation else None

    def copy(self) -> "UnitOfWork":
        return UnitOfWork(
            self._reservation and self._reservation.__copy__(),
            [each.__copy__() for each in self.instances.values()],
            [each.__copy__() for each in self.all_claims()],
            dict(self.routes),
        )

    def all_claims(self) -> Iterator[ClaimRecord]:
        for claims in self.claims.values():
            yield from claims

    def own_claims(self) -> list[ClaimRecord]:
        """The claims that this reservation made."""
        id = self.reservation.id
        return [each for each in self.all_claims() if each.reservation_id == id]

    def awaited_claims(self) -> list[ClaimRecord]:
        """The claims whose answers it waits for: its own, and those that it stopped for a move."""
        id = self.reservation.id
        return [each for each in self.all_claims() if each.awaited_by == id]

    def live_claims(self, state: str | None = None) -> list[ClaimRecord]:
        """The claims that it made and has not given up, or only those of them in one state."""
        return [
            c for c in self.own_claims() if c.state not in GIVEN_UP and state in (None, c.state)
        ]

    def moving_instances(self) -> list[InstanceRecord]:
        id = self.reservation.id
        return [i for i in self.instances.values() if i.move and i.move.reservation == id]

    def restarting_instances(self) -> list[InstanceRecord]:
        id = self.reservation.id
        return [i for i in self.instances.values() if i.eviction and i.eviction.restart == id]

    def announce(self, instance: InstanceRecord, event: str) -> None:
        """Have the next write, which must change the instance, tell of more than a new state."""
        copy, own = instance.__copy__(), self.claims[instance.id]
        copy.rev += 1
        claim = next((each for each in own if each.state not in GIVEN_UP), None)
        self.extra_writes.state_changes.append(StateChange(copy, copy.state, claim, event))

    def pass_state(self) -> None:
        """Have the present states announced, although the next write will store later ones."""
        records: list[InstanceRecord | ReservationRecord] = [*self.instances.values()]
        for record in (*records, self.reservation):
            if change := self._state_change(record, self._stored.get(record.id), revs=1):
                record.rev += 1
                self._passed.setdefault(record.id, []).append(change)

    def write_set(self) -> WriteSet:
        writes, self.extra_writes = self.extra_writes, WriteSet()
        leased, self.leased = self.leased, False
        stored, terms = self._stored, set()
        for id, instance in self.instances.items():
            changed = [each for each in self.claims[id] if each != stored.get(each.id)]
            if changed or instance != stored.get(id):
                if self._recharge(instance, writes) and instance.state != "released":
                    terms.add(instance.term if instance.is_timed else PERMANENT)
                instance.rev += 1
                was = stored.get(id)
                if instance.is_timed or getattr(was, "is_timed", False):
                    now_has = intervals.of_instance(instance, self.claims[id])
                    intervals.write(writes, self._stored_intervals(id), now_has)
                for record in (instance, *changed):
                    self._write(record, writes)
                self._note_transition(was, instance, writes)
        if writes.term and len(terms) == 1:
            writes.term = terms.pop()
        reservation = self._reservation
        if reservation and ((leased and writes) or reservation != stored.get(reservation.id)):
            reservation.rev += 1
            was = stored.get(reservation.id)
            if reservation.earmark != getattr(was, "earmark", None):
                had = intervals.of_reservation(was) if isinstance(was, ReservationRecord) else []
                intervals.write(writes, had, intervals.of_reservation(reservation))
            self._write(reservation, writes)
            self._note_transition(was, reservation, writes)
        return writes

    def recount(self) -> WriteSet:
        """Charge each instance what its claims call for, whatever it was charged before."""
        for instance in self.instances.values():
            self._stored[instance.id] = Record(id=instance.id)
        writes = self.write_set()
        writes.unguarded, writes.state_changes = ("",), []
        return writes

    def _stored_intervals(self, id: str) -> list[IntervalRecord]:
        was, claims = self._stored.get(id), (self._stored.get(c.id) for c in self.claims[id])
        own = [each for each in claims if isinstance(each, ClaimRecord)]
        return intervals.of_instance(was, own) if isinstance(was, InstanceRecord) else []

    def _note_transition(
        self, was: Any, record: ReservationRecord | InstanceRecord, writes: WriteSet
    ) -> None:
        change = self._state_change(record, was)
        if passed := self._passed.pop(record.id, None):
            writes.state_changes += passed
            writes.skipped_revs[record.id] = len(passed)
        if change:
            writes.state_changes.append(change)

    def _state_change(
        self, record: ReservationRecord | InstanceRecord, was: Any, revs: int = 0
    ) -> StateChange | None:
        passed = self._passed.get(record.id)
        old_state = passed[-1].record.state if passed else getattr(was, "state", None)
        if old_state == record.state:
            return None
        copy = record.__copy__()
        copy.rev += revs
        live = (c for c in self.claims.get(record.id, ()) if c.state not in GIVEN_UP)
        return StateChange(copy, old_state, next(live, None))

    def _write(self, record: Record, writes: WriteSet) -> None:
        (writes.updates if record.id in self._stored else writes.inserts).append(record)
        self._stored[record.id] = record.__copy__()

    def _recharge(self, instance: InstanceRecord, writes: WriteSet) -> bool:
        """Return whether its charges have changed."""
        before, after = instance.charges, charges.charges_of(instance, self.claims[instance.id])
        if after == before:
            return False
        writes.charge(before, -1)
        writes.charge(after, +1)
        instance.charges = after
        for scope in before.keys() | after.keys():
            if scope.startswith(charges.HOST) and before.get(scope) != after.get(scope):
                # Raises the host's rev, by which workers learn that its use has changed.
                writes.check_version(HostRecord, scope.removeprefix(charges.HOST))
        if (group := instance.spec.group) and group.policy == "affinity":
            scope = charges.GROUP + (id := charges.group_id(instance.spec))
            if before.get(scope, {}).keys() - after.get(scope, {}).keys():
                writes.check_version(GroupRecord, id)  # or a member might join the domain it left
        return True

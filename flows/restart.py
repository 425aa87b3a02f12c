"""The flow that places an evicted instance again. It is a boot on the disk that it has kept."""

from msgspec.structs import replace
from taskflow import task
from taskflow.patterns import linear_flow

from flows import steps
from flows.protocols import Lease
from reserver.model.query import Hints, MovingInstance, PlacementQuery, Rejection, Selection
from reserver.model.rules import claims, eviction, instances, reservations
from reserver.model.specs.request import Request
from reserver.model.specs.term import Term
from reserver.model.storage import charges
from reserver.model.storage.records import ClaimRecord, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork


def flow() -> linear_flow.Flow:
    one_try = linear_flow.Flow("try", retry=steps.AnotherHost("another-host"))
    one_try.add(AwaitDisk("disk"), Reserve("reserve"), steps.Confirm("confirm"))
    return linear_flow.Flow("restart").add(Begin("begin"), one_try, steps.Commit("commit"))


class Begin(steps.Begin):
    def release(self, unit: UnitOfWork, now: int) -> None:
        for claim in unit.live_claims():
            claims.drop(claim, now, erase=False)
        for instance in unit.restarting_instances():
            instance.eviction = instance.eviction and replace(instance.eviction, restart=None)
            why = f"it could not be started again: {unit.reservation.reason}"
            instances.note(instance, now, f"reservation {unit.reservation.id}", why[:1000])


class AwaitDisk(task.Task):
    """Its last guest, and that of any earlier try, must be gone before another gets the disk."""

    @steps.suspend_on_outage
    def execute(self, lease: Lease) -> None:
        if reservations.undecided(lease.reservation) and not lease.unit.live_claims():
            steps.wait_for_drops(lease, UnitOfWork.all_claims)


class Reserve(steps.Reserve):
    """It prefers the host that has the disk. Any other must share that disk, as in a move."""

    def query(self, unit: UnitOfWork, hints: Hints) -> PlacementQuery | None:
        reservation, members = unit.reservation, unit.restarting_instances()
        if reservation.state not in ("pending", "reserved") or unit.live_claims():
            return None
        if not members:  # The write then finds that there is nothing left to start.
            return PlacementQuery(reservation.spec)
        instance, last = members[0], _last_claim(unit, members[0])
        disk = charges.disk_of(last.allocations)
        moving = replace(MovingInstance.of(instance, last), allocations=disk, domain=None)
        quota = {r: n for r, n in charges.quota_share(instance.spec).items() if r != charges.DISK}
        query = PlacementQuery.for_move([moving], Request(), steps.already_tried(unit))
        term = Term.of_hold(reservation.spec, reservation.expires_at or 0)
        return replace(query, resize=True, restart=True, quota=quota, term=term)

    def hold(
        self,
        lease: Lease,
        query: PlacementQuery,
        found: Selection | Rejection,
        unit: UnitOfWork,
        now: int,
    ) -> None:
        if isinstance(found, Rejection):
            steps.reject(lease, found, now)
            return
        (instance,) = members = unit.restarting_instances()
        last, (claim,) = _last_claim(unit, instance), claims.hold(unit, members, found, now)
        claim.disk, claim.inherit, claim.must_restart = last.disk, True, True
        instance.desired_power = "running"
        if instance.slot and not found.slots:
            left = "it has left its booking, and has only the lifetime of its own request"
            instances.note(instance, now, lease.worker, left)
        eviction.hold_term(unit.reservation, members, found, lease.timeouts.grace_ms, now)
        reservations.note_held(unit.reservation, now, lease.worker, f"held on {claim.host}")


def _last_claim(unit: UnitOfWork, instance: InstanceRecord) -> ClaimRecord:
    kept = instance.eviction.kept if instance.eviction else None
    assert kept is not None
    return unit.claims[instance.id][kept]

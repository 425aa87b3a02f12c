"""Says which losses the fleet survives, by planning the evacuation of each host, rack or zone."""

import collections
from collections.abc import Collection

from reserver.ledger.reader import Reader
from reserver.model.messages.results import Loss
from reserver.model.query import MovingInstance
from reserver.model.rules import claims
from reserver.model.specs.request import Domain, Request
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import InstanceRecord
from reserver.scheduler.planning.planner import plan
from reserver.scheduler.planning.program import Work
from reserver.worker.planning.fleet import BatchFleet
from reserver.worker.scheduling.selection_batch import SelectionBatch

# The searches of all losses together may do as much as this many single plans.
_PLANS_OF_WORK = 4


def losses(batch: SelectionBatch, by: Domain) -> list[Loss]:
    snapshot = batch.snapshot
    domains: dict[str, list[str]] = collections.defaultdict(list)
    for name in sorted(snapshot.rows):
        domains[snapshot.host(name).domain(by)].append(name)
    residents = batch.read(_residents, list(snapshot.rows))
    batch.read_groups(each.spec for own in residents.values() for each in own)
    work, found = Work(Work.options * _PLANS_OF_WORK, Work.seconds * _PLANS_OF_WORK), []
    for name, hosts in sorted(domains.items()):
        fleet, lost = BatchFleet(batch), [each for host in hosts for each in residents[host]]
        with snapshot.disabled(hosts):
            planner = plan(fleet, fleet.add(lost, Request(), {}), work)
        found.append(Loss(name, not planner.left, tuple(sorted(planner.left)), planner.is_best))
        planner.undo()
    return found


def _residents(reader: Reader, hosts: Collection[str]) -> dict[str, list[MovingInstance]]:
    """By the host that has its guest, each instance that would have to be started elsewhere."""
    own = collections.defaultdict(list)
    for claim in sorted(reader.live_claims(hosts), key=lambda each: each.number):
        if claim.state not in GIVEN_UP:
            own[claim.instance_id].append(claim)
    found = collections.defaultdict(list)
    for id, instance in sorted(reader.records(InstanceRecord, own).items()):
        if instance.live and not instance.eviction:
            claim = claims.current(own[id])
            found[claim.host].append(MovingInstance.of(instance, claim))
    return found

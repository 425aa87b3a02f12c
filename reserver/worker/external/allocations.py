"""Replaces the allocations of some consumers, all or none, under Placement's rules."""

from typing import NamedTuple

from reserver.errors import BadInput, Refused
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.storage.records import ReservationRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names
from reserver.worker.external import errors
from reserver.worker.external.consumers import Held, OpenConsumer
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.external.groups import Stamp
from reserver.worker.external.trees import Node


class Wanted(NamedTuple):
    """What one consumer is to hold."""

    id: str
    held: Held
    project: str
    user: str
    type: str | None = None  # None leaves it as it is
    checks_generation: bool = False
    generation: int | None = None  # None expects that it holds nothing
    stamp: Stamp | None = None  # None unless this is a scheduler's claim


class Origin(NamedTuple):
    """The call that makes a write."""

    id: str
    request_id: str | None  # the global one, by which Nova's own logs know the call
    by: str
    is_global: bool = False  # or else the caller sent none, and `request_id` is the call's own


def replace(fleet: ExternalFleet, wanted: list[Wanted], origin: Origin) -> None:
    fleet.consumers.read(each.id for each in wanted)
    if _is_stored(fleet, wanted, origin):
        return
    for each in wanted:
        _check_generation(fleet, each)
    nodes = _providers(fleet, wanted)
    pairs = [
        (each, fleet.consumers.ensure(each.id, each.project, each.user))
        for each in wanted
        if each.held or fleet.consumers.find(each.id)
    ]
    _follow_migrations(fleet, pairs)
    for each, consumer in pairs:
        for uuid in each.held or consumer.held:
            fleet.trees.nodes[uuid].claimed = True
        consumer.held = each.held
        generation = consumer.details.generation + 1
        consumer.update(generation=generation, type=each.type or consumer.details.type)
        if each.stamp:
            # Nova never says that a group is gone, but its claims then come without the stamp.
            fleet.consumers.set_group(consumer, each.stamp.group)
            consumer.stamped = each.stamp.group is not None
        id, detail = ids.derived(origin.id, each.id), _describe(fleet, consumer)
        consumer.reserve(id, origin.request_id, origin.by, detail, fleet.now)
    for each in wanted:
        for uuid, resources in each.held.items():
            for resource, amount in resources.items():
                _check_fit(fleet, nodes[uuid], resource, amount)


def learn_members(fleet: ExternalFleet, wanted: list[Wanted]) -> None:
    """Count the members that the stamps list and that had none, being older than the filter."""
    for stamp in (each.stamp for each in wanted if each.stamp):
        unknown = fleet.reader.ungrouped_consumers(stamp.members)
        fleet.consumers.read(unknown)
        for id in unknown:
            fleet.consumers.set_group(fleet.consumers.open[id], stamp.group)
    fleet.record_as_is()


def release(reader: Reader, id: str, by: str, request_id: str | None) -> tuple[WriteSet, None]:
    """An operator frees all that a consumer holds. It is a decision for `Ledger.decide`."""
    fleet = ExternalFleet(reader, reader.now())
    if consumer := fleet.consumers.find(id):
        consumer.held = {}
        consumer.instance.reason = reason = "an operator freed its room, and Nova was not told"
        consumer.reserve(ids.new(), request_id, by, reason, fleet.now)
    return fleet.write_set(), None


def _is_stored(fleet: ExternalFleet, wanted: list[Wanted], origin: Origin) -> bool:
    """A write whose connection broke during its commit looks like one that lost a race."""
    known = (each.id for each in wanted if each.id in fleet.consumers.open)
    own = (ids.derived(origin.id, id) for id in known)
    return bool(fleet.reader.records(ReservationRecord, own))


def _check_generation(fleet: ExternalFleet, wanted: Wanted) -> None:
    consumer = fleet.consumers.find(wanted.id)
    actual = consumer.details.generation if consumer else None
    if wanted.checks_generation and wanted.generation != actual:
        expected = "null" if actual is None else actual
        message = f"consumer generation conflict - expected {expected} but got {wanted.generation}"
        raise errors.coded(Refused(message), errors.CONCURRENT_UPDATE)


def _providers(fleet: ExternalFleet, wanted: list[Wanted]) -> dict[str, Node]:
    uuids = [uuid for each in wanted for uuid in each.held]
    fleet.trees.read(uuids)
    for uuid in uuids:
        if uuid not in fleet.trees.nodes:
            raise BadInput(f"Allocation for resource provider '{uuid}' that does not exist.")
    nodes = fleet.trees.nodes
    # A class that is in an inventory is known, which saves a query.
    absent = (
        resource
        for each in wanted
        for uuid, resources in each.held.items()
        for resource in resources.keys() - nodes[uuid].inventory.keys()
    )
    if unknown := fleet.classes.unknown(absent):
        raise BadInput(f"No such resource class {unknown[0]}.")
    return nodes


def _follow_migrations(fleet: ExternalFleet, pairs: list[tuple[Wanted, OpenConsumer]]) -> None:
    """Nova begins a move by handing all that a server holds to a new consumer, in one call."""
    emptied = [consumer for each, consumer in pairs if not each.held]
    for each, receiver in pairs:
        giver = next((one for one in emptied if one.held == each.held), None)
        if giver and not receiver.held and giver.details.server != receiver.id:
            emptied.remove(giver)
            fleet.consumers.link(giver, receiver)


def _describe(fleet: ExternalFleet, consumer: OpenConsumer) -> str:
    if not consumer.held:
        return "it holds nothing any more"
    hosts = list_names(sorted({fleet.trees.nodes[uuid].root.step for uuid in consumer.held}))
    if server := consumer.details.server:
        return f"allocated on {hosts}, for a migration of {server}"
    group = consumer.instance.spec.group
    return f"allocated on {hosts}" + (
        f", in the {group.policy} group {group.name}" if group else ""
    )


def _check_fit(fleet: ExternalFleet, node: Node, resource: str, amount: int) -> None:
    """Only growth needs room, so a server can leave, or shrink on, a provider that is overfull."""
    what = f"'{resource}' on resource provider '{node.uuid}'"
    if (inventory := node.inventory.get(resource)) is None:
        raise Refused(f"Inventory for {what} invalid.")
    lead = f"Unable to create allocation for {what}. The requested amount would"
    if not inventory.allows(amount):
        raise Refused(f"{lead} violate inventory constraints.")
    most = max(inventory.capacity, fleet.stored_use(node).get(resource, 0))
    if fleet.use(node).get(resource, 0) > most:
        raise Refused(f"{lead} exceed the capacity.")

"""Makes the external hosts, their consumers and their names the same as a Placement's."""

from collections.abc import Iterator

from reserver.errors import Unavailable
from reserver.ledger.reader import Reader
from reserver.model import ids, validation
from reserver.model.messages.results import ImportedExternal
from reserver.model.specs.host import SHARES
from reserver.model.specs.placement_state import ConsumerState, PlacementState
from reserver.model.storage.records import HostRecord, NewerNameRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.external.names import Registry
from reserver.worker.queries import newer_names
from reserver.worker.switch import conversion, guard, state

_BY = "fleet import"
_CHANGING = "Placement kept changing while it was read, so stop the services that write to it"


def import_external(
    reader: Reader, theirs: PlacementState, dry_run: bool, overwrite: bool
) -> tuple[WriteSet, ImportedExternal]:
    """A decision for `Ledger.decide`."""
    if theirs.source.changing and not dry_run:
        raise Unavailable(f"{_CHANGING}, and read it again. Nothing was imported.")
    fleet = ExternalFleet(reader, reader.now())
    ours = state.read(fleet)
    record = guard.check(reader, ours, theirs, overwrite)
    converted = conversion.hosts_to_convert(reader, ours, theirs)
    was = {id: node.root.step for id, node in fleet.trees.nodes.items()}
    _follow_providers(fleet, theirs, converted)
    written, freed = _follow_consumers(fleet, ours, theirs, converted)
    names = _follow_names(fleet.traits, ours.traits, theirs.traits)
    names += _follow_names(fleet.classes, ours.resource_classes, theirs.resource_classes)
    fleet.record_as_is()
    writes = fleet.write_set()
    writes.inserts += record.inserts + _newer_names(reader, theirs)
    writes.updates += record.updates

    nodes = fleet.trees.nodes
    roots = {id: node.step for id, node in nodes.items() if node.parent is None}
    old_roots = {id for id, each in ours.providers.items() if each.parent_provider_uuid is None}
    new = roots.keys() - old_roots - converted.keys()
    changed = (_changed_roots(ours, theirs) & roots.keys()) - new
    result = ImportedExternal(
        added=tuple(sorted(roots[id] for id in new)),
        changed=tuple(sorted(roots[id] for id in changed)),
        unchanged=len(roots) - len(new) - len(changed),
        dry_run=dry_run,
        warnings=tuple(_warnings(reader, theirs, converted)),
        instances=written + len(freed),
        pools=tuple(sorted(roots[id] for id in new | changed if SHARES in nodes[id].traits)),
        removed=tuple(sorted(was[id] for id in old_roots - roots.keys())),
        converted=tuple(sorted(each.id for each in converted.values())),
        freed=tuple(sorted(freed)),
        names=names,
    )
    return WriteSet() if dry_run else writes, result


def _follow_providers(
    fleet: ExternalFleet, theirs: PlacementState, converted: dict[str, HostRecord]
) -> None:
    places = {id: (each.name, each.parent_provider_uuid) for id, each in theirs.providers.items()}
    fleet.trees.arrange(places, converted)
    for id, provider in theirs.providers.items():
        node = fleet.trees.nodes[id]
        node.inventory, node.generation = provider.inventories, provider.generation
        node.traits, node.aggregates = tuple(provider.traits), tuple(provider.aggregates)


def _follow_consumers(
    fleet: ExternalFleet,
    ours: PlacementState,
    theirs: PlacementState,
    converted: dict[str, HostRecord],
) -> tuple[int, list[str]]:
    """Return how many were written, and which were freed. Each keeps its group."""
    imported = {c.instance_id for _, c in conversion.claims_on(fleet.reader, converted.values())}
    fleet.consumers.convert(imported | theirs.consumers.keys())
    freed = [id for id in imported | ours.consumers.keys() if id not in theirs.consumers]
    for id in freed:
        fleet.consumers.open[id].held = {}
    differing = [id for id, each in theirs.consumers.items() if each != ours.consumers.get(id)]
    for id in differing:
        _write_consumer(fleet, id, theirs.consumers[id])
    return len(differing), freed


def _write_consumer(fleet: ExternalFleet, id: str, wanted: ConsumerState) -> None:
    consumer = fleet.consumers.ensure(id, wanted.project_id, wanted.user_id)
    consumer.update(generation=wanted.consumer_generation, type=wanted.consumer_type)
    if consumer.held != (held := wanted.held):
        consumer.held = held
        consumer.reserve(ids.new(), None, _BY, "imported from Placement", fleet.now)


def _follow_names(registry: Registry, ours: set[str], theirs: set[str]) -> int:
    """How many were added or removed. The standard names of our own libraries stay."""
    added, surplus = registry.unknown(theirs - ours), ours - theirs
    registry.unknown(surplus)  # one query for them all
    for name in added:
        registry.add(name)
    for name in surplus:
        registry.remove(name)
    return len(added) + len(registry.unknown(surplus))


def _newer_names(reader: Reader, theirs: PlacementState) -> list[NewerNameRecord]:
    """So that a request to `explain --external` may name them too."""
    names = validation.newer(theirs.traits | theirs.resource_classes)
    return [NewerNameRecord(id=each) for each in names.difference(newer_names.among(reader, names))]


def _changed_roots(ours: PlacementState, theirs: PlacementState) -> set[str]:
    return {
        one.root(id).uuid
        for one, other in ((ours, theirs), (theirs, ours))
        for id, provider in one.providers.items()
        if provider != other.providers.get(id)
    }


def _warnings(
    reader: Reader, theirs: PlacementState, converted: dict[str, HostRecord]
) -> Iterator[str]:
    if theirs.source.changing:
        yield f"{_CHANGING} before you import it"
    if left := converted and conversion.left_behind(reader, converted):
        yield (
            "these hosts came from Placement but are no longer in it, so release their instances "
            f"and delete them: {list_names(left, 10)}"
        )

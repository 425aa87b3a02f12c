"""What Placement's API shows of the ledger, as one value."""

from typing import Any

from reserver.ledger.reader import Reader
from reserver.model.specs.placement_state import (
    ConsumerState,
    PlacementState,
    ProviderState,
    Share,
    Source,
)
from reserver.worker.external.fleet import ExternalFleet


def read(fleet: ExternalFleet) -> PlacementState:
    """Afterwards the fleet holds every external host and consumer."""
    hosts = fleet.reader.external_hosts()
    fleet.trees.read_hosts(hosts)
    fleet.consumers.read_on(hosts)
    providers = {
        id: ProviderState(
            id,
            node.name,
            node.generation,
            node.parent.uuid if node.parent else None,
            node.inventory,
            sorted(node.traits),
            sorted(node.aggregates),
        )
        for id, node in fleet.trees.nodes.items()
    }
    consumers = {
        id: ConsumerState(
            {uuid: Share(resources) for uuid, resources in each.held.items()},
            each.details.project,
            each.details.user,
            each.details.generation,
            each.details.type,
        )
        for id, each in fleet.consumers.open.items()
        if each.held
    }
    names = set(fleet.traits.all()), set(fleet.classes.all())
    return PlacementState(providers, consumers, *names, Source())


def document(reader: Reader) -> dict[str, Any]:
    return read(ExternalFleet(reader, reader.now())).document()

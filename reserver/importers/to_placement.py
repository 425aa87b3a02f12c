"""Writes the external hosts and their consumers into an empty Placement service: the way back.

Placement has no transaction that spans calls. So each step writes only what is missing, and a
trait marks the service until all is written and checked, which lets a later run finish the export.
"""

import collections
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from msgspec.structs import replace

from reserver.errors import Refused, ReserverError
from reserver.importers.sources import placement_api
from reserver.importers.sources.placement_api import TYPES_SINCE, Service
from reserver.model import limits
from reserver.model.messages.results import Exported
from reserver.model.specs.host import Inventory
from reserver.model.specs.placement_state import (
    UNFINISHED,
    ConsumerState,
    PlacementState,
    ProviderState,
    is_custom,
    parse_state,
)
from reserver.model.text import list_names

Inventories = dict[str, Inventory]

_CONSUMERS_IN_A_CALL = 50
# Placement refuses a claim that does not fit, but lets an inventory shrink below its use.
_ROOMY = Inventory(limits.AMOUNT, allocation_ratio=float(limits.ALLOCATION_RATIO))
# On MySQL, Placement keeps only six digits of a ratio.
_RATIO_ERROR = 1e-5


def export(ours: PlacementState, url: str, confirm: Callable[[str, str, int], None]) -> Exported:
    """`confirm` gets the digest, the URL and the time, and raises if the ledger has changed."""
    if not ours.providers:
        raise Refused("The ledger has no external hosts, so there is nothing to export.")
    service = Service(url).negotiated()
    run = _Export(ours, service)
    there = run.check_target()
    try:
        run.write(there)
        there = parse_state(placement_api.read_whole(service))
        if wrong := list(run.differences(there, finished=True)):
            raise ReserverError(f"Placement differs from the ledger in {list_names(wrong, 3)}")
        confirm(ours.digest(), service.url, there.source.read_at)
        service.write("DELETE", f"traits/{UNFINISHED}")
    except ReserverError as error:
        raise ReserverError(
            f"The export is not finished: {str(error).removesuffix('.')}. Do not point Nova at "
            f"{service.url} yet. The ledger has lost nothing. Remove the cause, and export again."
        ) from None
    counts = len(ours.providers), len(ours.consumers)
    return Exported(service.url, *counts, tuple(run.losses(there)))


class _Export:
    def __init__(self, ours: PlacementState, service: Service) -> None:
        self._ours, self._service = ours, service
        self._has_types = service.version >= TYPES_SINCE
        self._interim = _interim_inventories(ours)

    def check_target(self) -> PlacementState:
        """Return what it holds, or refuse before anything is written."""
        ours, service = self._ours, self._service
        traits, classes = service.names()
        remedy = "Export into a Placement with a new database."
        if UNFINISHED not in traits and service.providers():
            raise Refused(f"{service.url} is not empty: it has resource providers. {remedy}")
        used = {name for p in ours.providers.values() for name in (*p.traits, *p.inventories)}
        if lacking := sorted(n for n in used.difference(traits, classes) if not is_custom(n)):
            raise Refused(
                f"{service.url} does not know these standard names, which providers have: "
                f"{list_names(lacking, 10)}. Upgrade its os-traits and os-resource-classes."
            )
        there = parse_state(placement_api.read_whole(service))
        if wrong := list(self.differences(there, finished=False)):
            raise Refused(
                f"{service.url} holds an unfinished export of something else, or of the ledger as "
                f"it was earlier: it differs in {list_names(wrong, 3)}. {remedy}"
            )
        return there

    def write(self, there: PlacementState) -> None:
        ours, service = self._ours, self._service
        service.write("PUT", f"traits/{UNFINISHED}")
        for kind in ("traits", "resource_classes"):
            for name in sorted(filter(is_custom, getattr(ours, kind) - getattr(there, kind))):
                service.write("PUT", f"{kind}/{name}")
        missing = [id for id in ours.consumers if id not in there.consumers]
        # Only while a consumer is still to come may a provider seem larger than it is.
        roomy = self._interim.keys() & {p for id in missing for p in ours.consumers[id].allocations}
        trees = collections.defaultdict(list)
        for id, provider in ours.providers.items():
            wanted = replace(provider, inventories=self._interim[id]) if id in roomy else provider
            trees[ours.root(id).uuid].append(wanted)

        def write_tree(tree: list[ProviderState]) -> None:
            for provider in tree:
                self._write_provider(provider, there.providers.get(provider.uuid))

        with ThreadPoolExecutor(placement_api.THREADS) as pool:
            list(pool.map(write_tree, trees.values()))
        self._write_consumers(missing)
        for id in sorted(roomy):
            self._set_inventories(id, service.generation(id), ours.providers[id].inventories)

    def differences(self, there: PlacementState, finished: bool) -> Iterator[str]:
        """Unless it is `finished`, the service may hold whatever `write` leaves on its way."""
        ours = self._ours
        for id in sorted({*there.providers, *(ours.providers if finished else ())}):
            wanted, found = ours.providers.get(id), there.providers.get(id)
            if not (wanted and found and self._matches(wanted, found, finished)):
                yield f"the provider {id}"
        for id in sorted({*there.consumers, *(ours.consumers if finished else ())}):
            if self._kept(ours.consumers.get(id)) != self._kept(there.consumers.get(id)):
                yield f"the consumer {id}"
        if finished:
            yield from (f"the name {each}" for each in self._lost_names(there) if is_custom(each))

    def losses(self, there: PlacementState) -> Iterator[str]:
        yield (
            "Placement knows no server groups, so parallel boots in one group can lose their race "
            "again"
        )
        yield (
            "generations start afresh, so a compute's first write may get a conflict, after which "
            "it reads its providers again"
        )
        if not self._has_types and any(c.consumer_type for c in self._ours.consumers.values()):
            yield f"consumers have lost their types, which need microversion 1.{TYPES_SINCE}"
        if names := self._lost_names(there):
            yield f"Placement does not know these unused standard names: {list_names(names, 10)}"

    def _lost_names(self, there: PlacementState) -> list[str]:
        traits = self._ours.traits - there.traits
        return sorted(traits | (self._ours.resource_classes - there.resource_classes))

    def _matches(self, wanted: ProviderState, found: ProviderState, finished: bool) -> bool:
        new = replace(wanted, name=wanted.name or wanted.uuid, traits=[], aggregates=[])
        stages = [wanted] if finished else [wanted, new]
        inventories = [wanted.inventories]
        inventories += [] if finished else [{}, self._interim.get(wanted.uuid, {})]
        return any(_same(each, found.inventories) for each in inventories) and all(
            any(getattr(stage, field) == getattr(found, field) for stage in stages)
            for field in ("name", "parent_provider_uuid", "traits", "aggregates")
        )

    def _kept(self, consumer: ConsumerState | None) -> ConsumerState | None:
        """What this service can keep of it."""
        if consumer is None:
            return None
        kind = consumer.consumer_type if self._has_types else None
        return replace(consumer, consumer_generation=0, consumer_type=kind)

    def _write_provider(self, wanted: ProviderState, found: ProviderState | None) -> None:
        id, write = wanted.uuid, self._service.write
        if found is None:
            # Placement creates no provider without a name, though it can take the name away.
            found = ProviderState(id, wanted.name or id, 0, wanted.parent_provider_uuid, {}, [], [])
            place = {"name": found.name, "parent_provider_uuid": found.parent_provider_uuid}
            write("POST", "resource_providers", {"uuid": id, **place})
        if found.name != wanted.name:
            write("PUT", f"resource_providers/{id}", {"name": wanted.name})
        generation = found.generation
        for part in ("traits", "aggregates"):
            if getattr(wanted, part) != getattr(found, part):
                body = {part: getattr(wanted, part), "resource_provider_generation": generation}
                write("PUT", f"resource_providers/{id}/{part}", body)
                generation += 1
        if not _same(wanted.inventories, found.inventories):
            self._set_inventories(id, generation, wanted.inventories)

    def _set_inventories(self, id: str, generation: int, inventories: Inventories) -> None:
        fields = {name: msgspec.structs.asdict(each) for name, each in inventories.items()}
        body = {"inventories": fields, "resource_provider_generation": generation}
        if any(each.capacity < 0 for each in inventories.values()):  # only the reshaper allows it
            self._service.write("POST", "reshaper", {"inventories": {id: body}, "allocations": {}})
        else:
            self._service.write("PUT", f"resource_providers/{id}/inventories", body)

    def _write_consumers(self, ids: list[str]) -> None:
        """One call at a time, since claims on one provider conflict in Placement."""
        by_version: dict[int, list[tuple[str, dict[str, Any]]]] = collections.defaultdict(list)
        for id in ids:
            body = msgspec.to_builtins(self._kept(self._ours.consumers[id]))
            body["consumer_generation"], version = None, self._service.version
            if body["consumer_type"] is None:  # which only an older microversion can leave out
                del body["consumer_type"]
                version = min(version, TYPES_SINCE - 1)
            by_version[version].append((id, body))
        for version, bodies in by_version.items():
            for start in range(0, len(bodies), _CONSUMERS_IN_A_CALL):
                some = dict(bodies[start : start + _CONSUMERS_IN_A_CALL])
                self._service.write("POST", "allocations", some, version)


def _interim_inventories(ours: PlacementState) -> dict[str, Inventories]:
    """For each provider that would not take its consumers today, inventories that would."""
    amounts = collections.defaultdict(list)
    for consumer in ours.consumers.values():
        for id, resources in consumer.held.items():
            for resource, amount in resources.items():
                amounts[id, resource].append(amount)
    interim: dict[str, Inventories] = {}
    for (id, resource), taken in amounts.items():
        own = (inventories := ours.providers[id].inventories)[resource]
        if sum(taken) > own.capacity * (1 - _RATIO_ERROR) or not all(map(own.allows, taken)):
            interim.setdefault(id, dict(inventories))[resource] = _ROOMY
    return interim


def _same(one: Inventories, other: Inventories) -> bool:
    return one.keys() == other.keys() and all(
        math.isclose(each.allocation_ratio, other[name].allocation_ratio, rel_tol=_RATIO_ERROR)
        and replace(each, allocation_ratio=other[name].allocation_ratio) == other[name]
        for name, each in one.items()
    )

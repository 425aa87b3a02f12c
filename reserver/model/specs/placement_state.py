"""All that a Placement service holds, as `fleet import --external` and the way back carry it."""

import hashlib
import math
import re
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from reserver.errors import BadInput
from reserver.model import limits, validation
from reserver.model.specs.host import Inventory
from reserver.model.specs.request import Resources
from reserver.model.validation import quoted

# A Placement has this trait from the first write of an export until the last.
UNFINISHED = "CUSTOM_RESERVER_UNFINISHED_EXPORT"
LAST_TIME = 2**45  # in milliseconds: after the year 3000

_UUID = re.compile(r"[0-9a-fA-F-]{32,36}")
_NAME = re.compile(r"[A-Z0-9_]{1,255}")
_Generation = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_SAVE_AGAIN = "save it again, with both --external and --save"


class ProviderState(msgspec.Struct, gc=False):
    uuid: str
    name: str
    generation: _Generation
    parent_provider_uuid: str | None
    inventories: dict[str, Inventory]
    traits: list[str]
    aggregates: list[str]


class Share(msgspec.Struct, gc=False):
    resources: Resources


class ConsumerState(msgspec.Struct, gc=False):
    allocations: dict[str, Share]  # by provider
    project_id: str
    user_id: str
    consumer_generation: _Generation
    consumer_type: str | None = None

    @property
    def held(self) -> dict[str, Resources]:
        return {uuid: each.resources for uuid, each in self.allocations.items()}


class Source(msgspec.Struct, forbid_unknown_fields=True):
    """Where and when a state was read."""

    url: str | None = None
    read_at: Annotated[int, msgspec.Meta(ge=0, le=LAST_TIME)] = 0  # in milliseconds
    changing: bool = False  # it had changed again by the end, so it may never have held this state


class PlacementState(msgspec.Struct):
    providers: dict[str, ProviderState]  # by UUID, parents first
    consumers: dict[str, ConsumerState]
    traits: set[str]
    resource_classes: set[str]
    source: Source

    def __repr__(self) -> str:
        """A repeated call is known by this, and the order of a set differs between processes."""
        return f"PlacementState({self.digest()}, {self.source})"

    def document(self) -> dict[str, Any]:
        """The reverse of `parse_state`."""
        parts = list(self.providers.values()), self.consumers
        names = sorted(self.traits), sorted(self.resource_classes)
        return msgspec.to_builtins(_Document(*parts, *names, self.source))

    def digest(self) -> str:
        """It leaves out the lists of standard names, which an upgrade of a library changes."""
        names = [sorted(filter(is_custom, each)) for each in (self.traits, self.resource_classes)]
        content = msgspec.json.encode((self.providers, self.consumers, names), order="sorted")
        return hashlib.sha256(content).hexdigest()

    def root(self, uuid: str) -> ProviderState:
        provider = self.providers[uuid]
        return self.root(above) if (above := provider.parent_provider_uuid) else provider


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    resource_providers: list[Any]
    consumers: dict[str, Any]
    traits: list[str]
    resource_classes: list[str]
    source: Source = msgspec.field(default_factory=Source)


def is_custom(name: str) -> bool:
    return name.startswith("CUSTOM_")


def parse_state(raw: object) -> PlacementState:
    """Check what Placement could not have stored. It allows more than a fleet file does."""
    if not isinstance(raw, dict) or "resource_providers" not in raw:
        raise BadInput("--external takes a Placement service's URL, or the file that --save wrote")
    if "traits" not in raw and "resource_classes" not in raw:
        raise BadInput(f"has no users, generations or lists of names: {_SAVE_AGAIN}")
    document = validation.convert(raw, _Document, "Placement")
    if document.source.url is not None:
        validation.name(document.source.url, "source.url", limits.IMAGE_LENGTH)
    providers = _providers(document.resource_providers)
    consumers = {id: _consumer(id, each, providers) for id, each in document.consumers.items()}
    traits = _names(document.traits, "traits").union(*(p.traits for p in providers.values()))
    classes = _names(document.resource_classes, "resource_classes")
    classes = classes.union(*(each.inventories for each in providers.values()))
    return PlacementState(providers, consumers, traits, classes, document.source)


def _providers(rows: list[Any]) -> dict[str, ProviderState]:
    found: dict[str, ProviderState] = {}
    names: set[str] = set()
    for index, raw in enumerate(rows):
        provider = _provider(raw, where := f"resource_providers[{index}]")
        if found.setdefault(provider.uuid, provider) is not provider:
            raise BadInput(f"{where}: duplicate provider {quoted(provider.uuid)}")
        if provider.name in names:
            raise BadInput(f"{where}: duplicate name {quoted(provider.name)}")
        names.add(provider.name)
    ordered: dict[str, ProviderState] = {}
    level: set[str | None] = {None}
    for _ in range(limits.TREE_DEPTH):
        below = {id: each for id, each in found.items() if each.parent_provider_uuid in level}
        ordered |= below
        level = {*below}
    if lost := [each.name for id, each in found.items() if id not in ordered]:
        raise BadInput(
            f"provider {quoted(lost[0])}: its parents lead to no root provider, within the "
            f"{limits.TREE_DEPTH} levels that a tree may have"
        )
    return ordered


def _provider(raw: object, where: str) -> ProviderState:
    provider = validation.convert(raw, ProviderState, where)
    _check_uuids([provider.uuid], f"{where}.uuid")
    _check_uuids(provider.aggregates, f"{where}.aggregates")
    _check_text(provider.name, f"{where}.name", limits.NAME_LENGTH)
    provider.traits = sorted(_names(provider.traits, f"{where}.traits"))
    provider.aggregates = sorted(set(provider.aggregates))
    _names(provider.inventories, f"{where}.inventories")
    for resource, each in provider.inventories.items():
        at = f"{where}.inventories.{resource}"
        for field in ("total", "reserved", "min_unit", "max_unit", "step_size"):
            validation.whole(getattr(each, field), f"{at}.{field}", least=int(field != "reserved"))
        if not math.isfinite(each.allocation_ratio):
            raise BadInput(f"{at}.allocation_ratio: expected a number, got {each.allocation_ratio}")
    return provider


def _consumer(id: str, raw: object, providers: dict[str, ProviderState]) -> ConsumerState:
    _check_uuids([id], "consumers")
    consumer = validation.convert(raw, ConsumerState, where := f"consumers[{id!r}]")
    _check_text(consumer.project_id, f"{where}.project_id", 255)
    _check_text(consumer.user_id, f"{where}.user_id", 255)
    if consumer.consumer_type == "unknown":  # Placement's word for none
        consumer.consumer_type = None
    elif consumer.consumer_type is not None:
        _names([consumer.consumer_type], f"{where}.consumer_type")
    if not consumer.allocations or not all(consumer.held.values()):
        raise BadInput(f"{where}.allocations: it needs a provider, and each of those a resource")
    for uuid, resources in consumer.held.items():
        if uuid not in providers:
            raise BadInput(f"{where}: no provider has the uuid {quoted(uuid)}")
        for resource, amount in resources.items():
            if resource not in providers[uuid].inventories:
                raise BadInput(f"{where}: provider {uuid} has no inventory of {quoted(resource)}")
            validation.whole(amount, f"{where}.allocations.{resource}")
    return consumer


def _check_text(text: str, where: str, length: int) -> None:
    validation.name(text if text.strip() else "_" * max(1, len(text)), where, length)


def _check_uuids(texts: Iterable[str], where: str) -> None:
    """They stay as they are spelt, since callers of the API name them by that spelling."""
    if bad := [each for each in texts if not _UUID.fullmatch(each)]:
        raise BadInput(f"{where}: expected a UUID, got {quoted(bad[0])}")


def _names(names: Iterable[str], where: str) -> set[str]:
    if bad := [each for each in names if not _NAME.fullmatch(each)]:
        raise BadInput(f"{where}: expected a name such as CUSTOM_FAST, got {quoted(bad[0])}")
    return set(names)

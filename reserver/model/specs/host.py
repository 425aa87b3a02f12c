"""A host: a tree of providers, and where it stands in the fleet."""

import contextlib
import uuid
from collections.abc import Container, Iterable, Iterator
from typing import Any

import msgspec

from reserver.errors import BadInput
from reserver.model import limits, validation
from reserver.model.specs.request import Domain, Resources, Value

# Amounts by provider path, such as {"gpu-01/numa0": {"VCPU": 8}}.
Allocations = dict[str, Resources]
# The providers that serve each part.
Mappings = dict[str, tuple[str, ...]]
# Pairs of a path below the host, such as "/numa0", and that provider's UUID in Placement.
ChildUuids = tuple[tuple[str, str], ...]

FORGET_UUID = ""  # as a host's UUID, it makes an import remove those that are known
# The trait of a provider that serves every host in its aggregates.
SHARES = "MISC_SHARES_VIA_AGGREGATE"
NOVA_DISABLED = "COMPUTE_STATUS_DISABLED"
_NEVER_SHARED = frozenset({"VCPU", "PCPU", "MEMORY_MB"})


class Inventory(Value, frozen=True):
    total: int
    reserved: int = 0
    allocation_ratio: float = 1.0
    min_unit: int = 1
    max_unit: int = limits.AMOUNT
    step_size: int = 1

    @property
    def capacity(self) -> int:
        # Placement's API allows ratios that would overflow a counter.
        most = limits.AMOUNT * limits.ALLOCATION_RATIO
        return int(max(-most, min(most, (self.total - self.reserved) * self.allocation_ratio)))

    def allows(self, amount: int) -> bool:
        """Whether one instance may take this amount, however much is free."""
        return self.min_unit <= amount <= self.max_unit and amount % self.step_size == 0


class Provider(Value, frozen=True):
    """A node of a host's tree. The root has no name, so that like hosts share one tree."""

    name: str = ""
    inventory: dict[str, Inventory] = {}
    traits: tuple[str, ...] = ()
    children: tuple["Provider", ...] = ()
    aggregates: tuple[str, ...] = ()  # a child's; the root's are its host's

    @property
    def shares(self) -> bool:
        """Whether it serves every host in its aggregates."""
        return SHARES in self.traits

    def walk(self, path: str) -> Iterator[tuple[str, "Provider"]]:
        """Each provider with its path, parents first, given this one's path."""
        yield path, self
        for child in self.children:
            yield from child.walk(f"{path}/{child.name}")


class Host(Value, frozen=True):
    name: str
    tree: Provider
    cell: str | None = None
    zone: str | None = None
    rack: str | None = None
    aggregates: tuple[str, ...] = ()
    # These are kept out of the tree, which like hosts could otherwise not share.
    uuid: str | None = None
    child_uuids: ChildUuids = ()

    @property
    def is_pool(self) -> bool:
        """Whether it runs no guests, and only shares its inventory with other hosts."""
        return self.tree.shares

    def providers(self) -> Iterator[tuple[str, Provider]]:
        return self.tree.walk(self.name)

    def capacity(self) -> Allocations:
        return {
            path: {resource: each.capacity for resource, each in provider.inventory.items()}
            for path, provider in self.providers()
            if provider.inventory
        }

    def without_uuids(self) -> "Host":
        return msgspec.structs.replace(self, uuid=None, child_uuids=())

    def domain(self, kind: Domain) -> str:
        """Its name, rack, zone or cell. Hosts that name none share the empty one."""
        return self.name if kind == "host" else getattr(self, kind) or ""


def totals(allocations: Allocations) -> Resources:
    total: Resources = {}
    for resources in allocations.values():
        for resource, amount in resources.items():
            total[resource] = total.get(resource, 0) + amount
    return total


def root_of(path: str) -> str:
    """The name of the host or pool that has this provider."""
    return path.partition("/")[0]


def own_and_pooled(host: str, allocations: Allocations) -> tuple[Allocations, Allocations]:
    """What a claim takes from its host's own providers, and what it takes from pools."""
    pooled = {path: each for path, each in allocations.items() if root_of(path) != host}
    if not pooled:
        return allocations, pooled
    return {path: each for path, each in allocations.items() if path not in pooled}, pooled


def renamed_path(path: str, host: str) -> str:
    """The same provider's path, once its host has this name."""
    return "/".join([host, *path.split("/")[1:]])


def renamed_allocations(allocations: Allocations, host: str) -> Allocations:
    return {renamed_path(path, host): each for path, each in allocations.items()}


class _ProviderEntry(Value, frozen=True):
    name: str
    inventory: dict[Any, Any] | None = None
    traits: list[str] | None = None
    children: list[Any] | None = None
    uuid: str | None = None


class _HostEntry(_ProviderEntry, frozen=True):
    cell: str | None = None
    zone: str | None = None
    rack: str | None = None
    aggregates: list[str] | None = None
    newer_names: list[str] | None = None


class _PoolEntry(Value, frozen=True):
    name: str
    inventory: dict[Any, Any]
    aggregates: list[str]
    traits: list[str] | None = None
    uuid: str | None = None
    newer_names: list[str] | None = None


class _FleetFile(Value, frozen=True):
    hosts: list[Any] | None = None
    pools: list[Any] | None = None
    instances: list[Any] | None = None  # see external_instances


def parse_fleet(raw: object) -> list[Host]:
    """Check the content of a fleet file. Its pools come after its hosts."""
    hosts: dict[str, Host] = {}
    owners: dict[str, str] = {}  # the path of each UUID
    for where, host in _hosts_and_pools(validation.convert(raw, _FleetFile, "fleet")):
        if host.name in hosts:
            noun = "host or pool" if host.is_pool else "host"
            raise BadInput(f"{where}: duplicate {noun} {host.name!r}")
        hosts[host.name] = host
        for below, id in (("", host.uuid), *host.child_uuids):
            if id and owners.setdefault(id, path := host.name + below) != path:
                raise BadInput(f"{where}: {path!r} has the same uuid as {owners[id]!r}")
    return list(hosts.values())


def _hosts_and_pools(fleet: _FleetFile) -> Iterator[tuple[str, Host]]:
    if fleet.hosts is None and fleet.pools is None:
        raise BadInput("fleet: needs a list of hosts, or of pools")
    for index, entry in enumerate(fleet.hosts or ()):
        yield (where := f"hosts[{index}]"), parse_host(entry, where)
    for index, entry in enumerate(fleet.pools or ()):
        yield (where := f"pools[{index}]"), _parse_pool(entry, where)


def _parse_pool(raw: Any, where: str) -> Host:
    entry = validation.convert(raw, _PoolEntry, where)
    pool = parse_host(raw | {"traits": [*(entry.traits or ()), SHARES]}, where)
    where = f"{where} ({validation.quoted(pool.name)})"
    if not pool.aggregates:
        raise BadInput(f"{where}.aggregates: name the aggregates whose hosts share this pool")
    if not pool.tree.inventory:
        raise BadInput(f"{where}.inventory: name what this pool has, such as DISK_GB")
    if own := _NEVER_SHARED & pool.tree.inventory.keys():
        raise BadInput(f"{where}.inventory.{min(own)}: hosts cannot share CPUs or memory")
    return pool


def parse_host(raw: object, where: str) -> Host:
    if isinstance(raw, dict) and isinstance(raw.get("name"), str):
        where = f"{where} ({validation.quoted(raw['name'])})"
    entry = validation.convert(raw, _HostEntry, where)
    for field in ("cell", "zone", "rack"):
        if getattr(entry, field) is not None:
            validation.name(getattr(entry, field), f"{where}.{field}")
    aggregates = {validation.name(each, f"{where}.aggregates") for each in entry.aggregates or ()}
    validation.at_most(len(aggregates), f"{where}.aggregates", limits.TRAITS)
    newer = validation.declared(entry.newer_names or [], f"{where}.newer_names")
    uuids: dict[str, str | None] = {}
    tree, root = _provider(entry, where, "", uuids, newer), uuids.pop("")
    children = tuple(sorted((path, id) for path, id in uuids.items() if id))
    place = entry.cell, entry.zone, entry.rack
    return Host(entry.name, tree, *place, tuple(sorted(aggregates)), root, children)


def checked_host(host: Host, where: str) -> Host:
    """A host that came from an agent, held to the rules of a fleet file."""
    if any(path.count("/") > limits.TREE_DEPTH for path, _ in host.tree.walk("")):
        raise BadInput(f"{where}: the tree is more than {limits.TREE_DEPTH} levels deep")
    return parse_host(host_entry(host), where)


def _provider(
    entry: _ProviderEntry, where: str, path: str, seen: dict[str, str | None], newer: Container[str]
) -> Provider:
    """Each provider's path is added to `seen`, with its UUID."""
    if "/" in validation.name(entry.name, f"{where}.name"):
        raise BadInput(f"{where}.name: must not hold '/', which separates the names in a path")
    if path.count("/") >= limits.TREE_DEPTH:
        raise BadInput(f"{where}: the tree is more than {limits.TREE_DEPTH} levels deep")
    if len(path) > limits.PATH_LENGTH:
        raise BadInput(f"{where}.name: its path is over {limits.PATH_LENGTH} characters long")
    seen[path] = entry.uuid and _uuid(entry.uuid, f"{where}.uuid")
    if len(seen) > limits.PROVIDERS:
        raise BadInput(f"{where}: a host may have at most {limits.PROVIDERS} providers")
    children: dict[str, Provider] = {}
    for index, raw in enumerate(entry.children or ()):
        below = f"{where}.children[{index}]"
        child = validation.convert(raw, _ProviderEntry, below)
        if child.name in children:
            raise BadInput(f"{below}: duplicate provider {validation.quoted(child.name)}")
        children[child.name] = _provider(child, below, f"{path}/{child.name}", seen, newer)
    at = f"{where}.inventory"
    inventory = {
        validation.resource_class(resource, at, newer): _inventory(amount, f"{at}.{resource}")
        for resource, amount in validation.mapping(
            entry.inventory or {}, at, limits.CLASSES
        ).items()
    }
    validation.at_most(len(entry.traits or ()), f"{where}.traits", limits.TRAITS)
    traits = sorted(
        {validation.trait(each, f"{where}.traits", newer) for each in entry.traits or ()}
    )
    return Provider(entry.name if path else "", inventory, tuple(traits), tuple(children.values()))


def _uuid(text: str, where: str) -> str:
    try:
        return str(uuid.UUID(text))
    except ValueError:
        raise BadInput(f"{where}: expected a UUID, got {validation.quoted(text)}") from None


def _inventory(raw: object, where: str) -> Inventory:
    if not isinstance(raw, dict):
        return Inventory(validation.whole(raw, where, least=0))
    inventory = validation.convert(raw, Inventory, where)
    validation.whole(inventory.total, f"{where}.total", least=0)
    validation.whole(inventory.reserved, f"{where}.reserved", least=0, most=inventory.total)
    validation.whole(inventory.min_unit, f"{where}.min_unit")
    validation.whole(inventory.max_unit, f"{where}.max_unit", least=inventory.min_unit)
    validation.whole(inventory.step_size, f"{where}.step_size")
    if not 0 < inventory.allocation_ratio <= limits.ALLOCATION_RATIO:
        raise BadInput(
            f"{where}.allocation_ratio: expected a number above 0 and at most "
            f"{limits.ALLOCATION_RATIO}, got {inventory.allocation_ratio}"
        )
    return inventory


def newer_names(tree: Provider) -> set[str]:
    """The tree's classes and traits that our libraries do not have."""
    providers = (provider for _, provider in tree.walk(""))
    return validation.newer(name for each in providers for name in (*each.inventory, *each.traits))


def host_entry(host: Host) -> dict[str, Any]:
    """The host as a fleet file has it: the reverse of `parse_host`."""
    place = {"cell": host.cell, "zone": host.zone, "rack": host.rack}
    entry = {"name": host.name, **place, "aggregates": list(host.aggregates)}
    entry |= _provider_entry(host.tree, "", {"": host.uuid, **dict(host.child_uuids)})
    entry["newer_names"] = sorted(newer_names(host.tree))
    return {k: v for k, v in entry.items() if v}


def fleet_file(entries: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """A fleet file of these results of `host_entry`.

    A pool that has more or less than `pools` can say stays among the hosts, with its trait.
    """
    hosts, pools = [], []
    for entry in entries:
        if SHARES in entry.get("traits", ()):
            with contextlib.suppress(BadInput):
                _parse_pool(entry, "pool")
                pool = entry | {"traits": [each for each in entry["traits"] if each != SHARES]}
                pools.append({key: value for key, value in pool.items() if value})
                continue
        hosts.append(entry)
    return {"hosts": hosts, "pools": pools} if pools else {"hosts": hosts}


def _provider_entry(provider: Provider, path: str, uuids: dict[str, str | None]) -> dict[str, Any]:
    entry = {
        "name": provider.name,
        "traits": list(provider.traits),
        "inventory": {
            resource: each.total if each == Inventory(each.total) else _inventory_entry(each)
            for resource, each in provider.inventory.items()
        },
        "children": [
            _provider_entry(each, f"{path}/{each.name}", uuids) for each in provider.children
        ],
        "uuid": uuids.get(path),
    }
    return {k: v for k, v in entry.items() if v}


def _inventory_entry(inventory: Inventory) -> dict[str, Any]:
    plain = msgspec.structs.asdict(Inventory(-1))
    return {k: v for k, v in msgspec.structs.asdict(inventory).items() if v != plain[k]}

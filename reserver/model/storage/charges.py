"""Which counters an instance is charged on. Charges follow from its claims and nothing else."""

from collections.abc import Mapping, Sequence

from reserver.model import ids
from reserver.model.specs.host import Allocations, own_and_pooled, root_of
from reserver.model.specs.request import Request, Resources
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import Charges, ClaimRecord, Counter, InstanceRecord

UNLIMITED = 2**62
INSTANCES = "INSTANCES"

# Counters are written in the order of their scopes, which puts the hot project rows last.
GROUP, HOST, MOVES, PROJECT = "group:", "host:", "moves:", "project:"
SLOTS = "booked:"  # a booking's, each of which holds one instance
APART = "apart:"  # a group's members by host: see `Group.spreads_by_host_too`
DEFAULT_QUOTA = "quota:default"  # only its ceilings matter
IN_FLIGHT = "in flight"
DISK = "DISK_GB"


def group_id(request: Request) -> str:
    assert request.group is not None
    return ids.derived(request.project, request.group.name)


def host_counters(host: str, allocations: Allocations) -> dict[str, int]:
    """Amounts by counter name, which is the path below the host and the class: /numa0:VCPU."""
    return {
        f"{path[len(host) :]}:{resource}": amount
        for path, resources in allocations.items()
        for resource, amount in resources.items()
    }


def host_use(host: str, counters: Mapping[str, Counter]) -> Allocations:
    use: Allocations = {}
    for name, counter in counters.items():
        if counter.used:
            below, _, resource = name.rpartition(":")
            use.setdefault(host + below, {})[resource] = counter.used
    return use


def label(scope: str, name: str) -> str:
    """A counter's name for people, such as "gpu-01/numa0 VCPU"."""
    if not scope.startswith(HOST):
        return f"{scope.replace(':', ' ', 1)} {name}"
    below, _, resource = name.rpartition(":")
    return f"{scope.removeprefix(HOST)}{below} {resource}"


def quota_share(request: Request) -> Resources:
    return request.size() | {INSTANCES: 1}


def on_hosts(allocations: Allocations) -> Charges:
    """The charges on a host and on its pools."""
    found: Charges = {}
    for path, resources in allocations.items():
        root = root_of(path)
        found.setdefault(HOST + root, {}).update(host_counters(root, {path: resources}))
    return found


def disk_of(allocations: Allocations) -> Allocations:
    return {path: {DISK: each[DISK]} for path, each in allocations.items() if DISK in each}


def kept_disk(instance: InstanceRecord, claims: Sequence[ClaimRecord]) -> Allocations:
    """What an evicted instance still has."""
    if instance.eviction is None or instance.eviction.kept is None:
        return {}
    return disk_of(claims[instance.eviction.kept].allocations)


def charges_of(instance: InstanceRecord, claims: Sequence[ClaimRecord]) -> Charges:
    """A host is charged until it answers the drop. Quota and group slots are freed at once."""
    charges: Charges = {}
    on_pools: dict[tuple[str, str, str], int] = {}
    for claim in claims:
        if claim.state == "dropped":
            continue
        counters = charges.setdefault(HOST + claim.host, {})
        shared = _shared(claim, claims)
        own, pooled = own_and_pooled(claim.host, claim.allocations)
        for name, amount in host_counters(claim.host, own).items():
            counters[name] = counters.get(name, 0) + max(0, amount - shared.get(name, 0))
        if pooled:
            _charge_pools(charges, on_pools, claim.disk, pooled)
        if claim.domain is not None and claim.state not in GIVEN_UP:
            charges.setdefault(GROUP + group_id(instance.spec), {})[claim.domain] = 1
            if instance.spec.group and instance.spec.group.spreads_by_host_too:
                charges.setdefault(APART + group_id(instance.spec), {})[claim.host] = 1
    if instance.slot and (charges or instance.state == "evicted"):
        charges[SLOTS + instance.slot.booking] = {str(instance.slot.number): 1}
    if instance.eviction:
        _charge_eviction(charges, instance, claims)
    elif instance.live and instance.consumer is None:  # Nova keeps its own quotas.
        share = charges[PROJECT + instance.project] = quota_share(instance.spec)
        if move := instance.move:
            for resource, amount in move.spec.size().items() if move.spec else ():
                share[resource] = max(amount, share.get(resource, 0))
    if instance.live and instance.move:
        charges |= {MOVES + host: {IN_FLIGHT: 1} for host in instance.move.throttled_hosts}
    return charges


def _charge_eviction(
    charges: Charges, instance: InstanceRecord, claims: Sequence[ClaimRecord]
) -> None:
    """Its disk stays counted. A claim that starts it again in the same place shares that disk."""
    for scope, amounts in on_hosts(kept_disk(instance, claims)).items():
        counters = charges.setdefault(scope, {})
        counters |= {name: max(n, counters.get(name, 0)) for name, n in amounts.items()}
    share = quota_share(instance.spec)
    if instance.state == "evicted" and any(each.state not in GIVEN_UP for each in claims):
        charges[PROJECT + instance.project] = share
    elif instance.spec.keeps_disk and DISK in share:
        charges[PROJECT + instance.project] = {DISK: share[DISK]}


def _charge_pools(
    charges: Charges, counted: dict[tuple[str, str, str], int], disk: str, pooled: Allocations
) -> None:
    """The claims of a move have one disk, which counts once. Each try of a boot has its own."""
    for pool in pooled:
        counters = charges.setdefault(HOST + pool, {})
        for name, amount in host_counters(pool, {pool: pooled[pool]}).items():
            growth = max(0, amount - counted.get((disk, pool, name), 0))
            counted[disk, pool, name] = counted.get((disk, pool, name), 0) + growth
            counters[name] = counters.get(name, 0) + growth


def _shared(claim: ClaimRecord, claims: Sequence[ClaimRecord]) -> dict[str, int]:
    """A resize in place holds the larger of old and new, not their sum."""
    if claim.replaces is None or claim.source is None or claims[claim.source].state == "dropped":
        return {}
    own, _ = own_and_pooled(claim.host, claims[claim.source].allocations)
    return host_counters(claim.host, own)

"""Imports from a real Placement, and compares. Run it with `make compare-placement`."""

import contextlib
import os
import random
import sys
import tempfile
import uuid
from unittest import mock

from msgspec.structs import replace

from reserver.importers.sources import placement_api
from reserver.importers.sources.placement import from_saved
from tests.integration.cloud import Cloud
from tests.placement import cases, translate
from tests.placement.server import PlacementError, placement

SEEDS = range(3)


def fill(service, rng):
    """Create random trees, and a compute node and storage as Nova does. Return the consumers."""
    hosts = [replace(h, name=f"{h.name}{seed}") for seed in SEEDS for h in cases.case(seed).hosts]
    service.load(hosts)
    shared = str(uuid.uuid4())
    cpus = {"VCPU": {"total": 7, "reserved": 1, "allocation_ratio": 1.3}}
    off = {"MEMORY_MB": {"total": 512, "allocation_ratio": 0}}
    add(service, "node.example", "node.example", cpus | off, ["COMPUTE_STATUS_DISABLED"], [shared])
    add(service, "node.example/pci_84_0", "node.example_pci_84_0", {"VGPU": {"total": 2}})
    disk = {"DISK_GB": {"total": 1000}}
    add(service, "nfs:_vms", "nfs:/vms", disk, ["MISC_SHARES_VIA_AGGREGATE"], [shared])
    spanning = {"node.example": {"VCPU": 3}, "node.example/pci_84_0": {"VGPU": 1}}
    consumers = [service.allocate(spanning | {"nfs:_vms": {"DISK_GB": 40}})]
    for host in hosts * 3:
        room = list(host.capacity().items())
        chosen = rng.sample(room, min(2, len(room)))
        wanted = {path: {rng.choice(list(each)): rng.randint(1, 2)} for path, each in chosen}
        try:
            consumers.append(service.allocate(wanted, rng.choice(["red", "blue"])))
        except PlacementError as error:
            if error.status != 409:
                raise
    return consumers


def add(service, path, name, inventories, traits=(), aggregates=()):
    """`path` is where the provider should be after the import."""
    id, parent = translate.provider_uuid(path), path.rpartition("/")[0]
    above = translate.provider_uuid(parent) if parent else None
    service.call(
        "POST", "/resource_providers", {"uuid": id, "name": name, "parent_provider_uuid": above}
    )
    at = f"/resource_providers/{id}"
    for key, value in {
        "inventories": inventories,
        "traits": traits,
        "aggregates": aggregates,
    }.items():
        generation = service.call("GET", at)["generation"]
        service.call("PUT", f"{at}/{key}", {key: value, "resource_provider_generation": generation})
    service.paths[id] = path


def placement_state(service):
    """Return capacity, usage and traits by path. The importer never makes the call for usage."""
    found = {}
    for id, path in service.paths.items():
        inventories, usages, traits = (
            service.call("GET", f"/resource_providers/{id}/{key}")[key]
            for key in ("inventories", "usages", "traits")
        )
        capacity = {
            name: int((each["total"] - each["reserved"]) * each["allocation_ratio"])
            for name, each in inventories.items()
        }
        found[path] = capacity, {k: n for k, n in usages.items() if n}, set(traits)
    return found


def reserver_state(client):
    return {
        each.path: (each.capacity, {k: n for k, n in each.used.items() if n}, set(each.traits))
        for host in client.host_list()
        for each in client.host_show(host.name).providers
    }


def differences(service, client, consumers):
    client.fleet_import(from_saved(placement_api.read(service.url)))
    want, got = placement_state(service), reserver_state(client)
    print(f"Compared {len(want)} providers and {len(consumers)} consumers", flush=True)
    for path in sorted({*want, *got}):
        if want.get(path) != got.get(path):
            yield f"{path}: Placement has {want.get(path)}, and we have {got.get(path)}"
    before = client.instance_list(), client.list(), client.fleet_export()
    if odd := {each.id for each in before[0]} ^ set(consumers):
        yield f"only one side has the consumers {odd}"
    again = client.fleet_import(from_saved(placement_api.read(service.url)))
    after = client.instance_list(), client.list(), client.fleet_export()
    if again.added or again.changed or again.instances or after != before:
        yield f"a second import changed something: {again}"
    yield from map(str, client.audit().findings)


def main():
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(placement())
        own = {k: v for k, v in os.environ.items() if not k.startswith("OS_")}
        own |= {"OS_TOKEN": "admin", "no_proxy": "127.0.0.1"}
        stack.enter_context(mock.patch.dict(os.environ, own, clear=True))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        client = stack.enter_context(contextlib.closing(Cloud(folder, None, None))).client()
        consumers = fill(service, random.Random(0))
        found = list(differences(service, client, consumers))
        for each in consumers[::3]:
            service.call("DELETE", f"/allocations/{each}")
        del consumers[::3]
        consumers.append(service.allocate({"node.example": {"VCPU": 7}}))
        found += differences(service, client, consumers)
    print(*found, f"Differences after importing from Placement: {len(found)}", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()

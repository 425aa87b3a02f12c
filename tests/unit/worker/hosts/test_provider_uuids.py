"""A host's UUID from Placement says which machine it is."""

import pytest

from reserver.errors import BadInput, Refused, Unavailable
from reserver.importers.sources import placement
from reserver.model.messages.orders import Report
from reserver.model.specs.host import parse_host
from reserver.model.storage.records import HostRecord
from tests.world import vcpu

ONE, TWO, GPU = (f"0000000a-0000-4000-8000-00000000000{n}" for n in (1, 2, 3))


def host(name, uuid=None, gpu=None):
    child = {"name": "gpu", "inventory": {"VGPU": 1}} | ({"uuid": gpu} if gpu else {})
    entry = {"name": name, "inventory": {"VCPU": 4}, "children": [child]}
    return entry | ({} if uuid is None else {"uuid": uuid})


def imported(world, *hosts, dry_run=False):
    return world.admin.fleet_import({"hosts": list(hosts)}, dry_run=dry_run)


def exported(world):
    return world.admin.fleet_export()["hosts"]


def test_every_providers_uuid_comes_from_placement_and_is_exported(make_world):
    providers = [
        {"uuid": id, "name": name, "parent_provider_uuid": parent, "inventories": inventories}
        for id, name, parent, inventories in [
            (ONE, "a", None, {"VCPU": {"total": 4}}),
            (GPU, "a_gpu", ONE, {"VGPU": {"total": 1}}),
        ]
    ]
    world = make_world([host("a")])
    world.client.boot(vcpu())
    fleet = placement.from_saved({"resource_providers": providers})
    assert world.admin.fleet_import(fleet).changed == ("a",)
    assert exported(world) == [host("a", ONE, GPU)]
    assert imported(world, *exported(world)).unchanged == 1


def test_an_older_client_is_shown_no_uuids_and_its_import_keeps_them(make_world):
    world = make_world([host("a", ONE, GPU)])
    assert world.workers[0].call({}, "fleet_export", {}) == {"hosts": [host("a")]}
    assert imported(world, host("a")).unchanged == 1
    imported(world, {"name": "a", "inventory": {"VCPU": 4}})
    assert exported(world) == [{"name": "a", "inventory": {"VCPU": 4}, "uuid": ONE}]


def test_like_hosts_still_share_one_tree(make_world):
    world = make_world([host("a", ONE, GPU), host("b", TWO)])
    records = world.ledger.read(lambda reader: reader.records(HostRecord, "ab"))
    assert records["a"].tree is records["b"].tree


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("spelling", [ONE, ONE.upper().replace("-", "")])
def test_a_known_uuid_under_a_new_name_is_refused(make_world, spelling, dry_run):
    world = make_world([host("old", ONE)])
    with pytest.raises(Refused, match="run `reserver host rename old new`"):
        imported(world, host("other", TWO), host("new", spelling), dry_run=dry_run)
    assert exported(world) == [host("old", ONE)]


def test_the_uuid_follows_a_rename(make_world):
    world = make_world([host("old", ONE, GPU)])
    world.admin.host_rename("old", "new")
    assert imported(world, host("new", ONE, GPU)).unchanged == 1


def test_an_agent_cannot_add_a_known_machine_under_a_new_name(make_world):
    world = make_world([host("old", ONE)])
    spec = parse_host(host("new", ONE), "host")
    with pytest.raises(Unavailable, match="run `reserver host rename old new`"):
        world.upstream.register("agent", [Report("new", None, spec=spec)])
    assert exported(world) == [host("old", ONE)]


def test_a_newer_trait_that_an_agent_brings_can_be_asked_for(make_world):
    world, traits = make_world(), ["HW_FROM_A_LATER_RELEASE"]
    spec = parse_host(host("a") | {"traits": traits, "newer_names": traits}, "host")
    world.upstream.register("agent", [Report("a", None, spec=spec)])
    assert world.client.explain(vcpu(traits=traits)).hosts == ("a",)


def test_another_machine_takes_a_name_only_once_that_host_is_empty(make_world):
    world = make_world([host("a", ONE, GPU)])
    (instance,) = world.client.boot(vcpu()).instances
    with pytest.raises(Refused, match=f"has the UUID {TWO}, .* has {ONE}, and holds instances"):
        imported(world, host("a", TWO))
    assert exported(world) == [host("a", ONE, GPU)]
    world.client.instance_release(instance.id)
    (warning,) = imported(world, host("a", TWO)).warnings
    assert warning.startswith("a: another machine")
    assert exported(world) == [host("a", TWO)]


def test_a_boot_that_comes_between_the_check_and_the_write_stops_the_replacement(make_world):
    world = make_world([host("a", ONE)])

    def boot_once(worker):
        del world.before_write
        world.client.boot(vcpu())

    world.before_write = boot_once
    with pytest.raises(Refused, match="holds instances"):
        imported(world, host("a", TWO))


def test_a_busy_machine_gets_a_new_uuid_once_the_old_one_is_forgotten(make_world):
    world = make_world([host("a", ONE, GPU)])
    world.client.boot(vcpu())
    imported(world, host("a", ""))
    assert exported(world) == [host("a")]
    assert imported(world, host("a", TWO)).warnings == ()
    assert world.settled()


@pytest.mark.parametrize(
    ("hosts", "words"),
    [
        ([host("a", ONE), host("b", ONE)], "'b' has the same uuid as 'a'"),
        ([host("a", ONE, ONE)], "'a/gpu' has the same uuid as 'a'"),
        ([host("a", ONE, "7")], r"children\[0\].uuid: expected a UUID, got '7'"),
    ],
)
def test_a_bad_uuid_is_named(make_world, hosts, words):
    with pytest.raises(BadInput, match=words):
        imported(make_world(), *hosts)

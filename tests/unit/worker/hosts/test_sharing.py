"""Pools as an operator imports, changes, renames and deletes them."""

import pytest

from reserver.errors import BadInput, Refused
from reserver.ledger import codec
from reserver.model.specs.host import SHARES, parse_host
from reserver.worker.queries import lookup
from tests.world import flat, pool, vm


def host(name, disk=500, **fields):
    inventory = {"VCPU": 8, "DISK_GB": disk}
    return {"name": name, "inventory": inventory, "aggregates": ["shared"], **fields}


@pytest.fixture
def world(make_world):
    """Each agent has found the shared folder, and has registered it as its own."""
    world = make_world([host("a", cell="east"), host("b", cell="east")])
    world.client.boot(vm(30, name="vm", host="a"))
    return world


def place_of(world):
    allocations = world.admin.instance_show("vm").allocations
    (path,) = (path for path, each in allocations.items() if "DISK_GB" in each)
    return path


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"aggregates": []}, r"pools\[0\] \('nfs'\).aggregates: name the aggregates"),
        ({"inventory": {}}, r"pools\[0\] \('nfs'\).inventory: name what"),
        ({"inventory": {"VCPU": 1}}, "inventory.VCPU: hosts cannot share"),
        ({"inventory": {"DISK_GB": -1}}, r"pools\[0\] \('nfs'\).inventory.DISK_GB"),
        ({"children": []}, r"pools\[0\].*children"),
        ({"name": "a"}, r"pools\[0\]: duplicate host or pool 'a'"),
    ],
)
def test_a_bad_pool_is_named_and_nothing_is_imported(make_world, change, problem):
    world = make_world()
    with pytest.raises(BadInput, match=problem):
        world.admin.fleet_import({"hosts": flat(1), "pools": [pool(1) | change]})
    assert world.admin.host_list() == []


def test_an_export_has_the_pools_and_imports_without_a_change(world):
    odd = {"name": "odd", "traits": [SHARES], "inventory": {"DISK_GB": 1}}
    pools = [pool(100, traits=["STORAGE_DISK_SSD"])]
    world.admin.fleet_import({"hosts": [odd], "pools": pools})
    exported = world.admin.fleet_export()
    assert (exported["pools"], exported["hosts"][-1]) == (pools, odd)
    for fleet in (exported, old := world.ledger.read(lookup.fleet, False)):
        result = world.admin.fleet_import(fleet)
        assert (result.unchanged, result.warnings) == (4, ())
    assert list(old) == ["hosts"]  # as a client of release 0.1.0 needs it


def test_a_new_pool_takes_over_its_hosts_disks_and_the_folder_counts_once(world):
    dry = world.admin.fleet_import({"pools": [pool(500)]}, dry_run=True)
    assert place_of(world) == "a"
    result = world.admin.fleet_import({"pools": [pool(500)]})
    replaced = "on a, b, the pool 'nfs' replaces the host's own DISK_GB, which is not counted"
    assert (result.pools, result.warnings, dry.warnings) == (("nfs",), (replaced,), (replaced,))
    assert place_of(world) == "nfs"
    world.restart_agent("a")
    a, _, nfs = world.admin.host_list()
    assert (a.capacity, a.used, a.pools) == ({"VCPU": 8}, {"VCPU": 1}, {"DISK_GB": "nfs"})
    assert (nfs.is_pool, nfs.status, nfs.used) == (True, "up", {"DISK_GB": 30})
    shown = world.admin.host_show("nfs")
    assert (shown.shared_by, [each.name for each in shown.instances]) == (("a", "b"), ["vm"])
    overview = world.admin.overview()
    ((cell,), (summary,)) = overview.cells, overview.pools
    assert (cell.hosts, cell.capacity) == ({"up": 2}, {"VCPU": 16, "DISK_GB": 500})
    assert (cell.used["DISK_GB"], summary.used) == (30, {"DISK_GB": 30})
    assert world.client.capacity(vm(100)).count == 4
    assert world.settled()


def test_an_agent_does_not_hold_a_pool_s_disks_against_what_it_found(make_world):
    world = make_world([host("a", disk=10)])
    world.admin.fleet_import({"pools": [pool(100)]})
    assert [world.client.boot(vm(50)).state for _ in range(2)] == ["committed"] * 2
    sizes = world.hypervisor.db.execute("SELECT gb FROM disk_sizes").fetchall()
    assert sizes == [(50,), (50,)]


def test_warnings_name_a_pool_that_is_too_small_unused_or_second(world):
    pools = [pool(20), pool(5, name="other"), pool(5, name="far", aggregates=["typo"])]
    warnings = "\n".join(world.admin.fleet_import({"pools": pools}).warnings)
    assert "nfs DISK_GB: 30 are in use, above the new capacity of 20" in warnings
    assert "no host takes anything from these pools yet: other, far" in warnings
    assert "on a, b, the pools 'nfs' and 'other' both offer DISK_GB" in warnings
    with pytest.raises(Refused, match="'a' would then take DISK_GB from 'other'"):
        world.admin.host_rename("nfs", "zfs")


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"hosts": [host("a", aggregates=[])]}, "a"),
        ({"pools": [pool(100, aggregates=["others"])]}, "a"),
        ({"pools": [pool(100) | {"inventory": {"IPV4_ADDRESS": 9}}]}, "a"),
        ({"pools": [pool(100, name="ceph")]}, "ceph"),
        (
            {"hosts": [*flat(8, children=[{"name": "ssd", "inventory": {"DISK_GB": 50}}])]},
            "a/ssd",
        ),
    ],
)
def test_the_disks_of_a_host_that_leaves_a_pool_are_counted_in_their_new_place(
    world, change, place
):
    world.admin.fleet_import({"pools": [pool(100)]})
    world.client.boot(vm(1, host="b"))  # so that the worker knows the pool
    warnings = world.admin.fleet_import(change).warnings
    assert any("not on the pool 'nfs'; no data is copied" in each for each in warnings)
    assert place_of(world) == place
    assert place in world.client.boot(vm(20, host="a")).instances[0].allocations
    world.run(5)
    assert world.settled()


def test_a_host_with_no_disk_of_its_own_cannot_leave_while_it_has_disks_in_the_pool(world):
    world.admin.fleet_import({"pools": [pool(100)]})
    world.admin.fleet_import({"hosts": flat(8, aggregates=["shared"])})
    with pytest.raises(Refused, match=r"'vm' .* new tree of 'a' without the pool 'nfs'"):
        world.admin.fleet_import({"hosts": flat(8)})
    assert place_of(world) == "nfs"


def test_renames_carry_the_claims_on_a_pool(world):
    world.admin.fleet_import({"pools": [pool(100)]})
    world.client.boot(vm(1, host="b"))
    assert world.admin.host_rename("nfs", "filer").used == {"DISK_GB": 31}
    assert world.client.boot(vm(69, host="b")).instances[0].allocations["filer"] == {"DISK_GB": 69}
    world.admin.host_rename("a", "z")
    allocations = world.admin.instance_show("vm").allocations
    assert allocations == {"z": {"VCPU": 1}, "filer": {"DISK_GB": 30}}
    assert not world.findings()


def test_only_an_empty_pool_is_deleted_and_its_hosts_then_use_their_own_disks(world):
    world.admin.fleet_import({"pools": [pool(30)]})
    with pytest.raises(Refused, match="the pool 'nfs' still holds 'vm'"):
        world.admin.host_delete("nfs")
    world.client.instance_release("vm")
    assert world.client.boot(vm(400)).cause == "no-capacity"
    world.admin.host_delete("nfs")
    assert world.client.boot(vm(400)).state == "committed"
    assert world.settled()


def test_only_an_empty_host_becomes_a_pool_and_its_agent_is_then_refused(world):
    with pytest.raises(Refused, match="'a' is a host that holds instances"):
        world.admin.fleet_import({"pools": [pool(100, name="a")]})
    warnings = world.admin.fleet_import({"pools": [pool(100, name="b")]}).warnings
    assert "on b, no guest can run any more, because it becomes a pool" in warnings
    world.restart_agent("b")
    assert "'b' is a pool, which has no agent" in world.agents["b"].refusals["b"]
    assert world.client.boot(vm(70)).instances[0].allocations["b"] == {"DISK_GB": 70}


def test_a_sharing_provider_that_release_0_1_0_imported_is_a_pool(world):
    """That release stored it as a host, and counted a disk on the host's own inventory."""
    entry = {"name": "nfs", "inventory": {"DISK_GB": 100}, "aggregates": ["shared"]}
    external = {"id": "0" * 8 + "-0000" * 3 + "-" + "0" * 12}
    external["allocations"] = {"nfs": {"DISK_GB": 50}}
    world.admin.fleet_import({"hosts": [entry], "instances": [external]})
    tree = parse_host(entry | {"traits": [SHARES]}, "host").tree
    world.store.sql.execute(
        "UPDATE hosts SET tree = ?, rev = rev + 1, shape = 1 WHERE id = 'nfs'", [codec.text(tree)]
    )
    world.workers[0].kill()
    world.add_worker()
    assert world.admin.instance_show(external["id"]).host_status == "up"
    (finding,) = world.findings()
    assert finding.detail == "its DISK_GB is counted on a, but a takes it from the pool 'nfs'"
    assert [each.fixed for each in world.admin.audit(fix=True).findings] == [True]
    assert (place_of(world), world.used("DISK_GB")) == ("nfs", {"a": 0, "b": 0, "nfs": 80})
    assert [world.client.boot(vm(20)).state for _ in range(2)] == ["committed", "reverted"]

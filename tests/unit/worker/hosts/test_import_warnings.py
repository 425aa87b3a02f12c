"""An import names what it removes, and the instances that it leaves with nowhere to move."""

import pytest

from tests.world import flat, vcpu

GPU = {"name": "gpu0", "inventory": {"PGPU": 1}, "traits": ["CUSTOM_A100"]}
CPUS = {"total": 8, "allocation_ratio": 4.0, "reserved": 2, "max_unit": 4}
FULL = {
    "name": "a",
    "cell": "c1",
    "zone": "north",
    "rack": "r1",
    "aggregates": ["ssd"],
    "traits": ["CUSTOM_X", "CUSTOM_Y"],
    "inventory": {"VCPU": CPUS, "DISK_GB": {"total": 100, "reserved": 10}},
    "children": [GPU],
}
GUEST = "00000000-0000-4000-8000-000000000001"


def warnings(world, hosts, **fleet):
    """A dry run must warn of the same as the import."""
    rehearsed = world.admin.fleet_import({"hosts": hosts, **fleet}, dry_run=True).warnings
    assert world.admin.fleet_import({"hosts": hosts, **fleet}).warnings == rehearsed
    return list(rehearsed)


def test_everything_that_a_host_loses_is_named(make_world):
    assert warnings(make_world([FULL]), flat(8)) == [
        "a loses the cell c1",
        "a loses the zone north",
        "a loses the rack r1",
        "a loses the aggregate ssd",
        "a loses the provider gpu0",
        "a loses the resource classes DISK_GB, PGPU",
        "a loses the traits CUSTOM_A100, CUSTOM_X, CUSTOM_Y",
        "a loses the settings VCPU allocation_ratio=4.0, VCPU max_unit=4, VCPU reserved=2",
    ]


def test_what_is_added_replaced_or_moved_within_the_host_is_no_loss(make_world):
    node = {"name": "numa0", "inventory": {"VCPU": CPUS | {"reserved": 1}}}
    changes = {"rack": "r2", "aggregates": ["ssd", "new"], "children": [GPU, node]}
    changes["inventory"] = {"DISK_GB": {"total": 200, "reserved": 20}}
    assert warnings(make_world([FULL]), [FULL | changes]) == []


def test_a_loss_on_one_of_several_providers_is_named(make_world):
    world = make_world([FULL | {"children": [GPU, GPU | {"name": "gpu1"}]}])
    assert warnings(world, [FULL | {"children": [GPU, {"name": "gpu1"}]}]) == [
        "a loses the resource class PGPU of gpu1",
        "a loses the trait CUSTOM_A100 of gpu1",
    ]


def test_the_losses_of_thousands_of_hosts_take_a_few_lines(make_world):
    world, names = make_world(), [f"n{number:04}" for number in range(2000)]
    hosts = [{"name": name, "rack": f"r-{name}", "traits": ["CUSTOM_X"]} for name in names]
    world.admin.fleet_import({"hosts": hosts})
    *racks, trait = warnings(world, [{"name": name} for name in names])
    assert trait == "n0000, n0001, n0002, n0003, n0004 and 1995 more lose the trait CUSTOM_X"
    assert racks[0] == "n0000 loses the rack r-n0000"
    assert "1990 more each lose one or more of the racks r-n0005, " in racks[-1]
    assert len("".join(racks)) < 1000


def test_released_external_instances_are_named(make_world):
    world = make_world(flat(4))
    listed = [{"id": GUEST, "name": "theirs", "allocations": {"a": {"VCPU": 1}}}]
    assert warnings(world, flat(4), instances=listed) == []
    assert warnings(world, flat(4)) == []
    assert warnings(world, flat(4), instances=[]) == [
        f"these external instances are not in the source, and so are released: theirs ({GUEST})"
    ]
    assert warnings(world, flat(4), instances=[]) == []


def test_a_host_that_an_import_enables_is_named(make_world):
    world = make_world(flat(4, traits=["COMPUTE_STATUS_DISABLED"]))
    assert warnings(world, flat(4))[-1] == (
        "without the trait COMPUTE_STATUS_DISABLED, these hosts are enabled again: a"
    )


def test_everything_that_a_flavor_loses_is_named(make_world):
    client, part = make_world().admin, {"resources": {"PGPU": 1}, "traits": ["CUSTOM_A100"]}
    full = {"name": "big", "resources": {"VCPU": 1, "DISK_GB": 9}, "traits": ["CUSTOM_X"]}
    full |= {"parts": {"p": part, "q": part}, "same_subtree": [["p", "q"]], "isolate": True}
    client.flavor_import({"flavors": [full]})
    less = {"flavors": [vcpu(2, name="big", parts={"p": {"resources": {"PGPU": 1}}})]}
    for dry_run in (True, False):
        assert client.flavor_import(less, dry_run=dry_run).warnings == (
            "big loses the part q",
            "big loses the resource class DISK_GB",
            "big loses the traits CUSTOM_A100, CUSTOM_X",
            "big loses the settings isolate, same_subtree p+q",
        )


NEEDS = {
    "zone": ({"zone": "north"}, {"zone": "north-1"}, {"zone": "north"}, "zone 'north'"),
    "cell": ({"cell": "c1"}, {"cell": "c2"}, {"cell": "c1"}, "cell 'c1'"),
    "aggregate": (
        {"aggregates": ["g"]},
        {"aggregates": ["h"]},
        {"aggregate": "g"},
        "aggregate 'g'",
    ),
    "trait": ({"traits": ["CUSTOM_X"]}, {}, {"traits": ["CUSTOM_X"]}, "trait CUSTOM_X"),
    "forbidden": ({}, {"traits": ["CUSTOM_X"]}, {"traits": ["!CUSTOM_X"]}, "trait !CUSTOM_X"),
    "part": (
        {"children": [GPU]},
        {"children": [GPU | {"traits": []}]},
        {"parts": {"gpu": {"resources": {"PGPU": 1}, "traits": ["CUSTOM_A100"]}}},
        "trait CUSTOM_A100",
    ),
}


@pytest.mark.parametrize("need", NEEDS)
def test_the_import_and_the_audit_name_a_stranded_instance(make_world, need):
    before, after, request, words = NEEDS[need]
    world = make_world(flat(4, 4, **before))
    (instance,) = world.client.boot(vcpu(name="app", **request)).instances
    world.client.boot(vcpu(name="free"))
    warning = warnings(world, flat(4, 4, **after))[-1]
    assert warning.startswith(f"app ({instance.id}) can no longer move")
    assert f"the {words}" in warning
    (finding,) = world.findings()
    assert (finding.kind, finding.subject) == ("stranded", f"app ({instance.id})")
    assert f"the {words}" in finding.detail
    assert world.client.instance_move("app").failed
    assert warnings(world, flat(8, 8, **after)) == []
    world.admin.fleet_import({"hosts": flat(4, 4, **before)})
    assert world.settled()


@pytest.mark.parametrize(("need", "new"), [("zone", "north-1"), ("cell", "c2"), ("aggregate", "h")])
def test_a_moves_own_place_replaces_the_requests_for_good(make_world, need, new):
    before, after, request, _ = NEEDS[need]
    world = make_world(flat(4, 4, **before))
    (instance,) = world.client.boot(vcpu(name="app", host="a", **request)).instances
    world.add_hosts([*flat(4, 4, **after), {"name": "elsewhere", "inventory": {"VCPU": 64}}])
    assert world.findings()[0].help == f"reserver instance move {instance.id} --{need}={new}"
    assert f"--{need}" in world.client.evacuate("a", plan=True).failed[0].reason
    assert [each.to for each in world.client.instance_move("app", **{need: new}).moved] == ["b"]
    assert world.settled()
    assert [each.to for each in world.client.instance_move("app").moved] == ["a"]


def test_a_move_that_fails_keeps_the_requests_zone(make_world):
    world = make_world(flat(4, 4, zone="north"))
    world.add_hosts([{"name": "c", "zone": "south", "inventory": {"VCPU": 64}}])
    world.client.boot(vcpu(name="app", host="a", zone="north"))
    world.hypervisor.broken.add(("c", "start"))
    assert "start is broken" in world.client.instance_move("app", zone="south").failed[0].reason
    world.run(5)
    assert [each.to for each in world.client.instance_move("app", plan=True).moved] == ["b"]


def test_a_move_does_not_bind_an_instance_that_asked_for_no_zone(make_world):
    world = make_world(flat(4, 4, zone="north"))
    world.admin.host_set("b", zone="south")
    world.client.boot(vcpu(name="app", host="a"))
    assert world.client.instance_move("app", zone="south").moved
    assert [each.to for each in world.client.instance_move("app").moved] == ["a"]


@pytest.mark.parametrize("change", [{"zone": "south"}, {"remove_traits": ["CUSTOM_X"]}])
def test_host_set_warns_when_it_takes_the_last_other_host(make_world, change):
    world = make_world(flat(4, 4, 4, zone="north", traits=["CUSTOM_X"]))
    world.client.boot(vcpu(name="app", host="a", zone="north", traits=["CUSTOM_X"]))
    assert "app" not in " ".join(world.admin.host_set("b", **change).warnings)
    assert world.admin.host_set("c", **change).warnings[-1].startswith("app (")
    assert world.findings() == ()  # a zone with one host is no fault
    assert world.admin.host_set("a", **change).warnings[-1].startswith("app (")
    assert [each.kind for each in world.findings()] == ["stranded"]

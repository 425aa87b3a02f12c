"""A saved Placement document, and what becomes of its consumers in the ledger."""

import contextlib
import json
from pathlib import Path

import pytest

from reserver.errors import BadInput, Refused
from reserver.importers import detect
from reserver.importers.sources import placement
from reserver.model.specs.host import Inventory, parse_fleet
from tests.world import flat, vcpu

SAMPLE = Path(__file__).parents[4] / "etc/samples/placement.json"
ONE, TWO = (f"00000000-0000-4000-8000-00000000000{n}" for n in (1, 2))


def provider(name, parent=None, traits=(), **totals):
    return {
        "uuid": name,
        "name": name,
        "parent_provider_uuid": parent,
        "inventories": {resource: {"total": n} for resource, n in totals.items()},
        "traits": list(traits),
        "aggregates": [],
    }


def consumer(project="p", **vcpus):
    shares = {id: {"resources": {"VCPU": n}} for id, n in vcpus.items()}
    return {"project_id": project, "allocations": shares}


def saved(*providers, consumers=None):
    return {"resource_providers": list(providers), "consumers": consumers}


def paths(*providers):
    hosts = parse_fleet(placement.from_saved(saved(*providers)))
    return [path for host in hosts for path, _ in host.providers()]


def test_the_sample_keeps_its_trees_inventories_traits_aggregates_and_use(make_world):
    document, world = json.loads(SAMPLE.read_text()), make_world()
    assert detect.read_hosts(SAMPLE).content == placement.from_saved(document)
    assert world.admin.fleet_import(placement.from_saved(document)).instances == 2
    first, _ = parse_fleet(world.admin.fleet_export())
    assert first.tree.inventory["VCPU"] == Inventory(32, 2, 4.0, max_unit=32)
    assert list(first.aggregates) == document["resource_providers"][0]["aggregates"]
    gpu = world.admin.host_show("compute-1").providers[1]
    assert (gpu.path, gpu.traits) == ("compute-1/pci_0000_84_00_0", ("CUSTOM_T4",))
    assert (gpu.used, gpu.capacity) == ({"VGPU": 1}, {"VGPU": 4})
    assert world.used() == {"compute-1": 8, "compute-2": 2}


def test_child_names_drop_the_parent_prefix_and_slashes_but_stay_unique():
    below = provider("h:agent", "h"), provider("h:agent:br/ex", "h:agent"), provider("hat", "h")
    assert paths(provider("h"), *below) == ["h", "h/agent", "h/agent/br_ex", "h/hat"]
    alike = [provider(name, "h") for name in ("x", "h_x", "h:x", "h_")]
    found = paths(provider("h"), *alike)
    assert len(set(found)) == 5
    assert found == paths(*reversed(alike), provider("h"))


def test_disabled_and_sharing_providers_are_named():
    roots = [
        provider("a", traits=["COMPUTE_STATUS_DISABLED"]),
        provider("b"),
        provider("nfs", traits=["MISC_SHARES_VIA_AGGREGATE"]),
    ]
    disabled, sharing = placement.caveats(placement.from_saved(saved(*roots)))
    assert disabled.startswith("'a': disabled")
    assert sharing.startswith("'nfs': shared")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (saved(), "no resource providers"),
        (saved({"uuid": "a", "name": "a"}), "import the service's URL"),
        (saved(provider("a"), provider("a")), "duplicate provider 'a'"),
        (saved(provider("a", "b"), provider("b", "a")), "no root provider"),
        (saved(provider("0"), *(provider(f"{n + 1}", f"{n}") for n in range(2000))), "too deep"),
        (saved(provider("a", VCPU=-1)), "VCPU.total"),
        (saved(provider("a", VCPU=1), consumers={ONE: consumer(b=1)}), "no provider has the uuid"),
        (saved(provider("a", VGPU=1), consumers={ONE: consumer(a=1)}), "has VCPU"),
        (saved(provider("a")) | {"consumer": {}}, "did you mean consumers"),
    ],
)
def test_a_bad_document_is_refused_with_its_cause(document, message):
    with pytest.raises(BadInput, match=message):
        placement.from_saved(document)


def import_consumers(world, consumers, dry_run=False):
    document = saved(provider("a", VCPU=4), provider("b", VCPU=4), consumers=consumers)
    return world.admin.fleet_import(placement.from_saved(document), dry_run=dry_run)


def test_a_second_import_and_a_dry_run_write_nothing(make_world):
    world, consumers = make_world(), {ONE: consumer(a=3, b=1), TWO: consumer(a=2)}
    assert import_consumers(world, consumers, dry_run=True).instances == 2
    assert world.used() == {}
    import_consumers(world, consumers)
    assert world.used() == {"a": 5, "b": 1}  # An import may exceed the capacity.
    before = list(world.store.sql.iterdump())
    again = import_consumers(world, consumers)
    assert (again.unchanged, again.instances) == (2, 0)
    assert list(world.store.sql.iterdump()) == before


def test_a_later_import_follows_consumers_that_migrate_leave_and_return(make_world):
    world = make_world(flat(4, 4))
    for consumers, used, projects in [
        ({ONE: consumer(a=3), TWO: consumer(b=1)}, {"a": 3, "b": 1}, {ONE: "p", TWO: "p"}),
        (None, {"a": 3, "b": 1}, {ONE: "p", TWO: "p"}),
        ({ONE: consumer(b=2)}, {"a": 0, "b": 2}, {ONE: "p"}),
        ({ONE: consumer(b=2), TWO: consumer(a=1)}, {"a": 1, "b": 2}, {ONE: "p", TWO: "p"}),
        ({}, {"a": 0, "b": 0}, {}),
    ]:
        import_consumers(world, consumers)
        world.run(30)
        assert world.used() == used
        assert {each.id: each.project for each in world.admin.instance_list()} == projects
        assert world.admin.audit().findings == ()
    assert world.sent == []
    assert world.settled()


def test_a_change_of_project_is_refused_whole(make_world):
    world = make_world()
    import_consumers(world, {ONE: consumer(a=1)})
    with pytest.raises(BadInput, match="in project 'p'"):
        import_consumers(world, {ONE: consumer("q", a=1), TWO: consumer(b=1)})
    assert world.used() == {"a": 1, "b": 0}


def test_a_host_is_disabled_for_as_long_as_it_is_in_nova(make_world):
    admin, off = make_world().admin, ["COMPUTE_STATUS_DISABLED"]

    def disabled(traits):
        admin.fleet_import(placement.from_saved(saved(provider("a", traits=traits, VCPU=1))))
        return admin.host_show("a").status == "disabled"

    assert [disabled(each) for each in (off, [], off, [])] == [True, False, True, False]
    admin.host_disable("a")
    assert [disabled(each) for each in (off, [])] == [True, True]


def test_own_instances_fit_around_external_ones_and_survive_an_import(make_world):
    world = make_world(flat(4, 4))
    import_consumers(world, {ONE: consumer(a=3), TWO: consumer(b=4)})
    assert world.client.boot(vcpu(2)).cause == "no-capacity"
    (own,) = world.client.boot(vcpu(1)).instances
    with pytest.raises(BadInput, match="one of Reserver's own"):
        import_consumers(world, {own.id: consumer(b=1)})
    import_consumers(world, {})
    assert world.used() == {"a": 1, "b": 0}
    assert world.settled()


def reshape(world):
    tree = {"name": "a", "children": [{"name": "numa0", "inventory": {"VCPU": 4}}]}
    world.admin.fleet_import({"hosts": [tree]})


DISRUPTIONS = {
    "restart": lambda world: world.restart_agent("a", lose_journal=True),
    "fence": lambda world: (world.admin.host_fence("a"), world.admin.host_unfence("a")),
    "evacuate": lambda world: world.client.evacuate(["a"]),
    "resize": lambda world: world.client.instance_resize(ONE, {"VCPU": 1}),
    "retry": lambda world: world.client.retry(world.admin.list()[0].id),
    "release": lambda world: world.client.instance_release(ONE),
    "audit": lambda world: world.admin.audit(fix=True),
    "restore": lambda world: world.restore(world.back_up()),
    "reshape": reshape,
}


@pytest.mark.parametrize("disruption", DISRUPTIONS)
def test_no_order_is_ever_sent_about_an_imported_instance(make_world, disruption):
    world = make_world(flat(4, 4))
    import_consumers(world, {ONE: consumer(a=3)})
    with contextlib.suppress(Refused):
        DISRUPTIONS[disruption](world)
    world.run(60)
    assert world.sent == []
    assert world.guests("a") == world.guests("b") == []
    assert world.used() == {"a": 0 if disruption == "release" else 3, "b": 0}
    assert [each for each in world.admin.list() if each.waiting] == []

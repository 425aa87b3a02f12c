"""One machine is not added under a second name, and a near miss of a name is pointed out."""

import pytest

from reserver.errors import NotFound, Refused
from reserver.model.specs.host import parse_fleet
from reserver.model.storage.write_set import WriteSet
from reserver.worker.hosts import inventory
from tests.world import vcpu


def named(*names, vcpus=8):
    return [{"name": name, "inventory": {"VCPU": vcpus}} for name in names]


def names(world):
    return sorted(host.name for host in world.admin.host_list())


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("alder", "ALDER"),
        ("alder", "alder.example.org"),
        ("alder.example.org", "Alder"),
        ("alder.example.org", "alder.example.org."),
        ("n1.east", "n1.east.example.org"),
    ],
)
def test_a_second_name_for_a_host_refuses_the_whole_import(make_world, old, new, dry_run):
    world = make_world(named(old))
    with pytest.raises(Refused, match=f"`reserver host rename {old} {new}`"):
        world.admin.fleet_import({"hosts": named("birch", new)}, dry_run=dry_run)
    assert names(world) == [old]


@pytest.mark.parametrize("known", [[], ["alder"]])
def test_one_file_cannot_have_a_name_in_two_cases(make_world, known):
    world = make_world(named(*known))
    with pytest.raises(Refused, match="reserver host rename"):
        world.admin.fleet_import({"hosts": named("ALDER", "alder")})
    assert names(world) == known


def test_hosts_in_different_domains_are_two_machines(make_world):
    world = make_world(named("n1.east", "10.0.0.1"))
    (warning,) = world.admin.fleet_import({"hosts": named("n1.west", "10.0.0.2")}).warnings
    assert "n1.west (like n1.east); if one is the same machine" in warning
    assert names(world) == ["10.0.0.1", "10.0.0.2", "n1.east", "n1.west"]


def test_a_file_that_lists_a_short_and_a_long_name_says_that_they_are_two(make_world):
    world = make_world(named("n1"))
    assert world.admin.fleet_import({"hosts": named("n1", "n1.lab")}).added == ("n1.lab",)


def test_similar_names_that_are_already_stored_keep_working(make_world):
    world, writes = make_world(), WriteSet()
    stored = ["ALDER", "alder", "alder.example.org"]
    for host in parse_fleet({"hosts": named(*stored)}):
        inventory.add(writes, host)
    world.ledger.write([writes])
    assert world.admin.fleet_import(world.admin.fleet_export()).unchanged == 3
    done = world.admin.fleet_import({"hosts": named("ALDER", "birch", vcpus=4)})
    assert (done.added, done.changed, done.warnings) == (("birch",), ("ALDER",), ())
    assert world.admin.host_delete("ALDER").capacity == {"VCPU": 4}
    assert names(world) == ["alder", "alder.example.org", "birch"]


@pytest.mark.parametrize("typed", ["ALDER.east", "alder", "alder.east.example.org", "alder.west"])
def test_every_failed_look_up_suggests_the_similar_name(make_world, typed):
    world = make_world(named("alder.east", "birch"))
    client, hint = world.client, f"o host is named {typed!r}; did you mean 'alder.east'?"
    client.boot(vcpu(name="vm", host="birch"))
    for verb in ("show", "enable", "disable", "fence", "unfence", "delete"):
        with pytest.raises(NotFound) as error:
            getattr(client, f"host_{verb}")(typed)
        assert str(error.value) == f"n{hint}"
    with pytest.raises(NotFound) as error:
        client.evacuate(["birch", typed])
    assert str(error.value) == f"n{hint}"
    assert client.boot(vcpu(host=typed)).reason == f"N{hint}"
    assert client.explain(vcpu(host=typed)).reason == f"N{hint}"
    assert client.instance_move("vm", host=typed).failed[0].reason == f"N{hint}"


def test_an_unlike_name_gets_no_suggestion(make_world):
    with pytest.raises(NotFound, match=r"^no host is named 'alder2'$"):
        make_world(named("alder")).admin.host_show("alder2")

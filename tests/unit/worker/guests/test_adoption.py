"""Guests that Reserver did not make, and its own that a restored ledger does not know."""

import pytest

from reserver.client import Client
from reserver.errors import Forbidden, NotFound, Refused
from tests.world import flat, vcpu

NODES = [{"name": f"numa{n}", "inventory": {"VCPU": 4}} for n in range(2)]


@pytest.fixture
def world(make_world):
    return make_world(flat(4, 4))


def found(world, name="old", cpus=3, host="a", **fields):
    uuid = world.hypervisor.add_foreign(host, name, {"VCPU": cpus}, **fields)
    world.agents[host].report()
    return uuid


def test_a_foreign_guest_is_counted_and_shown_for_as_long_as_it_is_there(world):
    uuid = found(world, state="stopped")
    (shown,) = world.admin.host_show("a").instances
    assert (shown.id, shown.name, shown.project, shown.state) == (
        uuid,
        "old",
        "(foreign)",
        "stopped",
    )
    assert world.client.boot(vcpu(2, host="a")).cause == "no-capacity"
    assert "instance adopt" in world.client.evacuate("a").failed[0].reason
    with pytest.raises(Refused, match=r"instance adopt .*, or remove it on its host"):
        world.client.instance_release("old")
    world.hypervisor.remove_foreign(uuid)
    world.agents["a"].report()
    assert (world.used()["a"], world.admin.instance_list()) == (0, [])
    assert world.settled()


def test_the_agent_refuses_room_that_a_foreign_guest_has_just_taken(world):
    world.run()
    world.hypervisor.add_foreign("a", "old", {"VCPU": 3})
    assert "found 1 of 4 VCPU free" in world.client.boot(vcpu(2, host="a")).reason


def test_it_is_counted_on_the_nodes_that_have_room_and_after_the_tree_changes(make_world):
    world = make_world([{"name": "a", "children": NODES}])
    world.client.boot(vcpu(3))
    found(world, cpus=5)
    assert [each.used for each in world.admin.host_show("a").providers[1:]] == [{"VCPU": 4}] * 2
    world.admin.fleet_import({"hosts": flat(7)})
    world.agents["a"].report()
    assert world.used() == {"a": 8}


def test_a_guest_that_an_import_lists_is_counted_once_and_keeps_its_project(world):
    uuid = found(world)
    imported = {"id": uuid, "project": "nova", "allocations": {"a": {"VCPU": 3}}}
    world.admin.fleet_import({"hosts": flat(4), "instances": [imported]})
    world.agents["a"].report()
    assert world.used()["a"] == 3
    assert world.client.instance_adopt(uuid).project == "nova"
    assert world.settled()


def test_a_host_with_only_foreign_guests_can_be_deleted(world):
    found(world)
    world.admin.host_delete("a")
    assert (world.admin.instance_list(), world.findings()) == ([], ())


@pytest.mark.parametrize("erase", [False, True])
def test_an_adopted_guest_is_as_any_other_but_for_its_disk(world, erase):
    uuid = found(world)
    for _ in range(2):
        adopted = world.client.instance_adopt("old", project="shop")
    assert (adopted.state, world.admin.quota_show("shop").used["VCPU"]) == ("running", 3)
    assert world.client.instance_move(uuid).failed == ()
    assert world.settled()
    world.client.instance_release(uuid, erase=erase)
    assert (world.hypervisor.rows(), len(world.hypervisor.disks())) == ([], not erase)


def test_only_an_operator_adopts_and_only_what_is_not_ours(world):
    found(world)
    world.client.boot(vcpu(name="vm"))
    with pytest.raises(Forbidden):
        Client(world.workers[0], {"project_id": "default"}).instance_adopt("old")
    with pytest.raises(NotFound, match="no host has reported a guest 'typo'"):
        world.client.instance_adopt(["old", "typo"])
    with pytest.raises(Refused, match="it is Reserver's own"):
        world.client.instance_adopt(["old", "vm"])
    assert world.admin.instance_show("old").project == "(foreign)"


def test_following_the_audit_brings_back_all_that_happened_after_a_backup(world):
    group = {"name": "g", "policy": "anti-affinity"}
    moved = world.client.boot(vcpu(name="moved", host="a", group=group, tags={"k": "v"})).instances[
        0
    ]
    world.client.boot(vcpu(name="resized", host="a"))
    backup = world.back_up()
    world.client.instance_move("moved")
    world.client.instance_resize("resized", {"VCPU": 2})
    newer = world.client.boot(vcpu(host="b")).instances[0]
    guests = sorted(world.hypervisor.rows())
    world.restore(backup)
    world.run(30)

    assert world.admin.show("moved").waiting.help == f"reserver instance adopt {moved.id}"
    unknown = [each for each in world.findings() if each.kind == "unknown-guest"]
    world.client.instance_adopt([each.help.split()[-1] for each in unknown])
    world.run(30)
    assert (sorted(world.hypervisor.rows()), world.used()) == (guests, {"a": 2, "b": 2})
    assert (world.admin.instance_show(newer.id).host, world.admin.instance_show("moved").tags) == (
        "b",
        {"k": "v"},
    )
    assert world.client.boot(vcpu(group=group)).instances[0].host == "a"
    assert world.settled()


def test_a_copy_is_not_adopted_while_another_host_may_have_a_newer_one(make_world):
    world = make_world(flat(4, 4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    backup = world.back_up()
    world.client.instance_move("vm", host="b")
    world.off.add("c")
    world.restore(backup)
    world.run(30)
    with pytest.raises(Refused, match="c may have a newer one"):
        world.client.instance_adopt("vm")
    with pytest.raises(Refused, match="another guest may be using its disk"):
        world.client.instance_release("vm", erase=True)


@pytest.mark.parametrize("lose_journal", [False, True])
def test_an_agent_that_restarts_before_it_has_adopted_its_only_guest_keeps_its_host(
    world, lose_journal
):
    found(world)
    world.off.add("a")
    world.client.instance_adopt("old", wait=False)
    world.run(1)
    world.restart_agent("a", lose_journal)
    world.run(30)
    assert (world.guests("a"), world.findings(), world.settled()) == (["running"], (), True)

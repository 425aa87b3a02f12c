"""Renaming a host carries everything that names it, or changes nothing."""

import pytest

from reserver.errors import BadInput, NotFound, Refused
from tests.unit.worker.hosts.machines import Machines
from tests.world import flat, vcpu

TREE = {
    "name": "old",
    "inventory": {"VCPU": 8},
    "children": [{"name": "old", "inventory": {"PGPU": 2}}],
}
APART = {"name": "apart", "policy": "anti-affinity"}
TOGETHER = {"name": "together", "policy": "affinity"}


@pytest.fixture
def world():
    with Machines([TREE, *flat(2)]) as world:
        yield world


def rename(world, name="new"):
    host = world.admin.host_rename("old", name)
    world.machines["old"].start(name)
    world.run(3)
    return host


def test_claims_paths_counters_and_guests_follow_the_host(world):
    machine, parts = world.machines["old"], {"gpu": {"resources": {"PGPU": 1}}}
    world.client.boot(vcpu(2, name="vm", parts=parts))
    gone = world.client.boot(vcpu(host="old"))
    world.client.instance_release(gone.instances[0].id)
    world.admin.host_disable("old", reason="fans")
    (before,) = machine.hypervisor.guests("old")

    host = rename(world)
    assert (host.name, host.used, host.status) == ("new", {"VCPU": 2, "PGPU": 1}, "disabled")
    assert host.reason == "fans; it was renamed from 'old': restart its agent under the new name"
    vm = world.client.instance_show("vm")
    assert vm.allocations == {"new": {"VCPU": 2}, "new/old": {"PGPU": 1}}
    assert vm.mappings["gpu"] == ("new/old",)
    assert world.client.show(gone.id).claims[0].host == "new"
    assert machine.hypervisor.guests("new") == [before._replace(allocations=vm.allocations)]
    assert machine.hypervisor.hosts() == ["new"]
    scopes = {scope for (scope,) in world.store.sql.execute("SELECT scope FROM counters")}
    assert (scopes, world.kinds()) == ({"host:a", "host:new", "project:default"}, [])

    world.admin.host_enable("new")
    assert [world.client.boot(vcpu(n)).state for n in (7, 6)] == ["reverted", "committed"]
    world.client.instance_release("vm")
    assert (machine.guests(), world.used()) == (["running"], {"a": 0, "new": 6})


def test_groups_keep_their_policies(world):
    for group in (APART, TOGETHER):
        world.client.boot(vcpu(host="old", group=group))
    rename(world)
    assert world.client.boot(vcpu(group=TOGETHER)).instances[0].host == "new"
    assert world.client.boot(vcpu(group=APART)).instances[0].host == "a"
    assert (world.client.boot(vcpu(group=APART)).state, world.kinds()) == ("reverted", [])


def test_a_request_that_waits_for_the_host_gets_it_and_can_still_be_repeated(world):
    world.client.boot(vcpu(8, name="big"))
    request = vcpu(host="old", key="k", queue_for=100)
    queued = world.client.boot(request, wait=False)
    world.run(1)
    rename(world)
    world.client.instance_release("big")
    again = world.client.boot(request)
    assert (again.id, again.instances[0].host) == (queued.id, "new")


@pytest.mark.parametrize(("source", "destination"), [("old", "a"), ("a", "old")])
@pytest.mark.parametrize("steps", range(0, 24, 2))
def test_a_move_from_or_to_the_host_goes_on(world, source, destination, steps):
    world.client.boot(vcpu(name="vm", host=source))
    world.deaf |= {"old", "a"}
    world.client.instance_move("vm", host=destination, wait=False)
    world.deaf.clear()
    for _ in range(steps):
        world.step(world.ms)
    rename(world)
    world.run(60)
    machines = world.machines
    assert (machines[source].guests(), machines[destination].guests()) == ([], ["running"])
    assert (world.kinds(), world.client.list(unsettled=True)) == ([], [])


def test_a_claim_that_is_made_meanwhile_is_carried_too(world):
    def boot_first(_):
        del world.before_write
        world.client.boot(vcpu(host="old", name="vm"))

    world.before_write = boot_first
    rename(world)
    assert (world.client.instance_show("vm").host, world.kinds()) == ("new", [])


@pytest.mark.parametrize("busy", [False, True])
def test_an_agent_that_still_has_the_old_name_does_not_bring_it_back(world, busy):
    if busy:
        world.client.boot(vcpu(host="old"))
    world.admin.host_rename("old", "new")
    world.run(30)
    machine = world.machines["old"]
    assert machine.refusal == "the host 'old' has been renamed: restart its agent as 'new'"
    assert (list(world.used()), world.kinds()) == (["a", "new"], [("agent-conflict", "new")])
    machine.start("new")
    assert not machine.copy().start("old").agent.refused
    assert (list(world.used()), world.kinds()) == (["a", "new", "old"], [])


def test_another_machine_cannot_take_a_renamed_host(world):
    world.client.boot(vcpu(host="old"))
    world.admin.host_rename("old", "new")
    other = world.machines["old"].copy().start("new")
    world.run(30)
    assert (other.agent.refused, other.guests()) == (True, [])


def test_two_hosts_can_swap_their_names(world):
    for host in ("old", "a"):
        world.client.boot(vcpu(host=host, name=f"on-{host}"))
    for names in (("old", "spare"), ("a", "old"), ("spare", "a")):
        world.admin.host_rename(*names)
    world.machines["old"].start("a")
    world.machines["a"].start("old")
    world.client.instance_release("on-old")
    assert [each.guests() for each in world.machines.values()] == [[], ["running"]]
    assert (world.used(), world.kinds()) == ({"a": 0, "old": 1}, [])


@pytest.mark.parametrize(
    ("old", "new", "error", "words"),
    [
        ("old", "a", Refused, "already named 'a'"),
        ("old", "old", BadInput, "already named 'old'"),
        ("old", "x/y", BadInput, "new_name: must not hold '/'"),
        ("old", "", BadInput, "new_name"),
        ("old", "x" * 201, BadInput, "new_name"),
        ("nowhere", "a", NotFound, "'nowhere'"),
    ],
)
def test_a_bad_name_changes_nothing(world, old, new, error, words):
    world.client.boot(vcpu(host="old"))
    before = list(world.store.sql.iterdump())
    with pytest.raises(error, match=words):
        world.admin.host_rename(old, new)
    assert list(world.store.sql.iterdump()) == before


def test_a_repeat_of_the_call_succeeds(world):
    rename(world)
    assert world.admin.host_rename("old", "new").status == "up"


def test_a_file_that_still_has_the_old_name_does_not_add_the_machine_again(make_world):
    world = make_world(flat(4, 4))
    world.admin.host_rename("a", "alder")
    with pytest.raises(Refused, match="'a' has been renamed to 'alder'"):
        world.admin.fleet_import({"hosts": flat(4, 4)})
    assert [each.name for each in world.admin.host_list()] == ["alder", "b"]
    both = [*flat(4), {"name": "alder", "inventory": {"VCPU": 4}}]
    assert world.admin.fleet_import({"hosts": both}).added == ("a",)


def test_a_host_cannot_take_another_spelling_of_another_hosts_name(make_world):
    world = make_world(flat(4, 4))
    with pytest.raises(Refused, match="'B' would be taken for the host 'b'"):
        world.admin.host_rename("a", "B")
    assert world.admin.host_rename("a", "A").name == "A"


def test_a_group_that_is_spread_by_zone_still_counts_its_member_on_the_host(world):
    group = {"name": "g", "policy": "soft-anti-affinity", "domain": "zone"}
    world.client.boot(vcpu(host="old", group=group))
    rename(world)
    assert world.kinds() == []
    query = "SELECT name, used FROM counters WHERE scope LIKE 'apart:%' AND used != 0"
    assert [*map(tuple, world.store.sql.execute(query))] == [("new", 1)]

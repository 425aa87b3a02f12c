"""Boots, moves and resizes on hosts that share a pool."""

import pytest

from reserver.errors import Refused
from tests.faults.test_races import just_before_its_write
from tests.world import flat, pool, vm


@pytest.fixture
def shared(make_world):
    """Hosts a and b share 100 GB. Host c has 100 GB of its own only if `apart` is set."""

    def make(size=100, apart=False, cpus=8, **settings):
        world = make_world(flat(cpus, cpus, aggregates=["shared"]), **settings)
        world.admin.fleet_import({"pools": [pool(size)]})
        if apart:
            world.add_hosts([{"name": "c", "inventory": {"VCPU": 8, "DISK_GB": 100}}])
        return world

    return make


def in_pool(world):
    return world.used("DISK_GB")["nfs"]


def watch(world):
    """Gives every value that the pool's counter has after a write."""
    seen, query = set(), "SELECT used FROM counters WHERE scope = 'host:nfs'"
    world.after_write = lambda _: seen.add(world.store.sql.execute(query).fetchone()[0])
    return seen


def test_hosts_fill_a_pool_together_and_a_release_frees_it(shared):
    world = shared()
    first, second = (world.client.boot(vm(40, name=name)).instances[0] for name in "xy")
    assert (first.host, second.host) == ("a", "b")
    assert first.allocations == {"a": {"VCPU": 1}, "nfs": {"DISK_GB": 40}}
    refused = world.client.boot(vm(40))
    assert refused.cause == "no-capacity"
    assert "2 hosts with no room for DISK_GB=40 in the pool 'nfs'" in refused.reason
    assert "its pool 'nfs' has 20 DISK_GB free, not 40; 20 DISK_GB would fit" in refused.reason
    assert world.client.explain(vm(40)).would_fit["resources"]["DISK_GB"] == 20
    assert world.client.boot({"resources": {"VCPU": 1}}).state == "committed"
    world.client.instance_release("x")
    assert world.client.boot(vm(60)).state == "committed"
    assert in_pool(world) == 100
    assert world.settled()


def test_a_pool_is_never_an_instance_s_host(shared):
    world = shared()
    only_disk = {"resources": {"DISK_GB": 1}}
    assert {world.client.boot(only_disk).instances[0].host for _ in range(3)} <= {"a", "b"}
    assert "is a pool" in world.client.boot(only_disk | {"host": "nfs"}).reason
    for refused in (world.client.evacuate, world.client.host_fence):
        with pytest.raises(Refused, match="'nfs' is a pool"):
            refused("nfs")
    assert world.admin.host_show("nfs").status == "up"


def test_a_gang_gets_only_what_the_pool_has(shared):
    world = shared()
    assert "room for only 3 of the 4" in world.client.boot(vm(30, count=4)).reason
    assert in_pool(world) == 0
    assert len(world.client.boot(vm(30, count=5, min_count=2)).instances) == 3
    assert in_pool(world) == 90


def test_two_workers_that_both_see_the_last_room_give_it_out_once(shared):
    world = shared(workers=2)
    world.at_once([vm(30, host=host) for host in "ababab"])
    assert sorted(each.state for each in world.admin.list()) == ["committed"] * 3 + ["reverted"] * 3
    assert in_pool(world) == 90
    assert world.settled()


def test_a_queued_boot_wakes_when_the_pool_has_room(shared):
    world = shared()
    world.client.boot(vm(100, name="large"))
    waiting = world.client.boot(vm(10, queue_for=60), wait=False)
    world.run(3)
    assert world.admin.show(waiting.id).state == "pending"
    world.client.instance_release("large")
    world.run(3)
    assert world.admin.show(waiting.id).state == "committed"


def once_it_claims(worker, act):
    def hook(changes):
        if any(each.deltas for each in changes):
            worker.before_write = None
            act()

    worker.before_write = hook


def test_a_claim_is_chosen_again_if_its_pool_was_disabled_meanwhile(shared):
    world = shared()
    once_it_claims(world.workers[0], lambda: world.admin.host_disable("nfs"))
    assert "the disabled pool 'nfs'" in world.client.boot(vm(10)).reason
    world.admin.host_enable("nfs")
    assert world.client.boot(vm(10)).state == "committed"


def test_a_claim_on_a_host_s_own_disk_is_chosen_again_if_a_pool_came_meanwhile(make_world):
    own = {"name": "a", "inventory": {"VCPU": 8, "DISK_GB": 100}, "aggregates": ["shared"]}
    world = make_world([own])
    once_it_claims(world.workers[0], lambda: world.admin.fleet_import({"pools": [pool(100)]}))
    assert world.client.boot(vm(10)).instances[0].allocations["nfs"] == {"DISK_GB": 10}


def test_a_worker_that_missed_a_new_pool_finds_it_before_it_uses_the_pool_s_host(make_world):
    own = {"name": "a", "inventory": {"VCPU": 8, "DISK_GB": 100}, "aggregates": ["shared"]}
    world = make_world([own])
    world.client.boot(vm(10))
    world.admin.fleet_import({"pools": [pool(100)]})
    world.store.sql.execute("UPDATE hosts SET touched_at = 0")  # as if it had committed late
    assert "nfs" in world.client.boot(vm(10)).instances[0].allocations


def test_a_pool_that_is_deleted_as_a_boot_claims_it_stays(shared):
    world = shared()
    slow = world.add_worker(None)
    just_before_its_write(slow, lambda: world.client.boot(vm(10, name="late")))
    with pytest.raises(Refused, match="the pool 'nfs' still holds 'late'"):
        slow.client.host_delete("nfs")


def test_each_try_of_a_boot_has_a_disk_of_its_own_until_its_host_answers(shared):
    world = shared(confirm_timeout=1)
    world.deaf.add("a")
    assert world.client.boot(vm(30)).instances[0].host == "b"
    assert in_pool(world) == 60
    world.deaf.clear()
    world.run(30)
    assert in_pool(world) == 30


def test_a_pool_s_drifted_counter_is_named_and_repaired(shared):
    world = shared()
    world.store.sql.execute("UPDATE counters SET ceiling = 1 WHERE scope = 'host:nfs'")
    assert "the pool 'nfs', which has a counter that has drifted" in world.client.boot(vm(9)).reason
    assert [each.fixed for each in world.admin.audit(fix=True).findings] == [True]
    assert world.client.boot(vm(9)).state == "committed"


@pytest.mark.parametrize("state", ["full", "overfull", "disabled"])
def test_a_move_within_a_pool_needs_no_room_there_and_counts_once(shared, state):
    world = shared()
    world.client.boot(vm(100, name="vm", host="a"))
    if state == "overfull":
        world.admin.fleet_import({"pools": [pool(10)]})
    elif state == "disabled":
        world.admin.host_disable("nfs")
    seen = watch(world)
    assert [each.to for each in world.client.instance_move("vm").moved] == ["b"]
    assert (seen, world.guests("b")) == ({100}, ["running"])
    assert world.client.boot(vm(1)).cause == "no-capacity"


def test_a_move_that_turns_back_keeps_the_disk_counted(shared):
    world = shared()
    world.client.boot(vm(100, name="vm", host="a"))
    world.hypervisor.broken.add(("b", "start"))
    seen = watch(world)
    assert world.client.instance_move("vm").failed
    assert (seen, world.guests("a")) == ({100}, ["running"])


def test_a_disk_in_a_pool_moves_only_to_hosts_that_share_it(shared):
    world = shared(apart=True)
    world.client.boot(vm(10, name="vm", host="a"))
    world.admin.host_disable("b")
    (failed,) = world.client.instance_move("vm").failed
    assert "1 host not sharing the pool 'nfs', which has the instance's DISK_GB" in failed.reason


def test_an_evacuation_from_a_full_pool_is_planned_and_carried_out(shared):
    world = shared(apart=True)
    together = {"name": "pair", "policy": "affinity"}
    world.client.boot(vm(25, count=2, host="a", group=together))
    world.client.boot(vm(25, count=2, host="a"))
    seen = watch(world)
    assert [each.to for each in world.client.evacuate("a", plan=True).moved] == ["b"] * 4
    assert world.client.boot(vm(1, aggregate="shared")).cause == "no-capacity"
    assert [each.to for each in world.client.evacuate("a").moved] == ["b"] * 4
    assert seen == {100}
    assert world.settled()


def test_an_affinity_group_in_a_full_pool_passes_over_a_host_that_is_too_small(make_world):
    busy = {"name": "c", "inventory": {"VCPU": 100}, "aggregates": ["shared"]}
    world = make_world([*flat(4, 2, aggregates=["shared"]), busy], strategy="pack")
    world.admin.fleet_import({"pools": [pool(90)]})
    world.client.boot(vm(30, count=3, host="a", group={"name": "g", "policy": "affinity"}))
    assert [each.to for each in world.client.evacuate("a").moved] == ["c"] * 3


@pytest.mark.parametrize(("cpus", "host"), [(2, "a"), (6, "b")])
def test_a_resize_needs_room_in_the_pool_only_for_its_growth(shared, cpus, host):
    world = shared()
    world.client.boot(vm(60, name="vm", host="a"))
    world.client.boot({"resources": {"VCPU": 4}, "host": "a"})
    assert "pool 'nfs'" in world.client.instance_resize("vm", {"DISK_GB": 101}).reason
    seen = watch(world)
    assert world.client.instance_resize("vm", {"VCPU": cpus, "DISK_GB": 100}).state == "committed"
    assert (world.admin.instance_show("vm").host, seen) == (host, {60, 100})
    assert world.settled()


def test_capacity_counts_a_pool_once(shared):
    world = shared(apart=True)
    room = world.client.capacity(vm(30))
    assert (room.count, room.exact, room.reason) == (6, True, "The pool 'nfs' allows no more.")
    assert world.client.capacity(vm(1)).reason is None


def test_a_request_may_ask_for_a_pool_s_trait_or_for_its_class_as_a_part(shared):
    world = shared(apart=True)
    world.admin.host_set("nfs", add_traits="STORAGE_DISK_SSD")
    disk = {"resources": {"DISK_GB": 5}, "traits": ["STORAGE_DISK_SSD"]}
    boot = world.client.boot({"resources": {"VCPU": 1}, "parts": {"disk": disk}})
    assert boot.instances[0].mappings == {"disk": ("nfs",)}
    assert world.client.boot(vm(5, traits=["!STORAGE_DISK_SSD"])).instances[0].host == "c"
    assert world.settled()


def test_a_flavor_that_fits_only_with_a_pool_gets_no_warning(shared):
    sizes = {"fits": 100, "large": 101}
    flavors = [{"name": name, **vm(size)} for name, size in sizes.items()]
    (warning,) = shared().admin.flavor_import({"flavors": flavors}).warnings
    assert "'large' fits no host" in warning

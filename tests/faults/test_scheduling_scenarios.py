"""Faults that other schedulers' users met with policies and gangs, each with the right outcome."""

import pytest

from tests.world import flat, vcpu


def test_refusals_by_policy_or_quota_mark_no_host(make_world):
    world = make_world(flat(100, 4))
    apart = vcpu(group={"name": "g", "policy": "anti-affinity"})
    world.client.boot(apart | {"count": 2})
    world.admin.quota_set("poor", {"VCPU": 0})
    first = world.client.explain(vcpu()).hosts
    causes = [world.client.boot(r).cause for r in [apart, vcpu(project="poor")] * 10]
    assert causes == ["no-capacity", "quota"] * 10
    assert [(each.avoided, each.reason) for each in world.admin.host_list()] == [(False, None)] * 2
    assert world.client.explain(vcpu()).hosts == first == ("a",)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("queue_for", "loser"), [(None, "reverted"), (60, "pending")])
def test_of_two_gangs_for_too_few_slots_one_gets_all(make_world, workers, queue_for, loser):
    world = make_world(flat(2, 2, 2, 2), workers=workers)
    world.at_once([vcpu(count=6, queue_for=queue_for)] * 2)
    outcomes = sorted((each.state, len(each.instances)) for each in world.admin.list())
    assert outcomes == [("committed", 6), (loser, 0)]


def two_zones(kind="zone"):
    """In each, the weighers alone would choose the large host every time."""
    places = ("north", "north", "south", "south")
    return [host | {kind: at} for host, at in zip(flat(64, 8, 64, 8), places, strict=True)]


def replica(kind="zone", policy="soft-anti-affinity", most=None, **fields):
    group = {"name": "pg", "policy": policy, "domain": kind, "max_per_domain": most}
    return vcpu(2, group=group, **fields)


@pytest.mark.parametrize("kind", ["rack", "zone", "cell"])
@pytest.mark.parametrize("counts", [[4], [1, 1, 1, 1], [3, 1]])
@pytest.mark.parametrize("rule", [{}, {"policy": "anti-affinity", "most": 2}])
def test_a_group_that_is_spread_by_zone_is_also_spread_by_host(make_world, kind, counts, rule):
    world = make_world(two_zones(kind))
    for count in counts:
        world.add_worker()  # which knows only what the ledger says
        world.workers[-1].client.boot(replica(kind, count=count, **rule))
    assert world.used() == dict.fromkeys("abcd", 2)
    assert world.settled()


def test_boots_in_one_batch_are_spread_by_host(make_world):
    world = make_world(two_zones())
    world.at_once([replica()] * 4)
    assert world.used() == dict.fromkeys("abcd", 2)


def test_the_zone_counts_before_the_host(make_world):
    world = make_world(two_zones()[:3])
    world.client.boot(replica(count=4))
    assert world.used() == {"a": 2, "b": 2, "c": 4}


def test_a_released_member_no_longer_counts_on_its_host(make_world):
    world = make_world(two_zones())
    on = {each.host: each.id for each in world.client.boot(replica(count=4)).instances}
    world.client.instance_release(on["d"])
    assert world.client.explain(replica()).hosts == ("d",)
    assert world.client.boot(replica()).instances[0].host == "d"


def test_moved_members_go_to_hosts_that_have_none(make_world):
    world = make_world([each | {"zone": "z"} for each in flat(8, 64, 8, 8)])
    world.client.boot(replica(host="a", count=2))
    world.client.boot(replica(host="b"))
    world.client.evacuate("a")
    world.run(5)
    assert [world.used().get(name, 0) for name in "abcd"] == [0, 2, 2, 2]
    assert world.settled()


def gpu_hosts(count):
    inventory = {"VCPU": 64, "PGPU": 8}
    return [{"name": f"h{number:02}", "inventory": inventory} for number in range(count)]


ONE_GPU = {"resources": {"VCPU": 4, "PGPU": 1}}


def test_small_gpu_guests_leave_whole_hosts_free(make_world):
    world = make_world(gpu_hosts(16))
    for _ in range(4):
        world.add_worker()
        for _ in range(5):
            world.workers[-1].client.boot(ONE_GPU)
    world.client.boot(vcpu(2, count=8))
    whole = {"resources": {"VCPU": 64, "PGPU": 8}, "count": 13}
    assert world.client.boot(whole).state == "committed"


def test_a_moved_gpu_guest_joins_a_host_in_use(make_world):
    world = make_world(gpu_hosts(4))
    for name in ("h00", "h02"):
        world.client.boot(ONE_GPU | {"host": name})
    assert [each.to for each in world.client.evacuate("h00").moved] == ["h02"]

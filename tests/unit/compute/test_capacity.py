"""The agent's check, behind the real scheduler, where the ledger and the host differ."""

import random

import msgspec
import pytest

from reserver.model.messages.orders import Order
from tests.world import flat, vcpu


def nodes(*inventories, prefix="numa"):
    children = [{"name": f"{prefix}{n}", "inventory": each} for n, each in enumerate(inventories)]
    return {"name": "a", "children": children}


def cpus(total, **terms):
    return {"VCPU": {"total": total, **terms}}


def whole(inventory):
    return {"name": "a", "inventory": inventory}


TREES = {
    "flat": lambda **terms: whole(cpus(8, **terms)),
    "one node": lambda **terms: nodes(cpus(8, **terms)),
    "two nodes": lambda **terms: nodes(*[cpus(4, **terms)] * 2),
    "four nodes": lambda **terms: nodes(*[cpus(2, **terms)] * 4),
    "sockets": lambda **terms: nodes(*[cpus(4, **terms)] * 2, prefix="socket"),
}


def fill(world, request):
    """Boot until a boot fails. Return how many worked, and the one that failed."""
    for count in range(100):
        if (boot := world.client.boot(request)).state != "committed":
            return count, boot
    pytest.fail("the host takes any load")


@pytest.mark.parametrize("found", ["flat", "one node", "two nodes"])
@pytest.mark.parametrize("imported", TREES)
def test_a_host_takes_all_that_explain_promises_whatever_the_two_trees(make_world, imported, found):
    world = make_world([TREES[imported](allocation_ratio=1.5)], books=[TREES[found]()])
    assert world.client.capacity(vcpu()).count == 12
    assert world.client.boot(vcpu(count=12)).state == "committed"
    assert not world.client.explain(vcpu()).fits
    assert world.settled()


def test_the_ledgers_reserved_amount_replaces_the_agents(make_world):
    world = make_world([whole(cpus(8, reserved=1))], books=[whole(cpus(8, reserved=4))])
    count, last = fill(world, vcpu())
    assert (count, last.claims) == (7, ())


def test_a_ratio_applies_as_soon_as_it_is_imported(make_world):
    world = make_world(flat(2))
    world.client.boot(vcpu(2))
    world.admin.fleet_import({"hosts": [whole(cpus(2, allocation_ratio=4))]})
    assert world.client.boot(vcpu(6)).state == "committed"


@pytest.mark.parametrize("imported", TREES)
def test_a_ratio_applies_to_the_total_that_the_agent_found(make_world, imported):
    world = make_world([TREES[imported](allocation_ratio=2)], books=flat(3))
    count, last = fill(world, vcpu())
    assert count == 6
    assert "the agent on a found 0 of 6 VCPU free" in last.reason


def test_a_node_is_held_to_the_total_that_the_agent_found_on_it(make_world):
    world = make_world([nodes(cpus(6), cpus(2))], books=[nodes(cpus(4), cpus(4))])
    boot = world.client.boot({"parts": {"cpu": vcpu(5)}})
    assert "found 4 of 4 VCPU free on a/numa0" in boot.reason


def test_huge_pages_that_the_agent_did_not_find_are_refused(make_world):
    world = make_world([whole({"VCPU": 4, "CUSTOM_HUGEPAGES_1G": 4})], books=flat(4))
    boot = world.client.boot({"resources": {"VCPU": 1, "CUSTOM_HUGEPAGES_1G": 1}})
    assert "the agent on a found no CUSTOM_HUGEPAGES_1G" in boot.reason


@pytest.mark.parametrize(
    ("imported", "size"),
    [
        (whole({"VCPU": 8, "PGPU": 1}), {"VCPU": 1, "PGPU": 1}),
        (whole({"VCPU": 8}) | nodes({"PGPU": 1}, prefix="gpu"), {"VCPU": 1, "PGPU": 1}),
        (whole(cpus(8, allocation_ratio=2)), {"VCPU": 9}),
        (whole(cpus(8, reserved=3)), {"VCPU": 3}),
        (whole(cpus(4)), {"VCPU": 3}),
    ],
)
def test_the_agent_stops_the_optimistic_driver_at_the_ledgers_ceiling(make_world, imported, size):
    world = make_world([imported], books=flat(8), workers=2, scheduler_driver="optimistic")
    for worker in world.workers:
        assert worker.client.explain({"resources": size}).fits  # both now see the host empty
    world.at_once([{"resources": size}] * 2)
    first, second = sorted(world.admin.list(), key=lambda each: each.state)
    assert (first.state, second.state) == ("committed", "reverted")
    assert "the agent on a found" in second.reason
    assert world.settled()


def test_guests_that_a_restore_forgot_keep_their_room_and_devices(make_world):
    imported = whole(cpus(2, allocation_ratio=2) | {"PGPU": 1})
    world = make_world([imported], books=flat(2))
    backup, with_gpu = world.back_up(), {"resources": {"VCPU": 1, "PGPU": 1}}
    assert world.client.boot(with_gpu).state == "committed"
    world.restore(backup)
    world.restart_agent("a", lose_journal=True)
    world.run(20)
    assert "found 0 of 1 PGPU free" in world.client.boot(with_gpu).reason
    assert fill(world, vcpu())[0] == 3


@pytest.mark.parametrize("seed", range(10))
def test_a_host_that_has_the_ledgers_totals_never_refuses(make_world, seed):
    chance = random.Random(seed)

    def inventory():
        terms = {"reserved": chance.randint(0, 1), "allocation_ratio": chance.choice([0.7, 1, 2.3])}
        return cpus(4, **terms) | {"PGPU": 2}

    imported = nodes(inventory(), inventory(), prefix=chance.choice(["numa", "socket"]))
    world = make_world([imported], books=[TREES[chance.choice(list(TREES))]()])
    for _ in range(15):
        size = {"VCPU": chance.randint(1, 3)} | chance.choice([{}, {}, {"PGPU": 1}])
        promised = world.client.explain({"resources": size}).fits
        boot = world.client.boot({"resources": size})
        assert (boot.state == "committed") == promised, boot.reason
        if promised and chance.random() < 0.3:
            world.client.instance_release(boot.instances[0].id)


def test_an_order_does_not_grow_with_its_hosts_tree(make_world):
    world = make_world([nodes(*[{"PGPU": 1}] * 200, prefix="gpu")])
    world.client.boot({"resources": {"PGPU": 1}})
    texts = [msgspec.json.encode(each) for each in world.sent]
    assert max(map(len, texts)) < 600
    assert [msgspec.json.decode(each, type=Order) for each in texts] == world.sent

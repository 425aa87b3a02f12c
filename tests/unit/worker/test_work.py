"""Counts of work that must not grow with the queue, a group or the fleet."""

import collections
import random

import pytest

from reserver.errors import NotFound, Refused
from reserver.ledger import codec
from reserver.ledger.reader import Reader
from reserver.model.storage.records import HostRecord, ReservationRecord
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.scheduling import host_cache
from tests.world import flat, pool, vcpu, vm


@pytest.fixture
def work(monkeypatch):
    """The scheduler's searches, the records that were read, by kind, and the groups' counters."""
    counts = collections.Counter()

    def count(owner, name, amounts):
        real = getattr(owner, name)

        def counted(*arguments, **options):
            result = real(*arguments, **options)
            counts.update(amounts(arguments, result))
            return result

        monkeypatch.setattr(owner, name, counted)

    def of_groups(_, found):
        scopes = (each for each in found if each.startswith(("group:", "apart:")))
        return {"members": sum(len(found[each]) for each in scopes)}

    count(Scheduler, "attempt", lambda *_: {"searches": 1})
    count(codec, "decode", lambda arguments, found: {arguments[0]: len(found)})
    count(Reader, "counters", of_groups)
    count(Reader, "used_counters", lambda _, found: {"members": len(found)})
    return counts


def fleet(count, vcpus, first=0):
    numbers = range(first, first + count)
    return [{"name": f"h{n:03}", "inventory": {"VCPU": vcpus, "MEMORY_MB": 9000}} for n in numbers]


def sized(vcpus, memory, **fields):
    return {"resources": {"VCPU": vcpus, "MEMORY_MB": memory}, "queue_for": 9000, **fields}


def states(world):
    return collections.Counter(each.state for each in world.admin.list())


QUEUES = {
    "alike": [sized(3, 1 + n % 10, project=f"p{n // 10 % 5}") for n in range(200)],
    "different": [sized(3, 1 + n) for n in range(120)],
    "gangs": [sized(1, 1 + n, count=7) for n in range(10)],
}


@pytest.mark.parametrize("queue", QUEUES)
def test_the_queue_is_searched_again_only_when_enough_room_appears(make_world, work, queue):
    world = make_world(fleet(4, 4))
    filler = world.client.boot(vcpu(3, count=4)).instances
    world.workers[0].call({}, "submit", {"requests": QUEUES[queue]})
    world.run(15)
    work.clear()
    world.run(15)
    assert (work["searches"], work[ReservationRecord]) == (0, 0)

    for _ in range(3):  # too little for any of them
        small = world.client.boot(vcpu()).instances[0]
        world.run(2)
        world.client.instance_release(small.id)
        world.run(2)
    assert work["searches"] <= 3

    world.client.instance_release(filler[0].id)
    world.run(15)
    assert states(world)["pending"] == len(QUEUES[queue]) - 1
    assert world.admin.list()[1].state == "committed"


@pytest.mark.parametrize("gain", ["enabled", "heard", "pool", "group"])
def test_room_that_no_release_on_the_host_brings_wakes_the_queue(make_world, gain):
    world = make_world(flat(4, 1, aggregates=["shared"], rack="r"))
    world.admin.fleet_import({"pools": [pool(10)]})
    apart = {"group": {"name": "g", "policy": "anti-affinity", "domain": "rack"}}
    other = world.client.boot(vm(10, host="b", **apart)).instances[0]
    request = {"resources": {"VCPU": 2, **({"DISK_GB": 5} if gain == "pool" else {})}}
    if gain == "enabled":
        world.admin.host_disable("a")
    elif gain == "heard":
        world.mute.add("a")
        world.run(70)
    request |= {"queue_for": 100, "key": "k"} | (apart if gain == "group" else {})
    world.client.boot(request, wait=False)
    world.run(5)
    assert world.admin.show("k").state == "pending"
    if gain in ("pool", "group"):
        world.client.instance_release(other.id)
    elif gain == "enabled":
        world.admin.host_enable("a")
    world.mute.clear()
    world.run(15)
    assert world.admin.show("k").state == "committed"


@pytest.mark.parametrize("seed", range(12))
def test_nothing_that_fits_is_left_in_the_queue(make_world, seed):
    """Room appears in every way that it can, and `explain` says what fits."""
    dice, hosts = random.Random(seed), flat(3, 3, 3, aggregates=["shared"])
    hosts[0]["rack"] = hosts[1]["rack"] = "r"
    world, size, queued = make_world(hosts, workers=2), 4, {}
    world.admin.fleet_import({"hosts": [], "pools": [pool(size)]})
    groups = [
        {"name": "a", "policy": "anti-affinity", "domain": "rack"},
        {"name": "b", "policy": "affinity"},
    ]
    for _ in range(30):
        client, host, act = dice.choice(world.workers).client, dice.choice(hosts), dice.random()
        live = world.admin.instance_list()
        if act < 0.5:
            request = dice.choice([vcpu(dice.randint(1, 4)), vm(2)]) | {"count": dice.randint(1, 3)}
            request |= dice.choice([{}, {}, {"group": dice.choice(groups)}])
            queued[client.boot(request | {"queue_for": 9000}, wait=False).id] = request
        elif act < 0.75 and live:
            client.instance_release(dice.choice(live).id)
        elif act < 0.82:
            dice.choice([client.host_disable, client.host_enable])(host["name"])
        elif act < 0.88:
            client.quota_set("default", {"INSTANCES": dice.choice([3, None])})
        elif act < 0.94:
            client.fleet_import({"hosts": [], "pools": [pool(size := size + 2)]})
        else:
            host["inventory"]["VCPU"] += 1
            world.add_hosts([host])
        world.run(3)
        for each in world.admin.list(state="pending"):
            assert not client.explain(queued[each.id]).fits


def member(**fields):
    return vcpu(group={"name": "g", "policy": "anti-affinity"}, **fields)


def test_a_boot_into_a_large_group_reads_few_of_its_members(make_world, work):
    world = make_world(fleet(90, 4), workers=2)
    world.client.boot(member(count=70))
    for worker in world.workers:
        worker.client.boot(member())
    work.clear()
    for number in range(10):
        world.run(1)
        assert world.workers[number % 2].client.boot(member()).state == "committed"
    assert work["members"] < 70
    assert max(world.used().values()) == 1


def test_a_boot_into_a_large_group_by_zone_reads_few_of_its_hosts(make_world, work):
    hosts = [
        each | {"zone": f"z{n % 2}"} for n, each in enumerate(fleet(70, 64) + fleet(20, 2, 70))
    ]
    world = make_world(hosts, workers=2)
    request = vcpu(group={"name": "g", "policy": "soft-anti-affinity", "domain": "zone"})
    world.client.boot(request | {"count": 70})
    for worker in world.workers:
        worker.client.boot(request)
    work.clear()
    for number in range(10):
        world.run(1)
        world.workers[number % 2].client.boot(request)
    assert work["members"] < 70
    assert max(world.used().values()) == 1


def test_a_large_group_is_read_whole_before_a_refusal_or_a_change_of_rule(make_world):
    world = make_world(fleet(41, 4), workers=2)
    one, other = (each.client for each in world.workers)
    members = [*one.boot(member(count=40)).instances, *one.boot(member()).instances]
    assert one.boot(member()).cause == "no-capacity"
    world.store.sql.execute("UPDATE counters SET used = 0 WHERE name = ?", (members[0].host,))
    assert one.boot(member()).instances[0].host == members[0].host  # which no host's change told
    world.store.sql.execute("UPDATE counters SET used = 2 WHERE name = ?", (members[0].host,))
    for each in world.admin.instance_list():
        other.instance_release(each.id)
    together = vcpu(count=2, group={"name": "g", "policy": "affinity"})
    assert len({each.host for each in one.boot(together).instances}) == 1


def test_a_large_import_is_read_in_parts_unless_a_request_needs_it(make_world, work, monkeypatch):
    monkeypatch.setattr(host_cache, "_HOSTS_AT_A_TIME", 10)
    world = make_world(fleet(1, 4))
    world.client.boot(vcpu())
    world.add_hosts([*fleet(50, 1, first=1), *fleet(1, 9, first=51)])
    world.ms += 1000
    work.clear()
    assert world.client.boot(vcpu()).state == "committed"
    assert work[HostRecord] == 10
    assert world.client.boot(vcpu(9)).instances[0].host == "h051"


def test_a_list_of_instances_is_released_in_the_writes_that_one_takes(make_world):
    world = make_world(flat(100))
    ids = [each.id for each in world.client.boot(vcpu(count=50)).instances]
    writes = []
    world.workers[0].before_write = writes.append
    assert [each.id for each in world.client.instance_release(ids)] == ids
    assert (len(writes), world.used()) == (2, {"a": 0})
    assert world.settled()


def test_nothing_in_a_list_is_released_if_one_of_it_cannot_be(make_world):
    world = make_world(flat(100))
    world.client.boot(vcpu(name="vm"))
    world.client.reserve(vcpu(name="held", count=2))
    with pytest.raises(NotFound, match="typo"):
        world.client.instance_release(["vm", "typo"])
    with pytest.raises(Refused, match="held together"):
        world.client.instance_release(["vm", "held-1"])
    assert world.used() == {"a": 3}

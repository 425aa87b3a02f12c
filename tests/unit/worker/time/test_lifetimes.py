"""Lifetimes, and starting an evicted instance again."""

import pytest

from reserver.errors import Refused
from reserver.worker.housekeeping import archive
from tests.unit.worker.time.clock import HOUR, seconds_until, states
from tests.world import World, flat, pool, vcpu, vm


def disks(*names, **common):
    return [{"name": each, "inventory": {"VCPU": 2, "DISK_GB": 100}, **common} for each in names]


def test_an_instance_is_told_then_shut_down_and_keeps_only_its_disk():
    with World(disks("a")) as world:
        events = []
        world.workers[0].ledger.watchers.append(lambda c: events.append((c.event, world.ms)))
        (instance,) = world.client.boot(vm(30, name="job", lifetime=HOUR)).instances
        end = world.ms + seconds_until(world, instance.ends_at) * 1000
        assert seconds_until(world, instance.ends_at) == pytest.approx(HOUR, abs=1)
        world.skip(HOUR - 62)
        assert world.guests("a") == ["running"]
        world.run(5)
        told = {event: round((end - ms) / 1000, -1) for event, ms in events if event != "update"}
        assert told == {"ending": 660, "evicting": 60}
        assert [each.state for each in world.sent[-2:]] == ["stopped", "dropped"]
        assert (states(world), world.guests("a")) == ({"job": "evicted"}, [])
        assert (world.used(), world.used("DISK_GB")) == ({"a": 0}, {"a": 30})
        assert world.admin.quota_show().used == {"DISK_GB": 30}
        assert not world.sent[-1].erase
        assert not world.findings()


def test_with_at_end_release_nothing_is_left():
    with World(disks("a")) as world:
        world.client.boot(vm(30, lifetime=100, at_end="release"))
        world.run(101)
        assert (states(world), world.used("DISK_GB")) == ({}, {"a": 0})
        assert world.sent[-1].erase
        assert world.settled()


def test_the_grace_is_at_most_half_of_the_lifetime():
    with World(flat(1)) as world:
        world.client.boot(vcpu(name="job", lifetime=20))
        world.run(9)
        assert states(world) == {"job": "running"}
        world.run(3)
        assert states(world) == {"job": "evicted"}


def test_a_host_that_does_not_answer_keeps_the_room_counted():
    with World(flat(1)) as world:
        world.client.boot(vcpu(name="job", lifetime=200))
        world.deaf.add("a")
        world.run(250)
        assert (states(world), world.used()) == ({"job": "evicted"}, {"a": 1})
        world.deaf.clear()
        world.until(lambda: world.used() == {"a": 0})
        assert world.guests("a") == []


def test_the_lifetime_counts_from_the_commit_and_an_extension_from_now():
    with World(flat(1)) as world:
        held = world.client.reserve(vcpu(name="job", lifetime=1000))
        world.run(200)
        (instance,) = world.client.commit(held.id).instances
        assert seconds_until(world, instance.ends_at) == pytest.approx(1000, abs=1)
        world.skip(500)
        extended = world.client.instance_extend("job", 2000)
        assert seconds_until(world, extended.ends_at) == pytest.approx(2000, abs=1)
        world.skip(1900)
        assert states(world) == {"job": "running"}
        world.run(101)
        with pytest.raises(Refused, match="instance start"):
            world.client.instance_extend("job", 10)


def test_an_evicted_instance_starts_again_on_its_disk_with_a_new_lifetime():
    with World(disks("a", "b")) as world:
        (first,) = world.client.boot(vm(100, name="job", lifetime=100)).instances
        disk = world.sent[0].disk
        world.run(101)
        again = world.client.instance_start("job")
        assert (again.id, again.state, again.host) == (first.id, "running", first.host)
        assert (world.sent[-1].disk, world.sent[-1].inherit) == (disk, True)
        assert seconds_until(world, again.ends_at) == pytest.approx(100, abs=1)
        assert world.admin.quota_show().used == {"VCPU": 1, "DISK_GB": 100, "INSTANCES": 1}
        assert world.settled()


def test_it_starts_on_another_host_of_its_pool_if_its_own_is_full():
    hosts = flat(1, 1, aggregates=["shared"])
    with World(hosts) as world:
        world.admin.fleet_import({"hosts": hosts, "pools": [pool(50)]})
        (first,) = world.client.boot(vm(50, name="job", lifetime=100)).instances
        world.run(101)
        world.client.boot(vcpu(host=first.host))
        assert world.client.instance_start("job").host not in (None, first.host)
        assert world.used("DISK_GB")["nfs"] == 50
        assert not world.findings()


def test_a_start_with_no_room_is_refused_and_a_release_erases_the_disk():
    with World(disks("a")) as world:
        world.client.boot(vm(30, name="job", lifetime=100))
        world.run(101)
        (other,) = world.client.boot(vcpu(2)).instances
        with pytest.raises(Refused, match="cannot start instance 'job' again"):
            world.client.instance_start("job")
        world.client.instance_release(other.id)
        with pytest.raises(Refused, match="disks of the evicted 'job'"):
            world.admin.host_delete("a")
        world.client.instance_release("job")
        assert (world.sent[-1].erase, world.used("DISK_GB")) == (True, {"a": 0})
        assert world.settled()


def test_an_evicted_instance_is_not_archived():
    with World(disks("a"), archive_after=10) as world:
        world.client.boot(vm(30, name="job", lifetime=100))
        world.run(200)
        archive.archive_some(world.ledger, world.timeouts)
        assert world.client.instance_start("job").state == "running"


def test_a_restore_never_erases_the_disk_of_an_instance_that_was_extended_since_the_backup():
    with World(disks("a")) as world:
        world.client.boot(vm(30, name="job", lifetime=HOUR, at_end="release"))
        backup = world.back_up()
        world.client.instance_extend("job", 48 * HOUR)
        world.skip(2 * HOUR)
        world.restore(backup)
        world.until(lambda: not world.guests("a"))
        assert len(world.hypervisor.disks()) == 1

"""Something comes between a decision and its write, or between a write and its receipt."""

import pytest

from reserver.worker.housekeeping import audit
from tests.world import flat, vcpu


def just_before_its_write(worker, act):
    def once(_):
        worker.before_write = None
        act()

    worker.before_write = once


def test_a_failed_restart_keeps_the_disk_of_a_guest_whose_start_was_never_recorded(make_world):
    world = make_world(flat(4))
    world.client.confirm(world.client.reserve(vcpu(key="vm")).id)
    world.mute.add("a")
    world.client.commit("vm", wait=False)
    world.until(lambda: world.guests("a") == ["running"])
    world.workers[0].kill()
    world.mail.clear()
    world.mute.clear()
    world.power_off("a")
    world.hypervisor.broken.add(("a", "start"))
    world.restart_agent("a")
    world.add_worker()
    world.run(20)
    (disk,) = world.hypervisor.disks()
    assert "start is broken" in world.admin.show("vm").waiting.last_error
    world.hypervisor.broken.clear()
    world.run(120)
    assert (world.admin.instance_show("vm").state, world.hypervisor.disks()) == ("running", {disk})


def test_a_release_that_races_the_deletion_of_its_host_settles(make_world):
    world = make_world(flat(4))
    world.hypervisor.broken.add(("a", "start"))
    world.client.boot(vcpu(name="vm"))
    world.power_off("a")
    just_before_its_write(world.workers[0], lambda: world.admin.host_delete("a"))
    assert world.client.instance_release("vm").state == "released"
    assert world.settled()


def test_an_import_of_instances_that_races_the_deletion_of_their_host_loses_none(make_world):
    world = make_world(flat(4))
    instance = {"id": "0" * 8 + "-0000" * 3 + "-" + "0" * 12, "allocations": {"a": {"VCPU": 3}}}
    just_before_its_write(world.workers[0], lambda: world.admin.host_delete("a"))
    world.client.fleet_import({"hosts": flat(4), "instances": [instance]})
    assert (world.used(), world.admin.audit().findings) == ({"a": 3}, ())


@pytest.mark.parametrize("call", ["boot", "move", "resize"])
def test_a_call_whose_first_write_ran_twice_goes_on_at_once(make_world, call):
    world = make_world(flat(4, 4))
    world.client.boot(vcpu(name="vm", host="a"))
    world.workers[0].writes_twice, began = True, world.ms
    if call == "move":
        assert [each.to for each in world.client.instance_move("vm").moved] == ["b"]
    elif call == "resize":
        assert world.client.instance_resize("vm", {"VCPU": 2}).state == "committed"
    else:
        assert world.client.boot(vcpu()).state == "committed"
    assert world.ms - began < world.timeouts.lease_ms
    assert world.settled()


def test_two_audits_do_not_both_mend_one_drift(make_world):
    world = make_world(flat(2))
    world.store.sql.execute("UPDATE counters SET used = 1 WHERE scope = 'host:a'")
    slow, uses = world.add_worker(None), []
    just_before_its_write(slow, lambda: (world.admin.audit(fix=True), world.client.boot(vcpu())))
    slow.after_write = lambda _: uses.append(world.used())
    assert audit.audit(slow.ledger, fix=True).findings == ()
    assert uses == [{"a": 1}]


def test_a_counter_is_mended_though_work_changes_it_all_the_time(make_world):
    world = make_world(flat(20))
    world.store.sql.execute("UPDATE counters SET used = 1 WHERE scope = 'host:a'")
    slow = world.add_worker(None)
    slow.before_write = lambda _: world.client.boot(vcpu())
    assert [each.fixed for each in audit.audit(slow.ledger, fix=True).findings] == [True]
    assert world.settled()


def test_a_new_tree_keeps_a_part_whole_while_it_is_resized(make_world):
    def tree(**sizes):
        nodes = [{"name": name, "inventory": {"VCPU": size}} for name, size in sizes.items()]
        return {"name": "b", "children": nodes}

    world = make_world([*flat(2), tree(old=8)], books=[tree(old=8, small=4, large=6)])
    world.client.boot({"name": "vm", "host": "a", "parts": {"cpu": {"resources": {"VCPU": 2}}}})
    world.deaf.add("b")
    world.client.instance_resize("vm", {"VCPU": 6}, wait=False)
    world.run(0.1)
    world.admin.fleet_import({"hosts": [tree(small=4, large=6)]})
    world.deaf.clear()
    world.run(60)
    assert world.admin.instance_show("vm").allocations == {"b/large": {"VCPU": 6}}


def test_a_gang_stays_whole_when_an_answer_comes_just_as_its_host_is_given_up(make_world):
    world = make_world(flat(1, 1), confirm_timeout=1)
    worker, hold = world.workers[0], world.client.reserve(vcpu(count=2))
    world.mute.add("a")
    world.client.commit(hold.id, wait=False)
    world.run(0.5)
    (late,) = world.mail
    hitches = [lambda: None, lambda: world.deliver(late)]

    def lose_a_race(_):
        if hitches:
            hitches.pop()()
            world.store.sql.execute("UPDATE reservations SET rev = rev + 1")

    worker.before_write = lose_a_race
    world.run(1)
    world.mute.clear()
    world.run(10)
    assert [each.state for each in world.admin.show(hold.id).instances] == ["running"] * 2
    assert world.settled()


def test_a_flow_that_has_parked_unseen_writes_nothing_more(make_world):
    world = make_world(flat(1))
    worker = world.workers[0]

    def park_twice_and_late(changes):
        if any(getattr(each, "owner", "") is None for each in changes[0].updates):
            worker.before_write, worker.writes_twice = None, True
            world.ms += 2000

    worker.before_write = park_twice_and_late
    other = world.add_worker(None)
    world.client.reserve(vcpu(key="k", ttl=1), wait=False)
    worker.runner.stopping.set()  # so that it does not sweep
    world.run()
    assert other.client.show("k").state == "reserved"

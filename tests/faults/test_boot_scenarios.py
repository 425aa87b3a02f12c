"""Faults that other schedulers' users met while booting, each with the right outcome."""

import pytest

from reserver.errors import BadInput, Unavailable
from tests.world import flat, vcpu


def test_a_late_host_keeps_its_slot_until_it_answers_the_drop(make_world):
    world = make_world(flat(1))
    world.mute.add("a")
    first = world.client.boot(vcpu(ttl=5))
    assert (first.state, first.cause) == ("reverted", "expired")
    assert world.used() == {"a": 1}

    second = world.client.boot(vcpu())
    assert (second.state, second.cause) == ("reverted", "no-capacity")

    world.mute.clear()
    world.run(1)
    assert world.used() == {"a": 0}
    assert world.client.boot(vcpu()).state == "committed"
    assert world.guests("a") == ["running"]
    assert world.settled()


def test_a_repeated_key_is_one_reservation_on_any_worker(make_world):
    world = make_world(flat(20, 20, 20), workers=2)
    one, other = (each.client for each in world.workers)
    request = vcpu(count=20, key="batch")
    first = one.boot(request, wait=False)
    again = other.boot(request)
    assert (again.id, again.state, len(again.instances)) == (first.id, "committed", 20)
    with pytest.raises(BadInput, match=r"'batch' already names another request .*count"):
        other.boot(request | {"count": 21})
    assert len(one.list()) == 1
    assert sum(world.used().values()) == 20


def test_an_outage_during_a_takeover_reverts_nothing(make_world):
    world = make_world(flat(10))
    world.deaf.add("a")
    for _ in range(10):
        world.client.boot(vcpu(), wait=False)
    world.run()
    world.workers[0].kill()
    world.mail.clear()
    world.deaf.clear()
    heir, commits = world.add_worker(), []

    def cut_after_three(changes):
        for change in list(changes):
            if any(getattr(each, "state", "") == "committed" for each in change.updates):
                commits.append(change)
        if len(commits) > 3:
            world.ledger.write(commits[:3])
            heir.cut_off, heir.before_write = True, None

    heir.before_write = cut_after_three
    world.until(lambda: heir.cut_off)
    world.run(20)
    assert sorted(r.state for r in world.admin.list()) == ["committed"] * 3 + ["confirming"] * 7
    heir.cut_off = False
    world.run(20)
    assert [r.state for r in world.admin.list()] == ["committed"] * 10
    assert world.settled()


def test_cleanup_alone_expires_the_hold_of_a_dead_worker(make_world):
    world = make_world(flat(4))
    world.workers[0].die_after("reserved")
    with pytest.raises(Unavailable):
        world.client.reserve(vcpu(key="lost", ttl=30))
    world.run(31)
    assert world.used() == {"a": 1}

    cleanup = world.add_worker(sweep_every=None)
    world.until(cleanup.begin(lambda _: cleanup.runner.settle()).done)
    lost = world.admin.show("lost")
    assert (lost.state, lost.cause) == ("reverted", "expired")
    assert world.used() == {"a": 0}
    assert world.sent == []


def test_a_host_that_keeps_refusing_is_avoided_and_says_why(make_world):
    world = make_world(flat(1000, 10, 10, 10), books=flat(0))
    boots = [world.client.boot(vcpu()) for _ in range(30)]
    assert {each.state for each in boots} == {"committed"}
    assert world.used() == {"a": 0, "b": 10, "c": 10, "d": 10}
    assert sum(claim.host == "a" for each in boots for claim in each.claims) == 3
    liar = world.admin.host_show("a")
    assert liar.avoided
    assert "the agent on" in liar.reason

    world.run(11 * 60)
    assert not world.admin.host_show("a").avoided


def test_a_report_older_than_a_claim_does_it_no_harm(make_world):
    world = make_world(flat(4))
    reports = []
    real, world.upstream.report = world.upstream.report, lambda *sent: reports.append(sent) or []
    world.agents["a"].report()
    world.upstream.report = real
    booted = world.client.boot(vcpu())

    (standing,) = real(*reports[0])
    world.run(5)
    assert standing.orders == ()
    assert world.admin.show(booted.id).claims == booted.claims
    assert world.guests("a") == ["running"]
    assert world.settled()


def test_a_new_anti_affinity_group_filled_through_two_workers_at_once(make_world):
    world = make_world(flat(*[8] * 6), workers=2)
    request = vcpu(group={"name": "ring", "policy": "anti-affinity"})
    world.at_once([request] * 6)
    assert [r.state for r in world.admin.list()] == ["committed"] * 6
    assert set(world.used().values()) == {1}
    assert "'ring'" in world.client.boot(request).reason
    assert world.settled()

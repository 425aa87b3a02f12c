"""Notifications tell of what was committed, all of it, and nothing else."""

import collections
import itertools

import pytest

from reserver.errors import Unavailable
from reserver.worker.housekeeping import notifications
from tests.world import Crash, flat, vcpu

LEASE_MS = 15_000


@pytest.fixture
def world(make_world):
    world = make_world(flat(4, 4), workers=2)
    for worker in world.workers:
        worker.ledger.notifies = True
    return world


def drain(world):
    sent = []
    while notifications.send_some(world.ledger, sent.append, LEASE_MS):
        pass
    return sent


def stored(world):
    return [id for (id,) in world.store.sql.execute("SELECT id FROM notices ORDER BY serial")]


def stories(sent):
    """Each subject's payloads, by revision. Each must begin where the one before it ended."""
    found = collections.defaultdict(list)
    for data in (each.payload["reserver_object.data"] for each in sent):
        found[data["id"]].append(data)
    for story in found.values():
        story.sort(key=lambda data: data["revision"])
        assert len({each["revision"] for each in story}) == len(story)
        assert [each["old_state"] for each in story] == [None, *states(story)[:-1]]
    return found


def states(story):
    return [each["state"] for each in story]


def assert_they_match_the_ledger(world):
    told = {id: story[-1]["state"] for id, story in stories(drain(world)).items()}
    rows = "SELECT id, state FROM reservations UNION SELECT id, state FROM instances"
    assert told == dict(world.store.sql.execute(rows))


def test_an_instance_is_followed_through_its_life(world):
    boot = world.client.boot(vcpu(key="web", host="a"))
    world.client.instance_move("web", host="b")
    world.client.instance_resize("web", {"VCPU": 2})
    world.client.instance_release("web")
    told = stories(drain(world))
    assert states(told[boot.id]) == ["pending", "reserved", "confirming", "confirmed", "committed"]
    assert [(d["state"], d["host"], d["allocations"]) for d in told[boot.instances[0].id]] == [
        *((state, "a", {"a": {"VCPU": 1}}) for state in ("held", "starting", "running", "moving")),
        *((state, "b", {"b": {"VCPU": 1}}) for state in ("running", "moving")),
        ("running", "b", {"b": {"VCPU": 2}}),
        ("released", None, {}),
    ]
    assert stored(world) == []


def test_a_refusal_and_an_expiry_give_their_causes(world):
    refused, hold = world.client.boot(vcpu(5)), world.client.reserve(vcpu(ttl=5))
    world.run(10)
    told = stories(drain(world))
    ends = [(told[each.id][-1]["state"], told[each.id][-1]["cause"]) for each in (refused, hold)]
    assert ends == [("reverted", "no-capacity"), ("reverted", "expired")]


def test_none_is_stored_unless_asked_for(make_world):
    world = make_world(flat(4))
    world.client.boot(vcpu())
    assert stored(world) == []


def test_none_tells_of_a_claim_that_lost_the_race_for_room(world):
    tried = set()

    def note(changes):
        tried.update(each.record.id for change in changes for each in change.state_changes)

    for worker in world.workers:
        worker.before_write = note
    world.at_once([vcpu(4)] * 6)
    assert len(tried) > 6 + 2, "no claim lost a race"
    assert_they_match_the_ledger(world)


def test_none_tells_of_a_commit_that_lost_to_a_cancel(world):
    first, second = world.workers
    hold = first.client.confirm(first.client.reserve(vcpu()).id)

    def cancel_first(changes):
        if any(
            each.record.state == "committed" for change in changes for each in change.state_changes
        ):
            first.before_write, first.paused = None, True
            second.client.cancel(hold.id)
            first.paused = False

    first.before_write = cancel_first
    assert first.client.commit(hold.id).state == "reverted"
    told = stories(drain(world))
    assert states(told[hold.id])[-3:] == ["confirmed", "reverting", "reverted"]
    assert states(told[hold.instances[0].id]) == ["held", "released"]


@pytest.mark.parametrize("write", range(3))
@pytest.mark.parametrize("hook", ["before_write", "after_write"])
def test_a_crash_around_any_write_neither_invents_nor_loses_one(world, hook, write):
    doomed, writes = world.workers[0], itertools.count()

    def crash(_):
        if next(writes) == write:
            raise Crash

    setattr(doomed, hook, crash)
    world.at_once([vcpu()])
    assert doomed not in world.workers
    world.run(60)
    assert world.settled()
    assert_they_match_the_ledger(world)


@pytest.mark.parametrize("write", range(3))
@pytest.mark.parametrize("hook", ["before_write", "after_write"])
def test_a_write_cut_off_from_the_database_is_told_once(world, hook, write):
    worker, writes = world.workers[0], itertools.count()

    def cut(_):
        if next(writes) == write:
            raise Unavailable("the connection was cut")

    setattr(worker, hook, cut)
    world.at_once([vcpu()])
    world.run(60)
    assert next(writes) > write
    assert_they_match_the_ledger(world)


def test_a_dead_bus_loses_none_and_keeps_their_order(world):
    world.client.boot(vcpu())
    owed, sent = stored(world), []

    def send(notice):
        if len(sent) == 3:
            raise Unavailable("the bus is down")
        sent.append(notice)

    for _ in range(2):
        with pytest.raises(Unavailable):
            notifications.send_some(world.ledger, send, LEASE_MS)
    assert [each.id for each in sent + drain(world)] == owed


def test_what_a_dead_sender_took_is_sent_again_with_the_same_ids(world):
    world.client.boot(vcpu())
    owed, sent, doomed = stored(world), [], world.workers[0]

    def send(notice):
        sent.append(notice)
        doomed.cut_off = True  # nothing that it writes from here on arrives

    with pytest.raises(Unavailable):
        notifications.send_some(doomed.ledger, send, LEASE_MS)
    assert drain(world) == []
    world.ms += LEASE_MS
    again = drain(world)
    assert [each.id for each in again] == owed
    assert [(n.id, n.serial, n.payload) for n in again] == [
        (n.id, n.serial, n.payload) for n in sent
    ]


def test_two_senders_that_reach_for_the_same_rows_send_each_once(world):
    world.client.boot(vcpu())
    owed, sent, slower = stored(world), [], world.workers[0]

    def overtake(_):
        slower.before_write = None
        sent.extend(drain(world))

    slower.before_write = overtake
    notifications.send_some(slower.ledger, sent.append, LEASE_MS)
    assert [each.id for each in sent] == owed


def test_a_slow_bus_does_not_make_two_senders_repeat_each_other(world):
    world.client.boot(vcpu())
    owed, sent = stored(world), []

    def slowly(notice):
        world.ms += LEASE_MS // 3
        sent.extend([notice, *drain(world)])

    while notifications.send_some(world.workers[0].ledger, slowly, LEASE_MS):
        pass
    assert [each.id for each in sent] == owed

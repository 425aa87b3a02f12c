"""What a repeated call costs, as when callers time out while the ledger stalls."""

import collections
import contextlib

import pytest
import sqlalchemy as sa

from reserver.errors import BadInput
from reserver.model import ids, limits
from reserver.model.specs.request import Request, parse_request
from reserver.worker.operations.admission import NewRequest
from reserver.worker.operations.planned_moves import Call
from reserver.worker.planning.plans import Ask
from tests.world import flat, vcpu

CALLS = 30
keyed_or_not = pytest.mark.parametrize("keyed", [False, True], ids=["token", "key"])


@contextlib.contextmanager
def transactions(world):
    """Count the ledger's reads and writes, and the writes that were rolled back."""
    counts, database = collections.Counter(read=0, written=0, failed=0), world.store.database
    listeners = [
        (engine, event, lambda _, name=name: counts.update([name]))
        for engine, event, name in (
            (database.reader, "commit", "read"),
            (database.writer, "commit", "written"),
            (database.writer, "rollback", "failed"),
        )
    ]
    for each in listeners:
        sa.event.listen(*each)
    try:
        yield counts
    finally:
        for each in listeners:
            sa.event.remove(*each)


def quiet_world(make_world, workers=1):
    """Its workers do not sweep, so that only the calls use the ledger."""
    world = make_world(flat(100), workers=0)
    for _ in range(workers):
        world.add_worker(sweep_every=None)
    return world


def send(worker, keyed, goal="committed"):
    """Start the calls. With keys, each sending has new tokens, as from a caller that restarted."""
    new = [
        NewRequest(parse_request(vcpu(key=f"key-{n}")), id=ids.new())
        if keyed
        else NewRequest(parse_request(vcpu()), id=ids.derived("token", n))
        for n in range(CALLS)
    ]
    return [worker.begin(lambda ops, n=each: ops.reservations.create(n, goal, 3)) for each in new]


def outcomes(calls):
    return [(c.result(0).unit.reservation.id, c.result(0).unit.reservation.state) for c in calls]


@keyed_or_not
@pytest.mark.parametrize("goal", ["reserved", "committed"])
def test_repeats_of_finished_calls_share_one_read_and_write_nothing(make_world, keyed, goal):
    world = quiet_world(make_world)
    first = send(world.workers[0], keyed, goal)
    world.run()
    with transactions(world) as counts:
        repeats = send(world.workers[0], keyed, goal)
        world.run()
    assert counts == {"read": 1, "written": 0, "failed": 0}
    assert outcomes(repeats) == outcomes(first)
    assert {state for _, state in outcomes(first)} == {goal}


@keyed_or_not
@pytest.mark.parametrize("turns", [0, 1, 2, 4], ids="{}-turns-later".format)
def test_repeats_of_calls_in_flight_add_one_read(make_world, keyed, turns):
    def boot(repeats):
        world = quiet_world(make_world)
        with transactions(world) as counts:
            calls = send(worker := world.workers[0], keyed)
            for _ in range(turns):
                worker.turn()
            assert not any(each.done() for each in calls)
            for _ in range(repeats):
                calls += send(worker, keyed)
            world.run()
        assert outcomes(calls) == outcomes(calls[:CALLS]) * (1 + repeats)
        assert world.guests("a") == ["running"] * CALLS
        return counts

    alone = boot(repeats=0)
    assert boot(repeats=3) == {"read": alone["read"] + 1, "written": alone["written"], "failed": 0}


@keyed_or_not
def test_repeats_that_race_on_another_worker_fail_no_transaction(make_world, keyed):
    world = quiet_world(make_world, workers=2)
    with transactions(world) as counts:
        first, repeats = (send(worker, keyed) for worker in world.workers)
        world.run(1)
    assert counts["failed"] == 0
    assert outcomes(repeats) == outcomes(first)
    assert world.guests("a") == ["running"] * CALLS


@pytest.mark.parametrize("call", ["commit", "cancel", "resize", "move"])
def test_other_calls_that_arrive_with_their_repeats_fail_no_transaction(make_world, call):
    world = make_world(flat(8, 8))
    hold, instance = world.client.reserve(vcpu()).id, world.client.boot(vcpu()).instances[0].id
    work = {
        "commit": lambda ops: ops.reservations.raise_goal(hold, "committed"),
        "cancel": lambda ops: ops.reservations.cancel(hold),
        "resize": lambda ops: ops.moves.resize(
            instance, {"VCPU": 2}, Call("resize", "committed", ids.derived("token"))
        ),
        "move": lambda ops: ops.moves.begin(
            [instance], Ask(Request(), []), Call("move", "committed", "token")
        ),
    }[call]
    with transactions(world) as counts:
        first, repeat = (world.workers[0].begin(work) for _ in range(2))
        world.run(1)
    assert repeat.result(0) == first.result(0)
    assert counts["written"] > 0
    assert counts["failed"] == 0


def test_a_worker_at_its_limit_of_flows_still_answers_a_repeat(make_world, monkeypatch):
    monkeypatch.setattr(limits, "FLOWS", 1)
    world = make_world(flat(8))
    world.deaf.add("a")
    arguments = {"request": vcpu(), "wait": False, "token": "once"}
    first, repeat = (world.workers[0].call({}, "boot", arguments) for _ in range(2))
    assert repeat["id"] == first["id"]


def test_a_token_cannot_name_a_request_with_another_key(make_world):
    call = make_world(flat(8)).workers[0].call
    call({}, "boot", {"request": vcpu(key="one"), "token": "same"})
    with pytest.raises(BadInput, match="token: already names another call"):
        call({}, "boot", {"request": vcpu(key="two"), "token": "same"})

"""The agent's part in moves and resizes."""

import pytest

from reserver.compute import simulated
from reserver.compute.driver import InProgress, Refusal
from tests.unit.compute import rig
from tests.unit.compute.test_agent import Machine, raising

INHERITS = {"instance": "i-a", "disk": "d-a", "inherit": True}
RESIZED = INHERITS | {"replaces": "a"}


@pytest.fixture
def m(tmp_path):
    machine = Machine(tmp_path, rig.host(vcpu=8), rig.host("g"))
    machine.agent.register()
    yield machine
    machine.agent.close()


def lose_journal(m):
    m.agent.close()
    for path in m.folder.glob("journal.*"):
        path.unlink()
    m.open()
    m.agent.register()


def test_a_check_changes_nothing(m):
    assert m.execute("b", "checked", 5, vcpu=8, **INHERITS) == "done"
    assert (m.guests(), m.disks(), m.reported(), m.free()) == ({}, [], {}, 8)
    assert m.execute("b", "prepared", 1, **INHERITS) == "done"


def test_a_check_needs_room_and_the_disk(m):
    m.execute("c", "running", vcpu=6)
    assert (
        m.answer("b", "checked", 0, 3, **INHERITS).reason == "the agent on h found 2 of 8 VCPU free"
    )
    m.execute("a", "dropped", erase=True)
    answer = m.answer("b", "checked", 0, 2, **INHERITS)
    assert (answer.outcome, answer.blameless) == ("refused", True)
    m.driver.check = raising(Refusal("down"))
    assert m.answer("b", "checked", 0).reason == "down"


def test_a_check_respects_epochs_versions_and_fences(m):
    assert m.execute("b", "checked", 0, epoch="other", **INHERITS) == "stale"
    m.execute("b", "dropped", 2)
    assert m.execute("b", "checked", 0, **INHERITS) == "stale"
    m.ledger.fenced.add("h")
    m.agent.report()
    assert m.answer("c", "checked", 0, **INHERITS).reason == "the host is fenced"


@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.parametrize("survivor", ["a", "b"])
@pytest.mark.parametrize(("old", "new"), [(5, 7), (7, 5)])
def test_a_resize_in_place_takes_the_larger_share(m, old, new, survivor, rebuilt):
    m.execute("a", "running", 1, old)
    assert m.execute("b", "checked", 0, new, **INHERITS) == "refused"
    assert m.execute("b", "checked", 0, 9, **RESIZED) == "refused"
    assert m.execute("b", "checked", 0, new, **RESIZED) == "done"
    m.execute("a", "stopped", 2, old)
    assert m.execute("b", "prepared", 1, new, **RESIZED) == "done"
    if rebuilt:
        lose_journal(m)
    assert m.free() == 1
    assert (m.execute("c", "running"), m.execute("d", "running")) == ("done", "refused")
    size = {"a": old, "b": new}
    (loser,) = size.keys() - {survivor}
    assert m.execute(loser, "dropped", 3, size[loser], **INHERITS) == "done"
    assert m.execute(survivor, "running", 3, size[survivor], **INHERITS) == "done"
    assert (m.free(), m.guests()) == (7 - size[survivor], {survivor: "running", "c": "running"})


def test_the_larger_share_is_taken_for_each_provider_and_class(m):
    with_gpu = {"h": {"VCPU": 2}, "h/gpu0": {"PGPU": 1}}
    m.execute("a", "stopped", 2, allocations=with_gpu)
    assert m.execute("b", "prepared", 1, 6, **RESIZED) == "done"
    assert m.free() == 2
    assert "PGPU" in m.answer("c", "prepared", allocations=with_gpu).reason


def test_a_stop_that_takes_time_is_stale_until_it_is_over(m):
    m.execute("a", "running", 1)
    m.driver.stop = raising(InProgress("it is shutting down"))
    answer = m.answer("a", "stopped", 2)
    assert (answer.outcome, answer.reason, m.free()) == ("stale", "it is shutting down", 7)
    del m.driver.stop
    assert (m.execute("a", "stopped", 2), m.guests()) == ("done", {"a": "stopped"})


def test_disks_come_from_other_simulators_and_old_drops_are_forgotten(m, monkeypatch):
    monkeypatch.setattr(simulated, "DROPS_REMEMBERED", 4)
    m.execute("y", "dropped", disk="new")
    assert m.execute("x", "running", disk="new", inherit=True) == "done"
    m.execute("w", "dropped", disk="new")
    for n in range(20):
        assert m.execute(f"c{n}", "running", 1, inherit=True) == "done"
        m.execute(f"c{n}", "dropped", 2, erase=n % 2 == 0)
    assert m.disks() == ["d-c17", "d-c19", "new"]
    assert m.sql("SELECT count(*) FROM dropped") == [(4,)]

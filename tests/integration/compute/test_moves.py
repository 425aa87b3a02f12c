"""The agent's part in moves and resizes, on the simulated and the libvirt driver."""

import itertools

import pytest

from reserver.compute.driver import InProgress, Refusal
from reserver.model import ids
from tests.unit.compute import rig
from tests.unit.compute.rig import raising

INHERITS = {"instance": ids.derived("a"), "disk": "d-a", "inherit": True}
RESIZED = INHERITS | {"replaces": "a"}


@pytest.fixture
def m(make_machine):
    machine = make_machine(rig.host(vcpu=8), rig.host("g"))
    machine.agent.register()
    return machine


def test_a_check_changes_nothing(m):
    m.hypervisor.share_disk("d-a")
    disks = m.disks()
    assert m.execute("b", "checked", 5, vcpu=8, **INHERITS) == "done"
    assert (m.guests(), m.disks(), m.reported(), m.free()) == ({}, disks, {}, 8)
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


# Real guests take time to start, so libvirt gets each value once, and not every combination.
@pytest.mark.parametrize(
    ("hypervisor", "old", "new", "survivor", "rebuilt"),
    [
        *itertools.product(["simulated"], [5], [7], "ab", [False, True]),
        *itertools.product(["simulated"], [7], [5], "ab", [False, True]),
        ("libvirt", 5, 7, "b", True),
        ("libvirt", 7, 5, "a", False),
    ],
    indirect=["hypervisor"],
)
def test_a_resize_in_place_takes_the_larger_share(m, old, new, survivor, rebuilt):
    m.execute("a", "running", 1, old)
    assert m.execute("b", "checked", 0, new, **INHERITS) == "refused"
    assert m.execute("b", "checked", 0, 9, **RESIZED) == "refused"
    assert m.execute("b", "checked", 0, new, **RESIZED) == "done"
    m.execute("a", "stopped", 2, old)
    assert m.execute("b", "prepared", 1, new, **RESIZED) == "done"
    if rebuilt:
        m.lose_journal()
    assert m.free() == 1
    assert (m.execute("c", "running"), m.execute("d", "running")) == ("done", "refused")
    size = {"a": old, "b": new}
    (loser,) = size.keys() - {survivor}
    assert m.execute(loser, "dropped", 3, size[loser], **INHERITS) == "done"
    assert m.execute(survivor, "running", 3, size[survivor], **INHERITS) == "done"
    assert (m.free(), m.guests()) == (7 - size[survivor], {survivor: "running", "c": "running"})


def test_the_larger_share_is_taken_for_each_provider_and_class(m):
    m.hypervisor.share_disk("d-a")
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


def sized(disk_gb):
    return {"allocations": {"h": {"VCPU": 1, "MEMORY_MB": 16, "DISK_GB": disk_gb}}}


def test_a_check_refuses_to_shrink_a_disk(m):
    m.execute("a", "running", **sized(2))
    assert m.execute("b", "checked", 0, **sized(2), **INHERITS) == "done"
    answer = m.answer("b", "checked", 0, **sized(1), **INHERITS)
    assert (answer.outcome, answer.blameless) == ("refused", True)
    assert answer.reason == "a disk cannot shrink: DISK_GB must be at least 2"
    assert m.guests() == {"a": "running"}


@pytest.mark.parametrize("prepared", [True, False])
def test_a_disk_grows_only_when_the_new_guest_runs(m, prepared):
    def do(*order, **fields):
        assert m.execute(*order, **fields) == "done"
        return m.hypervisor.disk_gb("d-a")

    larger = sized(3) | INHERITS
    do("a", "prepared", 1, **sized(2))
    do("a", "stopped", 2, **sized(2))
    assert do("b", "checked", 0, **larger) == 2
    if prepared:
        assert do("b", "prepared", 1, **larger) == 2
    do("b", "running", 2, **larger)
    assert do("b", "dropped", 3, **larger) == 3
    assert do("a", "running", 3, **sized(2), inherit=True) == 3


def test_a_guest_shrinks_in_place_on_an_overfull_host_but_cannot_grow(m, request):
    m.execute("a", "running", 1, 4)
    m.execute("c", "stopped", 1, 4)
    m.specs["h"] = rig.host(vcpu=2)
    assert m.execute("b", "checked", 0, 5, **RESIZED) == "refused"
    assert m.execute("b", "checked", 0, 3, **RESIZED) == "done"
    m.execute("a", "stopped", 2, 4)
    assert m.execute("b", "prepared", 1, 3, **RESIZED) == "done"
    assert m.execute("b", "running", 2, 3, **RESIZED) == "done"
    # libvirt has one domain for a UUID, so there the new one has replaced the old.
    replaced = {} if request.node.callspec.params["hypervisor"] == "libvirt" else {"a": "stopped"}
    assert m.guests() == replaced | {"b": "running"}

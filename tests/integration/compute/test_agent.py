"""The agent with its real journal. Every test runs on the simulated and the libvirt driver."""

import itertools
import random

import pytest
from msgspec.structs import replace

from reserver.compute import agent as agent_module
from reserver.compute.driver import Refusal
from reserver.errors import Unavailable
from reserver.model import ids
from reserver.model.messages.ceilings import ceilings_of
from reserver.model.messages.orders import Guest
from reserver.model.specs.host import parse_host
from tests.unit.compute import rig
from tests.unit.compute.rig import raising


class Crash(BaseException):
    pass


def test_a_guest_is_counted_from_prepare_to_drop(m):
    for version, state in enumerate(["prepared", "running", "stopped", "running"]):
        assert m.execute("a", state, version, vcpu=3) == "done"
        assert (m.guests(), m.disks(), m.free()) == ({"a": state}, ["d-a"], 1)
    assert m.execute("a", "dropped", 9, vcpu=3) == "done"
    assert (m.guests(), m.disks(), m.free()) == ({}, ["d-a"], 4)


def test_an_order_to_erase_may_be_repeated(m):
    m.execute("a", "running", 1)
    for _ in range(2):
        assert m.execute("a", "dropped", 2, erase=True) == "done"
    assert (m.guests(), m.disks(), m.reported()) == ({}, [], {})


@pytest.mark.parametrize(
    ("provider", "resource"), [("h", "VCPU"), ("h/numa63", "VCPU"), ("h/socket0", "VCPU")]
)
def test_a_guest_runs_on_the_ledgers_terms_and_no_further(m, provider, resource):
    inventory = {resource: {"total": 4, "allocation_ratio": 1.5}, "MEMORY_MB": 64, "FPGA": 2}
    _, *below = provider.split("/")
    tree = {"children": [{"name": name, "inventory": inventory} for name in below]}
    tree = parse_host({"name": "h"} | (tree if below else {"inventory": inventory}), "").tree

    def answer(claim, state, **resources):
        allocations = {provider: {"MEMORY_MB": 16, **resources}}
        ceilings = ceilings_of("h", tree, allocations)
        return m.answer(claim, state, allocations=allocations, ceilings=ceilings)

    assert answer("a", "running", **{resource: 5, "FPGA": 2}).reason is None
    assert f"found 1 of 6 {resource} free" in answer("b", "prepared", **{resource: 2}).reason
    assert "found 0 of 2 FPGA free" in answer("c", "prepared", **{resource: 1, "FPGA": 1}).reason
    assert m.guests() == {"a": "running"}


def test_the_agent_refuses_what_its_own_inventory_lacks(m):
    cases = [
        ({"h": {"VCPU": 3}}, "2 of 4 VCPU free"),
        ({"h": {"VCPU": 1}, "h/gpu0": {"PGPU": 2}}, "1 of 1 PGPU free on h/gpu0"),
        ({"h": {"FPGA": 1}}, "no FPGA"),
        ({"h/gpu1": {"PGPU": 1}}, "no provider h/gpu1"),
        ({"g": {"VCPU": 1}}, "no provider g"),
    ]
    m.execute("a", "prepared", vcpu=2)
    for state, (allocations, reason) in itertools.product(["prepared", "running"], cases):
        answer = m.answer("b", state, allocations=allocations)
        assert (answer.outcome, answer.reason) == ("refused", f"the agent on h found {reason}")
        assert (m.guests(), m.free()) == ({"a": "prepared"}, 2)


def test_a_shrunk_host_keeps_its_guests_and_takes_no_more(m):
    m.execute("a", "prepared", 1, vcpu=4)
    m.specs["h"] = rig.host(vcpu=2)
    assert (m.execute("a", "running", 2, vcpu=4), m.execute("b", "prepared")) == ("done", "refused")


def test_a_stopped_claim_cannot_start_without_room(m):
    m.execute("a", "running", vcpu=3)
    assert (m.execute("b", "stopped", 1, vcpu=3), m.free()) == ("done", 0)
    assert m.execute("b", "running", 2, vcpu=3) == "refused"
    assert m.reported() == {"a": "running", "b": "missing"}


def test_a_drop_that_overtakes_its_prepare_wins_even_after_a_restart(m):
    assert m.execute("a", "dropped", 2) == "done"
    m.reopen()
    assert (m.execute("a", "prepared", 1), m.guests(), m.free()) == ("stale", {}, 4)
    assert not m.agent.wants_report.is_set()


def test_a_drop_of_an_unknown_claim_erases_its_disk_which_then_cannot_be_inherited(m):
    m.execute("a", "running", 1)
    m.execute("a", "dropped", 2)
    assert m.execute("b", "prepared", disk="d-a", inherit=True) == "done"
    m.execute("b", "dropped", 2, disk="d-a")
    m.execute("c", "dropped", disk="d-a", erase=True)
    for claim, state in (("d", "prepared"), ("e", "running")):
        answer = m.answer(claim, state, disk="d-a", inherit=True)
        assert (answer.outcome, answer.blameless) == ("refused", True)
        assert "is missing" in answer.reason
    assert (m.guests(), m.disks(), m.free()) == ({}, [], 4)


@pytest.mark.parametrize("state", ["prepared", "running"])
def test_only_a_repeated_order_brings_a_guest_back_after_a_reboot(m, state):
    m.execute("a", state)
    m.hypervisor.cut_power()
    m.agent.register()
    assert m.reported() == {"a": "stopped"}
    for _ in range(2):
        assert (m.execute("a", state), m.guests(), m.free()) == ("done", {"a": state}, 3)
        m.hypervisor.cut_power()


def test_a_power_cut_is_reported_with_the_version_of_the_last_order(m):
    m.execute("a", "running", 2)
    m.hypervisor.cut_power()
    m.agent.report()
    (guest,) = m.ledger.reported[-1][0].guests
    assert replace(guest, details=None) == Guest("a", ids.derived("a"), "stopped", 2)


def test_a_guest_keeps_its_size_when_it_is_started_again(m):
    m.execute("a", "running", 1, vcpu=2)
    m.execute("a", "stopped", 2, vcpu=2)
    assert m.execute("a", "running", 3, vcpu=1) == "done"
    with m.driver.batch():
        assert [each.allocations["h"]["VCPU"] for each in m.driver.guests("h")] == [2]


def test_prepare_leaves_a_running_guest_alone(m):
    m.execute("a", "running", 1)
    assert (m.execute("a", "prepared", 2), m.guests()) == ("done", {"a": "running"})


@pytest.mark.parametrize(("verb", "state"), [("prepare", "prepared"), ("drop", "dropped")])
def test_a_crash_before_the_act_leaves_the_share_counted(m, verb, state):
    if state == "dropped":
        m.execute("a", "running", 1)
    setattr(m.driver, verb, raising(Crash))
    with pytest.raises(Crash):
        m.execute("a", state, 2)
    m.reopen()
    assert m.execute("a", "running", 1) == "stale"
    m.agent.register()
    assert (m.free(), list(m.reported())) == (3, ["a"])
    assert (m.execute("a", "dropped", 3), m.free()) == ("done", 4)


def test_a_refused_prepare_is_counted_only_if_a_guest_may_exist(m):
    m.driver.prepare = raising(Refusal("no such\nimage", blameless=True))
    answer = m.answer("a", "prepared")
    assert (answer.reason, answer.blameless, m.free()) == ("no such image", True, 4)
    m.driver.details = raising(Refusal("down"))
    assert (m.execute("b", "prepared"), m.free()) == ("refused", 3)


@pytest.mark.parametrize(("verb", "state"), [("stop", "stopped"), ("drop", "dropped")])
def test_a_failed_stop_or_drop_stays_counted(m, verb, state):
    m.execute("a", "running", 1)
    setattr(m.driver, verb, raising(Refusal("stuck")))
    answer = m.answer("a", state, 2)
    assert (answer.outcome, answer.reason, m.free()) == ("refused", "stuck", 3)


@pytest.mark.parametrize("works", [True, False])
def test_a_batch_reuses_room_only_once_it_is_really_free(m, works):
    m.execute("a", "running", 1, vcpu=4)
    if not works:
        m.driver.drop = raising(Refusal("stuck"))
    orders = [("a", "dropped", 2, 4), ("b", "prepared", 1, 4), ("b", "running", 2, 4)]
    answers = m.agent.execute([m.order(*each) for each in orders])
    assert [(a.claim, a.version) for a in answers] == [("a", 2), ("b", 1), ("b", 2)]
    assert {a.outcome for a in answers} == {"done" if works else "refused"}
    assert m.guests() == {"b" if works else "a": "running"}


def test_another_epoch_is_stale_until_a_report_leads_to_registering(m):
    m.execute("a", "running", 7)
    old = m.ledger.epochs["h"]
    m.ledger.renew("h")
    assert (m.execute("a", "dropped", 8), m.agent.wants_report.is_set()) == ("stale", True)
    m.agent.report()
    assert not m.agent.wants_report.is_set()
    assert m.execute("a", "dropped", 8, epoch=old) == "stale"
    # A restored ledger's versions go backwards.
    assert (m.execute("a", "stopped", 2), m.guests()) == ("done", {"a": "stopped"})


def test_a_host_that_either_side_lacks_is_registered(make_machine):
    m = make_machine()
    assert m.execute("a", "prepared") == "stale"
    m.agent.report()
    assert m.execute("a", "prepared") == "done"
    m.ledger.epochs.clear()
    m.agent.report()
    assert [reports[0].spec for reports in m.ledger.registered] == [rig.host()] * 2


def test_a_fenced_host_reconciles_and_starts_nothing(m):
    for claim in "abc":
        m.execute(claim, "prepared", 1)
    m.ledger.renew("h")
    m.ledger.fenced.add("h")
    m.ledger.pending_orders["h"] = [("a", "dropped", 2)]
    m.agent.report()
    assert (m.execute("b", "running", 2), m.execute("d", "prepared")) == ("stale", "stale")
    assert m.execute("c", "stopped", 2) == "done"
    assert m.guests() == {"b": "prepared", "c": "stopped"}
    m.ledger.fenced.clear()
    m.agent.report()
    assert m.execute("b", "running", 2) == "done"


def test_a_crash_while_reconciling_leaves_the_host_out_of_service(m):
    m.execute("a", "running", 1)
    m.ledger.pending_orders["h"] = [("a", "dropped", 2)]
    m.driver.drop = raising(Crash)
    with pytest.raises(Crash):
        m.agent.register()
    m.reopen()
    assert m.execute("b", "prepared") == "stale"
    m.agent.report()
    assert (m.guests(), m.free()) == ({}, 4)


def test_a_reports_orders_are_carried_out(m):
    m.execute("a", "running", 1)
    m.ledger.pending_orders["h"] = [("a", "dropped", 2)]
    m.agent.report()
    assert (m.guests(), len(m.ledger.registered)) == ({}, 1)


def test_a_late_reply_does_not_undo_a_registration(m):
    def slow(agent, reports):
        replies = rig.Ledger.report(m.ledger, agent, reports)
        m.ledger.fenced.add("h")
        m.agent.register()
        return replies

    m.ledger.report = slow
    m.agent.report()
    assert (m.answer("a", "prepared").reason, len(m.ledger.registered)) == ("the host is fenced", 2)


def test_too_many_tombstones_are_cleared_by_a_new_epoch(m, monkeypatch):
    monkeypatch.setattr(agent_module, "TOMBSTONES", 5)
    late = m.order("c0", "prepared", 1)
    for number in range(14):
        assert m.execute(f"c{number}", "dropped", 2) == "done"
    assert len(m.ledger.registered) == 3
    assert m.agent.execute([late])[0].outcome == "stale"


def test_answers_outlive_a_failed_registration(m, monkeypatch):
    monkeypatch.setattr(agent_module, "TOMBSTONES", 0)
    m.ledger.register = raising(Unavailable("down"))
    assert (m.execute("a", "dropped"), m.agent.wants_report.is_set()) == ("done", True)
    del m.ledger.register
    m.agent.report()
    assert m.execute("b", "prepared") == "done"


# Real guests take time to start, so libvirt gets only one seed.
@pytest.mark.parametrize(
    ("hypervisor", "seed"),
    [*(("simulated", n) for n in range(20)), ("libvirt", 1)],
    indirect=["hypervisor"],
)
def test_orders_in_any_order_never_overbook_and_leak_nothing(m, seed):
    chance = random.Random(seed)
    life = ["prepared", "running", "stopped", "running", "dropped"]
    orders = [
        m.order(f"c{n}", state, version, vcpu=1 + n % 3, erase=True)
        for n in range(8)
        for version, state in enumerate(life)
        for _ in range(chance.randint(state == "dropped", 2))
    ]
    chance.shuffle(orders)
    while orders:
        size = chance.randint(1, 8)
        m.agent.execute(orders[:size])
        del orders[:size]
        assert sum(1 + int(claim[1:]) % 3 for claim in m.guests()) <= 4 - m.free()
    assert (m.guests(), m.disks(), m.free(), m.reported()) == ({}, [], 4, {})

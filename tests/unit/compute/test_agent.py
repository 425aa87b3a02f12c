"""What only a simulator can show of the agent. tests/integration/compute has the rest."""

import concurrent.futures
import gc
import multiprocessing
import weakref

import pytest

from reserver.compute import simulated
from reserver.compute.agent import Agent
from reserver.compute.journal import Journal
from reserver.compute.simulated import SimulatedDriver
from tests.unit.compute import rig
from tests.unit.compute.rig import Machine


@pytest.fixture
def m(tmp_path):
    machine = Machine(tmp_path)
    machine.agent.register()
    yield machine
    machine.agent.close()


def test_periodic_reports_are_bounded_urgent_first_and_cover_every_host():
    m = Machine(None, *(rig.host(f"h{n}", vcpu=3000) for n in range(1200)))
    m.agent.register()
    assert [len(each) for each in m.ledger.registered] == [500, 500, 200]
    m.agent.execute([m.order(f"c{n}", "running", host="h9") for n in range(2100)])
    m.execute("x", "prepared", host="h1100", epoch="other")
    for _ in range(4):
        m.agent.report()
    assert [len(each) for each in m.ledger.reported] == [11, 500, 500, 190]
    assert m.ledger.reported[0][0].host == "h1100"
    assert {report.host for each in m.ledger.reported for report in each} == set(m.specs)


def test_an_agent_with_no_hosts_still_sends_its_heartbeat():
    ledger = rig.Ledger()
    Agent("a", {}, Journal(None), SimulatedDriver(None), ledger).report()
    assert ledger.reported == [[]]


def _grab(folder, epoch, name):
    m = Machine(folder, rig.host(vcpu=150))
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        outcomes = threads.map(lambda n: m.execute(f"{name}{n}", "running", epoch=epoch), range(60))
        return list(outcomes).count("done")


def test_processes_and_threads_share_one_journal(m):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        done = pool.starmap(_grab, [(m.folder, m.ledger.epochs["h"], name) for name in "abc"])
    assert sum(done) == len(m.guests()) == 150


def test_disks_come_from_other_simulators_and_old_drops_are_forgotten(m, monkeypatch):
    monkeypatch.setattr(simulated, "DROPS_REMEMBERED", 4)
    m.execute("y", "dropped", disk="new")
    assert m.execute("x", "running", disk="new", inherit=True) == "done"
    m.execute("w", "dropped", disk="new")
    for n in range(20):
        assert m.execute(f"c{n}", "running", 1, inherit=True) == "done"
        m.execute(f"c{n}", "dropped", 2, erase=n % 2 == 0)
    assert m.disks() == ["d-c17", "d-c19", "new"]
    assert m.hypervisor.sql("SELECT count(*) FROM dropped") == [(4,)]


def test_an_agent_keeps_nothing_in_memory_for_each_statement():
    def references():
        return sum(isinstance(each, weakref.ref) for each in gc.get_objects())

    journal, before = Journal(None), references()
    with journal.transaction():
        for _ in range(3000):
            journal.host_state("a")
    assert references() - before < 1000

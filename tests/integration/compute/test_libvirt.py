"""What only the libvirt driver does: inventory, images, binding, disk locks and shutdowns."""

import dataclasses
import itertools
import os
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from reserver import conf
from reserver.compute.agent import Agent
from reserver.compute.driver import open_hypervisor
from reserver.compute.journal import Journal
from reserver.errors import BadInput, Unavailable
from reserver.importers.sources import capabilities
from reserver.model import ids
from reserver.model.messages.orders import Guest
from tests.integration.cloud import until
from tests.integration.compute.libvirt_host import disk_info
from tests.unit.compute import rig

SMALL = {"VCPU": 1, "MEMORY_MB": 64, "DISK_GB": 2}


class Machine:
    """An agent with an empty journal, serving one host."""

    def __init__(self, settings, name="h"):
        self.name = name
        self.ledger = rig.Ledger()
        driver = open_hypervisor(settings)
        self.spec = driver.discover(name)
        self.node = self.spec.tree.children[0]
        self.agent = Agent(name, {name: self.spec}, Journal(None), driver, self.ledger)
        self.agent.register()

    def execute(self, claim, state, version=1, resources=SMALL, **fields):
        on_node = {k: v for k, v in resources.items() if k != "DISK_GB"}
        rest = {k: v for k, v in resources.items() if k == "DISK_GB"}
        fields["allocations"] = {self.name: rest, f"{self.name}/{self.node.name}": on_node}
        order = self.ledger.order(claim, state, version, host=self.name, **fields)
        return self.agent.execute([order])[0]

    def do(self, *args, **fields):
        answer = self.execute(*args, **fields)
        assert answer.outcome == "done", answer.reason

    def guests(self):
        self.agent.report()
        return self.ledger.reported[-1][0].guests


@pytest.fixture
def machine(settings):
    machine = Machine(settings)
    yield machine
    machine.agent.close()


def test_it_finds_the_inventory(machine):
    tree = machine.spec.tree
    assert machine.node.name == "numa0"
    assert machine.node.inventory["VCPU"].capacity >= 1
    assert sum(each.inventory["MEMORY_MB"].reserved for each in tree.children) == 512
    assert list(tree.inventory) == ["DISK_GB"]
    assert tree.inventory["DISK_GB"].capacity >= 1
    assert machine.spec.cell == "east"
    if os.uname().machine == "x86_64":
        assert {"HW_ARCH_X86_64", "HW_CPU_X86_SSE2"} <= set(machine.spec.tree.traits)


@pytest.mark.parametrize("kind", ["qcow2", "raw"])
def test_a_guests_disk_is_an_overlay_on_its_image(machine, libvirt_host, kind):
    image = libvirt_host.image("base, one.img", kind)
    machine.do("a", "prepared", 1, image=image)
    assert libvirt_host.states() == {"a": "paused"}
    info = disk_info(libvirt_host.disk_path / "d-a.qcow2")
    assert info["backing-filename"] == str(libvirt_host.image_path / image)
    assert (info["backing-filename-format"], info["virtual-size"]) == (kind, 2 * 2**30)
    machine.do("a", "running", 2, image=image)
    assert libvirt_host.states() == {"a": "running"}


def test_a_real_guest_is_bound_to_its_node(machine, libvirt_host):
    machine.do("a", "running")
    with libvirt_host.connect() as connection:
        node = capabilities.nodes(connection.getCapabilities())[0]
        live = ElementTree.fromstring(connection.lookupByName("reserver-a").XMLDesc())
    assert live.find("numatune/memory").attrib == {"mode": "strict", "nodeset": "0"}
    assert live.find("vcpu").get("cpuset")
    pid = int(next(libvirt_host.folder.rglob("reserver-a.pid")).read_text())
    assert os.sched_getaffinity(pid) <= set(node.cpus)


def test_a_real_guest_starts_with_cells_of_its_own(settings, libvirt_host):
    allocations = {"h": {"VCPU": 1, "MEMORY_MB": 32}, "h/numa0": {"VCPU": 1, "MEMORY_MB": 64}}
    open_hypervisor(settings).start(rig.Ledger().order("a", "running", 1, allocations=allocations))
    assert libvirt_host.states() == {"a": "running"}
    with libvirt_host.connect() as connection:
        live = ElementTree.fromstring(connection.lookupByName("reserver-a").XMLDesc())
    assert [each.get("memory") for each in live.iter("cell")] == ["32768", "65536"]


def test_it_finds_each_node_of_libvirts_test_host(settings):
    host = open_hypervisor(dataclasses.replace(settings, libvirt_uri="test:///default")).discover(
        "h"
    )
    assert {path: each for path, each in host.capacity().items() if path != "h"} == {
        "h/numa0": {"VCPU": 8, "MEMORY_MB": 2048 - 170},
        "h/numa1": {"VCPU": 8, "MEMORY_MB": 4096 - 342},
    }


def test_a_lost_journal_is_rebuilt_whatever_the_names(machine, settings, libvirt_host):
    name = "</title><x a='&\"> \x00\x1b[31m\n\ufffe é"
    machine.do("a", "running", name=name)
    with libvirt_host.connect() as connection:
        title = connection.lookupByName("reserver-a").metadata(1, None)
    assert title == "</title><x a='&\"> \\x00\\x1b[31m\\n\\ufffe é"

    reborn = Machine(settings)
    assert reborn.ledger.registered[0][0].guests == (Guest("a", ids.derived("a"), "running"),)
    cpus = reborn.node.inventory["VCPU"].capacity
    answer = reborn.execute("b", "prepared", resources=SMALL | {"VCPU": cpus})
    assert f"the agent on h found {cpus - 1} of {cpus} VCPU free" in answer.reason
    assert Machine(settings, "neighbour").guests() == ()


def test_a_stopped_guest_hands_over_its_disk_intact(machine, settings, libvirt_host):
    other, disk = Machine(settings, "other"), libvirt_host.disk_path / "d-a.qcow2"
    machine.do("a", "running", 1)
    assert other.execute("b", "prepared", disk="d-a", inherit=True).outcome == "refused"
    assert (libvirt_host.states(), other.guests()) == ({"a": "running"}, ())

    machine.do("a", "stopped", 2)
    subprocess.run(["qemu-io", "-c", "write -P 7 0 4k", disk], check=True)
    other.do("c", "running", disk="d-a", inherit=True)
    machine.do("a", "dropped", 3)
    assert libvirt_host.states() == {"c": "running"}
    other.do("c", "dropped", 2, disk="d-a")
    other.do("d", "prepared", disk="d-a")  # not told to inherit, and still it is kept
    subprocess.run(["qemu-io", "-r", "-U", "-c", "read -P 7 0 4k", disk], check=True)


def test_a_guest_is_asked_to_shut_down_and_a_start_waits_for_that(settings, libvirt_host):
    machine = Machine(dataclasses.replace(settings, shutdown_timeout=600))
    machine.do("a", "running", 1, image=libvirt_host.acpi_image("acpi"))
    assert machine.execute("a", "stopped", 2).outcome == "stale"
    until(lambda: machine.execute("a", "stopped", 2).outcome == "done")
    assert libvirt_host.states() == {"a": "shutoff"}
    machine.do("a", "running", 3)
    machine.do("a", "running", 3)  # the request to shut down ended with the guest
    machine.do("a", "dropped", 4)

    machine.do("deaf", "running", 1)
    for version, state in enumerate(["stopped", "running"], 2):
        answer = machine.execute("deaf", state, version)
        assert (answer.outcome, answer.reason) == ("stale", "the guest is shutting down")
    assert machine.guests() == (Guest("deaf", ids.derived("deaf"), "running", 3),)
    Machine(settings).do("deaf", "running", 3)  # its time is up, and it still runs
    machine.do("deaf", "running", 3)


def test_a_guest_that_ignores_shutdown_is_powered_off_in_time_however_often_agents_restart(
    settings, libvirt_host
):
    settings = dataclasses.replace(settings, shutdown_timeout=1)
    Machine(settings).do("a", "running", 1)
    assert Machine(settings).execute("a", "stopped", 2).outcome == "stale"
    until(lambda: Machine(settings).execute("a", "stopped", 2).outcome == "done")
    assert libvirt_host.states() == {"a": "shutoff"}


def test_a_guest_that_cannot_be_asked_has_its_time_and_is_then_powered_off(settings, libvirt_host):
    machine = Machine(dataclasses.replace(settings, shutdown_timeout=600))
    machine.do("a", "running", 1, image=libvirt_host.suspending_image("suspending"))
    until(lambda: libvirt_host.states() == {"a": "pmsuspended"})
    answer = machine.execute("a", "stopped", 2)
    assert (answer.outcome, answer.reason) == ("stale", "the guest is shutting down")
    Machine(settings).do("a", "stopped", 2)
    assert libvirt_host.states() == {"a": "shutoff"}


def test_a_stop_is_not_refused_at_any_moment_of_a_shutdown(settings, libvirt_host):
    machine = Machine(dataclasses.replace(settings, shutdown_timeout=600))
    image = libvirt_host.acpi_image("acpi")
    for version in (1, 3, 5):
        machine.do("a", "running", version, image=image)
        deadline = time.monotonic() + 60
        # No pause: the guest is down, but QEMU has not gone, for only some milliseconds.
        while (answer := machine.execute("a", "stopped", version + 1)).outcome == "stale":
            assert time.monotonic() < deadline
        assert answer.outcome == "done", answer.reason
        assert libvirt_host.states() == {"a": "shutoff"}


@pytest.mark.parametrize(
    ("wanted", "timeout"),
    [("running", 0), ("running", 600), ("stopped", 0), ("stopped", 600), ("dropped", 0)],
)
def test_a_guest_may_go_off_between_any_two_calls(settings, libvirt_host, wanted, timeout):
    """It was asked to shut down, and does so in the middle of the next order."""
    patient = Machine(dataclasses.replace(settings, shutdown_timeout=600))
    machine = Machine(dataclasses.replace(settings, shutdown_timeout=timeout))
    for call in itertools.count():
        claim = f"c{call}"
        patient.do(claim, "running", 1)
        assert patient.execute(claim, "stopped", 2).outcome == "stale"
        with libvirt_host.going_off_before(call) as went_off:
            answer = machine.execute(claim, wanted, 3)
        if not went_off:
            break
        if answer.outcome == "stale":
            answer = machine.execute(claim, wanted, 3)
        assert answer.outcome == "done", (went_off, answer.reason)
        expected = {"running": "running", "stopped": "shutoff", "dropped": None}[wanted]
        if wanted == "running" and answer.guest.state == "stopped":
            expected = "shutoff"  # It went off once the order was done, and the answer says so.
        elif wanted == "running" and went_off[0] in ("UUIDString", "interfaceAddresses"):
            expected = "shutoff"  # Its state had been read by then, so the next report tells.
        assert libvirt_host.states().get(claim) == expected, went_off
        patient.do(claim, "dropped", 4)
        machine.do(claim, "dropped", 4)
    assert call > 0


def test_a_start_waits_for_a_guest_that_has_shut_down_but_not_yet_gone(machine, monkeypatch):
    import libvirt

    machine.do("a", "running", 1)
    # A real guest cannot be held in this state.
    monkeypatch.setattr(libvirt.virDomain, "state", lambda _: [libvirt.VIR_DOMAIN_SHUTDOWN, 0])
    answer = machine.execute("a", "running", 2)
    assert (answer.outcome, answer.reason) == ("stale", "the guest is shutting down")


def test_a_check_needs_the_disk_and_its_image(machine, libvirt_host):
    inherits = {"disk": "d-a", "inherit": True}

    def refusal():
        answer = machine.execute("b", "checked", 0, **inherits)
        assert (answer.outcome, answer.blameless) == ("refused", True)
        return answer.reason

    assert "share no storage" in refusal()
    machine.do("a", "running", image=libvirt_host.image("base"))
    machine.do("b", "checked", 0, **inherits)
    (libvirt_host.image_path / "base").unlink()
    assert "lacks the disk's image" in refusal()
    assert libvirt_host.states() == {"a": "running"}


@pytest.mark.parametrize("kind", ["qcow2", "raw", "overlay", "data file"])
def test_libvirt_and_qemu_img_describe_a_file_alike(settings, libvirt_host, kind):
    from reserver.compute.libvirt import files

    other = libvirt_host.image_path / libvirt_host.image("other", "raw")
    options = {"overlay": ["-b", other, "-F", "raw"], "data file": ["-o", f"data_file={other}"]}
    name = libvirt_host.image(
        "it", "raw" if kind == "raw" else "qcow2", "1G", *options.get(kind, ())
    )
    path = libvirt_host.image_path / name
    with libvirt_host.connect() as connection, libvirt_host.as_daemons_user():
        info = files.ask_libvirt(connection, path, libvirt_host.disk_path)
        assert (connection.listAllStoragePools(), libvirt_host.disks()) == ([], [])
    assert info == files.ask_qemu_img(path)
    assert (bool(info.backing_file), info.has_data_file) == (kind == "overlay", kind == "data file")


def test_a_missing_disk_is_not_created_for_a_guest_that_inherits_it(machine, libvirt_host):
    assert "is missing" in machine.execute("a", "running", inherit=True).reason
    assert (libvirt_host.states(), libvirt_host.disks()) == ({}, [])


def test_bad_requests_are_refused_without_counting_against_the_host(
    machine, libvirt_host, tmp_path
):
    outside = tmp_path / "outside.img"
    outside.write_bytes(bytes(512))
    (libvirt_host.image_path / "link").symlink_to(outside)
    (libvirt_host.image_path / "loop").symlink_to("loop")
    cases = [
        ({"image": "nothing"}, "is not in"),
        ({"image": str(outside)}, "not a file name"),
        ({"image": "../libvirtd.log"}, "not a file name"),
        ({"image": "link"}, "not a file name"),
        ({"image": "loop"}, "image 'loop'"),
        ({"image": "a\0b"}, "not a file name"),
        ({"image": "x" * 4000}, "not a file name"),
        ({"image": libvirt_host.image("big", size="3G")}, "DISK_GB of at least 3"),
        ({"image": libvirt_host.image("v", "vmdk")}, "not qcow2 or raw"),
        ({"image": libvirt_host.image("o", "qcow2", "1M", "-b", outside, "-F", "raw")}, "another"),
        ({"resources": {"VCPU": 1}}, "needs MEMORY_MB"),
        ({"disk": "../d"}, "not a plain name"),
    ]
    for number, (fields, words) in enumerate(cases):
        answer = machine.execute(f"c{number}", "prepared", **fields)
        assert (answer.outcome, answer.blameless) == ("refused", True), answer
        assert words in answer.reason
    assert (libvirt_host.states(), libvirt_host.disks(), machine.guests()) == ({}, [], ())
    machine.do("good", "prepared", image=str(libvirt_host.image_path / libvirt_host.image("ok")))


def test_a_guest_that_cannot_start_leaves_nothing(settings, libvirt_host):
    machine = Machine(dataclasses.replace(settings, libvirt_network="no-such-network"))
    answer = machine.execute("a", "prepared")
    assert (answer.outcome, answer.blameless) == ("refused", False)
    assert (libvirt_host.states(), libvirt_host.disks(), machine.guests()) == ({}, [], ())


def test_it_outlasts_a_restart_of_libvirtd(machine, libvirt_host):
    machine.do("a", "prepared", 1)
    libvirt_host.stop()
    libvirt_host.start()
    machine.do("a", "running", 2)
    assert libvirt_host.states() == {"a": "running"}


def test_with_libvirt_out_of_reach_it_makes_no_report(settings, tmp_path):
    uri = f"qemu+unix:///system?socket={tmp_path}/none"
    driver = open_hypervisor(dataclasses.replace(settings, libvirt_uri=uri))
    agent = Agent("h", {"h": rig.host()}, Journal(None), driver, rig.Ledger())
    with pytest.raises(Unavailable, match="libvirt"):
        agent.report()


def test_a_missing_libvirt_module_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "libvirt", None)
    monkeypatch.delitem(sys.modules, "reserver.compute.libvirt.driver", raising=False)
    with pytest.raises(BadInput, match=r"reserver\[libvirt\]"):
        open_hypervisor(conf.defaults(compute_driver="libvirt"))

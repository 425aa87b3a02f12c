"""A test that asks for `m` or `make_machine` runs once on each driver."""

import contextlib
import importlib.util
import subprocess

import pytest

from reserver import conf
from reserver.compute.driver import open_hypervisor
from tests.integration.cloud import until
from tests.integration.compute.libvirt_host import disk_info, running
from tests.unit.compute import rig

if not importlib.util.find_spec("libvirt"):  # In CI, the other tests here then fail.
    collect_ignore = ["test_libvirt_devices.py", "test_libvirt_numa.py"]


class Libvirt:
    """Real guests and disks, as rig.Simulator shows simulated ones."""

    def __init__(self, host, settings):
        self._host, self._settings = host, settings

    def driver(self):
        return open_hypervisor(self._settings)

    def guests(self):
        words = {"paused": "prepared", "shutoff": "stopped"}
        return {claim: words.get(state, state) for claim, state in self._host.states().items()}

    def disks(self):
        return [name.removesuffix(".qcow2") for name in self._host.disks()]

    def disk_gb(self, disk):
        return disk_info(self._host.disk_path / f"{disk}.qcow2")["virtual-size"] / 2**30

    def share_disk(self, disk):
        path = self._host.disk_path / f"{disk}.qcow2"
        subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", path, "1G"], check=True)
        path.chmod(0o666)

    def cut_power(self):
        self._host.kill_guests()
        until(lambda: set(self.guests().values()) <= {"stopped"})


@pytest.fixture(scope="package")
def libvirt_host():
    """One daemon for all these tests. `clear()` empties it between them."""
    with running() as host:
        yield host


@pytest.fixture
def settings(libvirt_host, tmp_path):
    (tmp_path / "reserver.conf").write_text(
        libvirt_host.config() + "cell = east\nshutdown_timeout = 0\n"
    )
    yield conf.load(tmp_path / "reserver.conf")
    libvirt_host.clear()


@pytest.fixture(params=["simulated", "libvirt"])
def hypervisor(request, tmp_path):
    if request.param == "simulated":
        return rig.Simulator(tmp_path)
    return Libvirt(*map(request.getfixturevalue, ("libvirt_host", "settings")))


@pytest.fixture
def make_machine(hypervisor, tmp_path):
    def make(*hosts):
        machine = rig.Machine(tmp_path, *hosts, hypervisor=hypervisor)
        stack.callback(lambda: machine.agent.close())
        return machine

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def m(make_machine):
    machine = make_machine()
    machine.agent.register()
    return machine

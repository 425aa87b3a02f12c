"""A private, unprivileged libvirtd with real QEMU guests."""

import configparser
import contextlib
import itertools
import json
import os
import pwd
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

REAPER = [sys.executable, "-IS", Path(__file__).with_name("reaper.py")]
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/bin"])
# An x86 boot sector, for the ACPI registers of QEMU's PC.
_OFF_AT_POWER_BUTTON = bytes.fromhex(
    "fb ba0206 b80001 ef"  # enable interrupts, and the power button's event
    "ba0006 f4 ed f6c401 74f9"  # sleep until its status bit is set
    "ba0406 b80020 ef f4"  # power off
)
_SUSPEND_TO_RAM = bytes.fromhex("ba0406 b80024 ef f4")
_PANIC = bytes.fromhex("ba0505 b001 ee f4 ebfd")


class LibvirtHost:
    def __init__(self, folder, shares_with=None):
        self.folder = folder
        self.image_path = (shares_with or self).folder / "images"
        self.disk_path = (shares_with or self).folder / "disks"
        self.uri = f"qemu+unix:///session?socket={folder}/run/libvirt/libvirt-sock"
        self._daemon = None
        self._as_user = []
        for each in ("images", "disks", "run", "config/libvirt"):
            (folder / each).mkdir(parents=True)
        # Without this, libvirtd would start a virtlogd that outlives it.
        (folder / "config/libvirt/qemu.conf").write_text('stdio_handler = "file"\nmax_core = 0\n')
        # libvirt refuses to migrate between daemons that it takes for one host.
        (folder / "config/libvirt/libvirtd.conf").write_text(f'host_uuid = "{uuid.uuid4()}"\n')
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._as_user = [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"]
            self._as_user.append("--clear-groups")
            for path in (folder, *folder.rglob("*")):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)

    def config(self):
        """The [compute] section that points an agent at this host."""
        return (
            f"[compute]\ndriver = libvirt\nlibvirt_uri = {self.uri}\n"
            f"image_path = {self.image_path}\ndisk_path = {self.disk_path}\n"
        )

    def image(self, name, kind="qcow2", size="16M", *options):
        """Make a blank image, and return its name."""
        path = self.image_path / name
        subprocess.run(["qemu-img", "create", "-q", "-f", kind, *options, path, size], check=True)
        path.chmod(0o644)
        return name

    def acpi_image(self, name):
        """Make an image whose guest shuts down when it is asked to, and return its name."""
        return self._boot_sector(name, _OFF_AT_POWER_BUTTON)

    def suspending_image(self, name):
        """Make an image whose guest suspends itself as it boots, and return its name."""
        return self._boot_sector(name, _SUSPEND_TO_RAM)

    def talking_image(self, name):
        """Make an image of the guest in guest.s, and return its name."""
        built, source = self.folder / "guest", Path(__file__).with_name("guest.s")
        subprocess.run(["as", "--32", "-o", f"{built}.o", source], check=True)
        link = ["ld", "-m", "elf_i386", "-Ttext=0x7c00", "-e0x7c00", "--oformat=binary"]
        subprocess.run([*link, "-o", built, f"{built}.o"], check=True)
        return self._boot_sector(name, built.read_bytes())

    def panicking_image(self, name):
        return self._boot_sector(name, _PANIC)

    def _boot_sector(self, name, code):
        with (self.image_path / self.image(name, "raw")).open("r+b") as file:
            file.write(code.ljust(510, b"\0") + b"\x55\xaa")
        return name

    def connect(self):
        import libvirt

        return contextlib.closing(libvirt.open(self.uri))

    def states(self):
        """libvirt's own word for each guest's state, by claim id."""
        import libvirt

        words = {1: "running", 3: "paused", 5: "shutoff", 7: "pmsuspended"}
        with self.connect() as connection:
            # In one call, since a guest may go between a listing and a question about it.
            return {
                domain.name().removeprefix("reserver-"): words.get(stats["state.state"], "other")
                for domain, stats in connection.getAllDomainStats(libvirt.VIR_DOMAIN_STATS_STATE)
            }

    def monitor(self, claim, command):
        """Give a command to the guest's QEMU."""
        import libvirt_qemu

        with self.connect() as connection:
            domain = connection.lookupByName(f"reserver-{claim}")
            human = libvirt_qemu.VIR_DOMAIN_QEMU_MONITOR_COMMAND_HMP
            return libvirt_qemu.qemuMonitorCommand(domain, command, human)

    @contextlib.contextmanager
    def going_off_before(self, number):
        """Power a guest off just before this process's call on it of that number, from 0.

        Yields a list, which then holds the call's name.
        """
        import libvirt

        calls, went_off = itertools.count(), []
        active, destroy = libvirt.virDomain.isActive, libvirt.virDomain.destroy

        def spied(method):
            def call(domain, *args):
                if next(calls) == number and active(domain):
                    destroy(domain)
                    went_off.append(method.__name__)
                return method(domain, *args)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name, method in vars(libvirt.virDomain).items():
                if not name.startswith("_"):
                    patch.setattr(libvirt.virDomain, name, spied(method))
            yield went_off

    def disks(self):
        """Their files' names. A seed or log counts only if it has outlived its disk."""
        paths = sorted(self.disk_path.iterdir())
        beside = [
            p for p in paths if p.suffix in (".seed", ".log") and p.with_suffix(".qcow2") in paths
        ]
        return [each.name for each in paths if each not in beside]

    def compute_options(self):
        """As `config`, for a Cloud's settings."""
        parser = configparser.ConfigParser()
        parser.read_string(self.config())
        return dict(parser["compute"])

    @contextlib.contextmanager
    def domain(self, uuid):
        with self.connect() as connection:
            yield connection.lookupByUUIDString(uuid)

    @property
    def pid(self):
        return int((self.folder / "run/libvirt/libvirtd.pid").read_text())

    def start(self):
        import libvirt

        libvirt.registerErrorHandler(lambda context, error: None, None)
        folder, log = self.folder, self.folder / "libvirtd.log"
        environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(folder),
            "LIBVIRT_AUTOSTART": "0",
            "XDG_RUNTIME_DIR": f"{folder}/run",
            "XDG_CONFIG_HOME": f"{folder}/config",
            "XDG_CACHE_HOME": f"{folder}/cache",
        }
        with log.open("ab") as output:
            self._daemon = self.launch(
                shutil.which("libvirtd", path=_PATH),
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 60
        # Wait for the socket first: a client that finds none starts a daemon of its own.
        while not self._listens():
            if self._daemon.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"libvirtd did not start: {log.read_text()}")
            time.sleep(0.02)
        self.states()

    @contextlib.contextmanager
    def as_daemons_user(self):
        before = os.geteuid()
        os.seteuid(self.folder.stat().st_uid)
        try:
            yield
        finally:
            os.seteuid(before)

    def launch(self, libvirtd, **options):
        # The daemon must not outlive the reaper, which is the process that `stop` may kill.
        command = [*REAPER, "setpriv", "--pdeathsig=KILL", *self._as_user, libvirtd]
        return subprocess.Popen(command, **options)

    def _listens(self):
        """The socket's file appears a moment before it takes connections."""
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.folder / "run/libvirt/libvirt-sock")) == 0

    def stop(self):
        """End the daemon. Its guests carry on."""
        if self._daemon:
            self._daemon.terminate()
            try:
                self._daemon.wait(20)
            except subprocess.TimeoutExpired:
                self._daemon.kill()
                self._daemon.wait()
            (self.folder / "run/libvirt/libvirt-sock").unlink(missing_ok=True)

    def kill_guests(self):
        """As a power cut would."""
        for pid_file in (self.folder / "run").glob("libvirt/qemu/**/*.pid"):
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ValueError):
                process = psutil.Process(int(pid_file.read_text()))
                # The id may have passed to another process since.
                if f"guest={pid_file.stem}," in " ".join(process.cmdline()):
                    process.kill()

    def clear(self):
        with self.connect() as connection:
            for domain in connection.listAllDomains():
                if domain.isActive():
                    domain.destroy()
                domain.undefine()
        for path in (*self.disk_path.iterdir(), *self.image_path.iterdir()):
            path.unlink()


def _missing():
    programs = ("libvirtd", "qemu-img", f"qemu-system-{os.uname().machine}")
    missing = [each for each in programs if not shutil.which(each, path=_PATH)]
    try:
        import libvirt  # noqa: F401
    except ImportError:
        missing.append("libvirt-python")
    return missing


@contextlib.contextmanager
def running(kind=LibvirtHost):
    if missing := _missing():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs {', '.join(missing)}")
    # Not pytest's folder: another user must reach it, and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="rsv-", dir="/tmp") as folder:
        host = kind(Path(folder))
        try:
            host.start()
            yield host
        finally:
            host.stop()
            host.kill_guests()


def disk_info(path):
    return json.loads(subprocess.check_output(["qemu-img", "info", "-U", "--output=json", path]))

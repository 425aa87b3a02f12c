"""Real daemons that can be killed at an exact moment of an instance's move.

A trap is a file, named for the instance and the moment, that holds the id of the process to kill.
Whichever daemon reaches that moment springs it.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import threading

from reserver.cmd import daemons
from reserver.compute import simulated
from reserver.compute.driver import InProgress
from reserver.ledger.store import Ledger
from reserver.model.storage.records import ReservationRecord
from tests.integration.cloud import until

# Forked from a process that has done the slow imports, a daemon starts several times as fast.
_CONTEXT = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = ["reserver.worker.service", "oslo_messaging._drivers.impl_rabbit", "oslo_log.log"]
# Starting one child polls all the others. Of two threads that poll one at once, the second finds
# its pipe empty and stores 255 as the exit code.
_POLLING = threading.Lock()


class Daemon:
    """`program` is worker, cleanup or compute."""

    def __init__(self, cloud, name, program, *arguments, settings=None):
        self._log = cloud.folder / f"{name}.log"
        line = [name, *map(str, arguments), "--config-file", str(cloud.config(settings))]
        self._arguments = (program, line, cloud.folder, self._log)
        self.name = name
        self.start()

    @classmethod
    def simulator(cls, cloud, host):
        fleet = cloud.folder / f"{host['name']}.json"
        fleet.write_text(json.dumps({"hosts": [host]}))
        return cls(cloud, host["name"], "compute", "--simulate", fleet)

    def start(self):
        self._log.touch()
        self._log_start = self._log.stat().st_size
        _CONTEXT.set_forkserver_preload([__name__, *_SLOW_IMPORTS])
        self._process = _CONTEXT.Process(target=_run, args=self._arguments, daemon=True)
        with _POLLING:
            self._process.start()

    def is_ready(self):
        return b" is ready" in self._log.read_bytes()[self._log_start :]

    def doom(self, instance, moment):
        doom(self._log.parent, self._process.pid, instance, moment)

    def restart_once_killed(self):
        def ended():
            with _POLLING:
                return self._process.exitcode is not None

        until(ended, what=f"{self.name} to be killed")
        assert self._process.exitcode == -signal.SIGKILL
        self.start()

    def stop(self, number):
        self._process.kill()
        self._process.join()


def doom(folder, pid, instance, moment):
    (folder / f"{instance}.{moment}").write_text(str(pid))


def holders(folder, instance):
    """The hosts whose guests had the instance's disk open, after each change."""
    hosts, story = {}, []
    for line in (folder / "guests.log").read_text().splitlines():
        whose, claim, host, change = line.split()
        if whose == instance:
            hosts = hosts | {claim: host if change == "opens" else None}
            story.append(sorted(filter(None, hosts.values())))
    return story


def _spring(folder, instance, moment):
    trap = folder / f"{instance}.{moment}"
    with contextlib.suppress(FileNotFoundError):
        os.kill(int(trap.rename(f"{trap}.sprung").read_text()), signal.SIGKILL)


def _trap_the_ledger(folder):
    real = Ledger.write

    def write(self, changes, *others):
        written = real(self, changes, *others)
        for change, held in zip(changes, written, strict=True):
            for row in (*change.inserts, *change.updates) if held else ():
                if isinstance(row, ReservationRecord) and row.kind != "boot":
                    for instance in row.members:
                        _spring(folder, instance, row.state)
        return written

    Ledger.write = write


def _trap_the_hypervisor(folder):
    def note(order, change):
        with (folder / "guests.log").open("a") as log:
            log.write(f"{order.instance} {order.claim} {order.host} {change}\n")

    def trapped(verb, real):
        def call(self, order):
            _spring(folder, order.instance, f"before-{verb}")
            # Noted early and late, so that the log can overstate an overlap but never hide one.
            if verb in ("prepare", "start"):
                note(order, "opens")
            with self.transaction():
                real(self, order)
            if verb in ("stop", "drop"):
                note(order, "closes")
            _spring(folder, order.instance, f"after-{verb}")

        return call

    driver = simulated.SimulatedDriver
    # As in a real hypervisor, a kill does not undo what a verb has done.
    driver.batch = lambda self: self.locked()
    for verb in ("check", "stop", "prepare", "start", "drop"):
        setattr(driver, verb, trapped(verb, getattr(driver, verb)))


def _trap_libvirt(folder):
    """Each moment is just after the driver's call of that name, or "copying" in a migration."""
    from reserver.compute.libvirt.driver import LibvirtDriver

    def trapped(verb, real):
        def call(self, order):
            try:
                result = real(self, order)
            except InProgress as progress:
                if "% of its memory" in str(progress):
                    _spring(folder, order.instance, "copying")
                raise
            _spring(folder, order.instance, "arrived" if order.purpose == "sent" else verb)
            return result

        return call

    for verb in ("check", "receive", "migrate", "end_migration", "drop"):
        setattr(LibvirtDriver, verb, trapped(verb, getattr(LibvirtDriver, verb)))


def _run(program, line, folder, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    for name in [each for each in os.environ if each.startswith("OS_") and "__" in each]:
        del os.environ[name]
    sys.argv = line
    _trap_the_ledger(folder)
    if program == "compute":
        (_trap_the_hypervisor if "--simulate" in line else _trap_libvirt)(folder)
    getattr(daemons, program)()

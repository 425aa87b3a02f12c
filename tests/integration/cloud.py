"""Reserver's real daemons, on a database and virtual hosts of their own.

with running(folder) as cloud:
    cloud.ready(cloud.worker("w1"), cloud.compute("rack", hosts("h1", "h2")))
    cloud.client().boot({"resources": {"VCPU": 1}})
"""

import configparser
import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

from reserver.client import Client
from reserver.ledger import migrate
from tests import services

PROGRAMS = Path(sys.executable).parent
QUICK = {
    "DEFAULT": {"report_interval": 1},
    "reservation": {"lease": 2},
    "cleanup": {"interval": 0.2},
}


def hosts(*names, vcpus=100, **fields):
    return [{"name": name, "inventory": {"VCPU": vcpus}, **fields} for name in names]


def until(condition, seconds=60, what="the condition"):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return value


class Process:
    """One program. Every run of it appends to the same log."""

    def __init__(self, name, command, log):
        self.name, self._command, self._log = name, command, log
        self.start()

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        own = {k: v for k, v in os.environ.items() if not (k.startswith("OS_") and "__" in k)}
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                self._command, env=own, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def log(self):
        """What the latest run has written."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def is_ready(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{self.name} exited {self._process.returncode}:\n{self.log()}")
        return " is ready" in self.log()

    def send_signal(self, number):
        self._process.send_signal(number)

    def wait(self, seconds=60):
        """Its exit code, or minus the signal that ended it."""
        return self._process.wait(seconds)

    def stop(self, number=signal.SIGTERM):
        self.send_signal(number)
        self.send_signal(signal.SIGCONT)
        return self.wait()

    def restart(self, number=signal.SIGKILL):
        self.stop(number)
        self.start()
        return self

    @contextlib.contextmanager
    def frozen(self):
        self.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)


class Cloud:
    """Daemons start at once and side by side; `ready` waits for them.

    Wherever a method takes `settings`, that is {section: {option: value}} over the cloud's own.
    An option set to None is left out.
    """

    def __init__(self, folder, ledger_url, transport_url, *settings):
        self.folder, self.ledger_url, self.transport_url = Path(folder), ledger_url, transport_url
        self.state_path = self.folder / "state"
        self.processes = []
        self._clients, self._configs = [], 0
        places = {
            "DEFAULT": {"transport_url": transport_url, "state_path": self.state_path},
            "database": {"connection": ledger_url},
        }
        self._settings = [places, *settings]

    def config(self, settings=None):
        """Write a configuration file, and give its path."""
        sections = {}
        for layer in (*self._settings, settings or {}):
            for section, options in layer.items():
                sections.setdefault(section, {}).update(options)
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_dict(
            {s: {k: v for k, v in each.items() if v is not None} for s, each in sections.items()}
        )
        self._configs += 1
        path = self.folder / f"reserver-{self._configs}.conf"
        with path.open("w") as file:
            parser.write(file)
        return path

    def start(self, name, *command, settings=None):
        """Run a command, with --config-file added. A bare name is one of Reserver's programs."""
        line = [PROGRAMS / command[0], *command[1:], "--config-file", self.config(settings)]
        self.processes.append(Process(name, line, self.folder / f"{name}.log"))
        return self.processes[-1]

    def worker(self, name="worker", settings=None):
        return self.start(name, "reserver-worker", settings=settings)

    def cleanup(self, name="cleanup", settings=None):
        return self.start(name, "reserver-cleanup", settings=settings)

    def compute(self, name, fleet_hosts, settings=None):
        """One simulator for these hosts. Like any agent, it is not told where the ledger is."""
        fleet = self.folder / f"{name}.json"
        fleet.write_text(json.dumps({"hosts": fleet_hosts}))
        settings = {"database": {"connection": None}} | (settings or {})
        return self.start(name, "reserver-compute", "--simulate", fleet, settings=settings)

    def ready(self, *processes):
        for each in processes:
            until(each.is_ready, what=f"{each.name} to be ready; its log is in {self.folder}")
        return processes

    def client(self, settings=None):
        self._clients.append(Client.from_config(self.config(settings)))
        return self._clients[-1]

    def guests(self, *host_names):
        """What the simulated hypervisors hold: rows of host, claim, instance and state."""
        found = []
        for path in sorted(self.state_path.glob("agents/*/guests.sqlite")):
            with contextlib.closing(sqlite3.connect(path, timeout=60)) as db:
                db.row_factory = sqlite3.Row
                found += map(dict, db.execute("SELECT host, claim, instance, state FROM guests"))
        return [each for each in found if not host_names or each["host"] in host_names]

    def close(self):
        for each in self.processes:
            each.stop(signal.SIGKILL)
        for each in self._clients:
            each.close()


@contextlib.contextmanager
def running(folder, settings=QUICK, *, database="postgresql", cells=(), bus=True):
    """A cloud with an empty ledger and no daemon yet. Each of `cells` gets a bus of its own."""
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(services.database(database, folder))
        migrate.upgrade(url)
        buses = stack.enter_context(services.virtual_hosts(1 + len(cells))) if bus else [None]
        own = {f"cell_{c}": {"transport_url": b} for c, b in zip(cells, buses[1:], strict=True)}
        yield stack.enter_context(contextlib.closing(Cloud(folder, url, buses[0], own, settings)))

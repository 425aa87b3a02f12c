"""What the campaign's faults are done to."""

import contextlib
import itertools
import shutil
import signal
import sqlite3
import time

from tests import servers
from tests.integration.cloud import PROGRAMS, Cloud, until
from tests.proxy import Proxy

_CLONE_SECONDS = 3


class Daemons(Cloud):
    """Each has a session of its own, as a service does: Linux shares the CPU out by session."""

    def start(self, name, program, *arguments, settings=None):
        command = (shutil.which("setsid"), PROGRAMS / program, *arguments)
        return super().start(name, *command, settings=settings)

    def agent(self, name, hosts, settings):
        process, numbers = self.compute(name, hosts, settings), itertools.count()
        process.clone = lambda: self._clone(f"{name}-clone{next(numbers)}", hosts)
        return process

    def _clone(self, name, hosts):
        """Run a second agent from a copy of the journal, as a machine made from an image would.

        Its guests are kept where the checker reads them, so any that it starts are seen.
        """
        (journal,) = self.state_path.glob(f"agents/*{hosts[0]['name']}*/journal.sqlite")
        copy = self.state_path / name / journal.relative_to(self.state_path)
        copy.parent.mkdir(parents=True)
        with (
            contextlib.closing(sqlite3.connect(journal, timeout=60)) as original,
            contextlib.closing(sqlite3.connect(copy)) as clone,
        ):
            original.backup(clone)
        process = self.compute(name, hosts, {"DEFAULT": {"state_path": self.state_path / name}})
        self.processes.remove(process)
        try:
            until(lambda: "is refused" in process.log(), 180, f"{name} to be refused")
            time.sleep(_CLONE_SECONDS)
        finally:
            process.stop(signal.SIGKILL)


class Broker:
    """One node of RabbitMQ, or a cluster of three, of which `stop` takes each in turn."""

    def __init__(self, folder, cluster):
        server = (servers.RabbitMQCluster if cluster else servers.RabbitMQ)(folder)
        self.url, self.start, self.close = server.url, server.start, server.close
        self.nodes = server.nodes if cluster else [server]
        self.settings = server.SETTINGS if cluster else {}
        self._turns = itertools.cycle(self.nodes)

    def stop(self, kill):
        next(self._turns).stop(kill)


class BusProxy:
    """A proxy in front of each of the broker's nodes."""

    def __init__(self, broker):
        self._proxies = [Proxy(node.url) for node in broker.nodes]
        places = ",".join(f"guest:guest@127.0.0.1:{each.port}" for each in self._proxies)
        self.settings = {"DEFAULT": {"transport_url": f"rabbit://{places}/"}}

    def silence(self):
        for each in self._proxies:
            each.silence()

    def close(self):
        for each in self._proxies:
            each.close()

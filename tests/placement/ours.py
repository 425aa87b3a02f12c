"""A real reserver-placement on loopback.

with serving(folder, ledger_url, {"placement_api": {"workers": 2}}) as server:
    server.call("GET", "/resource_providers").json()
    server.kill()
    server.start()  # at the same server.url
"""

import configparser
import contextlib
import json
import re
import signal
from pathlib import Path

import psutil
import urllib3

from reserver.ledger import migrate
from tests.integration.cloud import PROGRAMS, Process, until
from tests.placement.server import HEADERS


def write_config(path, *layers):
    """Each layer is {section: {option: value}}, and overrides those before it."""
    parser = configparser.ConfigParser(interpolation=None)
    for layer in layers:
        parser.read_dict(layer)
    with path.open("w") as file:
        parser.write(file)
    return path


class Server:
    """By default it has one process, noauth2 and a free port. `process.log()` is its log."""

    def __init__(self, folder, ledger_url, settings=None, name="placement"):
        self.ledger_url, self.settings, self.port = ledger_url, settings or {}, 0
        self.config, self._log = Path(folder, f"{name}.conf"), Path(folder, f"{name}.log")
        self._http = urllib3.PoolManager(retries=False, timeout=120, maxsize=16)
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        """Start it with the present `settings`, and wait until it takes calls."""
        own = {
            "database": {"connection": self.ledger_url},
            "placement_api": {
                "bind": f"127.0.0.1:{self.port}",
                "auth_strategy": "noauth2",
                "workers": 1,
            },
        }
        write_config(self.config, own, self.settings)
        command = [PROGRAMS / "reserver-placement", "--config-file", self.config]
        self.process = Process("reserver-placement", command, self._log)
        until(self.process.is_ready, what=f"reserver-placement; its log is {self._log}")
        self.port = int(re.search(r"is ready at \S+:(\d+)", self.process.log())[1])

    def children(self):
        """The processes that serve calls, as psutil has them."""
        return psutil.Process(self.process.pid).children()

    def stop(self, number=signal.SIGTERM):
        """Signal the master, wait for all processes to end, and give the master's exit status."""
        children = []
        with contextlib.suppress(psutil.NoSuchProcess):
            children = self.children()
        status = self.process.stop(number)
        until(lambda: not any(map(runs, children)), what="the master's processes to end")
        self._http.clear()
        return status

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        self.kill()
        self.start()

    def call(self, method, path, body=None, headers=None):
        """urllib3's response to an admin's call at 1.39. A header that is None is left out."""
        headers = {k: v for k, v in (HEADERS | (headers or {})).items() if v is not None}
        data = None if body is None else json.dumps(body)
        return self._http.request(method, self.url + path, body=data, headers=headers)


def runs(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def serving(folder, ledger_url=None, settings=None, name="placement"):
    """A `Server` on this ledger, which is given its tables. The default is SQLite in `folder`."""
    ledger_url = ledger_url or f"sqlite:///{Path(folder, 'ledger.sqlite')}"
    migrate.upgrade(ledger_url)
    server = Server(folder, ledger_url, settings, name)
    try:
        yield server
    finally:
        server.kill()

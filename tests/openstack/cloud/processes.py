"""Programs with children of their own, and calls to their HTTP APIs."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from tests import services
from tests.integration.cloud import until

ROOT = Path(__file__).parents[3]


def programs(name):
    """The folder of programs in the environment of "nova" or "keystone"."""
    venv = Path(os.environ.get(f"{name.upper()}_VENV", ROOT / f".venv-{name}")).absolute()
    # Without that file, to import Nova is to connect to an outside address.
    if not any(venv.glob("lib/python3*/site-packages/loopback.pth")):
        services.missing(f"{venv} is not set up: run `make test-openstack`")
    return venv / "bin"


def environment(**more):
    """None of the developer's own OpenStack settings, and no proxy for loopback."""
    own = {key: value for key, value in os.environ.items() if not key.startswith("OS_")}
    return own | {"no_proxy": "127.0.0.1", "PYTHONUNBUFFERED": "1"} | more


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


class Daemon:
    """A program and its children. Every run of it appends to the same log."""

    def __init__(self, name, command, folder, env):
        self.name, self._command, self._folder, self._env = name, command, folder, env
        self._log, self._process = folder / f"{name}.log", None

    def start(self):
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(
                self._command, env=self._env, cwd=self._folder, start_new_session=True, **streams
            )

    def run(self):
        """Runs it to its end, which must be a success."""
        self.start()
        try:
            if self._process.wait():
                raise RuntimeError(f"{self.name} failed:\n{self.log()[-3000:]}")
        finally:
            self.kill()

    def log(self):
        """What the latest run has written."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_until(self, condition):
        def holds():
            if self._process.poll() is not None:
                raise RuntimeError(f"{self.name} exited:\n{self.log()[-3000:]}")
            return condition()

        until(holds, 400, f"the start of {self.name} in {self._folder}")

    @contextlib.contextmanager
    def frozen(self):
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def kill(self):
        """SIGKILL, for all its processes at once."""
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None


class HttpError(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text}")
        self.status = status


def call(url, method, path, body=None, headers=None):
    """The answer's JSON. Each call has a connection of its own, so threads can share a client."""
    base = urlsplit(url)
    headers = {"Accept": "application/json", "Content-Type": "application/json", **(headers or {})}
    with contextlib.closing(http.client.HTTPConnection(base.netloc, timeout=180)) as connection:
        connection.request(method, base.path + path, body and json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status >= 400:
        raise HttpError(response.status, f"{method} {path}: {text}")
    return json.loads(text) if text else None


def answers(url):
    try:
        call(url, "GET", "/")
    except OSError:
        return False
    return True

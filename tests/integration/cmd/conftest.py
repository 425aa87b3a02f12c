import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from reserver.cmd.cli import main
from reserver.compute.simulated import SimulatedDriver
from tests.integration.cloud import until

ETC = Path(__file__).parents[3] / "etc"
RESERVER = [sys.executable, "-m", "reserver.cmd"]
HOSTILE = '=[bold]a[/x]\x1b[2J\x9b\u202e\n\\,"z'
ESCAPED = r'=[bold]a[/x]\x1b[2J\x9b\u202e\n\,"z'


class Run(NamedTuple):
    status: int
    out: str
    err: str


class Cli:
    """The command line, run in this process on a ledger of its own."""

    def __init__(self, capsys, monkeypatch):
        self._capsys = capsys
        self._monkeypatch = monkeypatch

    def __call__(self, *words, status=0):
        """The first argument is split at spaces, and the others are passed as they are."""
        argv = [*words[0].split(), *map(str, words[1:])]
        run = Run(main(argv), *self._capsys.readouterr())
        assert run.status == status, run
        return run

    def json(self, *words, status=0):
        return json.loads(self(*words, "-f", "json", status=status).out)

    def error(self, *words, status=2):
        run = self(*words, status=status)
        assert run.out == ""
        assert run.err.startswith("reserver: ")
        assert len(run.err.splitlines()) == 1
        return run.err

    def on_terminal(self, columns, *words):
        with self._monkeypatch.context() as patch:
            patch.setattr(sys.stdout, "isatty", lambda: True)
            patch.setenv("COLUMNS", str(columns))
            patch.setenv("TERM", "xterm")
            patch.setenv("NO_COLOR", "1")
            return self(*words).out


@pytest.fixture
def empty(tmp_path, capsys, monkeypatch):
    """The command line, on a ledger that has no hosts."""
    for name in [name for name in os.environ if name.startswith("OS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OS_DEFAULT__STATE_PATH", str(tmp_path / "state"))
    return Cli(capsys, monkeypatch)


@pytest.fixture
def cli(empty):
    """The command line, on a ledger that has the hosts of etc/fleet.yaml."""
    empty("fleet import", ETC / "fleet.yaml")
    return empty


@pytest.fixture
def stuck(cli, monkeypatch):
    """The keys of two reservations whose hosts cannot drop their claims."""

    def drop(self, order):
        raise OSError("the disk is busy")

    keys = ["db", "web"]
    for key in keys:
        cli("reserve --resource VCPU=1 --key", key)
    cli("confirm", *keys)
    monkeypatch.setattr(SimulatedDriver, "drop", drop)
    monkeypatch.setenv("OS_RESERVATION__CONFIRM_TIMEOUT", "0.1")
    cli("cancel --no-wait", *keys)
    until(lambda: len(cli.json("list --stuck")) == len(keys))
    return keys

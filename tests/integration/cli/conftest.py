import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from reserver.cmd.cli import main

ETC = Path(__file__).parents[3] / "etc"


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
    for name in [name for name in os.environ if name.startswith("OS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OS_DEFAULT__STATE_PATH", str(tmp_path / "state"))
    return Cli(capsys, monkeypatch)


@pytest.fixture
def cli(empty):
    empty("fleet import", ETC / "fleet.yaml")
    return empty

import contextlib
import os
import pty
import select
import signal
import sqlite3
import subprocess
import termios

import pytest

from reserver.client import Client
from tests.integration.cloud import until
from tests.integration.cmd.conftest import RESERVER


def test_a_pipe_gets_one_frame(cli, stuck):
    cli("boot --resource VCPU=106")
    assert cli.json("top")["stuck"] == 2
    out = cli("top").out
    assert "1 committed, 2 reverted" in out
    assert "25% 108/424" in out
    for one in cli.json("list --stuck"):
        assert one["waiting"]["help"] in out
    assert "Stuck: 2" in cli.on_terminal(80, "top --once")
    assert "--interval" in cli.error("top --interval 0")


def test_an_unexpected_error_ends_top(cli, monkeypatch):
    def overview(self):
        raise RuntimeError("the overview is broken")

    monkeypatch.setattr(Client, "overview", overview)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "the overview is broken" in cli("top", status=1).err


@pytest.mark.parametrize("stop_with", ["q", signal.SIGINT, signal.SIGTERM])
def test_top_survives_a_ledger_outage_and_restores_the_terminal(cli, tmp_path, stop_with):
    with contextlib.ExitStack() as stack:
        ours, terminal = pty.openpty()
        stack.callback(os.close, ours)
        stack.callback(os.close, terminal)
        before = termios.tcgetattr(terminal)
        top = subprocess.Popen(
            [*RESERVER, "top", "--interval", "0.1"],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"},
            # A test run in the background of a shell inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        stack.enter_context(top)
        stack.callback(top.kill)

        def sees(wanted):
            drawn = bytearray()

            def read():
                while select.select([ours], [], [], 0)[0]:
                    drawn.extend(os.read(ours, 65536))
                return wanted in drawn

            until(read, what=wanted)

        sees(b"Nothing is stuck")
        assert termios.tcgetattr(terminal) != before
        if stop_with == "q":
            with contextlib.closing(sqlite3.connect(tmp_path / "state/ledger.sqlite")) as db:
                db.execute("ALTER TABLE hosts RENAME TO away")
                sees(b"No answer: cannot use the ledger")
                db.execute("ALTER TABLE away RENAME TO hosts")
            cli("host disable node-01")
            sees(b"1 disabled")
            os.write(ours, b"q")
        else:
            top.send_signal(stop_with)
        sees(b"\x1b[?1049l")  # back from the alternate screen
        assert top.wait(60) == 0
        assert termios.tcgetattr(terminal) == before

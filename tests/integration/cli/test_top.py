import contextlib
import io
import os
import pty
import select
import signal
import sqlite3
import subprocess
import sys
import termios

import msgspec
import pytest
from rich.cells import cell_len

from reserver.client import Client
from reserver.cmd.output import dashboard
from reserver.cmd.output.terminal import Screen
from reserver.model.messages.results import Cell
from tests.integration.cli.test_output import ESCAPED, HOSTILE, RESERVER
from tests.integration.cloud import until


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


@pytest.mark.parametrize(("columns", "lines"), [(80, 23), (160, 49), (80, 18)])
def test_a_large_fleet_fits_and_its_worst_is_shown(cli, stuck, monkeypatch, columns, lines):
    with Client.from_config() as client:
        now = client.overview()
    capacity = {"VCPU": 10**6} | {f"CUSTOM_CLASS_{n}": 100 for n in range(12)}
    cells = [Cell(f"cell{n}", {"up": 900}, {"CUSTOM_CLASS_9": 99}, capacity) for n in range(70)]
    cells.append(Cell("sick", {"silent": 900}, {}, capacity))
    now = msgspec.structs.replace(
        now,
        cells=cells,
        stuck=300,
        oldest_stuck=[msgspec.structs.replace(now.oldest_stuck[0], key=HOSTILE)] * 50,
        silent_hosts=[f"host-{n}" for n in range(50)],
    )
    for name, value in {"COLUMNS": str(columns), "NO_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    screen = Screen(sys.stdout)
    dashboard.draw(screen, now, lines)
    text = screen.text()
    assert lines - 3 <= len(screen) <= lines
    assert max(map(cell_len, text.splitlines())) <= columns
    assert "reserver list --stuck" in text
    if lines > 20:
        for wanted in ("sick", "CUSTOM_CLASS_9", "99%", "not shown", "reserver retry", ESCAPED):
            assert wanted in text
    whole = Screen(io.StringIO())
    dashboard.draw(whole, now)
    assert "not shown" not in whole.text()


@pytest.mark.parametrize("way_out", ["q", signal.SIGINT, signal.SIGTERM])
def test_it_outlives_the_ledger_and_restores_the_terminal(cli, tmp_path, way_out):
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
        if way_out == "q":
            with contextlib.closing(sqlite3.connect(tmp_path / "state/ledger.sqlite")) as db:
                db.execute("ALTER TABLE hosts RENAME TO away")
                sees(b"No answer: cannot use the ledger")
                db.execute("ALTER TABLE away RENAME TO hosts")
            cli("host disable node-01")
            sees(b"1 disabled")
            os.write(ours, b"q")
        else:
            top.send_signal(way_out)
        sees(b"\x1b[?1049l")  # back from the alternate screen
        assert top.wait(60) == 0
        assert termios.tcgetattr(terminal) == before

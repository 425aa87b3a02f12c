import contextlib
import csv
import datetime
import io
import json
import os
import pty
import subprocess
import sys
import time

import pytest
from rich.cells import cell_len

from reserver.cmd.output import humanize
from reserver.compute.simulated import SimulatedDriver
from tests.integration.cli.conftest import ETC

RESERVER = [sys.executable, "-m", "reserver.cmd"]
HOSTILE = '=[bold]a[/x]\x1b[2J\x9b\u202e\n\\,"z'
ESCAPED = r'=[bold]a[/x]\x1b[2J\x9b\u202e\n\,"z'


def test_names_stay_text(cli):
    flags = [f"--{flag}={HOSTILE}" for flag in ("name", "key", "project")]
    booted = cli.json("boot --resource VCPU=1 --host node-01", *flags)
    assert booted["key"] == HOSTILE
    cli("host disable node-01 --reason", HOSTILE)
    for words in (
        ["list"],
        ["list -c key"],
        ["list -f value"],
        ["show", HOSTILE],
        ["instance list"],
        ["instance show", HOSTILE],
        ["host show node-01"],
    ):
        for out in (cli(*words).out, cli.on_terminal(160, *words)):
            assert ESCAPED in out
            assert out.replace("\n", "").isprintable()
    for format in ("json", "yaml"):
        assert cli(f"list -f {format}").out.replace("\n", "").isprintable()
    rows = list(csv.reader(io.StringIO(cli("list -f csv -c KEY -c state").out)))
    assert rows == [["key", "state"], [f"'{ESCAPED}", "committed"]]


def test_errors_stay_text(empty):
    for words in ("", "list", "fleet import", "boot --count"):
        assert empty.error(words, HOSTILE).rstrip("\n").isprintable()


@pytest.mark.parametrize("columns", [80, 160])
def test_tables_fit_a_terminal(cli, columns):
    booted = cli.json("boot --file", ETC / "request.json")
    cli("reserve --resource VCPU=1 --resource MEMORY_MB=1024 --count 3 --name 仮想機械 --key 予約")
    cli("boot --resource VCPU=9999 --key big", status=3)
    for words in (
        "list",
        "show 予約",
        "show big",
        "instance list",
        "host list",
        "host show gpu-01",
    ):
        lines = cli.on_terminal(columns, words).splitlines()
        assert max(map(cell_len, lines)) <= columns, words
    shown_id = cli.on_terminal(columns, "list").splitlines()[1].split()[0]
    assert cli.json("show", shown_id)["id"] == booted["id"]


def test_a_pipe_gets_whole_ids_and_names(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    name = "a long name " * 15 + "end"
    booted = cli.json("boot --resource VCPU=1 --name", name)
    for words, id in (("list", booted["id"]), ("instance list", booted["instances"][0]["id"])):
        _, row = cli(words).out.splitlines()
        assert row.startswith(f"{id}  {name}  ")


def test_instances_are_listed_by_name(cli):
    cli("boot --resource VCPU=1 --name web --count 11")
    names = [row.split()[1] for row in cli("instance list").out.splitlines()[1:]]
    assert names == [f"web-{number}" for number in range(1, 12)]


def test_show_tells_what_a_hold_waits_for(cli):
    held = cli.json("reserve --resource VCPU=1 --key web")
    out = cli("show web").out
    for field in ("waits_for", "next", "help"):
        assert held["waiting"][field] in out
    assert held["claims"][0]["host"] in out.partition("Tries")[2]
    assert held["history"][-1]["by"] in out.partition("History")[2]


def test_a_stuck_reservation_is_explained(cli, monkeypatch):
    def drop(self, order):
        raise OSError("the disk is busy")

    cli("reserve --resource VCPU=1 --key web")
    cli("confirm web")
    monkeypatch.setattr(SimulatedDriver, "drop", drop)
    monkeypatch.setenv("OS_RESERVATION__CONFIRM_TIMEOUT", "0.1")
    cli("cancel web")
    while not (stuck := cli.json("list --stuck")):
        time.sleep(0.05)
    out = cli("list --stuck").out
    for field in ("waits_for", "help"):
        assert stuck[0]["waiting"][field] in out
    for label in ("since", "owner", "last error", "next"):
        assert f"\n  {label}  " in out
    assert "reverted (stuck)" in cli("list").out
    assert max(map(len, cli.on_terminal(80, "show web").splitlines())) <= 80


@pytest.mark.parametrize(
    ("ahead", "said"), [(-185, "3m ago"), (-7300, "2h ago"), (330, "in 5m"), (300_000, "in 3d")]
)
def test_times_are_said_from_now(ahead, said):
    then = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=ahead)
    assert humanize.relative(f"{then:%Y-%m-%dT%H:%M:%S}.000Z") == said


def test_a_closed_pipe_is_quiet(cli):
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([*RESERVER, "host", "list"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")


def test_replay_reads_standard_input_and_draws_progress_on_a_terminal(cli):
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*RESERVER, "replay", "-", "-f", "json"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    ) as run:
        os.close(terminal)
        run.stdin.write(b'{"resources": {"VCPU": 1}}\n' * 3)
        run.stdin.close()
        drawn = b""
        with contextlib.suppress(OSError):  # a terminal's way to say that its writer has gone
            while more := os.read(screen, 65536):
                drawn += more
        os.close(screen)
        assert json.load(run.stdout) == {"requests": 3, "committed": 3, "reverted": 0}
    assert b"3/3" in drawn


def test_list_imports_nothing_that_it_does_not_need(cli):
    script = "import sys, reserver.cmd.cli as c; c.main(['list']); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded = set(run.stdout.split())
    assert "reserver.cmd.commands.reservations" in loaded
    assert not loaded & {
        "rich",
        "cmd2",
        "numpy",
        "alembic",
        "oslo_messaging",
        "reserver.cmd.commands.hosts",
    }

import contextlib
import json
import os
import pty
import subprocess

import msgspec
import pytest
import yaml

from reserver.client import Client
from reserver.compute.driver import Refusal
from reserver.compute.simulated import SimulatedDriver
from tests.integration.cmd.conftest import ETC, RESERVER

SMALL = "--resource VCPU=1"


def test_boot_prints_what_the_client_sees_and_says_that_it_is_simulated(cli):
    run = cli("boot -f json --file", ETC / "request.json")
    assert len(run.err.splitlines()) == 1
    assert "simulated" in run.err
    booted = json.loads(run.out)
    assert booted["state"] == "committed"
    assert [(each["host"], each["state"]) for each in booted["instances"]] == [
        ("gpu-01", "running")
    ]
    with Client.from_config() as client:
        seen = json.loads(msgspec.json.encode(client.show("train-7")))
    assert cli.json("show train-7") == yaml.safe_load(cli("show train-7 -f yaml").out) == seen
    assert "- numa0" in cli("instance show trainer").out


def test_a_hold_goes_step_by_step(cli):
    held = cli.json(f"reserve {SMALL} --key web --ttl 1m")
    assert held["state"] == "reserved"
    assert cli.json("extend web --ttl 1h")["expires_at"] > held["expires_at"]
    assert cli.json("retry web")["state"] == "reserved"
    assert cli.json("confirm", held["id"][:8])["state"] == "confirmed"
    assert cli.json("commit web")["state"] == "committed"
    assert cli.json("cancel web", status=3)["state"] == "committed"
    assert cli.json("extend web --ttl 1h", status=3)["state"] == "committed"


def test_a_rejection_is_printed_and_exits_3(cli):
    for command in ("boot", "reserve"):
        rejected = cli.json(f"{command} --resource VCPU=9999", status=3)
        assert (rejected["state"], rejected["cause"]) == ("reverted", "no-capacity")
    assert rejected["reason"] in cli("show", rejected["id"]).out
    for command in ("confirm", "commit", "extend --ttl 1m"):
        assert cli.json(command, rejected["id"], status=3)["state"] == "reverted"
    assert cli.json("cancel", rejected["id"])["state"] == "reverted"


def test_a_guest_that_cannot_start_exits_3(cli, monkeypatch):
    def start(self, order):
        raise Refusal("the image is corrupt")

    monkeypatch.setattr(SimulatedDriver, "start", start)
    out = cli(f"boot {SMALL}", status=3).out
    assert "failed" in out
    assert "the image is corrupt" in out


def test_several_ids_are_all_found_before_any_is_changed(cli):
    for key in "ab":
        cli(f"reserve {SMALL} --key hold-{key} --name vm-{key}")
    assert "absent" in cli.error("commit hold-a absent", status=1)
    assert cli.json("show hold-a")["state"] == "reserved"
    assert [each["state"] for each in cli.json("commit hold-a hold-b")] == ["committed"] * 2
    assert "absent" in cli.error("instance release vm-a absent", status=1)
    assert len(cli.json("instance list")) == 2
    assert [each["state"] for each in cli.json("instance release vm-a vm-b")] == ["released"] * 2
    assert cli.json("instance list") == []


def test_a_project_narrows_the_look_up(cli):
    for project in ("red", "blue"):
        cli(f"reserve {SMALL} --key web --name vm --project {project}")
    assert cli.json("cancel web --project red")["project"] == "red"
    assert cli.json("commit web --project blue")["state"] == "committed"
    assert cli.json("instance release vm --project blue")["project"] == "blue"


def test_lists_filter(cli):
    cli(f"boot {SMALL} --key one --host node-01 --project red")
    cli(f"reserve {SMALL} --key two --host node-02")
    for flags, keys in {
        "": "one two",
        "--state reserved": "two",
        "--host node-01": "one",
        "--project red": "one",
        "--cell absent": "",
        "--stuck": "",
    }.items():
        assert cli(f"list {flags} -f value -c key").out.split() == keys.split()
    assert cli("instance list --host node-02 -f value -c state").out == "held\n"
    assert cli("instance list --project red -f value -c host").out == "node-01\n"


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("list", "reserver boot"),
        ("list --stuck", "Nothing is stuck"),
        ("list --state reserved", "matches"),
        ("instance list", "reserver boot"),
        ("host list", "reserver fleet import"),
    ],
)
def test_an_empty_list_prints_a_note_on_standard_error(empty, words, hint):
    run = empty(words)
    assert run.out == ""
    assert hint in run.err
    assert empty.json(words) == []


def test_replay_checks_every_line_first_and_continues_after_a_rejection(cli, tmp_path):
    file = tmp_path / "requests"
    lines = [json.dumps({"resources": {"VCPU": amount}}) for amount in (1, 9999, 2, 0)]
    file.write_text("\n".join(lines))
    assert "line 4" in cli.error("replay", file)
    assert cli.json("list") == []
    file.write_text("\n".join(lines[:3]))
    assert cli.json("replay", file) == {"requests": 3, "committed": 2, "reverted": 1}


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
        with contextlib.suppress(OSError):  # reading a terminal fails once its writer has exited
            while more := os.read(screen, 65536):
                drawn += more
        os.close(screen)
        assert json.load(run.stdout) == {"requests": 3, "committed": 3, "reverted": 0}
    assert b"3/3" in drawn

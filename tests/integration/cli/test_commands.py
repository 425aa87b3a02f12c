import contextlib
import json
import sqlite3

import msgspec
import pytest
import yaml

from reserver.client import Client
from reserver.compute.driver import Refusal
from reserver.compute.simulated import SimulatedDriver
from tests.integration.cli.conftest import ETC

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


def test_a_refusal_is_printed_and_exits_3(cli):
    for command in ("boot", "reserve"):
        refused = cli.json(f"{command} --resource VCPU=9999", status=3)
        assert (refused["state"], refused["cause"]) == ("reverted", "no-capacity")
    assert refused["reason"] in cli("show", refused["id"]).out
    for command in ("confirm", "commit", "extend --ttl 1m"):
        assert cli.json(command, refused["id"], status=3)["state"] == "reverted"
    assert cli.json("cancel", refused["id"])["state"] == "reverted"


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
def test_an_empty_list_says_so_beside_the_result(empty, words, hint):
    run = empty(words)
    assert run.out == ""
    assert hint in run.err
    assert empty.json(words) == []


def test_host_show_tells_status_use_and_instances(cli):
    cli("boot --resource VCPU=3 --host node-01 --name web")
    assert cli.json("host disable node-01 --reason", "bad fan")["status"] == "disabled"
    out = cli("host show node-01").out
    for text in ("disabled", "bad fan", "3/120", "web"):
        assert text in out
    assert "VCPU=3/120" in cli("host list").out
    assert cli.json("host enable node-01")["status"] == "up"
    assert "absent" in cli.error("host show absent", status=1)


def test_a_dry_run_imports_nothing(empty):
    assert "Would add 4 hosts" in empty("fleet import --dry-run", ETC / "fleet.yaml").out
    assert empty.json("host list") == []


@pytest.mark.parametrize("format", ["yaml", "json"])
def test_export_then_import_round_trips(cli, tmp_path, monkeypatch, format):
    names = ["010", "09", "no", "null", "~", "1e3", "<<", "a: b", "!x", "in:x", "é\n\x85😀", " x "]
    inventory = {"VCPU": {"total": 8, "allocation_ratio": 0.00001}}
    hosts = [{"name": n, "rack": n, "aggregates": [n], "inventory": inventory} for n in names]
    file = tmp_path / "fleet"
    file.write_text(json.dumps({"hosts": hosts}))
    cli("fleet import", file)
    before = cli.json("fleet export")
    file.write_text(cli(f"fleet export -f {format}").out)
    assert cli.json("fleet import", file)["unchanged"] == len(names) + 4
    monkeypatch.setenv("OS_DEFAULT__STATE_PATH", str(tmp_path / "other"))
    assert len(cli.json("fleet import", file)["added"]) == len(names) + 4
    assert cli.json("fleet export") == before


def test_replay_checks_every_line_first_and_goes_on_past_refusals(cli, tmp_path):
    file = tmp_path / "requests"
    lines = [json.dumps({"resources": {"VCPU": amount}}) for amount in (1, 9999, 2, 0)]
    file.write_text("\n".join(lines))
    assert "line 4" in cli.error("replay", file)
    assert cli.json("list") == []
    file.write_text("\n".join(lines[:3]))
    assert cli.json("replay", file) == {"requests": 3, "committed": 2, "reverted": 1}


def test_audit_exits_3_with_its_findings(cli, tmp_path):
    cli(f"boot {SMALL} --host node-01")
    assert cli.json("audit") == {"findings": []}
    with contextlib.closing(sqlite3.connect(tmp_path / "state/ledger.sqlite")) as ledger, ledger:
        ledger.execute("UPDATE counters SET used = used + 1 WHERE used > 0")
    findings = cli.json("audit", status=3)["findings"]
    assert findings[0]["detail"] in cli("audit", status=3).out


def test_db_upgrade_is_repeatable(empty):
    first = empty.json("db upgrade")
    assert first["before"] is None
    assert "up to date" in empty("db upgrade").out
    assert empty.json("db upgrade") == {"before": first["after"], "after": first["after"]}


def test_an_unexpected_error_is_one_line_with_no_password(empty, monkeypatch):
    def audit(self, fix):
        raise RuntimeError("lost rabbit://guest:s3cret@bus/\nand more")

    monkeypatch.setattr(Client, "audit", audit)
    assert "rabbit://guest:***@bus/" in empty.error("audit", status=1)
    assert "Traceback" in empty("audit --debug", status=1).err


def test_an_interrupt_is_quiet(empty, monkeypatch):
    def audit(self, fix):
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, "audit", audit)
    assert empty("audit", status=130) == (130, "", "")

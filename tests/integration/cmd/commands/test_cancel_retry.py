"""`cancel` and `retry` with selectors."""

import contextlib
import socket
import sqlite3

import pytest

from reserver.compute.driver import Refusal
from reserver.compute.simulated import SimulatedDriver


def keys(found):
    return sorted(each["key"] for each in found)


@pytest.fixture
def holds(cli):
    cli("reserve --resource VCPU=1 --key a --host node-01")
    cli("reserve --resource VCPU=1 --key b --host node-01 --project web")
    cli("reserve --resource VCPU=1 --key c --host node-02")
    cli("boot --resource VCPU=1 --key running --host node-01")


def test_selectors_combine_and_a_dry_run_changes_nothing(cli, holds, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "state" / "ledger.sqlite")) as db, db:
        db.execute("UPDATE reservations SET created_at = created_at - 3600000 WHERE key != 'a'")
    before = cli.json("list")
    for verb in ("cancel", "retry"):
        for selectors, expected in {
            "--host node-01": ["a", "b"],
            "--host node-01 --project web": ["b"],
            "--older-than 10m": ["b", "c"],
            "--older-than 10m --host node-01": ["b"],
            "--older-than 0": ["a", "b", "c"],
            "--older-than 2h": [],
            "--stuck": [],
        }.items():
            assert keys(cli.json(f"{verb} --dry-run {selectors}")) == expected, selectors
        assert f"Would {verb} 1 reservation." in cli(f"{verb} a --dry-run").err
    assert cli.json("list") == before


def test_cancel_records_the_user_and_the_reason(cli, holds, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "ada")
    ended = cli.json("cancel --host node-01 --reason", "bad fan")
    assert keys(ended) == keys(cli.json("list --state reverted")) == ["a", "b"]
    for one in ended:
        told = [event["by"] for event in one["history"] if "bad fan" in event["detail"]]
        assert f"ada@{socket.gethostname()}" in told
    assert "no reservation matches" in cli("cancel --host node-01").err


def test_a_hold_that_went_on_to_another_host_is_left_alone(cli, monkeypatch):
    held = cli.json("reserve --resource VCPU=1 --key web")
    first, prepare = held["claims"][0]["host"], SimulatedDriver.prepare

    def refuse_once(*_):
        monkeypatch.setattr(SimulatedDriver, "prepare", prepare)
        raise Refusal("no such image")

    monkeypatch.setattr(SimulatedDriver, "prepare", refuse_once)
    second = cli.json("confirm web")["instances"][0]["host"]
    assert cli.json("cancel --host", first) == []
    assert keys(cli.json("cancel --host", second)) == ["web"]


def test_a_stuck_revert_is_retried_once_and_is_not_cancelled_again(cli, stuck):
    cli("reserve --resource VCPU=1 --key fine")
    assert cli.json("cancel --stuck") == []
    retried = cli.json("retry --stuck --reason", "looked at it")
    assert keys(retried) == stuck
    for one in retried:
        assert [event["detail"] for event in one["history"]].count("retried: looked at it") == 1


@pytest.mark.parametrize("verb", ["cancel", "retry"])
def test_missing_or_conflicting_selectors_change_nothing(cli, holds, verb):
    before = cli.json("list")
    for words in ("", "--project web", "--dry-run", "a --stuck"):
        assert "--older-than" in cli.error(f"{verb} {words}")
    assert "host" in cli.error(f"{verb} --host", "")
    assert "reason" in cli.error(f"{verb} --host node-01 --reason", "x" * 1001)
    cli.error(f"{verb} a absent", status=1)
    assert cli.json("list") == before

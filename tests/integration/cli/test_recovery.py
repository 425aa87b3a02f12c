"""`db restored` and `audit --fix`, as the manual tells an operator to use them."""

import contextlib
import sqlite3

import pytest


@pytest.fixture
def ledger(cli, tmp_path):
    file = tmp_path / "state" / "ledger.sqlite"
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as connection:
        yield connection


def findings(cli, words="audit", status=3):
    return sorted((f["kind"], f["fixed"]) for f in cli.json(words, status=status)["findings"])


def test_a_backup_is_restored_and_its_disputes_are_settled(cli, ledger):
    for name in ("kept", "gone", "lost"):
        cli("boot --resource VCPU=1 --name", name)
    cli("reserve --resource VCPU=1 --key held --name held")
    with contextlib.closing(sqlite3.connect(":memory:")) as backup:
        ledger.backup(backup)
        cli("commit held")
        cli("instance release gone lost")
        cli("boot --resource VCPU=1 --name later")
        backup.backup(ledger)

    assert cli.json("db restored")["claims"] == 4
    disputes = [("disputed", False)] * 3 + [("unknown-guest", False)]
    assert findings(cli) == findings(cli, "audit --fix") == disputes
    assert len(cli.json("list --stuck")) == 3

    assert cli.json("commit held")["instances"][0]["state"] == "running"
    cli("instance release gone")
    assert "disk" in cli.json("retry lost")["waiting"]["last_error"]
    cli("instance release lost")
    assert findings(cli) == [("unknown-guest", False)]
    running = {each["name"] for each in cli.json("instance list") if each["state"] == "running"}
    assert running == {"kept", "held"}


def test_only_fix_mends_drift(cli, ledger):
    cli("boot --resource VCPU=2 --host node-01")
    before = cli.json("host show node-01")["used"]
    ledger.execute("UPDATE counters SET used = 1 WHERE scope = 'host:node-01' AND used > 0")
    assert findings(cli) == findings(cli) == [("counter-drift", False)]
    assert "now mended" in cli("audit --fix").out
    assert findings(cli, status=0) == []
    assert cli.json("host show node-01")["used"] == before

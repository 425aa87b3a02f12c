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


def test_counter_drift_is_repaired_only_with_fix(cli, ledger):
    cli("boot --resource VCPU=2 --host node-01")
    before = cli.json("host show node-01")["used"]
    ledger.execute("UPDATE counters SET used = 1 WHERE scope = 'host:node-01' AND used > 0")
    assert findings(cli) == findings(cli) == [("counter-drift", False)]
    assert "now repaired" in cli("audit --fix").out
    assert findings(cli, status=0) == []
    assert cli.json("host show node-01")["used"] == before


def test_audit_exits_3_with_its_findings(cli, tmp_path):
    cli("boot --resource VCPU=1 --host node-01")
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

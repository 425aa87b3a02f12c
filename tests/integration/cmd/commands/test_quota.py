import csv
import datetime

import pytest


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_a_quota_is_set_enforced_and_lifted(cli):
    assert "no limits" in cli("quota show").out
    limits = cli.json("quota set web VCPU=3 INSTANCES=5 DISK_GB=0")["limits"]
    assert limits == {"VCPU": 3, "INSTANCES": 5, "DISK_GB": 0}
    boot = "boot --project web --resource VCPU=2"
    cli(boot)
    assert cli.json(boot, status=3)["cause"] == "quota"
    assert ["VCPU", "2", "3", "1"] in rows(cli("quota show web").out)
    assert "0 (1 over)" in cli("quota set web VCPU=1").out
    assert cli.json("quota set web VCPU=unlimited DISK_GB=-1")["limits"] == {"INSTANCES": 5}
    cli(boot)
    assert ["VCPU", "4", "unlimited", "-"] in rows(cli("quota show web").out)


@pytest.mark.parametrize(
    "bad", ["VCPU", "VCPU=-2", "VCPU=1.5", "VCPUS=1", "VCPU=1 VCPU=2", "VCPU=" + "9" * 30]
)
def test_a_bad_limit_changes_nothing(cli, bad):
    assert "VCPU" in cli.error(f"quota set web INSTANCES=1 {bad}")
    assert cli.json("quota show web")["limits"] == {}


def test_a_limit_on_a_class_that_no_host_has_is_set_with_a_warning(cli):
    run = cli("quota set vision CUSTOM_A100=8 FPGA=1 VGPU=2 INSTANCES=3 PGPU=unlimited")
    assert " ".join(run.err.split()) == (
        "Warning: no host has the resource class CUSTOM_A100, so its limit has no effect; "
        "CUSTOM_A100 is a trait, and a quota counts only resource classes. "
        "Warning: no host has the resource class FPGA, so its limit has no effect."
    )
    assert cli.json("quota show vision")["limits"]["CUSTOM_A100"] == 8
    assert cli("quota set vision VGPU=4").err == ""


def test_the_default_quota_binds_projects_without_a_limit_and_is_listed(cli):
    assert cli.json("quota set --default VCPU=2 INSTANCES=9")["limits"] == {
        "VCPU": 2,
        "INSTANCES": 9,
    }
    assert cli.json("boot --project web --resource VCPU=3", status=3)["cause"] == "quota"
    cli("quota set web -f json VCPU=5")
    cli("boot --project web --resource VCPU=3")
    assert rows(cli("quota list").out)[1:] == [
        ["(default)", "INSTANCES", "-", "9", "-"],
        ["(default)", "VCPU", "-", "2", "-"],
        ["web", "INSTANCES", "1", "9", "(default)", "8"],
        ["web", "VCPU", "3", "5", "2"],
    ]
    assert cli.json("quota set INSTANCES=unlimited --default")["limits"] == {"VCPU": 2}
    assert "no project" in cli.error("quota set --default web VCPU=1")
    assert "--default" in cli.error("quota set VCPU=1")


def test_usage_has_a_column_for_each_class_in_csv(cli):
    cli("boot --resource VCPU=4 --resource MEMORY_MB=8 --project", "=sum")
    cli("boot --resource VGPU=1 --project vision")
    span = f"--to {datetime.datetime.now(datetime.UTC).isoformat()}"
    first, second = cli.json(f"usage {span}")
    assert first["hours"]["MEMORY_MB"] == 2 * first["hours"]["VCPU"] > 0
    header, *table = csv.reader(cli(f"usage {span} -f csv").out.splitlines())
    assert header == ["project", "hours", "MEMORY_MB", "VCPU", "VGPU"]
    assert [row[0] for row in table] == ["'=sum", "vision"]
    assert [*map(float, table[1][2:])] == [0, 0, second["hours"]["VGPU"]]
    assert rows(cli("usage --project vision").out)[1:] == [["vision", "VGPU", "<0.01"]]
    assert "Nothing was used" in cli("usage --from 2020-01-01 --to 2020-02-01").err
    assert cli.error("usage --from yesterday").startswith("reserver: from: ")

"""Quotas, flavors, and the drawing of an instance in its host."""

import pytest

from reserver.client import Client
from reserver.errors import Unavailable
from tests.integration.cli.conftest import ETC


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


def test_flavors_are_imported_shown_and_booted(cli):
    assert "Would add 2 flavors" in cli("flavor import --dry-run", ETC / "flavors.yaml").out
    assert cli.json("flavor list") == []
    assert sorted(cli.json("flavor import", ETC / "flavors.yaml")["added"]) == ["a100", "small"]
    assert cli.json("flavor import", ETC / "flavors.yaml")["unchanged"] == 2
    assert "DISK_GB=100 MEMORY_MB=32768 VCPU=8 VGPU=1" in cli("flavor list").out
    assert ["gpu", "1", "VGPU=1", "CUSTOM_A100"] in rows(cli("flavor show a100").out)
    assert cli.json("flavor show small")["request"]["resources"]["VCPU"] == 2
    assert cli.json("boot --flavor a100")["instances"][0]["host"] == "gpu-01"
    assert "huge" in cli.error("flavor show huge", status=1)


def test_a_bad_flavor_file_changes_nothing(cli, tmp_path):
    file = tmp_path / "bad.yaml"
    file.write_text("flavors: [{name: a, resources: {VCPU: 1}}, {name: b, resources: {VCPU: 0}}]")
    assert "bad.yaml: flavors[1].resources.VCPU" in cli.error("flavor import", file)
    assert cli.json("flavor list") == []


def test_an_instance_is_drawn_in_its_hosts_tree_or_else_alone(cli, monkeypatch):
    (instance,) = cli.json("boot --file", ETC / "request.json")["instances"]
    assert instance["mappings"]["cpu"] == ["gpu-01/numa0"]

    def drawing():
        return cli("instance show trainer").out.partition("RESOURCES\n")[2].splitlines()

    assert drawing() == [
        "  gpu-01      -      DISK_GB=100",
        "  |- numa0    cpu    MEMORY_MB=32768 VCPU=8",
        "  |  |- gpu0  gpu    VGPU=1",
        "  |  `- gpu1  gpu    VGPU=1",
        "  `- numa1    -      -",
        "     |- gpu0  -      -",
        "     `- gpu1  -      -",
    ]

    def unavailable(*_):
        raise Unavailable("no reserver-worker is listening")

    monkeypatch.setattr(Client, "host_show", unavailable)
    assert drawing() == [
        "  gpu-01      -      DISK_GB=100",
        "  `- numa0    cpu    MEMORY_MB=32768 VCPU=8",
        "     |- gpu0  gpu    VGPU=1",
        "     `- gpu1  gpu    VGPU=1",
    ]

import json

import pytest

NODES = [{"name": f"numa{n}", "inventory": {"VCPU": size}} for n, size in enumerate((12, 8))]
HOSTS = [
    {"name": "gpu-07", "zone": "az1", "children": NODES},
    {"name": "small", "inventory": {"VCPU": 4}},
]


@pytest.fixture
def cli(empty, tmp_path):
    (tmp_path / "fleet.json").write_text(json.dumps({"hosts": HOSTS}))
    empty("fleet import", tmp_path / "fleet.json")
    return empty


def test_explain_names_the_host_and_holds_nothing(cli):
    assert cli.json("explain --resource VCPU=12")["hosts"] == ["gpu-07"]
    assert cli("explain --resource VCPU=12").out.startswith("It would fit on gpu-07.")
    assert cli.json("list") == []


def test_what_explain_says_would_fit_boots(cli, tmp_path):
    answer = cli.json("explain --resource VCPU=24", status=3)
    assert "have 20 VCPU free in all, not 24; 20 VCPU would fit on gpu-07" in answer["reason"]
    assert cli.json("boot --resource VCPU=24", status=3)["reason"] == answer["reason"]
    (tmp_path / "less.json").write_text(json.dumps(answer["would_fit"]))
    assert cli.json("boot --file", tmp_path / "less.json")["state"] == "committed"


def test_the_breakdown_fits_80_columns(cli, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    for name, value in {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    lines = cli("explain --resource VCPU=24 --zone az1", status=3).out.splitlines()
    assert max(map(len, lines)) <= 80
    assert {"  1      outside zone 'az1'", "  resources  VCPU=20"} <= set(lines)


def test_capacity_counts_by_zone_and_zero_is_no_error(cli):
    answer = cli.json("capacity --resource VCPU=4 --by zone")
    assert (answer["count"], answer["exact"], answer["domains"]) == (6, True, {"": 1, "az1": 5})
    assert ["az1", "5"] in map(
        str.split, cli("capacity --resource VCPU=4 --by zone").out.split("\n")
    )
    assert cli("capacity --resource VCPU=24").out == "0 more instances would fit.\n"
    assert "--by" in cli.error("capacity --resource VCPU=1 --by host")

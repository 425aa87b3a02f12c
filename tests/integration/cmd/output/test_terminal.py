import csv
import io

import pytest
from rich.cells import cell_len

from tests.integration.cmd.conftest import ESCAPED, ETC, HOSTILE


def test_control_characters_and_formulas_in_names_are_escaped(cli):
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


def test_control_characters_in_errors_are_escaped(empty):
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

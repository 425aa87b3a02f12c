import pytest

from reserver.cmd.app import COMMANDS


def test_help_lists_every_command_on_one_line(empty):
    lines = empty("--help").out.splitlines()
    for name in COMMANDS:
        (line,) = [line for line in lines if line.startswith(f"  {name}  ")]
        assert len(name) + 15 < len(line) <= 80
    assert "host disable" in empty("host --help").out
    assert "fleet import" not in empty("help host").out


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(empty, name):
    out = empty(f"{name} --help").out
    assert out.startswith(f"usage: reserver {name} ")
    assert empty(f"help {name}").out == out


def test_config_files_go_before_or_after_the_command_and_the_last_wins(cli, tmp_path):
    first, second = tmp_path / "first.conf", tmp_path / "second.conf"
    first.write_text(f"[database]\nconnection = sqlite:///{tmp_path}/first.db\n")
    second.write_text(f"[database]\nconnection = sqlite:///{tmp_path}/second.db\n")
    assert cli.json("--config-file", first, "host", "list", "--config-file", second) == []
    assert [each.name for each in tmp_path.glob("*.db")] == ["second.db"]

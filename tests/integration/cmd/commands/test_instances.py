"""The commands about a guest's keys, tags, power and console."""

import pytest

from reserver.compute.driver import Refusal
from reserver.compute.simulated import SimulatedDriver
from reserver.importers import files
from reserver.ledger import migrate
from reserver.model.messages.guests import Description
from tests import keys

BOOT = "boot --resource VCPU=1 --name"


def test_tags_come_from_a_file_and_from_flags_and_select_instances(cli, tmp_path):
    (file := tmp_path / "request.yaml").write_text("tags: {version: 1.10, team: no, count: 2}")
    cli(BOOT, "web", "--file", file, "--tag", "team=a=b")
    cli(BOOT, "db")
    (listed,) = cli.json("instance list --tag team=a=b --tag version=1.10")
    assert listed["tags"] == {"version": "1.10", "team": "a=b", "count": "2"}
    assert listed["addresses"][0] in cli("instance show web").out
    assert "'x' is given twice" in cli.error("instance list --tag x=1 --tag x=2")


def test_one_id_gives_an_instance_and_several_give_a_list(cli):
    cli(BOOT, "web", "--count", 2)
    assert [each["state"] for each in cli.json("instance stop web-1 web-2")] == ["stopped"] * 2
    assert cli.json("instance start web-1")["state"] == "running"
    assert cli.json("instance reboot web-1")["state"] == "running"
    assert [each["name"] for each in cli.json("instance list --state stopped")] == ["web-2"]
    assert "web-2: its guest was stopped with `instance stop`" in cli("show web").out


def test_a_refused_order_exits_3_and_says_what_is_awaited(cli, monkeypatch):
    def stop(self, order):
        raise Refusal("the monitor hangs")

    cli(BOOT, "web")
    with monkeypatch.context() as patch:
        patch.setattr(SimulatedDriver, "stop", stop)
        assert "to stop the guest; " in cli("instance stop web", status=3).out
        assert "the monitor hangs" in cli("instance show web").out
    cli("retry web")
    assert cli.json("instance show web")["state"] == "stopped"


def test_a_console_cannot_act_on_the_terminal(cli, monkeypatch):
    text = "\x1b[32mOK\x1b[0m\r\r\nlogin:\x1b]0;title\x07\n"
    monkeypatch.setattr(SimulatedDriver, "describe", lambda *_: Description("vm", {}, "d", text))
    cli(BOOT, "web")
    assert cli("instance log web").out == "OK\nlogin:\\x1b]0;title\\x07\n"
    assert cli.json("instance log web")["text"] == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_and_user_data_are_read_however_they_were_saved(tmp_path, encoding):
    (file := tmp_path / "file").write_bytes(f"# mine\r\n\r\n{keys.PUBLIC} \r\n".encode(encoding))
    assert files.read_ssh_keys(file) == [keys.PUBLIC]
    assert files.read_user_data(file) == f"# mine\n\n{keys.PUBLIC} \n"


@pytest.mark.parametrize(
    ("flag", "text", "words"),
    [
        ("--ssh-key", keys.PRIVATE, "line 1: is a private key"),
        ("--ssh-key", f"{keys.PUBLIC}\nhello", "line 2: is not an OpenSSH public key"),
        ("--ssh-key", "\n", "has no key"),
        ("--user-data", "x" * 70_000, "is 70,000 bytes long; the limit is 65,536"),
    ],
    ids=["private", "not a key", "empty", "large"],
)
def test_a_wrong_file_is_named_and_nothing_is_held(cli, tmp_path, flag, text, words):
    (file := tmp_path / "file").write_text(text)
    error = cli.error(BOOT, "web", flag, file)
    assert (str(file) in error, words in error, cli.json("list")) == (True, True, [])


@pytest.mark.parametrize("flag", ["--ssh-key", "--user-data"])
def test_contents_in_place_of_a_files_name_are_not_repeated(cli, flag):
    error = cli.error(BOOT, "web", flag, "password: s3cret")
    assert (f"{flag}: no file has this name" in error, "s3cret" in error) == (True, False)


def test_other_users_cannot_read_a_new_ledger(tmp_path):
    migrate.upgrade(f"sqlite:///{tmp_path}/ledger.sqlite")
    assert (tmp_path / "ledger.sqlite").stat().st_mode & 0o607 == 0o600

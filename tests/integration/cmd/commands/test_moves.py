import re
import shlex
import sys

import pytest

from reserver.client import Client
from reserver.cmd.command import Command
from tests.world import flat, vcpu


@pytest.fixture
def web(cli):
    """web-1 and web-2 run on node-03, which shares the rack r3 with gpu-01."""
    booted = cli.json("boot --resource VCPU=2 --name web --count 2 --host node-03")
    return [each["id"] for each in booted["instances"]]


@pytest.fixture
def world(empty, make_world, monkeypatch):
    """The commands talk to a world whose hosts can be made to fail."""
    made = make_world(flat(8, 8))
    monkeypatch.setattr(Command, "client", made.client)
    return made


def where(cli):
    return {each["name"]: each["host"] for each in cli.json("instance list")}


def statuses(cli):
    return {each["name"]: each["status"] for each in cli.json("host list")}


def test_a_move_lists_what_moved_what_failed_and_its_jobs(cli, web):
    result = cli.json("instance move web-1 --host node-02")
    assert list(result) == ["moved", "failed", "jobs", "reservations", "shuffled"]
    assert result["moved"] == [{"instance": web[0], "from": "node-03", "to": "node-02"}]
    assert (result["failed"], len(result["jobs"])) == ([], 1)
    assert where(cli) == {"web-1": "node-02", "web-2": "node-03"}
    assert re.search(r"web-1 +move +committed", cli("list").out)
    out = cli("instance move web-1 --aggregate training").out
    assert re.search(rf"{web[0]} +web-1 +node-02 +gpu-01", out)


@pytest.mark.parametrize("plan", ["", "--plan"])
def test_what_cannot_move_is_named_with_its_reason(cli, web, plan):
    cli("boot --resource VGPU=1 --name trainer")
    (failed,) = cli.json("evacuate gpu-01 node-03 --plan", status=3)["failed"]
    assert "VGPU" in failed["reason"]
    out = cli(f"evacuate gpu-01 node-03 {plan}", status=3).out
    assert "2 of 3 instances" in out
    assert re.search(rf"{failed['instance']} +trainer +.*VGPU", out)
    assert (where(cli)["web-1"] == "node-03") == bool(plan)
    assert statuses(cli)["node-03"] == ("up" if plan else "disabled")


def test_a_rack_is_emptied(cli, web):
    assert "'r33'" in cli.error("evacuate node-01 --rack r3 --rack r33", status=1)
    assert set(statuses(cli).values()) == {"up"}
    assert len(cli.json("evacuate node-01 node-03 --rack r3")["moved"]) == 2
    assert set(where(cli).values()) == {"node-02"}
    assert [name for name, status in statuses(cli).items() if status == "up"] == ["node-02"]
    assert cli("evacuate --rack r3").out == "Nothing to move.\n"


def test_the_line_that_a_hold_prints_commits_it(cli, web, tmp_path):
    (settings := tmp_path / "my settings.conf").touch()
    out = cli.on_terminal(60, "evacuate node-03 --hold --ttl 150m --config-file", settings)
    assert "(in 2h)" in out
    assert set(where(cli).values()) == {"node-03"}
    (line,) = re.findall(r"reserver (commit .*)", out)
    assert str(settings) in shlex.split(line)
    cli(*shlex.split(line))
    for name, host in where(cli).items():
        assert re.search(rf"{name} +node-03 +{host}", out)
    cli("audit")


def test_a_resize_says_whether_it_happened(cli, web):
    done = cli.json("instance resize web-1 --resource VCPU=8")
    assert (done["kind"], done["state"]) == ("resize", "committed")
    rejected = cli.json("instance resize web-1 --resource VCPU=999", status=3)
    assert rejected["cause"] == "no-capacity"
    assert cli.json("instance show web-1")["allocations"] == {"node-03": {"VCPU": 8}}


def test_a_dead_host_is_fenced_evacuated_and_deleted(empty, world):
    world.client.boot(vcpu(name="web", host="a"))
    world.power_off("a")
    world.run(100)
    assert "reserver host fence a" in empty("evacuate a", status=3).out
    assert "web" in empty.error("host delete a", status=3)
    assert empty.json("host fence a")["status"] == "fenced"
    assert empty.json("host unfence a")["status"] == "disabled"
    empty("host fence a")
    empty("evacuate a")
    assert "Deleted" in empty("host delete a").out
    assert (where(empty), statuses(empty)) == ({"web": "b"}, {"b": "up"})
    empty("audit")


@pytest.mark.parametrize(
    ("words", "named", "status"),
    [
        ("evacuate", "HOST", 2),
        ("evacuate node-03 --plan --hold", "--plan", 2),
        ("evacuate node-03 --ttl 1m", "--hold", 2),
        ("evacuate node-03 node-99", "node-99", 1),
        ("instance move web-1 web-9", "web-9", 1),
        ("instance resize web-1", "--resource", 2),
        ("instance resize web-1 --resource VCPU=-1", "VCPU", 2),
        ("instance resize web-1 --resource VCPU=1 --resource VCPU=3", "twice", 2),
        ("host fence node-99", "node-99", 1),
    ],
)
def test_a_mistake_changes_nothing(cli, web, words, named, status):
    before = cli.json("list"), statuses(cli)
    assert named in cli.error(words, status=status)
    assert (cli.json("list"), statuses(cli)) == before


def test_a_terminal_shows_progress(cli, web, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "2/2" in cli("evacuate node-03").err


def test_moves_continue_after_ctrl_c(empty, world, monkeypatch):
    world.client.boot(vcpu(name="web", host="a"))
    evacuate = Client.evacuate

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, "evacuate", lambda *a, **_: evacuate(*a, progress=interrupt))
    assert "will continue" in empty("evacuate a", status=130).err
    world.run(5)
    assert where(empty) == {"web": "b"}


def test_commit_starts_every_hold_before_it_waits(empty, world):
    first, second = (world.client.reserve(vcpu(host=host)).id for host in "ab")
    world.deaf.add("a")
    empty("commit", first, second, status=3)
    ended = [world.client.show(id).history[-1].at for id in (first, second)]
    assert ended[1] < ended[0]


def test_a_rollback_after_the_commit_exits_3(empty, world):
    world.add_hosts([{"name": "b", "inventory": {"VCPU": 16}}])
    world.client.boot(vcpu(name="web", host="a"))
    world.hypervisor.broken.add(("b", "start"))
    assert "start is broken" in empty("instance resize web --resource VCPU=12", status=3).out
    world.run(600)
    (hold,) = empty.json("evacuate a --hold")["reservations"]
    assert "start is broken" in empty("commit", hold, status=3).out
    assert where(empty) == {"web": "a"}

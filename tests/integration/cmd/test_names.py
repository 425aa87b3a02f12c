"""Commands act only on what was named, and say what is true of it."""

import re

import pytest

from reserver.cmd.command import Command
from tests.world import flat, vcpu


@pytest.fixture
def world(empty, make_world, monkeypatch):
    made = make_world(flat(8, 8))
    monkeypatch.setattr(Command, "client", made.client)
    return made


def row(cli, id):
    (line,) = (each for each in cli("list").out.splitlines() if each.startswith(id))
    return line


def test_releasing_a_gangs_name_lists_it_and_spares_the_id_that_begins_so(cli):
    name = cli.json("boot --resource VCPU=1 --project other")["instances"][0]["id"][:2]
    cli("boot --resource VCPU=1 --project web --count 2 --name", name)
    assert re.search(f"'{name}-1'.*'{name}-2'", cli.error("instance release", name))
    assert len(cli.json("instance list")) == 3


@pytest.mark.parametrize("words", ["instance release", "cancel", "commit", "confirm", "retry"])
def test_a_short_prefix_changes_nothing(empty, world, words):
    first, second = (world.client.reserve(vcpu()) for _ in range(2))
    assert "at least 6 characters" in empty.error(words, first.id, second.id[:5], status=1)
    assert world.admin.list() == [first, second]


@pytest.mark.parametrize("words", ["commit", "cancel", "cancel --dry-run", "extend --ttl 1m"])
def test_a_command_given_one_member_says_that_it_acts_on_the_gang(empty, world, words):
    world.client.reserve(vcpu(name="web", count=2))
    assert empty(words, "web-1").err.count("acts on the whole gang") == 1


def test_commit_warns_of_a_disabled_host(empty, world):
    world.client.reserve(vcpu(key="k", host="a"))
    world.client.host_disable("a")
    assert empty("commit k -f json").err.count("Warning: host a has been disabled since") == 1


def test_older_than_goes_by_the_ledgers_clock(empty, world):
    world.ms = 1_700_000_000_000
    world.client.reserve(vcpu(ttl=3600))
    assert empty.json("cancel --older-than 10m") == []
    world.ms += 11 * 60_000
    assert len(empty.json("cancel --older-than 10m")) == 1


@pytest.mark.parametrize("verb", ["cancel", "retry"])
def test_selectors_do_not_decide_a_conflict_after_a_restore(empty, world, monkeypatch, verb):
    hold = world.client.confirm(world.client.reserve(vcpu(host="a")).id)
    backup = world.back_up()
    world.client.commit(hold.id)
    world.restore(backup)
    world.run(30)
    monkeypatch.setattr(Command, "client", world.client)
    before = world.admin.show(hold.id)
    assert hold.id in empty(f"{verb} --stuck").err
    assert (world.admin.show(hold.id), world.guests("a")) == (before, ["running"])


def test_cancelling_a_finished_move_does_not_advise_a_release(empty, world):
    world.client.boot(vcpu(name="web"))
    (move,) = world.client.instance_move("web").reservations
    note = empty("cancel", move, status=3).err
    assert "release" not in note
    assert "move or resize" in note


@pytest.mark.parametrize("later", ["resize", "move", "slow release", "failure"])
def test_only_a_move_that_was_turned_back_is_called_so(empty, world, later):
    world.client.boot(vcpu(name="web", host="a"))
    world.hypervisor.broken.add(("b", "start"))
    world.client.instance_move("web")
    world.hypervisor.broken.clear()
    world.run(1)
    turned_back = world.admin.list()[-1].id
    (moved,) = world.client.instance_move("web").reservations
    if later == "resize":
        world.client.instance_resize("web", {"VCPU": 2})
    elif later == "move":
        world.client.instance_move("web")
    elif later == "slow release":
        world.hypervisor.broken.add(("b", "drop"))
        world.client.instance_release("web")
        world.hypervisor.broken.clear()
    else:
        world.hypervisor.broken.add(("b", "start"))
        world.hypervisor.reboot("b")
    world.run(40)
    assert "rolled back" in row(empty, turned_back)
    assert "rolled back" not in row(empty, moved) + empty("show", moved).out


def test_a_guest_on_a_fenced_host_is_not_plain_running(empty, world):
    id = world.client.boot(vcpu(name="web", host="a")).id
    world.client.host_fence("a")
    for words in ("instance list", "instance show web", "show web"):
        assert "running (host fenced)" in empty(words).out
    assert "1 running (host fenced)" in row(empty, id)


def test_a_boot_that_never_ran_keeps_its_name(empty, world):
    refused = world.client.boot(vcpu(99, name="giant"))
    cancelled = world.client.cancel(world.client.reserve(vcpu(name="brief")).id)
    assert "giant" in row(empty, refused.id)
    assert "brief" in row(empty, cancelled.id)
    assert "giant" in empty("show", refused.id).out


@pytest.mark.parametrize(
    "words",
    ["reserve --resource VCPU=1 --ttl", "extend k --ttl", "evacuate a --hold --ttl"],
)
def test_a_time_that_is_too_long_is_answered_as_it_was_written(empty, world, words):
    assert "--ttl: the limit is 30d, got '120d'" in empty.error(words, "120d")


@pytest.mark.parametrize("words", ["list", "instance list", "cancel", "retry"])
def test_a_filter_on_a_mistyped_host_says_so(cli, words):
    assert "o host is named 'node-1'" in cli(words, "--host", "node-1").err
    assert "o host is named" not in cli(words, "--host", "node-01").err


def test_a_filter_on_a_mistyped_cell_says_so(cli):
    assert "No host is in the cell 'esat'" in cli("list --cell esat").err

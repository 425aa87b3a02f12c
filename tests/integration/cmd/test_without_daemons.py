"""Commands with no bus on a ledger that agents serve, and with a bus but no worker."""

import contextlib
import json
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from reserver.client import Client
from reserver.cmd.app import COMMANDS
from reserver.errors import Unavailable
from reserver.rpc.callers import BusChannel
from tests.integration.cmd.conftest import ETC
from tests.world import flat, vcpu

READS = [
    *("list", "show held", "top --once", "audit", "instance list", "instance show vm"),
    *("host list", "host show a", "fleet export", "quota show", "flavor list", "flavor show small"),
]
CHANGES = [
    *("host disable a b", "host enable c", "host set a --zone z", "host fence a", "host unfence d"),
    *("host delete c", "fleet import FLEET", "flavor import FLAVORS", "quota set p VCPU=1"),
    "host rename c e",
]
NEED_A_BUS = [
    *(f"{verb} --resource VCPU=1" for verb in ("boot", "reserve", "explain", "capacity")),
    *(f"{verb} held" for verb in ("confirm", "commit", "cancel", "retry", "extend --ttl 1m")),
    *("instance release vm", "instance move vm", "instance resize vm --resource VCPU=2"),
    *("evacuate a", "evacuate a --hold", "evacuate c", "replay REQUESTS"),
]


@pytest.fixture
def world(make_world, empty, monkeypatch):
    """Agents serve its hosts, and `a` has an order to answer. The command line has its ledger."""
    world = make_world(flat(4, 4, 4, 4))
    world.admin.flavor_import({"flavors": [vcpu(name="small")]})
    world.client.boot(vcpu(name="vm", host="a"))
    world.client.boot(vcpu(name="gone", host="a"))
    world.client.reserve(vcpu(key="held", host="b"))
    world.admin.host_disable("c")
    world.admin.host_fence("d")
    world.deaf.add("a")
    world.client.instance_release("gone", wait=False)
    monkeypatch.setenv("OS_DATABASE__CONNECTION", f"sqlite:///{world.store.file}")
    return world


def words(line, folder):
    (requests := folder / "requests.jsonl").write_text(json.dumps(vcpu()))
    files = {"FLEET": ETC / "fleet.yaml", "FLAVORS": ETC / "flavors.yaml", "REQUESTS": requests}
    return [files.get(word, word) for word in line.split()]


def dump(world):
    with contextlib.closing(sqlite3.connect(world.store.file)) as ledger:
        return list(ledger.iterdump())


@pytest.mark.parametrize("line", NEED_A_BUS)
def test_a_command_that_needs_the_bus_changes_nothing(world, empty, tmp_path, line):
    before = dump(world)
    error = empty.error(*words(line, tmp_path))
    assert dump(world) == before
    assert "this command needs their message bus" in error


@pytest.mark.parametrize("line", CHANGES)
def test_a_command_that_needs_only_the_ledger_works_whole(world, empty, tmp_path, line):
    before = dump(world)
    empty(*words(line, tmp_path))
    assert dump(world) != before


def test_the_daemons_finish_a_fence_that_was_given_with_no_bus(world, empty):
    assert empty.json("host fence a")["status"] == "fenced"
    world.until(lambda: world.used()["a"] == 1, seconds=120)


@pytest.mark.parametrize("bus", [None, "fake:/"])
def test_reading_needs_neither_a_bus_nor_a_worker(world, empty, monkeypatch, bus):
    def call(*_):
        raise Unavailable("no worker answered")

    if bus:
        monkeypatch.setenv("OS_DEFAULT__TRANSPORT_URL", bus)
        monkeypatch.setattr(BusChannel, "call", call)
    before = dump(world)
    for line in READS:
        assert empty(line).out
    assert dump(world) == before


def test_the_manual_says_which_commands_work_without_a_bus():
    page = (ETC.parent / "doc/operate/deployment.rst").read_text()
    rows = page.partition("What works without")[2].split("   * - ")[2:5]
    for row, lines in zip(rows, (READS, CHANGES, NEED_A_BUS), strict=True):
        tested = {name for name in COMMANDS for line in lines if line.startswith(name)}
        assert tested <= set(re.findall(r"``([a-z ]+)``", row))


def test_no_instance_is_released_if_one_of_them_cannot_be(cli):
    cli("boot --resource VCPU=1 --name web")
    cli("reserve --resource VCPU=1 --name pair --count 2")
    assert "held together" in cli.error("instance release web pair-1", status=3)
    assert cli.json("instance show web")["state"] == "running"


@pytest.mark.parametrize(
    ("command", "method"), [("commit", "commit"), ("instance release", "instance_release")]
)
def test_a_command_that_stops_part_way_says_how_far_it_got(cli, monkeypatch, command, method):
    real, calls = getattr(Client, method), []

    def fail_after_one(self, id, **options):
        calls.append(id)
        if len(calls) > 1:
            raise Unavailable("the bus has gone")
        return real(self, id, **options)

    for key in ("one", "two"):
        cli("reserve --resource VCPU=1 --key", key)
    monkeypatch.setattr(Client, method, fail_after_one)
    error = cli.error(f"{command} one two", status=1)
    assert f"the bus has gone; the command stopped at {calls[1]}, after 1 of 2: {calls[0]}" in error


@pytest.mark.parametrize(
    "program", ["reserver host list", "reserver db upgrade", "reserver-worker", "reserver-cleanup"]
)
def test_an_unknown_compute_driver_stops_every_program(empty, monkeypatch, tmp_path, program):
    monkeypatch.setenv("OS_COMPUTE__DRIVER", "xen")
    monkeypatch.setenv("OS_DEFAULT__TRANSPORT_URL", "fake:/")
    name, *arguments = program.split()
    command = [Path(sys.executable).with_name(name), *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert run.returncode == 2
    assert re.fullmatch(r"reserver: \[compute\] driver: .*libvirt.*'xen'\n", run.stderr)
    assert not (tmp_path / "state").exists()

import re
import time

from reserver.client import Client
from reserver.compute.simulated import SimulatedDriver
from reserver.errors import Unavailable
from tests.integration.cmd.conftest import ETC


def test_instances_are_listed_by_name(cli):
    cli("boot --resource VCPU=1 --name web --count 11")
    names = [row.split()[1] for row in cli("instance list").out.splitlines()[1:]]
    assert names == [f"web-{number}" for number in range(1, 12)]


def test_show_tells_what_a_hold_waits_for(cli):
    held = cli.json("reserve --resource VCPU=1 --key web")
    out = cli("show web").out
    for field in ("waits_for", "next", "help"):
        assert held["waiting"][field] in out
    assert held["claims"][0]["host"] in out.partition("Claims")[2]
    assert held["history"][-1]["by"] in out.partition("History")[2]


def test_a_stuck_reservation_is_explained(cli, monkeypatch):
    def drop(self, order):
        raise OSError("the disk is busy")

    cli("reserve --resource VCPU=1 --key web")
    cli("confirm web")
    monkeypatch.setattr(SimulatedDriver, "drop", drop)
    monkeypatch.setenv("OS_RESERVATION__CONFIRM_TIMEOUT", "0.1")
    cli("cancel web")
    while not (stuck := cli.json("list --stuck")):
        time.sleep(0.05)
    out = cli("list --stuck").out
    for field in ("waits_for", "help"):
        assert stuck[0]["waiting"][field] in out
    for label in ("since", "owner", "last error", "next"):
        assert f"\n  {label}  " in out
    assert "reverted (stuck)" in cli("list").out
    assert max(map(len, cli.on_terminal(80, "show web").splitlines())) <= 80


def test_claims_name_an_instance_that_was_never_started(cli):
    cli("reserve --resource VCPU=1 --key k --name web")
    cli("cancel k")
    assert re.search(r"Claims\n.*\n +web +node", cli("show k").out)


def test_a_summary_puts_the_hosts_after_the_running_count(cli):
    cli("boot --resource VCPU=1 --name web --count 3 --anti-affinity web")
    cli("instance release web-3")
    assert re.search(r"boot .* 2 running \(node-0\d, node-0\d\); 1 released", cli("list").out)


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

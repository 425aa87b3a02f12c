"""Each stated limit can be reached, and one step past it is refused by name."""

import functools
import shlex

import pytest

from reserver.errors import BadInput
from reserver.importers import detect, files
from reserver.model import limits
from tests.unit.test_fuzz import HOSTILE
from tests.world import flat, vcpu


def customs(size):
    return [f"CUSTOM_{number}" for number in range(size)]


def request(**fields):
    return "check", {"requests": [vcpu() | fields]}


def host(**fields):
    return "fleet_import", {"fleet": {"hosts": [{"name": "h"} | fields]}, "dry_run": True}


def chain(levels):
    return functools.reduce(lambda below, _: [{"name": "n", "children": below}], range(levels), [])


def named(size):
    return [{"name": each} for each in customs(size)]


# The figures are the manual's, written out so that a change to one has to be made there too.
CASES = [
    ("name", 200, lambda n: request(name="x" * n)),
    ("key", 200, lambda n: request(key="x" * n)),
    ("project", 200, lambda n: request(project="x" * n)),
    ("image", 4096, lambda n: request(image="x" * n)),
    ("VCPU", 2**31 - 1, lambda n: request(resources={"VCPU": n})),
    ("count", 1000, lambda n: request(count=n)),
    ("ttl", 30 * 86400, lambda n: request(ttl=n)),
    ("queue_for", 30 * 86400, lambda n: request(queue_for=n)),
    ("parts", 64, lambda n: request(parts=dict.fromkeys(customs(n), vcpu()))),
    ("count", 64, lambda n: request(parts={"p": vcpu(count=n)})),
    ("same_subtree", 64, lambda n: request(parts={"p": vcpu()}, same_subtree=[["p"]] * n)),
    ("resources", 64, lambda n: request(resources=dict.fromkeys(customs(n), 1))),
    ("traits", 1000, lambda n: request(traits=customs(n))),
    ("traits", 1000, lambda n: request(traits=["in:" + ",".join(customs(n))])),
    ("traits", 255, lambda n: request(traits=["CUSTOM_".ljust(n, "X")])),
    ("requests", 1000, lambda n: ("check", {"requests": [vcpu()] * n})),
    ("limit", 1000, lambda n: ("list", {"limit": n})),
    ("hosts", 1000, lambda n: ("evacuate", {"hosts": ["a"] * n, "plan": True})),
    ("reason", 1000, lambda n: ("host_disable", {"name": "a", "reason": "x" * n})),
    ("name", 200, lambda n: host(name="x" * n)),
    ("aggregates", 1000, lambda n: host(aggregates=customs(n))),
    ("inventory", 64, lambda n: host(inventory=dict.fromkeys(customs(n), 1))),
    ("ratio", 10**6, lambda n: host(inventory={"VCPU": {"total": 1, "allocation_ratio": n}})),
    ("levels", 8, lambda n: host(children=chain(n - 1))),
    ("providers", 1024, lambda n: host(children=named(n - 1))),
    (
        "path",
        255,
        lambda n: host(children=[{"name": "x" * 200, "children": [{"name": "y" * (n - 202)}]}]),
    ),
]


@pytest.mark.parametrize(("field", "most", "call"), CASES)
def test_a_limit_is_exact_and_its_refusal_gives_it(make_world, field, most, call):
    worker = make_world(flat(1)).workers[0]
    worker.call({}, *call(most))
    with pytest.raises(BadInput, match=field) as raised:
        worker.call({}, *call(most + 1))
    assert str(most) in str(raised.value)


@pytest.mark.parametrize("read", [files.read_fleet, detect.read_flavors, files.read_requests])
def test_a_large_file_is_refused(tmp_path, monkeypatch, read):
    monkeypatch.setattr(limits, "FILE_BYTES", 2**20)
    (path := tmp_path / "file").write_bytes(b" " * (2**20 + 1))
    with pytest.raises(BadInput, match="larger than the limit of 1 MiB"):
        read(path)


@pytest.mark.parametrize("name", [HOSTILE, "two words"])
def test_a_suggested_command_keeps_a_name_as_one_argument(make_world, name):
    world = make_world([{"name": name, "inventory": {"VCPU": 1}}])
    world.client.boot(vcpu(key="k"))
    world.mute.add(name)
    world.restore(world.back_up())
    words = shlex.split(world.admin.show("k").waiting.help)
    assert words[:3] == ["reserver", "host", "show"]
    assert words[-1] == name

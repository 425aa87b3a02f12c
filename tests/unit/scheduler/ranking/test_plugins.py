"""Plug-ins, each loaded through a real entry point."""

import configparser
import re
import subprocess
import sys
import textwrap
import tomllib
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from stevedore.extension import ExtensionManager

from reserver.errors import BadInput
from reserver.scheduler.ranking.weighers import BUILT_IN
from tests.unit.scheduler.fleets import fleet, free, gpus, host, names, node, part, query_for

MANUAL = Path(__file__).parents[4] / "doc/use/scheduling.rst"
MINE = {
    f"reserver.scheduler.{kind}": {"mine": "site_policy:mine"} for kind in ("filters", "weighers")
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source, groups=MINE):
        (tmp_path / "site_policy.py").write_text(source)
        info = tmp_path / "site_policy-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: site_policy\nVersion: 1.0\n")
        points = configparser.ConfigParser()
        points.read_dict(groups)
        with (info / "entry_points.txt").open("w") as file:
            points.write(file)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(ExtensionManager, "ENTRY_POINT_CACHE", {})

    yield install
    sys.modules.pop("site_policy", None)


def from_manual(caption):
    block = re.search(rf":caption: {caption}\n\n((?:   .*\n|\n)+)", MANUAL.read_text())
    return textwrap.dedent(block[1])


def test_the_example_in_the_manual_changes_the_choice(install):
    project = tomllib.loads(from_manual("pyproject.toml"))["project"]
    install(from_manual("site_policy.py"), project["entry-points"])
    hosts = [
        host("big", VCPU=64, aggregates=["big"]),
        host("coal", VCPU=4),
        host("dam", VCPU=2, zone="hydro"),
    ]
    assert names(fleet(*hosts)[1].place(query_for())) == ["big"]
    assert names(fleet(*hosts, weighers={"green": 3})[1].place(query_for())) == ["dam"]
    assert names(fleet(*hosts, weighers={"green": 0})[1].place(query_for())) == ["big"]
    _, scheduler = fleet(*hosts, filters=["keep_big_hosts"])
    assert names(scheduler.place(query_for())) == ["coal"]
    assert names(scheduler.place(query_for(resources={"VCPU": 16}))) == ["big"]
    rejection = scheduler.place(query_for(resources={"VCPU": 8}))
    assert "1 host ruled out by the filter 'keep_big_hosts'" in rejection.reason


def test_a_plugin_sees_the_hosts_that_may_fit_and_cannot_change_them(install):
    install(
        textwrap.dedent("""
        seen = []
        def mine(h):
            columns = [h.name, h.cell, h.zone, h.rack, h.in_aggregate("x"), h.has_trait("CUSTOM_T"),
                       h.load, h.capacity("VGPU"), h.free("VGPU"), h.free("DISK_GB")]
            seen.append((h.asked, list(zip(*(each.tolist() for each in columns)))))
            h.load[:] = h.free("VGPU")[:] = 0
            return [True] * len(h)
        """)
    )
    where = {"cell": "c", "zone": "z", "rack": "r", "aggregates": ["x"]}
    snapshot, scheduler = fleet(
        host("none", VCPU=1),
        host("a", *gpus(2, 3, 4), node("nic", traits=["CUSTOM_T"]), DISK_GB=7, **where),
        host("b", *gpus(5, 5), cell="d", zone="y"),
        filters=["mine"],
    )
    snapshot.set_used("a", {"a/gpu0": {"VGPU": 9}, "a/gpu1": {"VGPU": 1}})
    snapshot.set_condition("a", "up", load=0.5)
    scheduler.place(query_for(resources={"VGPU": 1}, parts={"gpu": part(2, VGPU=2)}))
    rows = [
        ("a", "c", "z", "r", True, True, 0.5, 9, 6, 7),
        ("b", "d", "y", "", False, False, 0.0, 10, 10, 0),
    ]
    assert sys.modules["site_policy"].seen == [({"VGPU": 5}, rows)]
    assert snapshot.load[snapshot.rows["a"]] == 0.5


@pytest.mark.parametrize(
    ("setting", "answer", "words"),
    [
        ("weighers", "[float('nan')]", "from 0 to 1, not nan for a"),
        ("weighers", "[1.5]", "not 1.5"),
        ("weighers", "[-1]", "not -1"),
        ("weighers", "['1']", "must return numbers"),
        ("weighers", "[1, 1]", "one value for each host"),
        ("weighers", "None", "one value for each host"),
        ("filters", "[0.5]", "must return booleans"),
        ("filters", "True", "one value for each host"),
        ("filters", "1 / 0", "failed: ZeroDivisionError"),
    ],
)
def test_a_bad_answer_halfway_through_a_gang_is_named_and_charges_nothing(
    install, setting, answer, words
):
    install(f"def mine(h):\n    return [True] if h.free('VCPU')[0] > 2 else {answer}")
    snapshot, scheduler = fleet(host("a", VCPU=4), **{setting: {"mine": 1}})
    with pytest.raises(BadInput, match=f"{setting}: 'mine' .*{words}"):
        scheduler.place(query_for(4))
    assert free(snapshot) == {"a": [4]}
    assert names(scheduler.place(query_for())) == ["a"]


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("", {"filters": ["typo"]}, "filters: 'typo' is not built in"),
        ("", {"weighers": {"typo": 0}}, "weighers: 'typo' is not built in"),
        ("", {"filters": ["mine"]}, "'mine' did not load: AttributeError"),
        ("raise OSError('a\\nb')", {"filters": ["mine"]}, "'mine' did not load: OSError: a b"),
        ("assert False", {"filters": ["mine"]}, "'mine' did not load: AssertionError"),
        ("mine = 3", {"weighers": {"mine": 1}}, "'mine' must be a function"),
        ("", {"weighers": {"idle": float("nan")}}, "'idle' .* finite"),
        ("", {"weighers": {"spare": float("-inf")}}, "'spare' .* finite"),
        ("", {"weighers": {"one_node": -1}}, "'one_node' .* 0 or more"),
    ],
)
def test_bad_settings_are_named_in_one_line(install, source, settings, words):
    install(source)
    with pytest.raises(BadInput, match=words) as caught:
        fleet(**settings)
    assert "\n" not in str(caught.value)


def test_the_built_in_weighers_are_registered():
    points = entry_points(group="reserver.scheduler.weighers")
    assert {each.name: each.load() for each in points if each.dist.name == "reserver"} == BUILT_IN


def test_built_in_weighers_need_no_scan_of_entry_points():
    script = (
        "import sys; from reserver.scheduler.scheduler import Scheduler, Snapshot;"
        "Scheduler(Snapshot(), weighers={'idle': 2}); print('stevedore' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"

import html
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reserver import conf
from reserver.model import states
from reserver.worker.api import methods
from tests import services
from tests.integration.docs.manual import PAGES, PATHS, ROOT


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_manual_builds_without_warnings_and_follows_the_code(tmp_path):
    python("-m", "sphinx", "-q", "-W", "-b", "html", "doc", tmp_path)

    def text(*patterns):
        pages = "".join(path.read_text() for each in patterns for path in tmp_path.glob(each))
        return html.unescape(re.sub(r"<[^>]*>", "", pages))

    transitions = text("develop/design.html", "_images/*.svg").replace(" → ", "->")
    for start, _, end in (*states.RESERVATION.automaton, *states.CLAIM.automaton):
        assert f"{start}->{end}" in transitions
    rpc, config = text("reference/rpc.html"), text("reference/config.html")
    assert [name for name in methods.METHODS if f"{name}(" not in rpc] == []
    assert [
        o.name for _, options in conf.list_opts() for o in options if o.name not in config
    ] == []


def test_no_two_pages_have_the_same_name():
    # The tests find a page by its name, so they would skip one of the two.
    assert list(PAGES.values()) == PATHS


def test_the_readme_lists_the_pages_of_the_table_of_contents():
    contents = re.findall(r"^   (\w+/[\w-]+)$", PAGES["index"].read_text(), re.MULTILINE)
    listed = re.findall(r"^``doc/(\S+)\.rst``", PAGES["README"].read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(contents) != []


def test_the_sample_configuration_is_up_to_date(tmp_path):
    fresh = tmp_path / "sample"
    options = ("--config-file", "etc/config-generator.conf", "--output-file", fresh)
    python("-m", "oslo_config.generator", *options)
    assert (ROOT / "etc/reserver.conf.sample").read_text() == fresh.read_text(), "run `make sample`"


@pytest.mark.parametrize("name", ["worker", "cleanup", "compute", "placement"])
def test_systemd_accepts_the_unit(name, tmp_path):
    if not shutil.which("systemd-analyze"):
        services.missing("no systemd-analyze")
    unit = tmp_path / f"reserver-{name}.service"
    text = (ROOT / "etc/systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/reserver/bin", str(Path(sys.executable).parent)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # For a line that it does not understand, systemd-analyze warns but still exits 0.
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr

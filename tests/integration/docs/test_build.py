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

ROOT = Path(__file__).parents[3]


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_manual_builds_without_warnings_and_follows_the_code(tmp_path):
    python("-m", "sphinx", "-q", "-W", "-b", "html", "doc", tmp_path)

    def text(*patterns):
        pages = "".join(path.read_text() for each in patterns for path in tmp_path.glob(each))
        return html.unescape(re.sub(r"<[^>]*>", "", pages))

    moves = text("develop/design.html", "_images/*.svg").replace(" → ", "->")
    for start, _, end in (*states.RESERVATION.automaton, *states.CLAIM.automaton):
        assert f"{start}->{end}" in moves
    rpc, config = text("reference/rpc.html"), text("reference/config.html")
    assert [name for name in methods.METHODS if f"{name}(" not in rpc] == []
    assert [
        o.name for _, options in conf.list_opts() for o in options if o.name not in config
    ] == []


def test_the_sample_configuration_is_up_to_date(tmp_path):
    fresh = tmp_path / "sample"
    options = ("--config-file", "etc/config-generator.conf", "--output-file", fresh)
    python("-m", "oslo_config.generator", *options)
    assert (ROOT / "etc/reserver.conf.sample").read_text() == fresh.read_text(), "run `make sample`"


@pytest.mark.parametrize("name", ["worker", "cleanup", "compute"])
def test_systemd_accepts_the_unit(name, tmp_path):
    if not shutil.which("systemd-analyze"):
        services.missing("no systemd-analyze")
    unit = tmp_path / f"reserver-{name}.service"
    text = (ROOT / "etc/systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/reserver/bin", str(Path(sys.executable).parent)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # It only warns of a line that it does not understand.
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr

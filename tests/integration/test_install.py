"""A wheel works away from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    # A copy, so that the build neither litters the checkout nor picks up an earlier one's files.
    litter = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=litter)
    pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, source], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", wheel], check=True)
    shutil.rmtree(source)
    return folder / "site"


@pytest.fixture
def python(target, tmp_path):
    """With -S no .pth file is read, so the editable checkout cannot fill a gap in the wheel."""
    path = os.pathsep.join([str(target), *site.getsitepackages()])
    (tmp_path / "empty.conf").touch()

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": path, "HOME": str(tmp_path)}
        command = [sys.executable, "-S", *arguments]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return python


def test_the_installed_code_is_what_runs(python, target):
    files = python("-c", "import flows, reserver; print(flows.__file__); print(reserver.__file__)")
    assert [Path(each).parents[1] for each in files.splitlines()] == [target, target]


def test_demo(python, target):
    assert "phoenix is running" in python(target / "bin/reserver", "demo")


def test_boot(python, target):
    reserver = (target / "bin/reserver", "--config-file", "empty.conf")
    python(*reserver, "fleet", "import", ROOT / "etc/fleet.yaml")
    boot = json.loads(python(*reserver, "boot", "--resource", "VCPU=2", "-f", "json"))
    assert (boot["state"], boot["instances"][0]["state"]) == ("committed", "running")

"""Runs our allocator, Debian's hail, and the validators of Ganeti's master."""

import contextlib
import io
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

from reserver.ganeti import main

HERE = Path(__file__).parent
TOOLS = HERE.parents[1] / os.environ.get("GANETI_TOOLS", ".venv-ganeti")
HAIL = TOOLS / "usr/lib/ganeti/3.0/usr/lib/ganeti/iallocators/hail"
OURS = Path(sys.executable).with_name("reserver-iallocator")


def environment():
    """For Ganeti's programs, which `make test` and `make bench` unpack."""
    if not HAIL.exists():
        from tests import services

        services.missing(f"Ganeti's programs are not there: run make {TOOLS.name}/.stamp")
    python = [TOOLS / "usr/share/ganeti/3.0", TOOLS / "usr/lib/python3/dist-packages"]
    return {
        "LD_LIBRARY_PATH": str(TOOLS / "lib" / sysconfig.get_config_var("MULTIARCH")),
        "PYTHONPATH": os.pathsep.join(map(str, python)),
    }


def ours(message, *options):
    """The answer, from within this process."""
    stdin = io.TextIOWrapper(io.BytesIO(json.dumps(message).encode()))
    with mock.patch("sys.stdin", stdin), contextlib.redirect_stdout(io.StringIO()) as out:
        assert main.run(["-", *options]) == 0
    return json.loads(out.getvalue())


def hail(message, *options):
    return json.loads(_run([HAIL, "-", *options], message, 10))


def complaints(pairs):
    """For each message and its answer, what the master's validators object to, or None."""
    return json.loads(_run(["/usr/bin/python3", HERE / "validators.py"], pairs, 120))


def _run(command, data, timeout):
    done = subprocess.run(
        command,
        input=json.dumps(data),
        env=environment(),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout

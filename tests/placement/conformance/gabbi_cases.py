"""Starts a server with the settings that some of Placement's gabbi cases need, and runs them.

TEST_LEDGER chooses the database: postgresql, mariadb or sqlite.
"""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from tests import services
from tests.placement import ours, server

DATABASE = os.environ.get("TEST_LEDGER", "postgresql")
# All of Placement's fixtures have these, but for the one for secure RBAC.
OLD_DEFAULTS = {"oslo_policy": {"enforce_new_defaults": False}}
# The cases that cannot pass, each with the error that it must give.
EXCEPTIONS = {
    # gabbi's client refuses to send it. test_gabbi.py sends it over a socket instead.
    "basic-http: bad content length not int": "httpx.LocalProtocolError: bad Content-Length",
}


@contextlib.contextmanager
def serving(folder, settings):
    with services.database(DATABASE, folder) as url, ours.serving(folder, url, settings) as running:
        yield running


def in_placements_environment(*arguments):
    """What its Python prints, as JSON."""
    command = [server.installed() / "python", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def check(url, fixtures, count):
    """Run the `count` cases whose fixture's name matches the pattern `fixtures`."""
    outcomes = in_placements_environment("-m", f"{__package__}.replay", url, fixtures)
    wrong = [
        f"{name}: {error or 'it is listed as an exception, but passes'}"
        for name, error in outcomes
        if (error and error.strip()) != EXCEPTIONS.get(name)
    ]
    assert not wrong, f"{len(wrong)} cases:\n" + "\n".join(each[:1500] for each in wrong)
    assert len(outcomes) == count

import os
import re
import subprocess
import sys

import pytest

from reserver.client import Client
from reserver.cmd.commands import demo
from reserver.errors import ReserverError


def test_the_demo_runs_every_scenario_and_ignores_the_users_settings(tmp_path):
    home, temp = tmp_path / "home", tmp_path / "temp"
    temp.mkdir()
    (home / ".reserver/reserver.conf.d").mkdir(parents=True)
    for name in ("reserver.conf", "reserver.conf.d/more.conf"):
        (home / ".reserver" / name).write_text("not a setting\n")
    environment = os.environ | {
        "HOME": str(home),
        "TMPDIR": str(temp),
        "OS_DATABASE__CONNECTION": f"sqlite:///{tmp_path}/mine.sqlite",
        "OS_DEFAULT__TRANSPORT_URL": "not a URL",
        "OS_RESERVATION__TTL": "never",
        "OS_NOVA__AUTH_TYPE": "no plug-in",
    }
    command = [sys.executable, "-m", "reserver.cmd", "demo"]
    done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    output = done.stdout
    assert len(set(re.findall(r"db-\d is running on (\S+)", output))) == 3
    assert len(re.findall(r"db-\d is rejected", output)) == 1
    assert "the deadline passed" in output
    assert "extended" not in output
    assert output.index("The demo shortens the hold") < output.index("it now expires in 1 second")
    pid = re.search(r"Process (\d+) is booting", output)[1]
    assert f"taken over from embedded-doomed-{pid}" in output
    assert "phoenix is running" in output
    booked_until = re.search(r"training has them from .* to (.*) UTC", output)[1]
    assert f"gets them from {booked_until}" in output
    assert re.search(r"spot-\d: it was evicted", output)
    assert "simulated" in output
    assert sorted(tmp_path.iterdir()) == [home, temp]
    assert not list(temp.iterdir())


def test_the_demo_fails_if_anti_affinity_is_ignored(monkeypatch):
    boot = Client.boot

    def without_group(self, request):
        return boot(self, {name: value for name, value in request.items() if name != "group"})

    monkeypatch.setattr(Client, "boot", without_group)
    with pytest.raises(ReserverError, match="expected one member on each host"):
        demo.run()

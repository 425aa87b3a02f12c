"""When a disk fills under an embedded command, it ends with one line that names the file."""

import contextlib
import json
import subprocess

import pytest

from reserver.compute.journal import Journal
from reserver.errors import Unavailable
from tests import services
from tests.integration.cloud import PROGRAMS, Cloud, hosts

ONE = {"resources": {"VCPU": 1}}
PRIVATELY = ["unshare", "--map-root-user", "--mount"]
SCRIPT = """set -e
mount -t tmpfs -o size=2m tmpfs small
"$@" fleet import fleet.json >/dev/null 2>&1
exec "$@" replay requests.jsonl
"""


@pytest.mark.parametrize(
    ("ledger", "state", "blamed"),
    [("small", "large", "small/ledger.sqlite"), ("large", "small", "small/agents/embedded/")],
)
def test_a_replay_that_fills_the_disk_exits_1_and_names_the_file(tmp_path, ledger, state, blamed):
    if subprocess.run([*PRIVATELY, "true"]).returncode:
        services.missing("no private mount namespace can be made")
    for name in (ledger, state):
        (tmp_path / name).mkdir()
    (tmp_path / "fleet.json").write_text(json.dumps({"hosts": hosts("a", "b", vcpus=5000)}))
    (tmp_path / "requests.jsonl").write_text(f"{json.dumps(ONE)}\n" * 4000)
    cloud = Cloud(tmp_path, f"sqlite:///{tmp_path}/{ledger}/ledger.sqlite", None)
    config = cloud.config({"DEFAULT": {"state_path": tmp_path / state}})
    command = [*PRIVATELY, "sh", "-c", SCRIPT, "sh", PROGRAMS / "reserver", "--config-file", config]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert f"{tmp_path}/{blamed}" in line
    assert line.endswith("database or disk is full")


def test_a_client_goes_on_once_there_is_room_again(tmp_path, monkeypatch):
    def full(*_):
        raise Unavailable("journal.sqlite: database or disk is full")

    with contextlib.closing(Cloud(tmp_path, None, None, {"reservation": {"lease": 1}})) as cloud:
        client = cloud.client()
        client.fleet_import({"hosts": hosts("a")})
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(Journal, "write", full)
            with pytest.raises(Unavailable, match="disk is full"):
                client.boot(ONE | {"key": "web"})
        assert client.boot(ONE | {"key": "web"}).state == "committed"
        assert [each["state"] for each in cloud.guests()] == ["running"]
        assert client.audit().findings == ()

"""A real client and agent of release 0.1.0, against today's worker on a ledger that it made."""

import contextlib
import io
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from reserver import conf
from reserver.errors import Refused
from reserver.ledger import migrate
from reserver.worker.service import open_ledger
from tests import services
from tests.integration.cloud import QUICK, Cloud, hosts, until
from tests.placement import inprocess
from tests.world import pool, vcpu, vm

COMMIT = "4315942589a87ea54e90e8e62954f980fa5c4cca"
ROOT = Path(__file__).parents[2]
# Each program first makes sure that it is the release's code that it has imported.
PRELUDE = """
import json, sys
sys.path.insert(0, {folder!r})
import reserver
assert reserver.__file__.startswith({folder!r})
"""
AGENT = "from reserver.cmd.daemons import compute; compute()"
WORKER = "from reserver.cmd.daemons import worker; worker()"
COMMAND = "from reserver.cmd.cli import main; sys.exit(main(sys.argv[1:]))"
CLIENT = """
from reserver.client import Client
client = Client.from_config(sys.argv[1])
boot = client.boot({"resources": {"VCPU": 1}, "host": "a", "name": "vm"})
moves = client.instance_move("earlier", host="b")
released = client.instance_release("vm")
print(json.dumps([boot.state, [each.to for each in moves.moved], released.state]))
"""
VIEWS = """
from reserver.cmd.cli import main
for line in ("list", "show req-1", "show req-2", "instance list", "host show nova-1", "top --once"):
    assert main(["--config-file", sys.argv[1], *line.split()]) == 0
"""


@pytest.fixture
def released(tmp_path):
    """Gives the command that runs some Python with the release's packages."""
    archive = subprocess.run(
        ["git", "archive", COMMIT, "reserver", "flows"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        services.missing(f"needs the repository's history: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path / "release", filter="data")
    return lambda code: [sys.executable, "-c", PRELUDE.format(folder=str(folder)) + code]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_its_client_and_agent_boot_move_and_release_and_the_agent_can_be_upgraded(
    released, tmp_path
):
    with (
        services.database("postgresql", tmp_path) as url,
        services.virtual_hosts() as (bus,),
        contextlib.closing(Cloud(tmp_path, url, bus, QUICK)) as cloud,
    ):
        own = [{"name": "a", "inventory": {"VCPU": 100, "DISK_GB": 50}}, *hosts("b")]
        (fleet := tmp_path / "fleet.json").write_text(json.dumps({"hosts": own}))
        no_ledger = {"database": {"connection": None}}
        command = (*released(COMMAND), "--config-file", cloud.config())
        run(*command, "db", "upgrade")
        agent = cloud.start("old", *released(AGENT), "--simulate", fleet, settings=no_ledger)
        worker, _ = cloud.ready(cloud.start("old-worker", *released(WORKER)), agent)
        run(*command, "boot", "--resource", "VCPU=1", "--host", "a", "--name", "earlier")
        assert worker.stop() == 0
        with services.engine(url).connect() as connection:
            revision = connection.exec_driver_sql("SELECT * FROM alembic_version").scalar()
        assert revision == "0001"

        migrate.upgrade(url)
        cloud.ready(cloud.worker())
        outcome = run(*released(CLIENT), cloud.config(no_ledger))
        assert json.loads(outcome) == ["committed", ["b"], "released"]
        until(lambda: [(g["host"], g["state"]) for g in cloud.guests()] == [("b", "running")])

        guests, client = cloud.guests(), cloud.client()
        client.fleet_import({"pools": [pool(50)]})
        client.host_set(["a", "b"], add_aggregates="shared")
        assert re.search("b refused: .* no DISK_GB", client.boot(vm(20, host="b")).reason)
        (pooled,) = client.boot(vm(20, host="a")).instances
        assert (pooled.state, pooled.allocations["nfs"]) == ("running", {"DISK_GB": 20})
        client.instance_release(pooled.id)
        assert "agent of release 0.1.0" in client.boot(vcpu(user_data="#cloud-config")).reason
        with pytest.raises(Refused, match="upgrade it"):
            client.instance_stop("earlier")

        agent.stop()
        (upgraded,) = cloud.ready(cloud.compute("new", hosts("a", "b")))
        assert "refused" not in upgraded.log()
        assert (cloud.guests(), client.audit().findings) == (guests, ())
        assert client.instance_move("earlier", live=True).failed == ()
        assert client.instance_stop("earlier").state == "stopped"
        client.instance_release("earlier")
        until(lambda: not cloud.guests())

        with contextlib.closing(open_ledger(conf.load(cloud.config()))) as ledger:
            nova = inprocess.Cloud(ledger)
            nova.provider("nova-1", VCPU=4)
            nova.request_id = "req-1"
            nova.claim("server", "nova-1")
            nova.request_id = "req-2"
            nova.candidates("resources=VCPU:9")
            assert nova.api.failures.flush(20)
        shown = run(*released(VIEWS), cloud.config(no_ledger))
        assert "allocated on nova-1" in shown
        assert "1 host with no room for VCPU=9" in shown

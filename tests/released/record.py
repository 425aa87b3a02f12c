"""Records this version's public names and some stored state, for later versions to be held to.

python -m tests.released.record
"""

import contextlib
import importlib.metadata
import json
import shutil
import sqlite3
import tempfile
import time
from pathlib import Path

import msgspec
import yaml

from reserver.ledger import schema
from tests.integration.cloud import Cloud
from tests.released import surface

HERE = Path(__file__).parent
ETC = HERE.parent.parent / "etc"
INPUTS = ("fleet.yaml", "flavors.yaml", "request.json")


def use(client):
    """Leaves a row of most kinds."""
    small = {"resources": {"VCPU": 1}}
    client.fleet_import(yaml.safe_load((ETC / "fleet.yaml").read_text()))
    client.flavor_import(yaml.safe_load((ETC / "flavors.yaml").read_text()))
    client.quota_set("default", {"VCPU": 100})
    client.boot(json.loads((ETC / "request.json").read_text()))
    client.boot(small | {"key": "pair", "count": 2, "group": {"name": "g", "policy": "affinity"}})
    client.boot({"flavor": client.flavor_list()[-1].name})
    client.boot(small | {"name": "moved"})
    client.instance_move("moved")
    client.instance_release(client.boot(small).instances[0].id)
    apart = {"name": "apart", "policy": "soft-anti-affinity", "domain": "zone"}
    client.boot(small | {"name": "spot", "preemptible": True, "group": apart, "tags": {"a": "b"}})
    client.boot(small | {"name": "stopped", "user_data": "#cloud-config\n"})
    client.instance_stop("stopped")
    client.quota_set(limits={"INSTANCES": 50}, default=True)
    # A window that was still to come would one day have passed, and changed what the test sees.
    client.booking_create("class", small, start="+1d", duration=3600)
    client.booking_cancel("class")
    client.maintenance_create("fans", client.host_list()[1].name, start="+1d", duration=3600)
    client.maintenance_cancel("fans")
    client.boot({"resources": {"VCPU": 10**6}})
    client.confirm(client.reserve(small | {"key": "held", "ttl": 3600}).id)
    client.host_disable(client.host_list()[-1].name, reason="a fan is loud")


def views(client):
    calls = ("list", "instance_list", "fleet_export", "flavor_list", "quota_show")
    calls += ("quota_list", "booking_list", "maintenance_list")
    return json.loads(msgspec.json.encode({name: getattr(client, name)() for name in calls}))


def main():
    folder = HERE / importlib.metadata.version("reserver")
    folder.mkdir()  # a release's record never changes
    (folder / "surface.txt").write_text("".join(f"{each}\n" for each in surface.lines()))
    for name in INPUTS:
        shutil.copy(ETC / name, folder)
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.closing(Cloud(scratch, None, None)) as cloud:
            use(client := cloud.client())
            state = {"at": int(time.time() * 1000), "revision": schema.REVISION}
            state |= {"views": views(client), "rows": {}, "agents": {}}
        with contextlib.closing(sqlite3.connect(cloud.state_path / "ledger.sqlite")) as ledger:
            ledger.row_factory = sqlite3.Row
            for table in schema.metadata.tables:
                state["rows"][table] = [*map(dict, ledger.execute(f"SELECT * FROM {table}"))]
        for path in sorted(cloud.state_path.glob("agents/*/*.sqlite")):
            with contextlib.closing(sqlite3.connect(path)) as db:
                (format,) = db.execute("PRAGMA user_version").fetchone()
                script = [*db.iterdump(), f"PRAGMA user_version = {format};"]
                state["agents"][str(path.relative_to(cloud.state_path))] = script
    (folder / "state.json").write_text(json.dumps(state, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()

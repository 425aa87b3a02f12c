"""reserver-placement, under the client of `claims`, with as many processes as Placement has."""

import contextlib
import tempfile
from pathlib import Path

from reserver.ledger import migrate
from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.model.specs.host import parse_fleet
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.external.trees import Node
from tests import services
from tests.bench import meters
from tests.bench.boots.rig import Wrong
from tests.bench.claims import client
from tests.placement import ours, translate


def measure(workloads, scale):
    return {name: _measure(each, scale) for name, each in workloads.items()}


def _measure(workload, scale):
    settings = {"placement_api": {"workers": client.WORKERS}}
    with (
        tempfile.TemporaryDirectory(prefix="reserver-bench-") as folder,
        services.database("postgresql", Path(folder)) as url,
        ours.serving(folder, load(url, workload), settings) as server,
    ):
        figures = client.measure(server.port, server.process.pid, workload, scale)
        daemons = server.children()
        figures["unlimited"] = _without_limit(server.port, workload)
        if set(server.children()) != set(daemons):
            raise Wrong(f"a process has ended:\n{server.process.log()[-1500:]}")
        return figures | {"peak_mb": max(meters.peak_memory_mb(each.pid) for each in daemons)}


def load(url, workload):
    """This writes the ledger directly, as the fleet is written into Placement's tables."""

    def add(reader, hosts):
        fleet, nodes = ExternalFleet(reader, reader.now()), {}
        for path, provider in (each for host in hosts for each in host.providers()):
            uuid, name = translate.provider_uuid(path), path.replace("/", "_")
            nodes[path] = Node(uuid, name, inventory=provider.inventory)
            fleet.trees.put(nodes[path], name, nodes.get(path.rpartition("/")[0]))
        return fleet.write_set(), None

    migrate.upgrade(url)
    hosts = parse_fleet({"hosts": workload.hosts()})
    with contextlib.closing(Ledger(Database(url))) as ledger:
        for first in range(0, len(hosts), 500):
            ledger.decide(add, hosts[first : first + 500])
    with services.engine(url).connect() as db:
        db.exec_driver_sql("VACUUM ANALYZE")
    return url


def _without_limit(port, workload):
    """Nova asks like this for a server in a group. The answer must have every host."""

    def ask(_):
        seconds, answer = meters.timed(client.call, port, "GET", client.candidates_path(workload))
        roots = {each["root_provider_uuid"] for each in answer["provider_summaries"].values()}
        if len(roots) != workload.size:
            raise Wrong(f"an answer without a limit has {len(roots)} of {workload.size} hosts")
        return seconds

    for _ in range(2):
        meters.together(ask, range(client.CLIENTS))
    return meters.latency([ask(None) for _ in range(3)])

"""OpenStack Placement, under the client of `claims`."""

from reserver.model.specs.host import parse_fleet
from tests import services
from tests.bench.claims import client
from tests.placement import server


def measure(workloads, scale):
    with server.placement(workers=client.WORKERS) as placement:
        return {name: _measure(placement, each, scale) for name, each in workloads.items()}


def _measure(placement, workload, scale):
    placement.load(parse_fleet({"hosts": workload.hosts()}))
    with services.engine(placement.database).connect() as db:
        db.exec_driver_sql("VACUUM ANALYZE")
    return client.measure(placement.port, placement.pid, workload, scale)

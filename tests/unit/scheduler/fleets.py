"""Short ways to write fleets and queries."""

from reserver.model.query import PlacementQuery
from reserver.model.specs.host import parse_host
from reserver.model.specs.request import parse_request
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.state.snapshot import Snapshot


def node(name, *children, traits=(), **inventory):
    return {"name": name, "inventory": inventory, "traits": list(traits), "children": children}


def host(name, *children, cell=None, zone=None, rack=None, aggregates=None, **provider):
    where = {"cell": cell, "zone": zone, "rack": rack, "aggregates": aggregates}
    return parse_host(node(name, *children, **provider) | where, "host")


def gpus(*sizes):
    return [node(f"gpu{number}", VGPU=size) for number, size in enumerate(sizes)]


def part(count=1, traits=(), **resources):
    return {"resources": resources, "traits": list(traits), "count": count}


def fleet(*hosts, strategy="spread", **settings):
    snapshot = Snapshot()
    for each in hosts:
        snapshot.put(each, {})
    return snapshot, Scheduler(snapshot, strategy, **settings)


def query_for(count=1, least=None, members=None, exclude=None, **request):
    if "parts" not in request:
        request.setdefault("resources", {"VCPU": 1})
    return PlacementQuery(
        parse_request(request), count, least or count, members or {}, exclude or {}
    )


def names(placements):
    return [each.host for each in placements]


def free(snapshot):
    return {name: snapshot.free(row) for name, row in snapshot.rows.items()}

"""OpenStack Placement, doing what Nova asks of it for one boot."""

import collections
import contextlib
import functools
import random
import time
from urllib.parse import urlencode

from reserver.model.specs.host import parse_fleet
from reserver.model.specs.request import parse_request
from tests import services
from tests.bench import meters
from tests.bench.rig import Wrong
from tests.placement import server, translate

CLIENTS, WORKERS = 8, 4
HOSTS_TRIED, TRIES_PER_HOST = 3, 4


def measure(workloads, scale):
    with server.placement(workers=WORKERS) as placement:
        return {name: _measure(placement, each, scale) for name, each in workloads.items()}


def _measure(placement, workload, scale):
    placement.load(parse_fleet({"hosts": workload.hosts()}))
    with services.engine(placement.database).connect() as db:
        db.exec_driver_sql("VACUUM ANALYZE")
    (query,) = translate.queries(parse_request(workload.request))
    path = "/allocation_candidates?" + urlencode([*query, ("limit", 1000)])
    run = functools.partial(_clients, placement, path)
    warm_up = run(WORKERS, 0)
    alone = run(1, scale.placement_seconds / 8)
    before = meters.busy_seconds()
    seconds, loaded = meters.timed(run, CLIENTS, scale.placement_seconds)
    cores = (meters.busy_seconds() - before) / seconds

    claims = sum(len(each.samples) for each in [*warm_up, *alone, *loaded])
    with services.engine(placement.database).connect() as db:
        stored = db.exec_driver_sql("SELECT count(DISTINCT consumer_id) FROM allocations").scalar()
    if stored != claims:
        raise Wrong(f"Placement granted {claims} claims and holds {stored}")
    return {
        "label": workload.label,
        # Each client over its own time, so that the wait for the last does not count against it.
        "rate": sum(len(each.samples) / each.seconds for each in loaded),
        "claims": sum(len(each.samples) for each in loaded),
        "failed": sum(each.failed for each in loaded),
        "seconds": seconds,
        "busy_cores": cores,
        "alone": meters.latency(alone[0].samples),
        "loaded": meters.latency([sample for each in loaded for sample in each.samples]),
    }


Tally = collections.namedtuple("Tally", "samples failed seconds")


def _clients(placement, path, count, seconds):
    def client(_):
        samples, failed, started, rng = [], 0, time.perf_counter(), random.Random()
        while True:
            # A new connection each time: a kept one would stay with one worker, busy or not.
            with contextlib.closing(placement.copy()) as own:
                took, claimed = meters.timed(_claim, own, path, rng)
            samples += [took] * claimed
            failed += not claimed
            if (elapsed := time.perf_counter() - started) >= seconds:
                return Tally(samples, failed, elapsed)

    return meters.together(client, range(count))


def _claim(placement, path, rng):
    """Like Nova, repeat a claim that lost a race, and then go on to an alternate."""
    offers = placement.call("GET", path)["allocation_requests"]
    if not offers:
        raise Wrong(f"Placement has no candidate for {path}")
    for offer in rng.sample(offers, min(HOSTS_TRIED, len(offers))):
        wanted = {placement.paths[p]: a["resources"] for p, a in offer["allocations"].items()}
        for _ in range(TRIES_PER_HOST):
            try:
                placement.allocate(wanted)
            except server.PlacementError as error:
                if error.status != 409:
                    raise
                if "placement.concurrent_update" not in str(error):
                    break
            else:
                return True
    return False

"""The one client of Placement's API: it does what Nova asks of that API for a boot."""

import collections
import contextlib
import dataclasses
import gc
import http.client
import random
import time
import uuid
from urllib.parse import urlencode

import msgspec
import psutil

from reserver.model.specs.host import Inventory
from reserver.model.specs.request import parse_request
from tests.bench import meters
from tests.bench.boots.rig import Wrong
from tests.placement import server, translate

CLIENTS, WORKERS = 8, 4
HOSTS_TRIED, TRIES_PER_HOST = 3, 4
LIMIT = ("limit", 1000)
HEADERS = server.HEADERS | {"OpenStack-API-Version": "placement 1.36"}  # as Nova sends

Daemon = collections.namedtuple("Daemon", "name pid")


@dataclasses.dataclass
class Tally:
    """Of one client."""

    samples: list = dataclasses.field(default_factory=list)  # the seconds of each claim
    failed: int = 0  # boots that got no claim
    refused: list = dataclasses.field(default_factory=list)  # the allocations of each 409
    seconds: float = 0


def measure(port, master, workload, scale):
    """The figures of the service at this port, which has the workload's hosts, all empty."""
    path = candidates_path(workload, LIMIT)
    first, warm_up = meters.timed(_clients, port, path, WORKERS, 0)
    warm_up += _clients(port, path, WORKERS, scale.placement_seconds / 5)
    daemons = [Daemon("service", each.pid) for each in psutil.Process(master).children()]
    if len(daemons) != WORKERS:
        raise Wrong(f"the service has {len(daemons)} processes, not {WORKERS}")
    alone = _clients(port, path, 1, scale.placement_seconds / 8)
    before = meters.cpu_seconds(daemons)
    seconds, loaded = meters.timed(_clients, port, path, CLIENTS, scale.placement_seconds)
    spent = meters.cpu_seconds(daemons)
    spent.subtract(before)
    crowded = _fill_one_host(port, workload)

    tallies, samples = [*warm_up, *alone, *loaded, *crowded], _samples(loaded)
    stored = call(port, "GET", "/usages?project_id=default")["usages"]
    granted = len(_samples(tallies))
    if stored != {name: granted * n for name, n in parse_request(workload.request).size().items()}:
        raise Wrong(f"the service granted {granted} claims and holds {stored}")
    if {each.pid for each in psutil.Process(master).children()} != {each.pid for each in daemons}:
        raise Wrong("a process of the service has ended")
    refused = [each for tally in tallies for each in tally.refused]
    return {
        "label": workload.label,
        # Each client over its own time, so that the wait for the last does not count against it.
        "rate": sum(len(each.samples) / each.seconds for each in loaded),
        "claims": len(samples),
        "failed": sum(each.failed for each in loaded),
        "seconds": seconds,
        "busy_cores": sum(spent.values()) / seconds,
        "other_cores": spent["other"] / seconds,
        "cpu_ms": {part: 1000 * each / len(samples) for part, each in spent.items()},
        "first_ms": 1000 * first,
        "alone": meters.latency(alone[0].samples),
        "loaded": meters.latency(samples),
        "sent": granted + len(refused),
        "refused_though_fitting": sum(_fits(port, each) for each in refused),
    }


def candidates_path(workload, *more):
    (query,) = translate.queries(parse_request(workload.request))
    return "/allocation_candidates?" + urlencode([*query, *more])


def call(port, method, path, body=None):
    with _connect(port) as connection:
        return _send(connection, method, path, body)[1]


def _connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600))


def _send(connection, method, path, body=None):
    connection.request(method, path, body and msgspec.json.encode(body), HEADERS)
    response = connection.getresponse()
    text = response.read()
    if response.status not in (200, 204, 409):
        raise Wrong(f"{method} {path} got status {response.status}: {text.decode()}")
    return response.status, msgspec.json.decode(text) if text else None


def _samples(tallies):
    return [sample for each in tallies for sample in each.samples]


def _clients(port, path, count, seconds):
    def client(_):
        tally, started = Tally(), time.perf_counter()
        while not tally.seconds or tally.seconds < seconds:
            if not _boot(port, path, tally):
                raise Wrong(f"there is no candidate for {path}")
            tally.seconds = time.perf_counter() - started
        return tally

    # Looking for garbage among the answers would cost more than decoding them, on the same cores.
    gc.disable()
    try:
        return meters.together(client, range(count))
    finally:
        gc.enable()


def _fill_one_host(port, workload):
    """All the clients claim on one host, as Nova's weighers make them, until half of it is used."""
    host = translate.provider_uuid(workload.host(0)["name"])
    path = candidates_path(workload, ("in_tree", host))

    def client(_):
        tally = Tally()
        for _ in range(4):
            _boot(port, path, tally)
        return tally

    return meters.together(client, range(CLIENTS))


def _boot(port, path, tally):
    """Return whether there were any candidates."""
    started = time.perf_counter()
    # A new connection each time: a kept one would stay with one process, busy or not.
    with _connect(port) as connection:
        offers = _send(connection, "GET", path)[1]["allocation_requests"]
        chosen = random.sample(offers, min(HOSTS_TRIED, len(offers)))
        if any(_claim(connection, each, tally) for each in chosen):
            tally.samples.append(time.perf_counter() - started)
        else:
            tally.failed += 1
    return bool(offers)


def _claim(connection, offer, tally):
    """Like Nova, send the candidate back, and repeat a claim that lost a race."""
    body = offer | {"project_id": "default", "user_id": "admin", "consumer_generation": None}
    for _ in range(TRIES_PER_HOST):
        status, answer = _send(connection, "PUT", f"/allocations/{uuid.uuid4()}", body)
        if status != 409:
            return True
        tally.refused.append(offer["allocations"])
        if answer["errors"][0]["code"] != "placement.concurrent_update":
            break
    return False


def _fits(port, allocations):
    """Nothing is ever freed, so what fits at the end also fitted when it was refused."""
    for provider, wanted in allocations.items():
        at = f"/resource_providers/{provider}"
        inventories = call(port, "GET", f"{at}/inventories")["inventories"]
        used = collections.Counter(call(port, "GET", f"{at}/usages")["usages"])
        used.update(wanted["resources"])
        if any(used[name] > Inventory(**inventories[name]).capacity for name in used):
            return False
    return True

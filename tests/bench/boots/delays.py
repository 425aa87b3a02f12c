"""How long other boots take while a worker has a large call, a locked project or a long queue."""

import contextlib
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from reserver.client import Client
from reserver.model import limits
from tests import services
from tests.bench import meters, workloads
from tests.bench.boots.rig import Wrong, running

REQUEST = workloads.FLAT_REQUEST | {"aggregate": "others"}
LOCKED_CALLERS = 8


def measure(scale):
    """Each large call comes from another process, so that it cannot delay the timed client."""
    spare = [workloads.flat_host(n) | {"aggregates": ["others"]} for n in range(scale.busy)]
    full = [
        workloads.flat_host(n) | {"aggregates": ["full"]}
        for n in range(scale.busy, scale.busy + scale.full)
    ]
    spawn = multiprocessing.get_context("spawn")
    with running(spare + full) as rig, ProcessPoolExecutor(1, spawn) as process:
        config = rig.cloud.config()

        def elsewhere(call, *arguments):
            return lambda: rig.booted.append(
                process.submit(_run, call, config, *arguments).result()
            )

        leaving = [each["name"] for each in spare[: scale.moves // 50]]
        for name in leaving:
            rig.boot(workloads.FLAT_REQUEST | {"host": name, "count": 50})
        rig.client.host_disable(leaving)
        rig.replay(REQUEST, scale.warm_up)
        rig.boot({"resources": {"VCPU": 124}, "aggregate": "full", "count": scale.full})
        elsewhere(_audit)()  # starts the process
        alone = statistics.median(
            meters.repeated(lambda: rig.boot(REQUEST), scale.load_seconds / 2)
        )
        cases = {
            "large calls": {
                f"a plan of {scale.moves:,} moves": elsewhere(_plan, leaving, scale.moves),
                f"a gang of {scale.gang:,}": elsewhere(_gang, scale.gang),
                f"an import of {scale.imported:,} hosts": elsewhere(_import, scale.imported),
                "an audit": elsewhere(_audit),
            },
            "a lock": {"a lock on one project's counters": lambda: _lock(rig, scale.load_seconds)},
        }
        found = {
            kind: {label: _beside(rig, work, scale) for label, work in each.items()}
            for kind, each in cases.items()
        }
        found["a queue"] = {}
        for label, requests in _queues(scale).items():
            with _queued(rig, requests):
                work = elsewhere(_free_and_refill, scale.load_seconds)
                found["a queue"][f"a queue of {label}"] = _beside(rig, work, scale)
        rig.verify()
    return {"hosts": len(spare + full), "alone_ms": 1000 * alone, "cases": found}


def _beside(rig, work, scale):
    """Boots one after another. They go on a little longer, for what the work has left behind."""
    with ThreadPoolExecutor(1) as pool:
        done, samples = pool.submit(meters.timed, work), []
        while not done.done():
            samples.append(meters.timed(rig.boot, REQUEST)[0])
    samples += meters.repeated(lambda: rig.boot(REQUEST), scale.load_seconds / 2)
    return meters.latency(samples) | {
        "slowest_ms": 1000 * max(samples),
        "seconds": done.result()[0],
    }


def _run(call, config, *arguments):
    """The number of guests that the call has added."""
    with Client.from_config(config) as client:
        return call(client, *arguments) or 0


def _plan(client, hosts, moves):
    if (planned := len(client.evacuate(hosts, plan=True).moved)) != moves:
        raise Wrong(f"{planned} moves were planned, not {moves}")


def _gang(client, count):
    return len(client.boot(REQUEST | {"count": count}).instances)


def _import(client, count):
    client.fleet_import({"hosts": [workloads.flat_host(500_000 + n) for n in range(count)]})


def _audit(client):
    client.audit()


def _lock(rig, seconds):
    """The project's own boots arrive meanwhile, and must succeed once the lock is gone."""
    request = REQUEST | {"project": "locked"}
    rig.boot(request)
    with services.engine(rig.cloud.ledger_url).connect() as db, ThreadPoolExecutor(1) as pool:
        db.exec_driver_sql(
            "BEGIN; SELECT * FROM counters WHERE scope = 'project:locked' FOR UPDATE"
        )
        boots = pool.submit(meters.together, rig.boot, [request] * LOCKED_CALLERS)
        time.sleep(seconds)
        db.exec_driver_sql("COMMIT")
        boots.result()


def _queues(scale):
    """Each host of the aggregate has four CPUs free, so none of these fits."""

    def request(vcpu, **fields):
        resources = {"VCPU": vcpu, "MEMORY_MB": fields.pop("memory", 1024)}
        return {"resources": resources, "aggregate": "full", "queue_for": 3600, **fields}

    alike, different, gangs = scale.queues
    return {
        f"{alike:,} requests of 10 sizes in 50 projects": [
            request(8 + n % 10, project=f"project-{n // 10 % 50}") for n in range(alike)
        ],
        f"{different:,} requests of different sizes": [
            request(8, memory=1024 + n) for n in range(different)
        ],
        f"{gangs} gangs that almost fit": [
            request(1, memory=1024 + n, count=4 * scale.full + 1) for n in range(gangs)
        ],
    }


@contextlib.contextmanager
def _queued(rig, requests):
    channel, ids = rig.client._calls.channel, []
    for start in range(0, len(requests), limits.BATCH // 5):
        ids += channel.call({}, "submit", {"requests": requests[start : start + limits.BATCH // 5]})
    yield
    if (waiting := len(rig.client.list(state="pending"))) != len(requests):
        raise Wrong(f"{waiting} requests are queued, not {len(requests)}")
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda id: rig.client.cancel(id, wait=False), ids))


def _free_and_refill(client, seconds):
    """Room keeps appearing beside the queue, but never enough."""
    request, end = {"resources": {"VCPU": 1}, "aggregate": "full"}, time.monotonic() + seconds
    while time.monotonic() < end:
        client.instance_release(client.boot(request).instances[0].id)
        time.sleep(0.2)

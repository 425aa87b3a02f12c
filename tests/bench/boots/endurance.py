"""A worker's memory over very many boots and releases."""

from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.bench import workloads
from tests.bench.boots.rig import Wrong, running

STEPS, BATCH, THREADS = 20, 500, 64
SINGLES = 0.04  # the share of each step that has a call for each boot and for each release


def measure(scale):
    hosts = [workloads.flat_host(number) for number in range(scale.small)]
    with running(hosts) as rig, ThreadPoolExecutor(THREADS) as pool:
        worker, client, sizes = psutil.Process(rig.workers[0].pid), rig.client, []

        def in_batch(count):
            client.instance_release(
                map(_instance, client.boot_many([workloads.FLAT_REQUEST] * count))
            )

        def alone(_):
            client.instance_release(_instance(client.boot(workloads.FLAT_REQUEST)))

        step = scale.endurance // STEPS
        singles = round(step * SINGLES)
        counts = [min(BATCH, step - start) for start in range(singles, step, BATCH)]
        for _ in range(STEPS):
            # Two at a time, so that the worker is busy while the simulator is.
            with ThreadPoolExecutor(2) as two:
                list(two.map(in_batch, counts))
            list(pool.map(alone, range(singles)))
            sizes.append(worker.memory_info().rss / 2**20)
            print(f"{sizes[-1]:.0f} MB, ", end="", flush=True)
        rig.verify()
    return {"boots": step * STEPS, "step": step, "sizes_mb": sizes}


def _instance(reservation):
    if reservation.state != "committed":
        raise Wrong(f"a boot was {reservation.state}: {reservation.reason}")
    return reservation.instances[0].id

"""A worker's memory over very many boots and releases."""

from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.bench import workloads
from tests.bench.boots.rig import Wrong, running

STEPS, BATCH, THREADS = 20, 500, 64


def measure(scale):
    """Each step ends with single boots, so that their path is run as well as that of batches."""
    hosts = [workloads.flat_host(number) for number in range(scale.small)]
    with running(hosts) as rig, ThreadPoolExecutor(THREADS) as pool:
        worker, client, sizes = psutil.Process(rig.workers[0].pid), rig.client, []

        def release(reservation):
            if reservation.state != "committed":
                raise Wrong(f"a boot was {reservation.state}: {reservation.reason}")
            client.instance_release(reservation.instances[0].id)

        step = scale.endurance // STEPS
        singles = step // 50
        for _ in range(STEPS):
            for start in range(singles, step, BATCH):
                requests = [workloads.FLAT_REQUEST] * min(BATCH, step - start)
                list(pool.map(release, client.boot_many(requests)))
            list(pool.map(lambda _: release(client.boot(workloads.FLAT_REQUEST)), range(singles)))
            sizes.append(worker.memory_info().rss / 2**20)
            print(f"{sizes[-1]:.0f} MB, ", end="", flush=True)
    return {"boots": step * STEPS, "step": step, "sizes_mb": sizes}

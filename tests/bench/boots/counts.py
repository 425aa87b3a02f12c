"""SQL statements and rows, counted in this process on PostgreSQL."""

import collections
import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import sqlalchemy as sa

from reserver import conf
from reserver.model.messages.orders import Report
from reserver.model.specs.host import parse_host
from reserver.rpc import endpoints
from reserver.worker.api.methods import Api
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.service import open_ledger
from tests.bench import workloads
from tests.bench.boots.rig import Wrong
from tests.integration import cloud as clouds

SMALL_GROUP, BOOTS = 5, 10


def measure(scale):
    return {"reports": _reports(scale.busy), "group": _group(scale.group)}


@contextlib.contextmanager
def counting():
    counts = collections.Counter()

    def count(connection, cursor, statement, *_):
        counts["statements"] += 1
        if statement.startswith("SELECT"):
            counts.update(reads=1, rows=cursor.rowcount)

    sa.event.listen(sa.Engine, "after_cursor_execute", count)
    try:
        yield counts
    finally:
        sa.event.remove(sa.Engine, "after_cursor_execute", count)


@contextlib.contextmanager
def _cloud():
    with (
        tempfile.TemporaryDirectory(prefix="reserver-bench-") as folder,
        clouds.running(folder, {}, bus=False) as cloud,
    ):
        yield cloud


def _reports(agents):
    """Each host has an agent, and their reports are spread evenly over one `report_interval`."""
    with _cloud() as cloud:
        settings = conf.load(cloud.config())
        ledger, timeouts = open_ledger(settings), Timeouts.of(settings)
        api = Api(ledger, timeouts, None, settings)
        _, endpoint = endpoints.of_worker(api, ledger, timeouts.late_ms)

        def send(method, report):
            (reply,) = method({}, agent=report.host, reports=[msgspec.to_builtins(report)])
            if not reply["epoch"]:
                raise Wrong(f"a report was not accepted: {reply}")
            return reply["epoch"]

        def register(number):
            host = parse_host(workloads.flat_host(number), "host")
            own = {"location": f"folder-{number}", "next_identity": f"secret-{number}"}
            epoch = send(endpoint.register, Report(host.name, None, spec=host, **own))
            return Report(host.name, epoch, identity=own["next_identity"], location=own["location"])

        with contextlib.closing(ledger), ThreadPoolExecutor(256) as pool:
            reports = list(map(register, range(agents)))
            with counting() as counts:
                began, sent = time.monotonic(), []
                for number, report in enumerate(reports):
                    due = began + settings.report_interval * number / agents
                    time.sleep(max(0, due - time.monotonic()))
                    sent.append(pool.submit(send, endpoint.report, report))
                for each in sent:
                    each.result()
    return {"agents": agents, "statements": counts["statements"] / agents}


def _group(members):
    """The mean of some boots into each group, after one that reads the group whole."""
    with _cloud() as cloud:
        client = cloud.client()
        client.fleet_import({"hosts": [workloads.flat_host(n) for n in range(members + 100)]})

        def boot(name, count=1):
            group = {"name": name, "policy": "anti-affinity"}
            if not client.boot(workloads.FLAT_REQUEST | {"group": group, "count": count}).instances:
                raise Wrong(f"a boot into the {name} group failed")

        def rows(name):
            time.sleep(1)  # so that the hosts of the last boots no longer count as just changed
            boot(name)
            with counting() as counts:
                for _ in range(BOOTS):
                    boot(name)
            return counts["rows"] / BOOTS

        for start in range(0, members, 1000):
            boot("large", min(1000, members - start))
        boot("small", SMALL_GROUP)
        return {"members": members, "small": rows("small"), "large": rows("large")}

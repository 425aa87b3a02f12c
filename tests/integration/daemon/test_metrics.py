"""Metrics, alert rules and log lines, with a real Prometheus and promtool."""

import contextlib
import json
import logging
import re
import shutil
import socket
import subprocess
import threading
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from reserver import conf
from reserver.daemon import logs, metrics
from reserver.errors import BadInput
from tests import services
from tests.integration.cloud import QUICK, Process, hosts, running, until
from tests.world import flat, pool, vcpu, vm

ROOT = Path(__file__).parents[3]
ETC = ROOT / "etc/prometheus"


def program(name):
    return shutil.which(name) or services.missing(f"{name} is not installed")


def get(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return response.read().decode()


def watched(world, **options):
    registry, worker = metrics.Registry(), world.workers[0]
    worker.ledger.watchers.append(metrics.Outcomes(registry))
    registry.register(metrics.LedgerGauges(worker.api.overview, **options))
    return lambda name, **labels: registry.get_sample_value(f"reserver_{name}", labels)


@pytest.mark.parametrize(
    "command",
    ["test rules alerts-test.yml placement-alerts-test.yml", "check config prometheus.yml"],
    ids=["rules", "config"],
)
def test_promtool_passes(command):
    line = [program("promtool"), *command.split()]
    done = subprocess.run(line, cwd=ETC, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_pool_has_figures_of_its_own_and_is_no_host(make_world):
    world = make_world(flat(4, 4, aggregates=["shared"]))
    world.admin.fleet_import({"pools": [pool(100)]})
    world.client.boot(vm(30))
    value, disk = watched(world), {"pool": "nfs", "class": "DISK_GB"}
    assert (value("pool_used", **disk), value("pool_capacity", **disk)) == (30, 100)
    assert [value("hosts", cell="", status=each) for each in ("up", "silent")] == [2, 0]


def test_the_figures_follow_boots_a_dead_host_and_a_lost_ledger(make_world):
    world = make_world(flat(4, cell="c1"))
    value = watched(world, cache_seconds=0)
    world.hypervisor.before_acting = lambda _: setattr(world, "ms", world.ms + 250)
    (instance,) = world.client.boot(vcpu(3)).instances
    world.client.boot(vcpu(3))
    assert value("reservations_ended_total", kind="boot", state="committed", cause="") == 1
    assert (
        value("reservations_ended_total", kind="boot", state="reverted", cause="no-capacity") == 1
    )
    assert value("instance_changes_total", state="running") == 1
    assert value("boot_duration_seconds_count") == 1
    assert value("boot_duration_seconds_sum") == pytest.approx(0.25, abs=0.01)
    vcpus = {"cell": "c1", "class": "VCPU"}
    assert (value("resource_used", **vcpus), value("resource_capacity", **vcpus)) == (3, 4)
    assert value("reservations_stuck") == value("hosts", cell="c1", status="silent") == 0

    world.power_off("a")
    world.client.instance_release(instance.id)
    world.run(100)
    assert value("reservations_stuck") == 1
    assert 100 <= value("oldest_stuck_seconds") < 110

    world.workers[0].cut_off = True
    assert (value("ledger_up"), value("reservations_stuck")) == (0, None)
    world.workers[0].cut_off = False
    assert value("ledger_up") == 1


def test_the_figures_follow_the_queue_evictions_bookings_and_maintenance(make_world):
    world = make_world(flat(2))
    value, client = watched(world, cache_seconds=0), world.client
    assert value("evictions_total", cause="preempted") == 0
    assert value("bookings", state="degraded") == value("maintenance_windows", state="stuck") == 0
    assert value("queue_length") == value("queue_head_wait_seconds") == 0

    client.boot(vcpu(2, preemptible=True))
    client.boot(vcpu(2, lifetime=3600))
    assert value("evictions_total", cause="preempted") == value("instances_evicted") == 1

    client.boot(vcpu(queue_for=600, lifetime=60), wait=False)
    world.skip(100)
    assert 100 <= value("queue_head_wait_seconds") < 110
    client.boot(vcpu(queue_for=600, lifetime=60, priority=1), wait=False)
    world.skip(20)
    assert value("queue_length") == 2
    assert 20 <= value("queue_head_wait_seconds") < 30

    client.booking_create("job", vcpu(), start="+1d", duration=60)
    client.maintenance_create("now", "a", start="now", duration=600)
    assert value("bookings", state="upcoming") == value("maintenance_windows", state="stuck") == 1
    world.admin.host_disable("a")
    world.skip(5)
    assert (value("bookings", state="upcoming"), value("bookings", state="degraded")) == (0, 1)


def test_scrapes_share_one_read_and_do_not_hang_with_the_ledger(make_world):
    overview, reads, freed = make_world().admin.overview(), [], threading.Event()

    def read():
        reads.append(freed.wait(60))
        return overview

    gauges = metrics.LedgerGauges(read, cache_seconds=600, timeout_seconds=0.01)

    def up():
        return next(gauges.collect()).samples[0].value

    assert not up()
    assert not up()
    freed.set()
    until(up)
    assert up()
    assert reads == [True]


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(BadInput, match=rf"^\[metrics\] .*port {port}: Address already in use$"):
            metrics.serve(conf.defaults(metrics_port=port))


def test_one_line_tells_how_a_reservation_ended_with_its_text_escaped(make_world, caplog):
    world = make_world(flat(1))
    world.workers[0].ledger.watchers.append(logs.log_state_change)
    caplog.set_level(logging.INFO, logs.LOG.name)
    booted = world.client.boot(vcpu(key="a\nb\x1b[2J"))
    refused = world.client.boot(vcpu())
    first, second = (each.message for each in caplog.records if each.name == logs.LOG.name)
    assert first.startswith(f"reservation {booted.id} is committed: request_id='req-")
    assert first.endswith(r"key='a\nb\x1b[2J'")
    assert refused.id in second
    assert "cause=no-capacity" in second


@contextlib.contextmanager
def prometheus(folder, ports):
    """Gives a function that runs a query."""
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
    config = {
        "global": {"scrape_interval": "2s"},
        "rule_files": [str(ETC / "alerts.yml")],
        "scrape_configs": [{"job_name": "reserver", "static_configs": targets}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/series"]
    line = [program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    server = Process("prometheus", line, folder / "prometheus.log")

    def query(expression):
        port = until(lambda: re.search(r'"Listening on" address=127.0.0.1:(\d+)', server.log()))[1]
        answer = json.loads(get(port, f"/api/v1/query?query={urllib.parse.quote(expression)}"))
        return [float(each["value"][1]) for each in answer["data"]["result"]]

    try:
        until(server.is_ready)
        yield query
    finally:
        server.stop()


def test_a_real_prometheus_scrapes_the_three_daemons(tmp_path):
    program("prometheus")
    on = {"metrics": {"port": 0}}
    # The usual lease, so that cleanup does not take the boot over from a slow worker.
    with running(tmp_path, QUICK | {"reservation": {}}) as cloud:
        agent = cloud.compute("rack", hosts("a", "b"), on)
        daemons = cloud.ready(cloud.worker(settings=on), cloud.cleanup(settings=on), agent)
        ports = [re.search(r"metrics are on 127.0.0.1, port (\d+)", d.log())[1] for d in daemons]
        with prometheus(tmp_path, ports) as query:
            booted = cloud.client().boot(vcpu(3))
            for expression, expected in {
                "up": [1, 1, 1],
                "reserver_ledger_up": [1, 1],
                "reserver_daemons": [1, 1, 1, 1],
                'reserver_hosts{status="up"}': [2, 2],
                'reserver_resource_used{class="VCPU"}': [3, 3],
                "sum(reserver_boot_duration_seconds_count)": [1],
                "reserver_agent_hosts": [2],
                'reserver_agent_orders_total{state="running",outcome="done"} > bool 0': [1],
                "time() - reserver_agent_last_report_timestamp_seconds < bool 60": [1],
            }.items():
                until(lambda e=expression, x=expected: query(e) == x, what=expression)
        assert f"reservation {booted.id} is committed: request_id='req-" in daemons[0].log()
        served = set(re.findall(r"# TYPE (reserver_\w+)", "".join(get(p, "/") for p in ports)))
    assert set(re.findall(r"reserver_\w+", (ETC / "alerts.yml").read_text())) <= served
    assert [
        n for n in served if f"``{n}``" not in (ROOT / "doc/operate/monitoring.rst").read_text()
    ] == []

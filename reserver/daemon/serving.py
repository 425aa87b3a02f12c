"""Each daemon's main loop: wait for what it needs, serve until told to stop, and stop cleanly."""

import contextlib
import datetime
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from typing import TYPE_CHECKING

from reserver.compute.driver import Driver
from reserver.compute.journal import Journal
from reserver.conf import Settings
from reserver.daemon import metrics, threads
from reserver.daemon.heartbeat import Heartbeat
from reserver.daemon.logs import log_state_change
from reserver.model.specs.host import Host
from reserver.model.storage.records import NotificationRecord
from reserver.rpc import callers, endpoints
from reserver.rpc.background import in_background, keep_trying
from reserver.rpc.bus import Bus
from reserver.rpc.callers import Buses
from reserver.rpc.rabbit.server import Server

if TYPE_CHECKING:
    from reserver.worker.service import Service

LOG = logging.getLogger(__name__)

_GRACE_SECONDS = 3
_NOTIFY_SECONDS = 0.2
_WATCH_SECONDS = 0.5
_API_THREADS, _REPORT_THREADS, _AGENT_THREADS = 256, 64, 8


def run_worker(settings: Settings, stop: threading.Event) -> None:
    from reserver.worker.runtime.timeouts import Timeouts

    buses = Buses(settings)
    main = buses.of(None)
    _check_log_ins(buses.all.values())
    service = _service("worker", settings, buses, min(1, settings.interval))
    service.api.policy.load()
    _serve_metrics(service, settings)
    public, for_agents = endpoints.of_worker(
        service.api, service.ledger, Timeouts.of(settings).late_ms
    )
    heartbeat = Heartbeat(service, "worker")
    if keep_trying(service.ledger.now, stop):
        _start_periodic_tasks("worker", service, heartbeat, main, settings, stop)
        while _until(lambda: not heartbeat.overdue, stop):
            paused = threading.Event()
            servers = _Servers(settings.host, paused)
            for bus in buses.all.values():
                servers.start(bus, callers.REPORTS, for_agents, _REPORT_THREADS)
            servers.start(main, callers.WORKERS, public, _API_THREADS, f"{service.name} is ready")
            # Workers share their queues, so the calls that this one leaves go to the others.
            if _until(lambda: heartbeat.overdue, stop):
                line = "%s takes no calls until it can run flows and write to the ledger again"
                LOG.error(line, service.name)
            else:
                service.stop_waiting()
            paused.set()
            servers.stop()
        heartbeat.withdraw()
    service.close(_GRACE_SECONDS)
    buses.close()


def run_cleanup(settings: Settings, stop: threading.Event) -> None:
    buses = Buses(settings)
    main = buses.of(None)
    _check_log_ins(buses.all.values())
    service = _service("cleanup", settings, buses, settings.interval)
    _serve_metrics(service, settings)
    heartbeat = Heartbeat(service, "cleanup")
    if keep_trying(service.ledger.now, stop):
        _start_periodic_tasks("cleanup", service, heartbeat, main, settings, stop)
        LOG.info("%s is ready", service.name)
        stop.wait()
        heartbeat.withdraw()
    service.close(_GRACE_SECONDS)
    buses.close()


def clean_once(settings: Settings) -> None:
    if settings.transport_url is None:
        from reserver.rpc.embedded import Embedded

        with contextlib.closing(Embedded(settings)) as embedded:
            embedded.clean_up()
        return
    with contextlib.closing(Buses(settings)) as buses:
        service = _service("cleanup", settings, buses, None)
        try:
            service.settle()
            while service.archive() or (
                service.ledger.notifies and _notify(service, buses.of(None), settings)
            ):
                pass
        finally:
            service.close(_GRACE_SECONDS)


def run_agent(
    name: str,
    specs: Mapping[str, Host],
    driver: Driver,
    bus: Bus,
    settings: Settings,
    meters: metrics.AgentMeters,
    stop: threading.Event,
) -> None:
    # The timeout is short enough that a report lost with its worker does not make the host silent.
    reporter = callers.BusReporter(bus, min(20, max(3, settings.service_down_time / 3)))
    _check_log_ins([bus])
    journal = Journal(settings.agent_path(name))
    agent = metrics.MeteredAgent(meters, name, specs, journal, driver, reporter)

    def report_while(condition: Callable[[], bool]) -> None:
        reported_at = time.monotonic()
        while condition() and not stop.wait(0.1):
            due = time.monotonic() - reported_at >= settings.report_interval
            if due or agent.wants_report.is_set():
                reported_at = time.monotonic()
                # A report that no worker will answer must not keep the agent from stopping.
                report = in_background(keep_trying, agent.report, stop)
                while not stop.is_set():
                    if futures.wait([report], 0.1).done:
                        report.result()
                        break

    def can_serve(servers: _Servers) -> bool:
        return servers.listening() and not agent.refused

    def watch() -> None:
        while not stop.wait(_WATCH_SECONDS):
            agent.watch()

    watching = threads.start("watch", watch)
    keep_trying(agent.register, stop)
    while not stop.is_set():
        if not agent.refused:
            # Agents of one name share a queue, so only the one that is accepted listens on it.
            servers, ready = _Servers(name, stop), f"agent {name} is ready, with {len(specs)} hosts"
            servers.start(
                bus, callers.AGENTS, endpoints.AgentEndpoint(agent), _AGENT_THREADS, ready
            )
            # A host whose agent cannot hear orders must look silent.
            while not agent.refused and _until(servers.listening, stop):
                report_while(functools.partial(can_serve, servers))
            servers.stop()
        report_while(lambda: agent.refused)
    watching.join()
    agent.close()


def _start_periodic_tasks(
    role: str,
    service: "Service",
    heartbeat: Heartbeat,
    bus: Bus,
    settings: Settings,
    stop: threading.Event,
) -> None:
    """They run until told to stop. Each has a thread, so that a dead bus delays no other."""
    from reserver.worker.queries import overview

    def repeat(task: Callable[[], object], seconds: float) -> None:
        """A task returns a true value if it has more to do at once."""
        while keep_trying(lambda: stop.wait(0.01 if task() else seconds), stop):
            pass

    service.start()
    threads.start("heartbeat", repeat, heartbeat.beat, overview.BEAT_SECONDS)
    if role == "cleanup":
        threads.start("archive", repeat, service.archive, settings.interval)
    if service.ledger.notifies:
        notify = functools.partial(_notify, service, bus, settings)
        threads.start("notifications", repeat, notify, _NOTIFY_SECONDS)


def _until(condition: Callable[[], bool], stop: threading.Event) -> bool:
    """Wait for the condition. Return False if told to stop first."""
    while not stop.is_set() and not condition():
        stop.wait(0.1)
    return not stop.is_set()


def _notify(service: "Service", bus: Bus, settings: Settings) -> bool:
    from reserver.worker.housekeeping import notifications

    def send(record: NotificationRecord) -> None:
        at = datetime.datetime.fromtimestamp(record.serial / 10**6, datetime.UTC)
        message = {
            "message_id": record.id,
            "publisher_id": f"reserver:{settings.host}",
            "event_type": record.event,
            "priority": "INFO",
            "payload": record.payload,
            "timestamp": at.strftime("%Y-%m-%d %H:%M:%S.%f"),
        }
        bus.notify(settings.notifications_topic, message)

    return notifications.send_some(service.ledger, send, round(settings.lease * 1000))


def _service(role: str, settings: Settings, buses: Buses, sweep: float | None) -> "Service":
    from reserver.worker.runtime.timeouts import Timeouts
    from reserver.worker.service import Service, open_ledger

    timeouts = Timeouts.of(settings)
    link = callers.BusLink(buses, timeouts.order_seconds)
    ledger = open_ledger(settings)
    ledger.watchers.append(log_state_change)
    return Service(role, settings, timeouts, ledger, lambda: link, sweep)


def _serve_metrics(service: "Service", settings: Settings) -> None:
    if settings.metrics_port is not None:
        registry = metrics.serve(settings)
        registry.register(metrics.LedgerGauges(service.api.overview))
        service.ledger.watchers.append(metrics.Outcomes(registry))


def _check_log_ins(buses: Iterable[Bus]) -> None:
    """Each has a thread, so that a dead bus delays no other. A wrong log-in ends the daemon."""
    for bus in buses:
        threads.start("log-in", bus.check_log_in)


class _Servers:
    """RPC servers, each started on its own thread so that a dead bus delays no other."""

    def __init__(self, name: str, stop: threading.Event) -> None:
        self._name, self._stop = name, stop
        self._servers: list[Server] = []

    def listening(self) -> bool:
        return any(each.listening for each in self._servers)

    def start(self, bus: Bus, topic: str, endpoint: object, threads: int, ready: str = "") -> None:
        def serve() -> None:
            self._servers.append(bus.serve(topic, self._name, endpoint, threads))
            if ready:
                LOG.info("%s", ready)

        threading.Thread(target=keep_trying, args=(serve, self._stop), daemon=True).start()

    def stop(self) -> None:
        """Take no more calls and finish those in progress, but do not wait for a dead bus."""
        stopping = [in_background(lambda s: (s.stop(), s.wait()), each) for each in self._servers]
        futures.wait(stopping, _GRACE_SECONDS * 2)

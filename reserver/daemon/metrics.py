"""Prometheus metrics. No label holds an id, a host or a user's text, so the series stay few."""

import collections
import datetime
import logging
import threading
import time
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reserver.compute.agent import Agent
from reserver.conf import Settings
from reserver.errors import BadInput, ReserverError
from reserver.model import validation
from reserver.model.messages import results
from reserver.model.messages.orders import Answer, Order, Wanted
from reserver.model.states import ENDED
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import ReservationRecord

LOG = logging.getLogger(__name__)

Registry = prometheus.CollectorRegistry

_BOOT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_CACHE_SECONDS = 3
_PATIENCE_SECONDS = 8  # Prometheus gives a scrape 10 by default


def serve(settings: Settings) -> Registry:
    """This process's metrics, which are served only if a port is set."""
    registry, address, port = Registry(), settings.metrics_address, settings.metrics_port
    if port is not None:
        prometheus.disable_created_metrics()
        prometheus.ProcessCollector(registry=registry)
        try:
            server, _ = prometheus.start_http_server(port, address, registry)
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or "not an address"
            where = f"{validation.quoted(address)}, port {port}"
            raise BadInput(f"[metrics] address and port: cannot listen on {where}: {why}") from None
        LOG.info("metrics are on %s, port %d", address, server.server_port)
    return registry


class Outcomes:
    """A watcher of the ledger: it counts what this process wrote."""

    def __init__(self, registry: Registry) -> None:
        self._ended = prometheus.Counter(
            "reserver_reservations_ended",
            "Reservations that this process ended.",
            ("kind", "state", "cause"),
            registry=registry,
        )
        self._instances = prometheus.Counter(
            "reserver_instance_changes",
            "Instances that this process put in each state.",
            ("state",),
            registry=registry,
        )
        self._boots = prometheus.Histogram(
            "reserver_boot_duration_seconds",
            "From a boot's acceptance to its commit, queueing and a caller's hold included.",
            buckets=_BOOT_BUCKETS,
            registry=registry,
        )
        # Looking a series up by its labels costs more than counting does.
        self._counts: dict[object, Callable[[], None]] = {}
        self._ended.labels("boot", "committed", "")

    def __call__(self, news: StateChange) -> None:
        record = news.record
        if not isinstance(record, ReservationRecord):
            self._count(self._instances, (record.state,))
        elif record.state in ENDED:
            self._count(self._ended, (record.kind, record.state, record.cause or ""))
            if record.kind == "boot" and record.state == "committed":
                self._boots.observe(max(0, record.since - record.created_at) / 1000)

    def _count(self, counter: prometheus.Counter, labels: tuple[str, ...]) -> None:
        if (count := self._counts.get(labels)) is None:
            count = self._counts[labels] = counter.labels(*labels).inc
        count()


class LedgerGauges(Collector):
    """The whole installation. A ledger that is down or hangs is a figure, not a failed scrape."""

    def __init__(
        self,
        overview: Callable[[], results.Overview],
        cache_seconds: float = _CACHE_SECONDS,
        patience_seconds: float = _PATIENCE_SECONDS,
    ) -> None:
        self._overview, self._cache, self._patience = overview, cache_seconds, patience_seconds
        self._lock = threading.Lock()
        self._reading: threading.Thread | None = None
        self._latest: results.Overview | None = None
        self._fresh_until = 0.0

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            reading = self._reading
            if not reading or not (reading.is_alive() or time.monotonic() < self._fresh_until):
                reading = self._reading = threading.Thread(target=self._read, daemon=True)
                reading.start()
        reading.join(self._patience)
        latest = None if reading.is_alive() else self._latest
        yield _gauge("ledger_up", "Whether this process can read the ledger.", latest is not None)
        if latest is not None:
            yield from _gauges(latest)

    def _read(self) -> None:
        try:
            self._latest = self._overview()
        except Exception as error:
            self._latest = None
            fault = not isinstance(error, ReserverError)
            LOG.warning("no figures from the ledger: %s", error, exc_info=fault)
        self._fresh_until = time.monotonic() + self._cache


def _gauges(overview: results.Overview) -> Iterator[Metric]:
    moment = datetime.datetime.fromisoformat
    since = [moment(each.waiting.since) for each in overview.oldest_stuck if each.waiting]
    age = max(0, (moment(overview.at) - min(since)).total_seconds()) if since else 0
    alive = collections.Counter(each.role for each in overview.daemons if each.alive)
    cells = {each.name or "": each for each in overview.cells}
    yield _gauge("reservations_stuck", "Stuck reservations, counted up to 1000.", overview.stuck)
    yield _gauge("oldest_stuck_seconds", "The longest wait among the oldest stuck ones.", age)
    yield _gauge("unsent_notifications", "Stored and not yet sent.", overview.unsent_notifications)
    yield _table(
        "reservations",
        "Reservations that are not yet archived.",
        ("state",),
        overview.reservations.items(),
    )
    yield _table(
        "daemons",
        "Daemons with a recent heartbeat.",
        ("role",),
        ((role, alive[role]) for role in ("worker", "cleanup")),
    )
    statuses = ("up", "silent", "disabled", "fenced")
    yield _table(
        "hosts",
        "Hosts in the ledger.",
        ("cell", "status"),
        ((name, s, cell.hosts.get(s, 0)) for name, cell in cells.items() for s in statuses),
    )
    for field, about in ("used", "What claims hold."), ("capacity", "What hosts offer."):
        rows = ((n, *each) for n, cell in cells.items() for each in getattr(cell, field).items())
        yield _table(f"resource_{field}", about, ("cell", "class"), rows)


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"reserver_{name}", about, value)


def _table(name: str, about: str, labels: Sequence[str], rows: Iterable[Sequence[Any]]) -> Metric:
    family = GaugeMetricFamily(f"reserver_{name}", about, labels=labels)
    for *values, amount in rows:
        family.add_metric(values, amount)
    return family


class AgentMeters:
    """Shared by the agents of one process: a simulator has one for each bus."""

    def __init__(self, registry: Registry) -> None:
        orders = prometheus.Counter(
            "reserver_agent_orders",
            "Orders from workers, by the state asked for and the answer.",
            ("state", "outcome"),
            registry=registry,
        )
        self.orders = {
            (state, outcome): orders.labels(state, outcome)
            for state in typing.get_args(Wanted)
            for outcome in ("done", "refused", "stale")
        }
        self.hosts = prometheus.Gauge(
            "reserver_agent_hosts", "Hosts that this process serves.", registry=registry
        )
        self.reported_at: dict[str, float] = {}
        prometheus.Gauge(
            "reserver_agent_last_report_timestamp_seconds",
            "When a worker last answered a report; 0 if none has.",
            registry=registry,
        ).set_function(lambda: min(list(self.reported_at.values()), default=0))


class MeteredAgent(Agent):
    def __init__(self, meters: AgentMeters, *parts: Any) -> None:
        super().__init__(*parts)
        self._meters = meters
        meters.hosts.inc(len(self._specs))
        meters.reported_at[self.name] = 0

    def execute(self, orders: Sequence[Order]) -> list[Answer]:
        answers = super().execute(orders)
        for order, answer in zip(orders, answers, strict=True):
            self._meters.orders[order.state, answer.outcome].inc()
        return answers

    def register(self, hosts: Iterable[str] | None = None) -> None:
        super().register(hosts)
        self._meters.reported_at[self.name] = time.time()

    def report(self, hosts: Iterable[str] | None = None) -> None:
        super().report(hosts)
        self._meters.reported_at[self.name] = time.time()

"""Prometheus metrics. No label holds an id, a host or a user's text, so the series stay few."""

import collections
import datetime
import functools
import logging
import threading
import time
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, Generic, TypeVar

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
from reserver.model.storage.records import Eviction, ReservationRecord
from reserver.rpc.background import in_background

LOG = logging.getLogger(__name__)

T = TypeVar("T")
Registry = prometheus.CollectorRegistry

_BOOT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_CACHE_SECONDS = 3
_TIMEOUT_SECONDS = 8  # Prometheus gives a scrape 10 by default


def serve(settings: Settings) -> Registry:
    """Make this process's registry of metrics, and serve it if a port is set."""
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
    """Watches the ledger, and counts the changes of state that this process wrote."""

    def __init__(self, registry: Registry) -> None:
        about = "Reservations that this process ended."
        self._ended = counter(registry, "reservations_ended", about, "kind", "state", "cause")
        about = "Instances that this process put in each state."
        self._instances = counter(registry, "instance_changes", about, "state")
        about = "Instances that this process marked for eviction."
        self._evictions = counter(registry, "evictions", about, "cause")
        self._boots = prometheus.Histogram(
            "reserver_boot_duration_seconds",
            "From a boot's acceptance to its commit, queueing and a caller's hold included.",
            buckets=_BOOT_BUCKETS,
            registry=registry,
        )
        self._ended("boot", "committed", "")  # so that these series exist from the start
        for cause in typing.get_args(typing.get_type_hints(Eviction)["cause"]):
            self._evictions(cause)

    def __call__(self, change: StateChange) -> None:
        record = change.record
        if not isinstance(record, ReservationRecord):
            if change.event == "update":
                self._instances(record.state).inc()
            elif change.event == "evicting" and record.eviction:
                self._evictions(record.eviction.cause).inc()
        elif record.state in ENDED:
            self._ended(record.kind, record.state, record.cause or "").inc()
            if record.kind == "boot" and record.state == "committed":
                self._boots.observe(max(0, record.since - record.created_at) / 1000)


def counter(registry: Registry, name: str, about: str, *labels: str) -> Callable[..., Any]:
    """Return a function from label values to their series. It caches, since look-ups are slow."""
    family = prometheus.Counter(f"reserver_{name}", about, labels, registry=registry)
    return functools.cache(family.labels)


class LedgerUp(Collector, Generic[T]):
    """Runs a query at a scrape. If the ledger is down or hangs, its gauge is 0."""

    name = "ledger_up"

    def __init__(
        self,
        query: Callable[[], T],
        cache_seconds: float = _CACHE_SECONDS,
        timeout_seconds: float = _TIMEOUT_SECONDS,
    ) -> None:
        self._query, self._cache, self._timeout = query, cache_seconds, timeout_seconds
        self._lock = threading.Lock()
        self._reading: futures.Future[T | None] | None = None
        self._fresh_until = 0.0

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            reading = self._reading
            if not reading or (reading.done() and time.monotonic() >= self._fresh_until):
                reading = self._reading = in_background(self._read)
        latest = reading.result() if futures.wait([reading], self._timeout).done else None
        yield _gauge(self.name, "Whether this process can read the ledger.", latest is not None)
        if latest is not None:
            yield from self._more(latest)

    def _more(self, latest: T) -> Iterable[Metric]:
        return ()

    def _read(self) -> T | None:
        try:
            return self._query()
        except Exception as error:
            fault = not isinstance(error, ReserverError)
            LOG.warning("cannot read the ledger for metrics: %s", error, exc_info=fault)
            return None
        finally:
            self._fresh_until = time.monotonic() + self._cache


class LedgerGauges(LedgerUp[results.Overview]):
    """Adds the whole installation's gauges."""

    def _more(self, latest: results.Overview) -> Iterable[Metric]:
        return _gauges(latest)


def _gauges(overview: results.Overview) -> Iterator[Metric]:
    moment = datetime.datetime.fromisoformat
    since = [moment(each.waiting.since) for each in overview.oldest_stuck if each.waiting]
    age = max(0, (moment(overview.at) - min(since)).total_seconds()) if since else 0
    alive = collections.Counter(each.role for each in overview.daemons if each.alive)
    cells = {each.name or "": each for each in overview.cells}
    yield _gauge("reservations_stuck", "Stuck reservations, counted up to 1000.", overview.stuck)
    yield _gauge("oldest_stuck_seconds", "The longest wait among the oldest stuck ones.", age)
    yield _gauge("unsent_notifications", "Stored and not yet sent.", overview.unsent_notifications)
    states = overview.reservations.items()
    yield _table("reservations", "Reservations that are not yet archived.", ("state",), states)
    roles = [(role, alive[role]) for role in ("worker", "cleanup")]
    yield _table("daemons", "Daemons with a recent heartbeat.", ("role",), roles)
    yield from _time_gauges(overview)
    if nova := overview.external:
        counts = [("server", nova.servers), ("migration", nova.migrations)]
        yield _table("consumers", "What holds room on external hosts.", ("kind",), counts)
    statuses = ("up", "silent", "disabled", "fenced")
    hosts = [(name, s, cell.hosts.get(s, 0)) for name, cell in cells.items() for s in statuses]
    yield _table("hosts", "Hosts in the ledger.", ("cell", "status"), hosts)
    for field, about in ("used", "What claims hold."), ("capacity", "What hosts offer."):
        rows = ((n, *each) for n, cell in cells.items() for each in getattr(cell, field).items())
        yield _table(f"resource_{field}", about, ("cell", "class"), rows)
    for field, about in (
        ("used", "What claims hold in a pool."),
        ("capacity", "What a pool offers."),
    ):
        rows = ((p.name, *each) for p in overview.pools for each in getattr(p, field).items())
        yield _table(f"pool_{field}", about, ("pool", "class"), rows)


def _time_gauges(overview: results.Overview) -> Iterator[Metric]:
    moment, head = datetime.datetime.fromisoformat, overview.queue_head
    since = head.waiting.since if head and head.waiting else overview.at
    waited = max(0, (moment(overview.at) - moment(since)).total_seconds())
    yield _gauge("queue_length", "Requests that wait for room or quota.", overview.queued)
    yield _gauge("queue_head_wait_seconds", "How long the first in the queue has waited.", waited)
    yield _gauge("instances_evicted", "Evicted instances, counted up to 1000.", overview.evicted)
    for name, about, counts in (
        ("bookings", "Bookings that are not yet archived.", overview.bookings),
        ("maintenance_windows", "Windows that are not yet archived.", overview.maintenance),
    ):
        yield _table(name, about, ("state",), counts.items())


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"reserver_{name}", about, value)


def _table(name: str, about: str, labels: Sequence[str], rows: Iterable[Sequence[Any]]) -> Metric:
    family = GaugeMetricFamily(f"reserver_{name}", about, labels=labels)
    for *values, amount in rows:
        family.add_metric(values, amount)
    return family


class AgentMeters:
    """The metrics of all the agents in one process. A simulator runs an agent for each bus."""

    def __init__(self, registry: Registry) -> None:
        about = "Orders from workers, by the state asked for and the answer."
        self.orders = counter(registry, "agent_orders", about, "state", "outcome")
        for state in typing.get_args(Wanted):
            for outcome in ("done", "refused", "stale"):
                self.orders(state, outcome)  # so that each series exists from the start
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
            self._meters.orders(order.state, answer.outcome).inc()
        return answers

    def register(self, hosts: Iterable[str] | None = None) -> None:
        super().register(hosts)
        self._note_report()

    def report(self, hosts: Iterable[str] | None = None) -> None:
        super().report(hosts)
        self._note_report()

    def _note_report(self) -> None:
        if not self.refused:
            self._meters.reported_at[self.name] = time.time()

"""The metrics of all the daemon's processes. Each counts in a file, and a scrape sums the files."""

import functools
import os

import prometheus_client as prometheus
from prometheus_client import multiprocess, values

from reserver.daemon import metrics
from reserver.ledger.store import Ledger

_METHODS = {"GET", "HEAD", "PUT", "POST", "DELETE", "PATCH", "OPTIONS"}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class _LedgerUp(metrics.LedgerUp[int]):
    name = "placement_ledger_up"  # the alerts take `ledger_up` for a sign of a worker or cleanup


class Meters:
    def __init__(self, folder: str) -> None:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        values.ValueClass = values.get_value_class()  # it read the variable when it was imported
        own, summed = metrics.Registry(), metrics.Registry()
        about = "Calls to the Placement API. The route is empty if the call did not reach one."
        self._calls = metrics.counter(own, "placement_calls", about, "route", "method", "status")
        seconds = prometheus.Histogram(
            "reserver_placement_call_duration_seconds",
            "From a call's headers to the start of its answer.",
            ("route", "method"),
            buckets=_BUCKETS,
            registry=own,
        )
        self._seconds = functools.cache(seconds.labels)
        self._outcomes = metrics.Outcomes(own)
        multiprocess.MultiProcessCollector(summed, folder)
        self._summed = summed
        self.scrape = prometheus.make_wsgi_app(summed)

    def watch(self, ledger: Ledger) -> None:
        """Each process calls this once, with its own ledger."""
        ledger.watchers.append(self._outcomes)
        self._summed.register(_LedgerUp(lambda: ledger.read(lambda reader: reader.now())))

    def observe(self, route: str, method: str, status: str, seconds: float) -> None:
        method = method if method in _METHODS else "other"
        self._calls(route, method, status).inc()
        self._seconds(route, method).observe(seconds)

"""The calling side of each RPC: clients to workers, workers to agents, and agents to workers."""

import collections
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec
import tenacity

from reserver.conf import Settings
from reserver.errors import BadInput, ReserverError
from reserver.model import limits
from reserver.model.messages.orders import Answer, Order, Report, ReportReply
from reserver.model.storage.records import Route
from reserver.rpc import chunks
from reserver.rpc.background import in_background
from reserver.rpc.bus import Bus, Unanswered
from reserver.rpc.rabbit.broker import HEARTBEAT_SECONDS

WORKERS = "reserver"
AGENTS = "reserver-compute"
REPORTS = "reserver-reports"

_ANSWER_SECONDS = 7
# These calls take longer as the fleet or the ledger grows, so each has its own limit in seconds.
_SLOW = {
    "fleet_import": 600,
    "fleet_export": 300,
    "fleet_exported": 300,
    "host_set": 300,
    "audit": 600,
    "flavor_import": 60,
    "check": 60,
    "submit": 60,
    "list": 60,
    "show_many": 60,
    "evacuate": 120,
    "instance_move": 120,
    "rebalance": 600,
    "resilience": 600,
    "instance_log": 60,
    "instance_adopt": 120,
}
_CALLS_TO_AN_AGENT = 4
_CALLS_TO_A_BUS = 256


class BusChannel:
    """Sends a client's calls to the workers. Every call is idempotent, so a lost one is retried."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._answered = False

    def call(self, context: dict[str, Any], method: str, arguments: dict[str, Any]) -> Any:
        try:
            size = len(msgspec.json.encode(arguments))
        except (TypeError, ValueError, RecursionError, OverflowError) as error:
            raise BadInput(f"{method}: an argument cannot be sent: {error}") from None
        if size > limits.CALL_BYTES:
            raise BadInput(
                f"{method}: its arguments are over {limits.CALL_BYTES >> 20} MiB as JSON"
            )
        send = functools.partial(self._send, context | {chunks.KEY: True})
        return chunks.call(send, method, arguments)

    def close(self) -> None:
        self._bus.close()

    def _send(self, context: dict[str, Any], method: str, arguments: dict[str, Any]) -> Any:
        seconds = _SLOW.get(method, _ANSWER_SECONDS)
        # A slow call that died with its worker is noticed as soon as any other.
        heartbeat = _ANSWER_SECONDS if method in _SLOW else None
        send = functools.partial(self._bus.call, WORKERS, None, context, method)
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unanswered),
            # Try for longer once any call on this channel has shown that a worker is alive.
            stop=lambda state: state.attempt_number >= (4 if self._answered else 2),
            reraise=True,
        )
        try:
            result = retry(send, arguments, seconds, heartbeat)
        except Unanswered as error:
            advice = "`reserver status` shows whether a worker is dead or the database hangs"
            raise Unanswered(f"{error}, but the call may still run; {advice}") from None
        self._answered = True
        return result


class BusReporter:
    """Sends an agent's reports to the workers."""

    def __init__(self, bus: Bus, seconds: float) -> None:
        self._bus, self._seconds = bus, seconds

    def register(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        return self._call("register", agent, reports)

    def report(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        return self._call("report", agent, reports)

    def _call(self, method: str, agent: str, reports: list[Report]) -> list[ReportReply]:
        arguments = {"agent": agent, "reports": msgspec.to_builtins(reports)}
        reply = chunks.call(self._send, method, arguments)
        return msgspec.convert(reply, list[ReportReply])

    def _send(self, method: str, arguments: dict[str, Any]) -> Any:
        return self._bus.call(REPORTS, None, {chunks.KEY: True}, method, arguments, self._seconds)


class Buses:
    """One Bus for each distinct URL in the settings, all of which it checks."""

    def __init__(self, settings: Settings) -> None:
        urls = {f"cell_{cell}": url for cell, url in settings.cell_urls.items()}
        self._settings = settings
        self.all: dict[str, Bus] = {}
        # Both ends give up a half-open connection within three heartbeats, which leaves time to
        # connect again and report before a host is silent.
        heartbeat = min(max(3, int(settings.service_down_time / 6)), HEARTBEAT_SECONDS)
        for section, url in ({"DEFAULT": settings.transport_url} | urls).items():
            try:
                if url and url not in self.all:
                    self.all[url] = Bus(url, settings.files, heartbeat=heartbeat)
                    self.all[url].check_settings()
            except BadInput as error:
                where = f"[{section}] " if str(error).startswith("transport_url") else ""
                raise BadInput(f"{where}{error}") from None

    def of(self, cell: str | None) -> Bus:
        url = self._settings.bus_of(cell)
        if url is None:
            own = f", or [cell_{cell}] transport_url for that cell's hosts" if cell else ""
            raise BadInput(
                f"[DEFAULT] transport_url: this program needs a message bus; set it{own}"
            )
        return self.all[url]

    def close(self) -> None:
        for bus in self.all.values():
            bus.close()


Reply = Callable[[list[Answer] | str], None]


class BusLink:
    """Sends orders to agents. Each bus has its own threads, so a dead cell delays no other."""

    def __init__(self, buses: Buses, seconds: float) -> None:
        self._buses, self._seconds = buses, seconds
        self._lock = threading.Lock()
        self._calls: collections.Counter[object] = collections.Counter()  # by bus, and by agent
        self._waiting: dict[Bus, collections.deque[tuple[float, str, list[Order], Reply]]] = {
            bus: collections.deque() for bus in buses.all.values()
        }

    def send(self, route: Route, orders: list[Order], reply: Reply) -> None:
        if route.agent is None:
            reply("no reserver-compute has registered it")
            return
        bus = self._buses.of(route.cell)
        with self._lock:
            self._waiting[bus].append((time.monotonic(), route.agent, orders, reply))
            self._dispatch(bus)

    def _dispatch(self, bus: Bus) -> None:
        waiting = self._waiting[bus]
        for _ in range(len(waiting)):
            queued_at, agent, orders, reply = item = waiting.popleft()
            if time.monotonic() - queued_at > self._seconds:
                reply("earlier orders are still unanswered")
            elif self._calls[agent] >= _CALLS_TO_AN_AGENT or self._calls[bus] >= _CALLS_TO_A_BUS:
                waiting.append(item)
            else:
                self._calls.update((agent, bus))
                # The callback has an unexpected error logged.
                call = in_background(self._call, bus, agent, orders, reply)
                call.add_done_callback(Future.result)

    def _call(self, bus: Bus, agent: str, orders: list[Order], reply: Reply) -> None:
        try:
            arguments = {"orders": msgspec.to_builtins(orders)}
            answers = bus.call(AGENTS, agent, {}, "obey", arguments, self._seconds)
            reply(msgspec.convert(answers, list[Answer]))
        except (ReserverError, msgspec.ValidationError) as error:
            reply(str(error))
        finally:
            with self._lock:
                self._calls.subtract((agent, bus))
                self._dispatch(bus)

"""Checks each part of an installation separately, so that no fault hides another."""

import contextlib
import re
import time
from collections.abc import Callable
from concurrent import futures
from typing import TYPE_CHECKING, Any

import msgspec

from reserver.conf import Settings
from reserver.errors import BadInput, ReserverError, Unavailable
from reserver.model.messages.results import Overview, View
from reserver.rpc.background import in_background

if TYPE_CHECKING:
    from reserver.rpc.bus import Bus

OK, FAILED, NOT_NEEDED, UNKNOWN = "ok", "failed", "not needed", "unknown"

_PING_SECONDS, _READ_SECONDS, _ALL_SECONDS = 3, 5, 9
# The ledger's errors cross the bus as text. Those about its schema end with the remedy.
_WRONG_SCHEMA = re.compile(r"(.*): (run `reserver db upgrade`|upgrade Reserver)")
_READ_ONLY = re.compile(r"the ledger at .* is read-only: .*")
# Workers take calls in turn, so several calls reach several workers.
_MOST_PINGS, _PINGING_SECONDS = 16, 1


class Check(View, frozen=True):
    check: str
    status: str
    detail: str
    help: str | None = None


class _Probe:
    """One call, made in the background so that a server that hangs cannot block the command."""

    def __init__(self, what: str, ask: Callable[[], Any]) -> None:
        self._what, self._deadline = what, time.monotonic() + _ALL_SECONDS
        self._future = in_background(ask)

    def answer(self) -> Any:
        """Return the call's result, or else a ReserverError."""
        if not futures.wait([self._future], max(self._deadline - time.monotonic(), 0)).done:
            return Unavailable(f"{self._what} did not answer within {_ALL_SECONDS} s")
        error = self._future.exception()
        if error and not isinstance(error, ReserverError):  # its message may quote a password
            return Unavailable(f"{self._what}: {type(error).__name__}")
        return error or self._future.result()


def checks(settings: Settings) -> list[Check]:
    """Check the database, the schema, the bus, each cell's own bus, the workers and cleanup."""
    if settings.transport_url is None:
        return _embedded(settings)
    # Imported before any thread starts, and outside the time allowed.
    from reserver.rpc.bus import Bus

    urls = {"bus": settings.transport_url}
    urls |= {f"bus of {cell}": url for cell, url in settings.cell_urls.items()}
    buses = {name: Bus(url, settings.files) for name, url in urls.items()}
    try:
        return _over_buses(settings, buses)
    finally:
        for bus in buses.values():
            bus.close()


def _embedded(settings: Settings) -> list[Check]:
    name, reading, writing = _ask_ledger(settings)
    seen = reading.answer()
    bus = Check("bus", NOT_NEEDED, "no transport_url is set, so each command runs embedded")
    if isinstance(seen, Overview) and any(each.alive for each in seen.daemons):
        detail = "daemons serve this ledger, but no transport_url is set"
        bus = Check("bus", FAILED, detail, "set [DEFAULT] transport_url as they have it")
    return [
        *_ledger(seen, name, writing.answer()),
        bus,
        Check("workers", NOT_NEEDED, "each command does its own work"),
        Check("cleanup", NOT_NEEDED, "each command first does what is due"),
    ]


def _over_buses(settings: Settings, buses: dict[str, "Bus"]) -> list[Check]:
    where, direct, writing = _ask_ledger(settings) if settings.connection else ("", None, None)
    connections = {name: _Probe(bus.name, bus.connect) for name, bus in buses.items()}
    ping = _Probe("a worker", lambda: _ping(buses["bus"]))
    overview = _Probe("the workers' ledger", lambda: _overview(buses["bus"]))
    working = _Probe("a worker", lambda: _try_workers(buses["bus"]))

    rows = [_bus(name, buses[name], probe.answer()) for name, probe in connections.items()]
    unanswered = ping.answer() if rows[0].status == OK else None
    theirs = overview.answer() if rows[0].status == OK and not unanswered else None
    unfit = working.answer() if theirs else None
    own = direct.answer() if direct else None
    seen = next((each for each in (own, theirs) if isinstance(each, Overview)), None)

    if rows[0].status != OK:
        beating = f"; {_alive(seen, 'worker')} alive by heartbeat" if seen else ""
        workers = Check("workers", UNKNOWN, f"they cannot be asked without the bus{beating}")
    elif unanswered:
        workers = Check("workers", FAILED, str(unanswered), "start reserver-worker, or see its log")
    elif isinstance(theirs, Overview) and unfit:
        workers = Check("workers", FAILED, str(unfit), "see the workers' logs")
    elif isinstance(theirs, Overview):
        count = _alive(theirs, "worker")
        workers = Check("workers", OK, f"one answered; {count} alive by heartbeat")
    elif isinstance(own, Overview):
        advice = "check [database] connection where the workers run"
        workers = Check("workers", FAILED, f"one answered, but: {theirs}", advice)
    else:
        detail = "one answered, but it cannot read the ledger"
        workers = Check("workers", FAILED, detail, "repair the database or its schema first")
    # The workers' word counts most, since an operator may be given a replica to read.
    unwritable = writing.answer() if writing and not theirs else unfit
    read, source = (own, where) if direct else (theirs, "a worker reads it")
    ledger = _ledger(read, source, unwritable)
    return [*ledger, *rows, workers, _cleanup(seen)]


def _ask_ledger(settings: Settings) -> tuple[str, _Probe, _Probe]:
    """The ledger's name, a read of its overview, and a trial write."""
    from reserver.worker.queries import overview
    from reserver.worker.runtime.timeouts import Timeouts
    from reserver.worker.service import open_ledger

    reading, writing = open_ledger(settings), open_ledger(settings)

    def read() -> Overview:
        with contextlib.closing(reading):
            return reading.read(lambda reader: overview.overview(reader, Timeouts.of(settings)))

    def write() -> None:
        with contextlib.closing(writing):
            writing.check_writable()

    name = reading.database.name
    return name, _Probe(f"the ledger at {name}", read), _Probe(f"the ledger at {name}", write)


def _ping(bus: "Bus") -> None:
    """A worker refuses a call that lacks its argument at once, even if its database hangs."""
    from reserver.rpc.callers import WORKERS

    with contextlib.suppress(BadInput):
        bus.call(WORKERS, None, {}, "show", {}, _PING_SECONDS)


def _try_workers(bus: "Bus") -> None:
    """Raise if a worker takes calls although it cannot run flows or write to the ledger."""
    from reserver.rpc.bus import Unanswered
    from reserver.rpc.callers import WORKERS

    until = time.monotonic() + _PINGING_SECONDS
    for number in range(_MOST_PINGS):
        if number >= 2 and time.monotonic() > until:
            return
        try:
            bus.call(WORKERS, None, {}, "ping", {}, _READ_SECONDS)
        except Unanswered:
            raise Unavailable(
                f"a worker's flows or its writes to the ledger stood still for {_READ_SECONDS} s"
            ) from None


def _overview(bus: "Bus") -> Overview:
    from reserver.rpc.bus import Unanswered
    from reserver.rpc.callers import WORKERS

    try:
        return msgspec.convert(bus.call(WORKERS, None, {}, "overview", {}, _READ_SECONDS), Overview)
    except Unanswered:
        raise Unavailable(f"a worker could not read the ledger in {_READ_SECONDS} s") from None


def _ledger(
    seen: Overview | ReserverError | None, where: str, unwritable: ReserverError | None
) -> list[Check]:
    if seen is None:
        detail = "no worker could be asked, and [database] connection is not set"
        database = Check("database", UNKNOWN, detail)
    elif isinstance(seen, Overview):
        database = Check("database", OK, where)
        if _READ_ONLY.fullmatch(str(unwritable)):
            advice = "make it writable, or point [database] connection at the primary server"
            database = Check("database", FAILED, str(unwritable), advice)
        return [database, Check("schema", OK, "up to date")]
    elif wrong := _WRONG_SCHEMA.fullmatch(str(seen)):
        remedy = wrong[2].removeprefix("run ").strip("`")
        return [Check("database", OK, where), Check("schema", FAILED, wrong[1], remedy)]
    else:
        advice = "start the database, or correct [database] connection"
        database = Check("database", FAILED, str(seen), advice)
    return [database, Check("schema", UNKNOWN, "the database could not be read")]


def _bus(name: str, bus: "Bus", answer: object) -> Check:
    if isinstance(answer, ReserverError):
        advice = "start RabbitMQ, or correct its transport_url or TLS settings"
        return Check(name, FAILED, str(answer), advice)
    return Check(name, OK, bus.name.removeprefix("the bus at "))


def _cleanup(seen: Overview | None) -> Check:
    if seen is None:
        detail = "its heartbeats are in the ledger, which could not be read"
        return Check("cleanup", UNKNOWN, detail)
    if count := _alive(seen, "cleanup"):
        return Check("cleanup", OK, f"{count} alive by heartbeat")
    last = max((each.seen_at for each in seen.daemons if each.role == "cleanup"), default=None)
    detail = f"its last heartbeat was at {last}" if last else "none is running"
    return Check("cleanup", FAILED, detail, "start reserver-cleanup, or see its log")


def _alive(seen: Overview, role: str) -> int:
    return sum(each.alive for each in seen.daemons if each.role == role)

"""The serving side of each RPC."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import oslo_messaging as messaging

from reserver.compute.agent import Agent, Reporter
from reserver.errors import BadInput, ReserverError
from reserver.model import limits, validation
from reserver.model.messages.guests import Message
from reserver.model.messages.orders import Order, Report
from reserver.model.specs.host import Allocations, checked_host
from reserver.rpc import chunks
from reserver.rpc.bus import VERSION

if TYPE_CHECKING:
    from reserver.ledger.store import Ledger
    from reserver.worker.api.methods import Api

_expected = messaging.expected_exceptions(ReserverError)
# Drivers use these ids in the names of files and domains.
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")


class _Reports(Message, frozen=True):
    agent: str
    reports: list[Report]


class _Orders(Message, frozen=True):
    orders: list[Order]


class _Chunk(Message, frozen=True):
    id: str
    number: chunks.Number = 0
    count: chunks.Number = 0
    text: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9+/=]*\Z")] = ""


class _Endpoint:
    target = messaging.Target(version=VERSION)


class WorkerEndpoint(_Endpoint):
    """The public API, on the topic `reserver`. It has a method for each name in `methods`."""

    def __init__(self, call: Callable[..., Any], methods: tuple[str, ...]) -> None:
        def serve(method: str, context: dict[str, Any], /, **arguments: Any) -> Any:
            return call(context, method, arguments)

        for method in methods:
            setattr(self, method, _expected(functools.partial(serve, method)))


class ReportEndpoint(_Endpoint):
    """What agents call, on their cell's bus."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    @_expected
    def register(self, context: dict[str, Any], /, **arguments: Any) -> Any:
        return msgspec.to_builtins(self._reporter.register(*_checked_reports(arguments)))

    @_expected
    def report(self, context: dict[str, Any], /, **arguments: Any) -> Any:
        return msgspec.to_builtins(self._reporter.report(*_checked_reports(arguments)))


class ChunkingEndpoint(_Endpoint):
    """Serves the methods of one of a worker's endpoints, with arguments and replies of any size."""

    def __init__(self, endpoint: _Endpoint, store: chunks.Store) -> None:
        self._store = store
        for name, method in inspect.getmembers(endpoint, callable):
            if not name.startswith("_") and name != "target":
                setattr(self, name, _expected(functools.partial(self._serve, method)))

    @_expected
    def chunk_put(self, context: dict[str, Any], /, **arguments: Any) -> None:
        chunk = validation.convert(arguments, _Chunk, "arguments")
        self._store.put(chunk.id, chunk.number, chunk.text)

    @_expected
    def chunk_get(self, context: dict[str, Any], /, **arguments: Any) -> str:
        chunk = validation.convert(arguments, _Chunk, "arguments")
        return self._store.get(chunk.id, chunk.number)

    @_expected
    def chunk_drop(self, context: dict[str, Any], /, **arguments: Any) -> None:
        chunk = validation.convert(arguments, _Chunk, "arguments")
        self._store.drop(chunk.id, chunk.count)

    def _serve(self, method: Callable[..., Any], context: dict[str, Any], /, **packed: Any) -> Any:
        arguments = chunks.unpack(packed, self._store)
        reply = method(context, **validation.convert(arguments, dict[str, Any], "arguments"))
        return chunks.pack(reply, self._store) if context.get(chunks.KEY) else reply


class AgentEndpoint(_Endpoint):
    """What workers call. `obey` is the name on the wire for carrying out orders."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    @_expected
    def obey(self, context: dict[str, Any], /, **arguments: Any) -> Any:
        return msgspec.to_builtins(self._agent.execute(_checked_orders(arguments)))


def of_worker(
    api: "Api", ledger: "Ledger", late_ms: int
) -> tuple[ChunkingEndpoint, ChunkingEndpoint]:
    """A worker's endpoint for clients, and its endpoint for agents."""
    # These imports are deferred, so that an agent does not load the ledger.
    from reserver.worker.api import methods
    from reserver.worker.api.chunk_store import ChunkStore
    from reserver.worker.api.report_batches import ReportBatches
    from reserver.worker.hosts.agent_reports import AgentReports

    public = WorkerEndpoint(functools.partial(methods.call, api), methods.METHODS)
    for_agents = ReportEndpoint(ReportBatches(AgentReports(ledger, late_ms)))
    store = ChunkStore(ledger)
    return ChunkingEndpoint(public, store), ChunkingEndpoint(for_agents, store)


def _checked_reports(arguments: dict[str, Any]) -> tuple[str, list[Report]]:
    call = validation.convert(arguments, _Reports, "arguments")
    reports: dict[str, Report] = {}
    for index, report in enumerate(call.reports):
        where = f"reports[{index}]"
        if validation.name(report.host, f"{where}.host") in reports:
            raise BadInput(f"{where}: duplicate host {report.host!r}")
        if report.load is not None and not 0 <= report.load <= 1:
            raise BadInput(f"{where}.load: expected a number from 0 to 1, got {report.load}")
        for guest in report.guests:
            validation.name(guest.claim, f"{where}.guests.claim")
            validation.name(guest.instance, f"{where}.guests.instance")
            validation.whole(guest.version or 0, f"{where}.guests.version", least=-1)
        for other in report.foreign:
            validation.name(other.name, f"{where}.foreign.name")
            if not (_ID.fullmatch(uuid := other.details.uuid or "") and len(uuid) <= 36):
                raise BadInput(f"{where}.foreign.uuid: expected an id")
            _check_amounts(other.details.size, f"{where}.foreign.size")
        for field in ("identity", "next_identity", "location"):
            text = getattr(report, field)
            if text is not None and not (_ID.fullmatch(text) and len(text) <= 36):
                raise BadInput(f"{where}.{field}: expected an id")  # never quote a secret
        for claim in report.other_claims:
            validation.name(claim, f"{where}.other_claims")
        spec = report.spec and checked_host(report.spec, f"{where}.spec")
        if spec and spec.name != report.host:
            raise BadInput(f"{where}.spec: describes {spec.name!r}, not {report.host!r}")
        reports[report.host] = msgspec.structs.replace(report, spec=spec)
    return validation.name(call.agent, "agent", 255), list(reports.values())


def _checked_orders(arguments: dict[str, Any]) -> list[Order]:
    orders = validation.convert(arguments, _Orders, "arguments").orders
    for index, order in enumerate(orders):
        where = f"orders[{index}]"
        for field in ("claim", "instance", "disk", "replaces"):
            if (id := getattr(order, field)) is not None and not _ID.fullmatch(id):
                raise BadInput(f"{where}.{field}: expected an id, got {validation.quoted(id)}")
        for field in ("host", "epoch", "name", "image"):
            if (text := getattr(order, field)) is not None:
                validation.name(text, f"{where}.{field}", limits.IMAGE_LENGTH)
        validation.whole(order.version, f"{where}.version", least=0)
        _check_amounts(order.allocations, f"{where}.allocations")
    return orders


def _check_amounts(allocations: Allocations, where: str) -> None:
    for path, resources in allocations.items():
        validation.name(path, where, limits.NAME_LENGTH + limits.PATH_LENGTH)
        for resource, amount in resources.items():
            validation.name(resource, where, 255)
            # Several parts may draw on one provider.
            validation.whole(amount, where, least=0, most=limits.AMOUNT * limits.ALLOCATION_RATIO)

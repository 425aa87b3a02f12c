"""The serving side of each RPC."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
import oslo_messaging as messaging

from reserver.errors import ReserverError, Unavailable
from reserver.model import checks
from reserver.model.orders import Order, Report
from reserver.rpc.bus import VERSION

if TYPE_CHECKING:
    from reserver.compute.agent import Agent, Upstream

_expected = messaging.expected_exceptions(ReserverError)


class WorkerEndpoint:
    """The public API, topic `reserver`: one method for each of `worker.api.Api`'s."""

    target = messaging.Target(version=VERSION)

    def __init__(self, call: Callable[..., Any], methods: tuple[str, ...]) -> None:
        def serve(method: str, context: dict[str, Any], /, **arguments: Any) -> Any:
            return call(context, method, arguments)

        for method in methods:
            setattr(self, method, _expected(functools.partial(serve, method)))


class ReportEndpoint:
    """What agents call, on their cell's bus."""

    target = messaging.Target(version=VERSION)

    def __init__(self, upstream: "Upstream") -> None:
        self._upstream = upstream

    @_expected
    def register(self, context: dict[str, Any], agent: Any, reports: Any) -> Any:
        return msgspec.to_builtins(self._upstream.register(*_checked(agent, reports)))

    @_expected
    def report(self, context: dict[str, Any], agent: Any, reports: Any) -> Any:
        return msgspec.to_builtins(self._upstream.report(*_checked(agent, reports)))


def _checked(agent: Any, reports: Any) -> tuple[str, list[Report]]:
    return checks.name(agent, "agent", 255), checks.convert(reports, list[Report], "reports")


class AgentEndpoint:
    target = messaging.Target(version=VERSION)

    def __init__(self, agent: "Agent", registered: threading.Event) -> None:
        self._agent, self._registered = agent, registered

    @_expected
    def obey(self, context: dict[str, Any], orders: Any) -> Any:
        # A returning agent reconciles before it serves.
        if not self._registered.wait(5):
            raise Unavailable("its agent is still registering")
        return msgspec.to_builtins(self._agent.obey(checks.convert(orders, list[Order], "orders")))

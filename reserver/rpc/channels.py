"""How a client's calls reach the API: over the bus, or in this process."""

import sys
import threading
from typing import Any, Protocol

from reserver.conf import Settings


class Channel(Protocol):
    def call(self, context: dict[str, Any], method: str, arguments: dict[str, Any]) -> Any: ...

    def close(self) -> None: ...


def from_settings(settings: Settings) -> Channel:
    # The imports in this file are deferred, so that a command loads only the bus or the ledger.
    if settings.transport_url is None:
        from reserver.rpc.embedded import Embedded

        return Embedded(settings)
    return _BusOrLedgerChannel(settings)


def over(transport: Any) -> Channel:
    """Make a channel of a service's oslo.messaging transport. A channel is returned as it is."""
    messaging = sys.modules.get("oslo_messaging")
    if messaging is None or not isinstance(transport, messaging.Transport):
        return transport
    from reserver.rpc.bus import Bus
    from reserver.rpc.callers import BusChannel

    return BusChannel(Bus(transport=transport))


class _BusOrLedgerChannel:
    """Calls the workers, but reads the ledger directly if it can, so reads work without them."""

    # `explain` and the plans are not here, since the workers' scheduler settings decide them.
    _READS = frozenset(
        {"list", "show", "overview", "audit", "instance_list", "instance_show", "quota_show"}
        | {"host_list", "host_show", "fleet_export", "flavor_list", "flavor_show"}
        | {"booking_list", "booking_show", "maintenance_list", "calendar", "usage", "quota_list"}
    )

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._channels: dict[bool, Channel] = {}

    def call(self, context: dict[str, Any], method: str, arguments: dict[str, Any]) -> Any:
        direct = self._settings.connection is not None and method in self._READS
        with self._lock:
            if direct not in self._channels:
                self._channels[direct] = self._open(direct)
            channel = self._channels[direct]
        return channel.call(context, method, arguments)

    def close(self) -> None:
        with self._lock:
            while self._channels:
                self._channels.popitem()[1].close()

    def _open(self, direct: bool) -> Channel:
        if direct:
            from reserver.rpc.embedded import ReadOnlyChannel

            return ReadOnlyChannel(self._settings)
        from reserver.rpc.bus import Bus
        from reserver.rpc.callers import BusChannel

        assert self._settings.transport_url is not None
        return BusChannel(Bus(self._settings.transport_url, self._settings.files))

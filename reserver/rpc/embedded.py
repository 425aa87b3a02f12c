"""Embedded mode: the worker, cleanup and agent code in the caller's process, with no server."""

import functools
from typing import TYPE_CHECKING, Any, NoReturn

from reserver.compute.driver import hypervisor_name
from reserver.conf import Settings
from reserver.errors import BadInput, Unavailable
from reserver.model.messages.orders import EMBEDDED
from reserver.worker.api import methods
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.service import Service, open_ledger

if TYPE_CHECKING:
    from reserver.rpc.local import LocalLink

_SWEEP_SECONDS = 0.25
_GRACE_SECONDS = 60
# These calls continue a command, which has already done the cleanup that was due.
_FOLLOW_UPS = frozenset({"wait", "wait_many", "show_many"})


class ReadOnlyChannel:
    """Answers read-only calls directly from the ledger."""

    def __init__(self, settings: Settings) -> None:
        self._ledger = open_ledger(settings)
        self._api = methods.Api(self._ledger, Timeouts.of(settings), _refuse_flows, settings)

    def call(self, context: dict[str, Any], method: str, arguments: dict[str, Any]) -> Any:
        return methods.call(self._api, context, method, arguments)

    def close(self) -> None:
        self._ledger.close()


class Embedded:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        hypervisor = hypervisor_name(settings)
        self._agent = f"embedded-{hypervisor}" if hypervisor else EMBEDDED
        timeouts = Timeouts.of(settings, never_silent=self._agent == EMBEDDED)
        self._ledger = ledger = open_ledger(settings)
        self._service = Service(
            "embedded", settings, timeouts, ledger, lambda: self._link, _SWEEP_SECONDS
        )
        # A daemon waits for a full disk or a lost database to be mended. A command says so.
        ledger.on_failed_write = self._service.abort
        self._ledger_only = methods.Api(ledger, Timeouts.of(settings), _refuse_flows, settings)

    def call(self, context: dict[str, Any], method: str, arguments: dict[str, Any]) -> Any:
        try:
            return self._call(context, method, arguments)
        except Unavailable:
            self._service.recover()
            raise

    def _call(self, context: dict[str, Any], method: str, arguments: dict[str, Any]) -> Any:
        if method not in _FOLLOW_UPS:
            self._service.recover()
            if self._served_elsewhere():
                return methods.call(self._ledger_only, context, method, arguments)
            self._catch_up()
        if method == "audit" and self._ledger.read(lambda reader: reader.has_own_hosts()):
            self._link.report_all()  # no agent runs between commands to do it
        # The agent is opened first, so that nothing has changed if that fails.
        link = self._link if method in ("host_fence", "host_unfence", "host_rename") else None
        result = methods.call(self._service.api, context, method, arguments)
        if link:
            link.report([arguments.get("new_name") or arguments["name"]])
            self._service.settle()
        return result

    def clean_up(self) -> None:
        if self._served_elsewhere():
            _refuse_flows()
        self._catch_up()
        while self._service.archive():
            pass

    def _served_elsewhere(self) -> bool:
        """Answering in a real host's place would free a share that its guest still uses."""
        return self._ledger.read(lambda reader: reader.has_agent_but([EMBEDDED, self._agent]))

    def _catch_up(self) -> None:
        if self._agent != EMBEDDED:
            self._link.report_if_due()
        self._service.settle()
        self._service.archive()

    def close(self) -> None:
        self._service.close(_GRACE_SECONDS)
        if link := vars(self).pop("_link", None):
            link.close()

    @functools.cached_property
    def _link(self) -> "LocalLink":
        from reserver.rpc.local import LocalLink

        return LocalLink(self._agent, self._settings, self._ledger, self._service.abort)


def _refuse_flows(*_: object) -> NoReturn:
    raise BadInput(
        "[DEFAULT] transport_url: other agents serve this ledger's hosts, and this command needs "
        "their message bus; set it, or the [compute] driver that was used before"
    )

"""The agent of embedded mode, which runs in this process and is called directly."""

import math
from collections.abc import Callable, Collection

from reserver.compute.agent import Agent
from reserver.compute.driver import Driver, hypervisor_name, open_hypervisor
from reserver.compute.journal import Journal
from reserver.compute.simulated import SimulatedDriver
from reserver.conf import Settings
from reserver.errors import Unavailable
from reserver.ledger.store import Ledger
from reserver.model.backends import AGENT
from reserver.model.messages.orders import Answer, Order
from reserver.model.specs import devices
from reserver.model.specs.host import Host
from reserver.model.storage.records import HostRecord, Route
from reserver.worker.hosts.agent_reports import AgentReports

_MAX_REPORTS_IN_A_ROW = 3  # each reply may ask for another report


class LocalLink:
    """Simulates the ledger's hosts or, with a real hypervisor, serves this machine alone."""

    def __init__(
        self, name: str, settings: Settings, ledger: Ledger, abort: Callable[[Unavailable], None]
    ) -> None:
        """`abort` is told when the agent cannot use its files, the ledger or the hypervisor."""
        self._abort = abort
        self._ledger, self._interval = ledger, settings.report_interval
        self._simulated = not hypervisor_name(settings)
        self._specs: dict[str, Host] = {}
        self._reported_at = -math.inf
        folder = settings.agent_path(name)
        driver: Driver
        if self._simulated:
            driver = SimulatedDriver(folder)
        else:
            driver = open_hypervisor(settings)
            self._specs[settings.host] = driver.discover(settings.host)
        self._journal = Journal(folder)
        # No agent runs between commands, so there is no live one to wait for.
        reporter = AgentReports(ledger, late_ms=0)
        self._agent = Agent(name, self._specs, self._journal, driver, reporter)

    def report(self, hosts: Collection[str]) -> None:
        self._load_specs(hosts)
        for _ in range(_MAX_REPORTS_IN_A_ROW):
            self._agent.wants_report.clear()
            self._agent.report(hosts)
            if not self._agent.wants_report.is_set():
                break

    def report_all(self) -> None:
        """Report each host that it has served or that the ledger waits for. The rest are empty."""
        waited_for = self._ledger.read(lambda r: r.hosts_with_due_claims() + r.unreported_hosts())
        if hosts := sorted({*self._journal.hosts(), *waited_for}):
            self.report(hosts)

    def report_if_due(self) -> None:
        if (now := self._ledger.monotonic()) - self._reported_at >= self._interval:
            # Only a registration brings the devices, and no agent starts here to make one.
            known = self._ledger.read(lambda reader: reader.records(HostRecord, self._specs))
            trees = ((name, each.tree, self._specs[name].tree) for name, each in known.items())
            self._agent.register(n for n, old, new in trees if devices.as_found(old, new) != old)
            self.report(list(self._specs))
            self._reported_at = now

    def send(
        self, route: Route, orders: list[Order], reply: Callable[[list[Answer] | str], None]
    ) -> None:
        try:
            self._load_specs({each.host for each in orders})
            answers = self._agent.execute(orders)
            # Commands share the journal's epoch, so this registers only a host that has none.
            pairs = zip(orders, answers, strict=True)
            if stale := [order.host for order, answer in pairs if answer.outcome == "stale"]:
                self._agent.report(stale)
        except Exception as error:  # as on the bus, a fault leaves the orders unanswered
            # A corrupt journal is rebuilt when the orders are sent again.
            if isinstance(error, Unavailable) and not self._journal.is_corrupt:
                self._abort(error)
            reply(f"the agent failed: {error}")
        else:
            reply(answers)

    def close(self) -> None:
        self._agent.close()

    def _load_specs(self, hosts: Collection[str]) -> None:
        if self._simulated:
            found = self._ledger.read(lambda reader: reader.records(HostRecord, hosts))
            found = {n: each for n, each in found.items() if each.agent or not each.is_pool}
            # One may have been simulated here before it became external.
            found = {name: each for name, each in found.items() if each.backend == AGENT}
            self._specs.update({name: each.spec() for name, each in found.items()})
            for name in set(hosts) - found.keys():
                self._specs.pop(name, None)  # or a report would add it to the ledger again

"""Embedded mode's way to its hosts: an agent in this process, called directly."""

import math
from collections.abc import Callable, Collection

from reserver.compute.agent import Agent
from reserver.compute.driver import Driver
from reserver.compute.journal import Journal
from reserver.conf import Settings
from reserver.ledger.store import Ledger
from reserver.model.messages.orders import Answer, Order
from reserver.model.specs.host import Host
from reserver.model.storage.records import HostRecord, Route
from reserver.worker.hosts.agent_reports import AgentReports

_REPORTS = 3  # in a row, at most, when the ledger asks for another


class LocalLink:
    """Simulates whichever hosts the ledger has, or with libvirt serves this machine alone."""

    def __init__(self, name: str, settings: Settings, ledger: Ledger) -> None:
        self._ledger, self._interval = ledger, settings.report_interval
        self._simulated = settings.compute_driver != "libvirt"
        self._books: dict[str, Host] = {}
        self._reported_at = -math.inf
        folder = settings.agent_path(name)
        driver: Driver
        if self._simulated:
            from reserver.compute.simulated import SimulatedDriver

            driver = SimulatedDriver(folder)
        else:
            from reserver.compute.libvirt import LibvirtDriver

            driver = LibvirtDriver(settings)
            self._books[settings.host] = driver.discover(settings.host)
        self._journal = Journal(folder)
        self._agent = Agent(name, self._books, self._journal, driver, AgentReports(ledger))

    def report(self, hosts: Collection[str]) -> None:
        self._open_books(hosts)
        for _ in range(_REPORTS):
            self._agent.wants_report.clear()
            self._agent.report(hosts)
            if not self._agent.wants_report.is_set():
                break

    def report_all(self) -> None:
        """Every host that it has served, or that the ledger waits for. The rest hold nothing."""
        waited_for = self._ledger.read(lambda r: r.hosts_with_due_claims() + r.unreported_hosts())
        if hosts := sorted({*self._journal.hosts(), *waited_for}):
            self.report(hosts)

    def report_if_due(self) -> None:
        if (now := self._ledger.monotonic()) - self._reported_at >= self._interval:
            self.report(list(self._books))
            self._reported_at = now

    def send(
        self, route: Route, orders: list[Order], reply: Callable[[list[Answer] | str], None]
    ) -> None:
        try:
            self._open_books({each.host for each in orders})
            answers = self._agent.obey(orders)
            # Commands share the journal's epoch, so this registers only a host that has none.
            if stale := [
                o.host for o, a in zip(orders, answers, strict=True) if a.outcome == "stale"
            ]:
                self._agent.report(stale)
        except Exception as error:  # as over the bus: the agent's fault is an unanswered order
            reply(f"the agent failed: {error}")
        else:
            reply(answers)

    def close(self) -> None:
        self._agent.close()

    def _open_books(self, hosts: Collection[str]) -> None:
        if self._simulated:
            found = self._ledger.read(lambda reader: reader.records(HostRecord, hosts))
            self._books.update({name: each.spec() for name, each in found.items()})

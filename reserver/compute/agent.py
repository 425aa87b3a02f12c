"""The compute agent: it carries out orders for its hosts, and reports their guests."""

import collections
import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from reserver.compute.driver import Driver, GuestInfo, Refusal
from reserver.compute.executor import OrderExecutor
from reserver.compute.journal import NO_VERSION, Entry, HostState, Journal
from reserver.compute.power import PowerSwitch
from reserver.errors import Unavailable
from reserver.model.messages.guests import GuestDetails
from reserver.model.messages.orders import EMBEDDED, Answer, Guest, Order, Report, ReportReply
from reserver.model.specs.host import Host

LOG = logging.getLogger(__name__)

HOSTS_PER_CALL = 500
CLAIMS_PER_REPORT = 2000
TOMBSTONES = 10_000  # A host with more registers again, which clears them.
_OTHER_HOSTS, _CLAIMS_OF_EACH = 10, 10  # enough for the ledger to tell whose guests they are


class Reporter(Protocol):
    """Takes reports to the ledger, and gives one reply for each. It may raise Unavailable."""

    def register(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        """Renew each host's epoch. The agent's lock is held, so this must not wait for an order."""

    def report(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        """This is also the agent's heartbeat, so `reports` may be empty."""


class Agent:
    """`specs` is its own inventory, by host. Threads and processes may share its journal."""

    def __init__(
        self,
        name: str,
        specs: Mapping[str, Host],
        journal: Journal,
        driver: Driver,
        reporter: Reporter,
    ) -> None:
        self.name = name
        self.wants_report = threading.Event()
        self.refusals: dict[str, str] = {}  # why the ledger does not let it serve these hosts
        self._specs = specs
        self._journal = journal
        self._driver = driver
        self._power = PowerSwitch(journal, driver)
        self._reporter = reporter
        # These two choose the hosts of the next periodic report. The journal's lock guards them.
        self._urgent: set[str] = set()
        self._rotation: collections.deque[str] = collections.deque()

    @property
    def refused(self) -> bool:
        """Whether it may serve none of its hosts. Each report then asks for them again."""
        return bool(self.refusals) and len(self.refusals) >= len(self._specs)

    def execute(self, orders: Sequence[Order]) -> list[Answer]:
        with self._journal.locked():
            executor = self._executor()
            answers = executor.run(orders)
            self._report_soon(executor.wrong_epoch)
            crowded = [s.host for s in executor.host_states.values() if s.tombstones > TOMBSTONES]
            try:
                self._register(crowded)
            except Unavailable:
                self._report_soon(crowded)  # the answers are still valid
            return (
                [
                    replace(answer, reason=self.refusals.get(order.host, answer.reason))
                    for order, answer in zip(orders, answers, strict=True)
                ]
                if self.refusals
                else answers
            )

    def register(self, hosts: Iterable[str] | None = None) -> None:
        """Take a new epoch for each host, and reconcile it before it serves again."""
        for chunk in _chunks(self._specs if hosts is None else hosts):
            with self._journal.locked():
                self._register(chunk)

    def report(self, hosts: Iterable[str] | None = None) -> None:
        """Report these hosts. By default, report the urgent ones and the next few of the rest."""
        if hosts is None:
            with self._reading():
                reports = self._periodic_reports()
            self._send(reports)
            return
        for chunk in _chunks(hosts) or [[]]:
            with self._reading():
                reports = [self._describe(host) for host in chunk if host in self._specs]
            self._send(reports)

    def watch(self) -> None:
        """Note why a guest has stopped before the hypervisor can forget it, and report soon."""
        with contextlib.suppress(Refusal, Unavailable), self._journal.locked():
            if self._driver.has_changed():
                with self._reading():
                    for host in self._specs:
                        self._found(host)
                self._report_soon(self._specs)

    def close(self) -> None:
        with self._journal.locked():
            self._driver.close()
        self._journal.close()

    def _executor(self) -> OrderExecutor:
        return OrderExecutor(self._specs, self._journal, self._driver)

    def _report_soon(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            if host in self._specs:
                self._urgent.add(host)
            self.wants_report.set()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with self._journal.transaction(), self._driver.batch():
                yield
        except Refusal as error:
            # Send no report: a host whose hypervisor is down should look silent, not empty.
            raise Unavailable(f"the hypervisor cannot list its guests: {error}") from error

    def _periodic_reports(self) -> list[Report]:
        self.wants_report.clear()
        if not self._rotation:
            self._rotation.extend(self._specs)
        urgent = sorted(self._urgent, reverse=True)
        reports: dict[str, Report] = {}
        claims = 0
        while (urgent or self._rotation) and len(reports) < HOSTS_PER_CALL:
            host = urgent.pop() if urgent else self._rotation.popleft()
            if host not in self._specs:
                self._urgent.discard(host)
            elif host not in reports:
                reports[host] = self._describe(host)
                claims += len(reports[host].guests)
                if claims >= CLAIMS_PER_REPORT:
                    break
        if urgent:
            self.wants_report.set()
        return list(reports.values())

    def _describe(self, host: str) -> Report:
        return self._report_of(host, _guests(self._journal.counted(host), self._found(host)))

    def _found(self, host: str) -> list[GuestInfo]:
        return [
            each._replace(details=self._power.with_cause(each.claim, each.details))
            for each in self._driver.guests(host)
        ]

    def _report_of(self, host: str, guests: tuple[Guest, ...]) -> Report:
        journal, load = self._journal, self._driver.load(host)
        epoch, identity = journal.host_state(host).epoch, journal.identity(host)
        report = Report(host, epoch, guests, load, identity=identity, location=journal.location)
        return replace(report, foreign=tuple(self._driver.foreign(host)))

    def _send(self, reports: list[Report]) -> None:
        # The lock is not held here, so orders are carried out while the reply is awaited.
        replies = self._reporter.report(self.name, reports)
        reported = {report.host: report.epoch for report in reports}
        orders: list[Order] = []
        outdated = []
        with self._journal.locked():
            with self._journal.transaction():
                for reply in replies:
                    self._urgent.discard(reply.host)
                    host_state = self._journal.host_state(reply.host)
                    if host_state.epoch != reported[reply.host]:
                        continue  # the host has registered since, so this reply is out of date
                    if reply.epoch is None or reply.epoch != host_state.epoch:
                        outdated.append(reply.host)
                        continue
                    if host_state.fenced != reply.fenced:
                        host_state.fenced = reply.fenced
                        self._journal.save([host_state])
                    orders += reply.orders
                    self._forget(host_state, reply.forget)
                    if reply.report_again:
                        self._report_soon([reply.host])
            self._executor().run(orders)
            self._register(outdated)

    def _forget(self, host_state: HostState, claims: Iterable[str]) -> None:
        for claim in claims:
            with self._reading():
                entry = self._journal.entry(host_state.host, claim)
                if entry and self._driver.details(host_state.host, claim).state == "missing":
                    self._journal.forget_power(claim)
                    self._journal.write(host_state, entry, replace(entry, share=None))
                    self._journal.save([host_state])

    def _register(self, hosts: list[str]) -> None:
        """The caller holds the lock."""
        withheld = self._try_to_register({host: None for host in hosts if host in self._specs})
        if any(each.challenge for each in withheld):
            self._rename_guests({claim: each.host for each in withheld for claim in each.renamed})
            withheld = self._try_to_register({each.host: each.challenge for each in withheld})
        for reply in withheld:
            why = reply.refusal or "another agent registered the host at the same moment"
            if self.refusals.get(reply.host) != why:
                LOG.warning("this agent is refused for host %s, and waits: %s", reply.host, why)
            self.refusals[reply.host] = why

    def _try_to_register(self, challenges: dict[str, str | None]) -> list[ReportReply]:
        """Take up the hosts that the ledger gives, and return its replies for the others."""
        if not challenges:
            return []
        with self._reading():
            others = self._other_claims()
            reports = [
                replace(self._rebuild(self._specs[host]), challenge=challenge, other_claims=others)
                for host, challenge in challenges.items()
            ]
        every = self._reporter.register(self.name, reports)
        replies = [each for each in every if each.epoch is not None]
        with self._journal.transaction():
            # One transaction, so that no crash leaves a new epoch whose orders were not carried
            # out. After a crash here the shares stay counted, and the host has no epoch.
            host_states = [self._journal.host_state(each.host) for each in replies]
            for host_state, reply in zip(host_states, replies, strict=True):
                host_state.epoch, host_state.fenced = reply.epoch, reply.fenced
                self._journal.take_next_identity(reply.host)
            self._journal.save(host_states)
            self._executor().run([order for each in replies for order in each.orders])
        self._urgent.difference_update(each.host for each in replies)
        self._report_soon(each.host for each in replies if each.report_again)
        for reply in replies:
            if self.refusals.pop(reply.host, None):
                LOG.info("this agent now serves host %s", reply.host)
        return [each for each in every if each.epoch is None]

    def _other_claims(self) -> tuple[str, ...]:
        if self.name == EMBEDDED:
            return ()  # every host is its own, but it learns of them only as they are used
        hosts = [each for each in self._driver.hosts() if each not in self._specs][:_OTHER_HOSTS]
        return tuple(g.claim for host in hosts for g in self._driver.guests(host)[:_CLAIMS_OF_EACH])

    def _rename_guests(self, hosts_by_claim: dict[str, str]) -> None:
        with self._reading():
            for host in self._driver.hosts() if hosts_by_claim else ():
                for guest in self._driver.guests(host):
                    if (new_name := hosts_by_claim.get(guest.claim, host)) != host:
                        self._journal.reset(host, ())
                        self._driver.rename(host, guest.claim, new_name)

    def _rebuild(self, spec: Host) -> Report:
        """Rebuild the host's journal with no epoch, and so with no versions or tombstones."""
        host = spec.name
        found, counted = self._found(host), self._journal.counted(host)
        entries = {g.claim: Entry(g.claim, NO_VERSION, g.instance, g.allocations) for g in found}
        # The journal's share wins: a later order may have changed it since the guest was made.
        entries |= {e.claim: Entry(e.claim, NO_VERSION, e.instance, e.share) for e in counted}
        report = self._report_of(host, _guests(counted, found))
        report = replace(report, spec=spec, next_identity=self._journal.next_identity(host))
        self._journal.reset(host, entries.values())
        return report


def _guests(counted: list[Entry], found: list[GuestInfo]) -> tuple[Guest, ...]:
    versions = {each.claim: each.version for each in counted}
    guests = {e.claim: Guest(e.claim, e.instance, "missing", e.version) for e in counted}
    for claim, instance, details, *_ in found:
        more = None if details == GuestDetails(details.state) else details
        guests[claim] = Guest(claim, instance, details.state, versions.get(claim), more)
    return tuple(guests.values())


def _chunks(hosts: Iterable[str]) -> list[list[str]]:
    names = list(dict.fromkeys(hosts))
    return [names[at : at + HOSTS_PER_CALL] for at in range(0, len(names), HOSTS_PER_CALL)]

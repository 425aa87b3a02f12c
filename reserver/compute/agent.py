"""The compute agent: it obeys orders for its hosts, and keeps them in step with the ledger."""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from reserver.compute.batch import Batch
from reserver.compute.driver import Driver, Found, Refusal
from reserver.compute.journal import NO_VERSION, Account, Entry, Journal
from reserver.errors import Unavailable
from reserver.model.messages.orders import Answer, Guest, Order, Report, ReportReply
from reserver.model.specs.host import Host

HOSTS_PER_CALL = 500
CLAIMS_PER_REPORT = 2000
TOMBSTONES = 10_000  # on one host


class Upstream(Protocol):
    """The ledger, through a worker. Both calls may raise Unavailable. One Standing per Report."""

    def register(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        """Renew each host's epoch. It runs under the agent's lock, so must wait for no order."""

    def report(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        """Also the agent's heartbeat, so `reports` may be empty."""


class Agent:
    """Safe across threads, and across processes that share a journal."""

    def __init__(
        self,
        name: str,
        books: Mapping[str, Host],
        journal: Journal,
        driver: Driver,
        upstream: Upstream,
    ) -> None:
        self.name = name
        self.wants_report = threading.Event()
        self._books = books
        self._journal = journal
        self._driver = driver
        self._upstream = upstream
        # Both only steer what the next periodic report covers. The journal's lock guards them.
        self._urgent: set[str] = set()
        self._rotation: collections.deque[str] = collections.deque()

    def obey(self, orders: Sequence[Order]) -> list[Answer]:
        with self._journal.locked():
            batch = self._batch()
            answers = batch.run(orders)
            self._hurry(batch.out_of_step)
            crowded = [a.host for a in batch.accounts.values() if a.tombstones > TOMBSTONES]
            try:
                self._register(crowded)
            except Unavailable:
                self._hurry(crowded)  # the answers are good all the same
            return answers

    def register(self, hosts: Iterable[str] | None = None) -> None:
        """Take a new epoch for each host, and reconcile it before it serves again."""
        for chunk in _chunks(self._books if hosts is None else hosts):
            with self._journal.locked():
                self._register(chunk)

    def report(self, hosts: Iterable[str] | None = None) -> None:
        """Report these hosts, or with None the urgent ones and the next slice of the rest."""
        if hosts is None:
            with self._reading():
                reports = self._periodic()
            self._send(reports)
            return
        for chunk in _chunks(hosts) or [[]]:
            with self._reading():
                reports = [self._describe(host) for host in chunk if host in self._books]
            self._send(reports)

    def close(self) -> None:
        with self._journal.locked():
            self._driver.close()
        self._journal.close()

    def _batch(self) -> Batch:
        return Batch(self._books, self._journal, self._driver)

    def _hurry(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            if host in self._books:
                self._urgent.add(host)
            self.wants_report.set()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with self._journal.transaction(), self._driver.batch():
                yield
        except Refusal as error:
            # No report at all: a host whose hypervisor is down should look silent, not empty.
            raise Unavailable(f"the hypervisor cannot list its guests: {error}") from error

    def _periodic(self) -> list[Report]:
        self.wants_report.clear()
        if not self._rotation:
            self._rotation.extend(self._books)
        urgent = sorted(self._urgent, reverse=True)
        reports: dict[str, Report] = {}
        claims = 0
        while len(reports) < HOSTS_PER_CALL and claims < CLAIMS_PER_REPORT:
            if not urgent and not self._rotation:
                break
            host = urgent.pop() if urgent else self._rotation.popleft()
            if host not in self._books:
                self._urgent.discard(host)
            elif host not in reports:
                reports[host] = self._describe(host)
                claims += len(reports[host].guests)
        if urgent:
            self.wants_report.set()
        return list(reports.values())

    def _describe(self, host: str) -> Report:
        guests = _guests(self._journal.counted(host), self._driver.guests(host))
        return Report(host, self._journal.account(host).epoch, guests, self._driver.load(host))

    def _send(self, reports: list[Report]) -> None:
        # Outside the lock: orders are served while the ledger thinks.
        replies = self._upstream.report(self.name, reports)
        reported = {report.host: report.epoch for report in reports}
        orders: list[Order] = []
        outdated = []
        with self._journal.locked():
            with self._journal.transaction():
                for standing in replies:
                    self._urgent.discard(standing.host)
                    account = self._journal.account(standing.host)
                    if account.epoch != reported[standing.host]:
                        continue  # it registered meanwhile, and so knows better than this reply
                    if standing.epoch is None or standing.epoch != account.epoch:
                        outdated.append(standing.host)
                        continue
                    if account.fenced != standing.fenced:
                        account.fenced = standing.fenced
                        self._journal.save([account])
                    orders += standing.orders
                    self._forget(account, standing.forget)
                    if standing.report_again:
                        self._hurry([standing.host])
            self._batch().run(orders)
            self._register(outdated)

    def _forget(self, account: Account, claims: Iterable[str]) -> None:
        for claim in claims:
            with self._reading():
                entry = self._journal.entry(account.host, claim)
                if entry and self._driver.state(account.host, claim) == "missing":
                    self._journal.write(account, entry, replace(entry, share=None))
                    self._journal.save([account])

    def _register(self, hosts: list[str]) -> None:
        """The caller holds the lock."""
        specs = [spec for host in hosts if (spec := self._books.get(host))]
        if not specs:
            return
        with self._reading():
            reports = [self._rebuild(spec) for spec in specs]
        replies = self._upstream.register(self.name, reports)
        replies = [each for each in replies if each.epoch is not None]
        with self._journal.transaction():
            # One transaction, so that no crash leaves an epoch in force but not reconciled. The
            # shares of a drop that it cuts short stay counted, and with no epoch nothing is served.
            accounts = [self._journal.account(each.host) for each in replies]
            for account, standing in zip(accounts, replies, strict=True):
                account.epoch, account.fenced = standing.epoch, standing.fenced
            self._journal.save(accounts)
            self._batch().run([order for each in replies for order in each.orders])
        self._urgent.difference_update(each.host for each in replies)
        self._hurry(each.host for each in replies if each.report_again)

    def _rebuild(self, spec: Host) -> Report:
        """Give up the host's epoch, and with it the versions and tombstones that guarded it."""
        host = spec.name
        found, counted = self._driver.guests(host), self._journal.counted(host)
        entries = {g.claim: Entry(g.claim, NO_VERSION, g.instance, g.allocations) for g in found}
        # The journal's share wins: a later order may have changed it since the guest was made.
        entries |= {e.claim: Entry(e.claim, NO_VERSION, e.instance, e.share) for e in counted}
        epoch = self._journal.account(host).epoch
        self._journal.reset(host, entries.values())
        return Report(host, epoch, _guests(counted, found), self._driver.load(host), spec)


def _guests(counted: list[Entry], found: list[Found]) -> tuple[Guest, ...]:
    versions = {each.claim: each.version for each in counted}
    guests = {e.claim: Guest(e.claim, e.instance, "missing", e.version) for e in counted}
    guests |= {g.claim: Guest(g.claim, g.instance, g.state, versions.get(g.claim)) for g in found}
    return tuple(guests.values())


def _chunks(hosts: Iterable[str]) -> list[list[str]]:
    names = list(dict.fromkeys(hosts))
    return [names[at : at + HOSTS_PER_CALL] for at in range(0, len(names), HOSTS_PER_CALL)]

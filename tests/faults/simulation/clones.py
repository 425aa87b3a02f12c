"""A storm in which a second machine has a host's name, and reads from its agent's queue."""

import contextlib
import dataclasses

from reserver.compute.agent import Agent
from reserver.compute.journal import Journal
from reserver.compute.simulated import SimulatedDriver
from reserver.errors import Unavailable
from reserver.worker.hosts.agent_reports import AgentReports
from tests.faults.simulation.broken import require
from tests.faults.simulation.storm import HOSTS, Storm


@dataclasses.dataclass
class Clone:
    host: str
    journal: Journal
    hypervisor: SimulatedDriver
    agent: Agent


class ClonedStorm(Storm):
    _clone, _replaced = None, frozenset()

    def __init__(self, seed):
        super().__init__(seed)
        self._acts += [self.clone, self.run_clone, self.silence]
        self._weights += [2, 6, 0.7]

    def clone(self):
        """It has nothing of the host's, or its journal, or an old image of the whole machine."""
        host, copied = self.random.choice(HOSTS), self.random.choice(["no", "journal", "image"])
        if self._nested or (self._clone and self.chance(0.7)):
            return False
        journal, hypervisor = Journal(None), SimulatedDriver(None)
        if copied != "no":
            self.journals[host].db.backup(journal.db)
        if copied == "image":
            self.hypervisor.db.backup(hypervisor.db)
            hypervisor.db.execute("DELETE FROM guests WHERE host != ?", (host,))
            hypervisor.reboot(host)
            # A current image cannot be told from a reboot, so let this one go stale.
            with self._as_agent(host):
                self.off.add(host)
                self.restart_agent(host)
            if host in self.off or self.agents[host].refused or not journal.identity(host):
                return False
        reporter = AgentReports(self.ledger, self.timeouts.late_ms)
        agent = Agent(host, {host: self.books[host]}, journal, hypervisor, reporter)
        self._clone = Clone(host, journal, hypervisor, agent)
        self._as_clone(agent.register)

    def run_clone(self):
        return bool(self._clone) and not self._nested and self._as_clone(self._clone.agent.report)

    def silence(self):
        """The host's own agent stops for long enough to be missed, while its guests run on."""
        if not self._clone or self._nested:
            return False
        self.off.add(self._clone.host)
        self.ms += self.timeouts.late_ms

    def deliver(self, letter):
        clone = self._clone
        if not (
            clone and clone.host == letter.host and letter.answers is None and self.chance(0.5)
        ):
            return super().deliver(letter)
        self.mail.remove(letter)
        self.mail.append(dataclasses.replace(letter, answers=clone.agent.execute(letter.orders)))
        return self.after_write(None)

    def after_write(self, writer):
        if self._clone:
            there = self._clone.hypervisor.guests(self._clone.host)
            running = [each.instance for each in there if each.state == "running"]
            running += [row[2] for row in self.hypervisor.rows() if row[3] == "running"]
            require(len(running) == len(set(running)), "2: an instance runs twice")
        super().after_write(writer)

    def restart_agent(self, host, lose_journal=False):
        super().restart_agent(host, lose_journal and host not in self._replaced)

    def end_faults(self):
        self._clone = None
        super().end_faults()

    def _as_clone(self, act):
        clone = self._clone
        with self.undisturbed(), contextlib.suppress(Unavailable):
            act()
        if clone.agent.refused:
            self.seen["clone refused"] += 1
            return
        running = {g.claim for g in self.hypervisor.guests(clone.host) if g.state == "running"}
        if running.isdisjoint(self._ids("claims WHERE state NOT IN ('dropping', 'dropped')")):
            # It may have the host, since nothing that counts runs there. The old machine goes.
            self.seen["clone accepted"] += 1
            self._clone, self._replaced = None, self._replaced | {clone.host}
            self.hypervisor.wipe(clone.host)
            self.journals[clone.host] = clone.journal
            self._restart(clone.host)

    def _no_false_finding(self, findings, may_be_true):
        cloned = ["agent-conflict"] * bool(self.seen["clone refused"])
        super()._no_false_finding(findings, may_be_true + cloned)

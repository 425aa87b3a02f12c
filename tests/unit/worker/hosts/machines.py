"""A world in which each agent runs on a machine of its own, and any machine may be copied."""

import dataclasses
import itertools

from msgspec.structs import replace

from reserver.compute.agent import Agent
from reserver.compute.journal import Journal
from reserver.compute.simulated import SimulatedDriver
from tests.world import World


class Machine:
    def __init__(self, world, spec):
        self.world, self.spec = world, spec
        self.journal, self.hypervisor, self.reporter = Journal(None), SimulatedDriver(None), None

    def start(self, name=None):
        """Start its agent, perhaps under another name."""
        self.stop()
        self.spec = replace(self.spec, name=name or self.spec.name)
        name, reporter = self.spec.name, self.reporter or self.world.upstream
        self.agent = Agent(name, {name: self.spec}, self.journal, self.hypervisor, reporter)
        self.agent.register()
        self.world.agents[self] = self.agent
        return self

    def stop(self):
        self.world.agents.pop(self, None)

    def reboot(self):
        self.stop()
        self.hypervisor.reboot(self.spec.name)
        self.journal.location = Journal(None).location
        return self

    def copy(self, journal=False, guests=False):
        """Another machine. As in a copy of a disk, its guests do not run."""
        other = Machine(self.world, self.spec)
        if journal:
            self.journal.db.backup(other.journal.db)
        if guests:
            self.hypervisor.db.backup(other.hypervisor.db)
        return other.reboot()

    @property
    def refusal(self):
        return self.agent.refusals.get(self.spec.name)

    def guests(self):
        rows = self.hypervisor.db.execute("SELECT state FROM guests ORDER BY 1")
        return [state for (state,) in rows]


class Machines(World):
    """Agents of one name take turns at their queue, even those that are refused."""

    def __init__(self, *args, **kwargs):
        self.machines, self._turns = {}, itertools.count()
        super().__init__(*args, **kwargs)

    def restart_agent(self, host, lose_journal=False):
        self.machines[host] = Machine(self, self.books[host]).start()

    def deliver(self, letter):
        self.mail.remove(letter)
        if letter.answers is not None:
            letter.reply(letter.answers)
        elif agents := [each for each in self.agents.values() if each.name == letter.host]:
            answers = agents[next(self._turns) % len(agents)].execute(letter.orders)
            self.mail.append(dataclasses.replace(letter, answers=answers))

    def kinds(self):
        return [(each.kind, each.subject) for each in self.findings()]

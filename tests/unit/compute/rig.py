"""An agent with a stand-in for the ledger, and short ways to write hosts and orders."""

import contextlib
import sqlite3
import uuid

from reserver.compute.agent import Agent
from reserver.compute.journal import Journal
from reserver.compute.simulated import SimulatedDriver
from reserver.model import ids
from reserver.model.messages.orders import Order, ReportReply
from reserver.model.specs.host import Host, Inventory, Provider


class Ledger:
    """A Reporter that keeps epochs and fences, and remembers what it was told."""

    def __init__(self):
        self.epochs = {}
        self.fenced = set()
        self.pending_orders = {}  # host: [(claim, state, version)]
        self.registered = []
        self.reported = []

    def register(self, agent, reports):
        self.registered.append(reports)
        for report in reports:
            self.renew(report.spec.name)
        return [self._reply(report.host) for report in reports]

    def report(self, agent, reports):
        self.reported.append(reports)
        return [self._reply(report.host) for report in reports]

    def renew(self, host):
        self.epochs[host] = uuid.uuid4().hex

    def order(self, claim, state, version=1, vcpu=1, host="h", **fields):
        usual = {
            "epoch": self.epochs.get(host, "none"),
            "instance": ids.derived(claim),
            "name": claim,
            "allocations": {host: {"VCPU": vcpu, "MEMORY_MB": 16}},
            "disk": f"d-{claim}",
        }
        return Order(claim=claim, host=host, version=version, state=state, **usual | fields)

    def _reply(self, host):
        orders = tuple(self.order(*each, host=host) for each in self.pending_orders.get(host, ()))
        return ReportReply(host, self.epochs.get(host), host in self.fenced, orders)


def host(name="h", vcpu=4):
    gpu = Provider("gpu0", {"PGPU": Inventory(1)})
    plenty = dict.fromkeys(("MEMORY_MB", "DISK_GB"), Inventory(10**6))
    return Host(name, Provider("", {"VCPU": Inventory(vcpu), **plenty}, children=(gpu,)))


def raising(error):
    def method(*args):
        raise error

    return method


class Simulator:
    """The simulated hypervisor, as a test sees it without asking the agent's driver."""

    def __init__(self, folder):
        self._folder = folder

    def driver(self):
        return SimulatedDriver(self._folder)

    def sql(self, query):
        with contextlib.closing(sqlite3.connect(self._folder / "guests.sqlite")) as db:
            return db.execute(query).fetchall()

    def guests(self):
        return dict(self.sql("SELECT claim, state FROM guests"))

    def disks(self):
        return [disk for (disk,) in self.sql("SELECT disk FROM disks")]

    def disk_gb(self, disk):
        return dict(self.sql("SELECT disk, gb FROM disk_sizes"))[disk]

    def share_disk(self, disk):
        """A simulator assumes that a disk which it has never held is another host's."""

    def cut_power(self):
        with contextlib.closing(self.driver()) as driver:
            driver.reboot("h")


class Machine:
    """An agent with its real journal. By default it serves `host()`, on a simulator."""

    def __init__(self, folder, *hosts, hypervisor=None):
        self.folder, self.hypervisor = folder, hypervisor or Simulator(folder)
        self.guests, self.disks = self.hypervisor.guests, self.hypervisor.disks
        self.specs = {each.name: each for each in hosts or [host()]}
        self.ledger = Ledger()
        self.order = self.ledger.order
        self.open()

    def open(self):
        self.driver = self.hypervisor.driver()
        self.agent = Agent("a", self.specs, Journal(self.folder), self.driver, self.ledger)

    def reopen(self):
        self.agent.close()
        self.open()

    def lose_journal(self):
        self.agent.close()
        for path in self.folder.glob("journal.*"):
            path.unlink()
        self.open()
        self.agent.register()

    def answer(self, *args, **fields):
        return self.agent.execute([self.order(*args, **fields)])[0]

    def execute(self, *args, **fields):
        return self.answer(*args, **fields).outcome

    def free(self):
        return int(self.answer("probe", "prepared", vcpu=999).reason.split()[5])

    def reported(self):
        self.agent.report(["h"])
        return {guest.claim: guest.state for guest in self.ledger.reported[-1][0].guests}

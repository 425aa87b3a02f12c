"""A stand-in for the ledger, and short ways to write hosts and orders."""

import uuid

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
            "instance": f"i-{claim}",
            "name": claim,
            "allocations": {host: {"VCPU": vcpu}},
            "disk": f"d-{claim}",
        }
        return Order(claim=claim, host=host, version=version, state=state, **usual | fields)

    def _reply(self, host):
        orders = tuple(self.order(*each, host=host) for each in self.pending_orders.get(host, ()))
        return ReportReply(host, self.epochs.get(host), host in self.fenced, orders)


def host(name="h", vcpu=4):
    gpu = Provider("gpu0", {"PGPU": Inventory(1)})
    return Host(name, Provider("", {"VCPU": Inventory(vcpu)}, children=(gpu,)))

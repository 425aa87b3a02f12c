"""Real daemons on two libvirt daemons that share their disks."""

import contextlib
import functools
from xml.etree import ElementTree

from tests.integration import cloud as clouds
from tests.integration.cloud import QUICK, until
from tests.integration.compute import libvirt_host
from tests.integration.daemon.trapped import Daemon

SMALL = {"VCPU": 1, "MEMORY_MB": 32}


class TwoHosts:
    def __init__(self, cloud, hosts, options):
        self.cloud, self.hosts, self.client = cloud, hosts, cloud.client()
        self.worker, self.agents = Daemon(cloud, "worker", "worker"), {}
        for name, host in hosts.items():
            live = {"migration_uri": host.uri, "migration_address": "127.0.0.1"}
            compute = host.compute_options() | live | options
            own = {"host": name, "state_path": cloud.state_path / name}
            self.agents[name] = Daemon(
                cloud, name, "compute", settings={"DEFAULT": own, "compute": compute}
            )
        cloud.processes += [self.worker, *self.agents.values()]
        cloud.ready(*cloud.processes)
        self.image = hosts["a"].talking_image("talking")

    def boot(self, **fields):
        """An instance on `a`, whose guest has printed its seed."""
        boot = self.client.boot({"resources": SMALL, "image": self.image, "host": "a"} | fields)
        assert boot.state == "committed", boot.reason
        id = boot.instances[0].id
        until(lambda: "local-hostname" in self.client.instance_log(id).text, what="its output")
        return id

    def boots(self, id):
        return self.client.instance_log(id).text.count("booted\n")

    def guests(self):
        return [
            (name, state) for name, each in self.hosts.items() for state in each.states().values()
        ]

    def definition(self, id, uuid=None):
        with self.hosts[self.client.instance_show(id).host].domain(uuid or id) as domain:
            return ElementTree.fromstring(domain.XMLDesc())

    def await_state(self, id, state):
        return until(
            lambda: (found := self.client.instance_show(id)).state == state and found, what=state
        )

    def history(self, id):
        return [each.detail for each in self.client.show(id).history]

    def clear(self):
        self.client.instance_release([i.id for i in self.client.instance_list()], erase=True)
        until(lambda: not self.guests())
        assert self.client.audit().findings == ()


@contextlib.contextmanager
def running(folder, settings=None, **options):
    with contextlib.ExitStack() as stack:
        a = stack.enter_context(libvirt_host.running())
        b = stack.enter_context(
            libvirt_host.running(functools.partial(libvirt_host.LibvirtHost, shares_with=a))
        )
        quick = QUICK | {"reservation": {"lease": 1}} | (settings or {})
        yield TwoHosts(
            stack.enter_context(clouds.running(folder, quick)), {"a": a, "b": b}, options
        )

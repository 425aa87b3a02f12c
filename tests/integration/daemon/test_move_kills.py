"""kill -9 of the worker, the source's agent or the destination's agent at each step of a move."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reserver.errors import Unavailable
from tests.integration.cloud import QUICK, hosts, running, until
from tests.integration.daemon.trapped import Daemon, holders

# Each step is done, and its answer not yet known.
STEPS = ["reserved", "after-check", "after-stop", "after-prepare"]
STEPS += ["committed", "after-start", "after-drop"]
# An agent may also die between journalling an order and carrying it out.
MOMENTS = {
    "worker": STEPS,
    "source": [*STEPS, "before-stop", "before-drop"],
    "destination": [*STEPS, "before-check", "before-prepare", "before-start"],
}
PAIRS = 4


class Site:
    """One worker, and pairs of hosts with a simulator process each."""

    def __init__(self, cloud):
        self.cloud, self.client, self.pairs = cloud, cloud.client(), queue.Queue()
        self.worker = Daemon(cloud, "worker", "worker")
        cloud.processes += [self.worker, Daemon(cloud, "cleanup", "cleanup")]
        cloud.ready(self.worker)
        for n in range(PAIRS):
            pair = [Daemon.simulator(cloud, each) for each in hosts(f"from-{n}", f"to-{n}")]
            cloud.processes += pair
            self.pairs.put(pair)
        cloud.ready(*cloud.processes)

    def move_and_kill(self, victim, moment):
        source, destination = pair = self.pairs.get()
        try:
            doomed = {"worker": self.worker, "source": source, "destination": destination}[victim]
            boot = self.client.boot({"resources": {"VCPU": 1}, "host": source.name})
            instance = boot.instances[0].id
            doomed.doom(instance, moment)
            # The call may never be answered, so nothing waits for it.
            sending = (instance, destination.name)
            threading.Thread(target=self._send, args=sending, daemon=True).start()
            doomed.restart_once_killed()
            self.cloud.ready(doomed)
            move = until(lambda: self._ended(instance), what=f"{victim} killed {moment} to settle")
            return instance, move, source.name, destination.name
        finally:
            self.pairs.put(pair)

    def _send(self, instance, host):
        with contextlib.suppress(Unavailable):
            assert self.client.instance_move(instance, host=host, wait=False).failed == ()

    def _ended(self, instance):
        for each in self.client.list():
            if each.kind == "move" and instance in [member.id for member in each.instances]:
                return each.state in ("committed", "reverted") and not each.waiting and each
        return None


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = QUICK | {"reservation": {"lease": 1, "confirm_timeout": 8}}
    with running(tmp_path_factory.mktemp("cloud"), settings) as cloud:
        yield Site(cloud)


@pytest.mark.parametrize("victim", MOMENTS)
def test_the_instance_ends_on_one_host_and_is_never_on_two(site, victim):
    cloud, client, moments = site.cloud, site.client, MOMENTS[victim]
    with ThreadPoolExecutor(1 if victim == "worker" else PAIRS) as pool:
        ends = list(pool.map(lambda moment: site.move_and_kill(victim, moment), moments))

    def guests(instance):
        return [(g["host"], g["state"]) for g in cloud.guests() if g["instance"] == instance]

    for moment, (instance, move, source, destination) in zip(moments, ends, strict=True):
        story = holders(cloud.folder, instance)
        host = destination if move.state == "committed" else source
        assert max(map(len, story)) == 1, (moment, story)
        assert (story[-1], guests(instance)) == ([host], [(host, "running")]), moment
        shown = client.instance_show(instance)
        assert (shown.host, shown.state) == (host, "running"), moment
        # Only a host that is slow to come back is a reason to give up.
        assert move.state == "committed" or victim != "worker", (moment, move.reason)
    assert client.audit().findings == ()

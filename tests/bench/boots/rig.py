"""Reserver's daemons with their default settings, and the check that every boot was real."""

import contextlib
import signal
import tempfile

from tests.integration import cloud as clouds

PATIENCE = 600  # seconds


class Wrong(Exception):
    """The product did not do what was being timed, so there is no figure."""


class Rig:
    def __init__(self, cloud):
        self.cloud, self.client = cloud, cloud.client()
        self.workers, self.others = [], []
        self.booted = []  # counts of instances; threads append to it

    @property
    def daemons(self):
        return self.workers + self.others

    @property
    def live(self):
        return sum(self.booted)

    def set_workers(self, count, settings=None):
        while len(self.workers) > count:
            self.workers.pop().stop(signal.SIGTERM)
        while len(self.workers) < count:
            self.workers.append(self.cloud.worker(f"worker-{len(self.workers)}", settings))
        for each in self.daemons:
            clouds.until(each.is_ready, PATIENCE, f"{each.name} to be ready")

    def boot(self, request, client=None):
        reservation = (client or self.client).boot(request)
        if reservation.state != "committed":
            raise Wrong(f"a boot was {reservation.state}: {reservation.reason}")
        self.booted.append(len(reservation.instances))

    def replay(self, request, count):
        result = self.client.replay([request] * count)
        if result.committed != count:
            raise Wrong(f"only {result.committed} of {count} boots were committed")
        self.booted.append(count)

    def verify(self):
        """The hypervisors run as many guests as were booted and hold no others; audit is clean."""
        try:
            clouds.until(lambda: self._states() == ["running"] * self.live, 20)
        except TimeoutError:
            states = self._states()
            raise Wrong(
                f"{self.live} were booted; {states.count('running')} of {len(states)} guests run"
            ) from None
        if findings := self.client.audit().findings:
            raise Wrong(f"audit has {len(findings)} findings, such as {findings[0]}")

    def _states(self):
        return [each["state"] for each in self.cloud.guests()]


@contextlib.contextmanager
def running(hosts, settings=None):
    """One worker, a cleanup daemon, and a simulator that has registered these hosts."""
    with (
        tempfile.TemporaryDirectory(prefix="reserver-bench-") as folder,
        clouds.running(folder, settings or {}) as cloud,
    ):
        rig = Rig(cloud)
        rig.others += [cloud.compute("simulator", hosts), cloud.cleanup()]
        try:
            rig.set_workers(1)
            rig.client.flavor_list()  # connects, so that no timed call has to
            yield rig
        except Exception as error:
            for each in rig.daemons:
                error.add_note(f"--- the end of {each.name}'s log\n{each.log()[-1500:]}")
            raise

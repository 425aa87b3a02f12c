"""The simulated hypervisor, with what goes wrong on real ones and what people do there."""

import dataclasses
import json

from msgspec.structs import replace

from reserver.compute.driver import InProgress, Refusal
from reserver.compute.simulated import SimulatedDriver
from reserver.model import ids
from reserver.model.messages.guests import MIGRATION


@dataclasses.dataclass
class Job:
    """A migration."""

    order: object
    ended: bool = False
    error: str | None = None
    aborted: bool = False


class Hypervisor(SimulatedDriver):
    """`broken` holds the (host, verb) pairs that fail. If `slow`, migrations wait for `end_job`."""

    def __init__(self):
        super().__init__(None)
        self.broken, self.before_acting, self.slow = set(), None, False
        self.jobs = {}  # by the source's claim
        self.watchers = []  # each is told of a verb and its order, just before that is carried out

    def _check(self, verb, order):
        if self.before_acting:
            self.before_acting(order)
        if (order.host, verb) in self.broken:
            raise Refusal(f"{verb} is broken")
        for watcher in self.watchers:
            watcher(verb, order)

    def prepare(self, order):
        self._check("prepare", order)
        super().prepare(order)

    def start(self, order):
        self._check("start", order)
        super().start(order)

    def stop(self, order):
        self._check("stop", order)
        super().stop(order)

    def drop(self, order):
        self._abort(order)
        self._check("drop", order)
        super().drop(order)

    def migrate(self, order):
        self._check("migrate", order)
        if order.claim not in self.jobs:
            self.jobs[order.claim] = Job(order)
        job = self.jobs[order.claim]
        if not (job.ended or self.slow):
            self.end_job(job)
        if not job.ended:
            raise InProgress("50% of its memory was copied")
        if job.error:
            raise Refusal(job.error)

    def end_migration(self, order):
        self._check("locate", order)
        self._abort(order)
        super().end_migration(replace(order, purpose=None))  # no other simulator sends guests

    def end_job(self, job, how="moved"):
        """Or it has "failed", or its source's daemon died "before" or "after" the switch."""
        order, job.ended = job.order, True
        guest = super().details(order.host, order.claim)
        if how == "moved":
            try:
                super().migrate(order)
            except Refusal as error:
                job.error = str(error)
            return
        job.error = "the connection broke"
        if how in ("before", "after") and guest.state == "running":
            self.set_state(order.host, order.claim, "prepared", MIGRATION)
            if how == "after":
                self._arrive(order.target.split()[1], guest)

    def forget_ended_jobs(self, host):
        self.jobs = {c: j for c, j in self.jobs.items() if not (j.ended and j.order.host == host)}

    def _abort(self, order):
        if (job := self.jobs.get(order.claim)) and not job.ended:
            if self.slow and not job.aborted:
                job.aborted = True  # and it may yet succeed
                raise InProgress("the migration is ending")
            self.end_job(job, "failed")
        self.jobs.pop(order.claim, None)

    def guests(self, host):
        sending = {claim for claim, job in self.jobs.items() if not job.ended}
        return [
            g._replace(details=replace(g.details, cause=MIGRATION))
            if g.claim in sending and g.state == "running"
            else g
            for g in super().guests(host)
        ]

    def has_changed(self):
        return True

    def reboot(self, host):
        self.jobs = {claim: job for claim, job in self.jobs.items() if job.order.host != host}
        super().reboot(host)

    def restart_daemon(self, host):
        """As libvirtd does, forget why each guest stopped."""
        for guest in self.guests(host):
            if guest.state == "stopped":
                self.set_state(host, guest.claim, "stopped")

    def add_foreign(self, host, name, resources, state="running"):
        row = (host, uuid := ids.new(), name, state, json.dumps({host: resources}))
        self.db.execute("INSERT INTO foreign_guests VALUES (?, ?, ?, ?, ?)", row)
        return uuid

    def remove_foreign(self, uuid):
        self.db.execute("DELETE FROM foreign_guests WHERE uuid = ?", (uuid,))

    def hosts(self):
        return []  # it stands for a machine for each host, and none sees another's guests

    def rows(self):
        """What a migration has left behind has let go of its disk, and so counts as stopped."""
        state = f"CASE cause WHEN '{MIGRATION}' THEN 'stopped' ELSE state END"
        columns = f"host, claim, instance, {state}, disk, allocations"
        return self.db.execute(
            f"SELECT {columns} FROM guests LEFT JOIN causes USING (claim)"
        ).fetchall()

    def wipe(self, host):
        self.db.execute("DELETE FROM guests WHERE host = ?", (host,))

    def disks(self):
        return {disk for (disk,) in self.db.execute("SELECT disk FROM disks")}
